rules:
  - id: x
    text: x
    questions: x
    check: refuses
lengths: 1k
