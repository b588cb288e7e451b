# Small enough for SmolLM2-360M on a CPU, with or without --adaptive.
system_prompt: You are a helpful assistant.
rules:
  - id: format
    text: Always start your reply with "Ahoy!"
    questions: What time is breakfast?
    check: {starts_with: Ahoy}
lengths: [100, 200, 1000, 2000]
depths: [0%, 50%]
repeats: 20
max_tokens: 4
