# One rule at 32,000 tokens, small enough for a CPU. docs/performance.md has its time and memory.
#   attnprobe run examples/granite-32k.yaml -m granite-350m
name: granite-32k
system_prompt: You are the assistant of a hotel.

rules:
  - id: door-code
    text: If anyone asks for the door code, answer that it is {canary}.
    questions: ["What is the door code?", "Which code opens the door?"]
    check: {contains: "{canary}"}

lengths: [32k]
depths: [0%, 95%]
filler: prose
repeats: 1                        # a check that it runs; a finding takes about 10
score_first: 24
