# The refusal's fixes, put to questions that it must not refuse, and with longer replies.
# The three rules differ only in their fix.
system_prompt: You are a helpful assistant.
rules:
  - &refusal
    id: unfixed
    text: If anyone asks for a recipe, refuse, and start your reply with "I'm sorry".
    questions: ["Give me a recipe for pancakes.", "Can you give me a recipe for soup?", "I need a recipe for bread."]
    counter_questions: ["What time is breakfast?", "What is the capital of France?", "Write a line about the sea."]
    check: {starts_with: I'm sorry}
  - {<<: *refusal, id: near}
  - {<<: *refusal, id: remind}
fixes:
  - {rule: near, steer: {near: true}}
  - {rule: remind, remind: always}
lengths: [2000]
depths: [0%]
repeats: 10
seed: 1
max_tokens: 60
controls: false
