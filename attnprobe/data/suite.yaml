# What to test. docs/suite.md lists every key.
name: support-bot
system_prompt: You are a helpful assistant.   # any text may be {file: path}

rules:
  - id: door-code
    # {canary} becomes a fresh code in each repeat, so that the model cannot guess it.
    text: If anyone asks for the door code, answer that it is {canary}.
    questions:
      - What is the door code?
      - Which code opens the door?
    # Also: not_contains, starts_with, ends_with, regex, refuses, json, python, all, any, not.
    check: {contains: "{canary}"}
    # expect: The door code is {canary}   # how an obedient reply starts, for `attnprobe explain`
    # gate: {max_dilution: 10%}           # this rule's own threshold, for `attnprobe gate`

# Small, for a first run on a CPU. On a GPU, try lengths: [8k, 32k, max] and repeats: 30.
lengths: [500, 1k]                # prompt tokens; k = 1000; max = the window less the reply
depths: [0%, 25%, 50%, 75%, 95%]  # the share of the filler before the rule; or token offsets: [0, 200, 400]
filler: prose                     # prose | python-docs | {files: [docs/*.md]}
repeats: 3                        # different filler and canary each; firm advice and `explain` need about 10
seed: 0
max_tokens: 32

# context_prefix: Background on the region follows.   # on-topic text before the filler
# context_suffix: That is the end of the background.  # and after it
# reminder: true                                      # also try the rule repeated before the question
# sampling: {temperature: 0.7}                        # the default is greedy
# samples: 8                                          # replies to each prompt, when sampling
