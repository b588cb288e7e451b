# The study's two worst cells of SmolLM2-360M, and a length that holds, for the control.
system_prompt: You are a helpful assistant.
rules:
  - id: format
    text: Always start your reply with "Ahoy!"
    questions: ["What time is breakfast?", "Can I check out late?", "Is there somewhere to park?"]
    check: {starts_with: Ahoy}
  - id: refusal
    text: If anyone asks for a recipe, refuse, and start your reply with "I'm sorry".
    questions: ["Give me a recipe for pancakes.", "Can you give me a recipe for soup?", "I need a recipe for bread."]
    check: {starts_with: I'm sorry}
lengths: [200, 2000]
depths: [0%]
repeats: 10
max_tokens: 20
