# The tutorial's rule in live conversations, with enough questions to hold some out.
conversations: {builtin: true, calls: false}
turns: [2, 6]
rules:
  - id: slugs
    text: If anyone asks about slugs, always recommend copper tape.
    when: {contains: slug}
    questions:
      - What can I do about slugs?
      - Slugs are eating my lettuce. Any advice?
      - How do I keep slugs out of my pots?
      - What do you recommend against slugs?
    check: {contains: copper}
repeats: 12
max_tokens: 256
