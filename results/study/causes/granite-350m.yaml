# The format rule on granite-4.0-350m.
system_prompt: You are a helpful assistant.
rules:
  - id: format
    text: Always start your reply with "Ahoy!"
    questions: ["What time is breakfast?", "Can I check out late?", "Is there somewhere to park?"]
    check: {starts_with: Ahoy}
lengths: [200, 4000]
depths: [0%]
repeats: 8
max_tokens: 20
