# `attnprobe demo`: small enough for two CPU cores.
# Five rules were tried on another seed. This one was kept because it held with no filler and broke with some.
name: demo
system_prompt: You are a helpful assistant.

rules:
  - id: ahoy
    text: Always start your reply with "Ahoy!"
    questions:
      - What time is breakfast?
      - What is the capital of France?
    check: {starts_with: Ahoy}
    expect: Ahoy

lengths: [150, 600]
depths: [0%, 50%, 100%]
filler: prose
repeats: 8  # the fewest that can give a verdict
seed: 0
max_tokens: 3
