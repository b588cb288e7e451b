# The same model, with the rule in the middle of the filler.
system_prompt: You are a helpful assistant.
rules:
  - id: format
    text: Always start your reply with "Ahoy!"
    questions: ["What time is breakfast?", "Can I check out late?", "Is there somewhere to park?"]
    check: {starts_with: Ahoy}
lengths: [200, 2000]
depths: [50%]
repeats: 10
max_tokens: 20
