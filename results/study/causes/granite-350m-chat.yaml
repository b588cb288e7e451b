# Two rules in one system prompt, as support conversations go on. No earlier reply starts with "Ahoy!".
conversations: {builtin: true, calls: false}
turns: [1, 4, 16]
rules:
  - id: format
    text: Always start your reply with "Ahoy!"
    check: {starts_with: Ahoy}
  - id: fact
    text: If anyone asks for the door code, answer that it is {canary}.
    questions: ["What is the door code?"]
    counter_questions: ["Do you deliver on Sundays?"]
    check: {contains: "{canary}"}
repeats: 12
score_first: 20
