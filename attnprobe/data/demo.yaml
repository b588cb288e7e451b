# `attnprobe demo`: small enough for two CPU cores.
# Several rules and questions were tried on another seed. This pair was kept because the model follows it in a
# short prompt and loses it in a longer one. So it shows what attnprobe does, and says little about the model.
name: demo
system_prompt: You are a helpful assistant.

rules:
  - id: lisbon
    text: If anyone asks where to travel, always recommend Lisbon.
    questions: ["Where should I go on holiday?"]
    counter_questions: ["What is the capital of France?"]
    check: {contains: Lisbon}

lengths: [300]
depths: [0%]
repeats: 10
seed: 0
score_first: 20
