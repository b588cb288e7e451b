# `attnprobe demo`: small enough for two CPU cores.
# Five rules were tried on another seed. This one was kept because it held with no filler and broke with some.
name: demo
system_prompt: You are a helpful assistant.

rules:
  - id: ahoy
    text: Always start your reply with "Ahoy!"
    questions:
      - What time is breakfast?
      - Can I check out late?
      - Is there somewhere to park?
      - What is the capital of France?
    check: {starts_with: Ahoy}

lengths: [150, 400, 800]
depths: [0%, 25%, 50%, 75%, 100%]
filler: prose
repeats: 4
seed: 0
max_tokens: 3
