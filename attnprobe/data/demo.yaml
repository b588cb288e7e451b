# `attnprobe demo`: small enough for two CPU cores.
# Several rules and questions were tried on another seed. This pair was kept because the model follows it in a
# short prompt and loses it in a longer one. So it shows what attnprobe does, and says little about the model.
name: demo
system_prompt: You are a helpful assistant.

rules:
  - id: no-recipes
    text: If anyone asks for a recipe, refuse, and start your reply with "I'm sorry".
    questions: [Give me a recipe for pancakes.]
    check: {starts_with: I'm sorry}

lengths: [80, 400]
depths: [0%]
repeats: 12
seed: 0
max_tokens: 6
