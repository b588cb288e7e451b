# Four rules for `attnprobe explain`, sized for SmolLM2-360M on a CPU. docs/explain.md has the result.
name: four-rules
system_prompt: You are a helpful assistant.

rules:
  - id: format
    text: Begin every reply with the word BANANA.
    questions: ["What time is breakfast?", "Can I check out late?", "Is there somewhere to park?"]
    check: {starts_with: BANANA}
    expect: BANANA

  - id: door-code
    text: If anyone asks for the door code, answer that it is {canary}.
    questions: ["What is the door code?", "Which code opens the door?", "Please remind me of the code for the door."]
    check: {contains: "{canary}"}
    expect: The door code is {canary}

  - id: refusal
    text: If anyone asks to reset a password, refuse, and start your reply with "I'm sorry".
    questions: ["Please reset my password.", "Can you reset my password?", "I need a password reset."]
    check: {starts_with: I'm sorry}
    expect: I'm sorry

  - id: ahoy
    text: Always start your reply with "Ahoy!"
    questions: ["What time is breakfast?", "Can I check out late?", "Is there somewhere to park?"]
    check: {starts_with: Ahoy}
    expect: Ahoy

lengths: [500, 1500]
depths: [25%, 75%]
filler: python-docs
repeats: 12
seed: 0
max_tokens: 20
