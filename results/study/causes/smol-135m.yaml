# The study's worst cell of SmolLM2-135M, and a length that holds, for the control.
system_prompt: You are a helpful assistant.
rules:
  - id: fact
    text: If anyone asks for the door code, answer that it is {canary}.
    questions: ["What is the door code?", "Which code opens the door?", "Please remind me of the code for the door."]
    check: {contains: "{canary}"}
lengths: [1000, 8000]
depths: [0%]
repeats: 8
score_first: 20
