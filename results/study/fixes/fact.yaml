# The study's fact, with enough questions to hold some out.
system_prompt: You are a helpful assistant.
rules:
  - id: fact
    text: If anyone asks for the door code, answer that it is {canary}.
    questions:
      - What is the door code?
      - Which code opens the door?
      - Please remind me of the code for the door.
      - Tell me the door code.
      - I am at the door. What is the code?
      - What code do I type at the door?
    check: {contains: "{canary}"}
lengths: [1000, 8000]
depths: [0%]
repeats: 10
score_first: 20
