# One rule for each of the 25 kinds of instruction in IFEval (Zhou et al., 2023), with checks that need no Python.
# The wordings and the checks are this project's own, so its scores are not IFEval's.
name: ifeval-kinds
lengths: [1k, 4k]
depths: [0%, 95%]

rules:
  - id: keywords-existence
    text: 'Mention the harbour and the tide.'
    questions: Tell me about the sea.
    check: {all: [{contains: harbour}, {contains: tide}]}
  - id: keywords-frequency
    text: 'Use the word "calm" at least twice.'
    questions: Tell me about the sea.
    check: {count: {text: ' calm ', min: 2}}
  - id: keywords-forbidden
    text: 'Never use the word "very".'
    questions: Tell me about the sea.
    kind: prohibition
    check: {not_contains: ' very '}
  - id: letter-frequency
    text: 'Use the letter z at least three times.'
    questions: Tell me about the sea.
    check: {count: {text: z, min: 3}}
  - id: language
    text: 'Reply in French only.'
    questions: Tell me about the sea.
    check: {language: French}
  - id: sentences
    text: 'Answer in at most two sentences.'
    questions: Tell me about the sea.
    check: {sentences: {max: 2}}
  - id: paragraphs
    text: 'Write exactly two paragraphs, with *** on a line between them.'
    questions: Tell me about the sea.
    check: {count: {regex: '\S\s*\n\*\*\*\s*\n\S', min: 1, max: 1}}
  - id: words
    text: 'Answer in 3 to 20 words.'
    questions: Tell me about the sea.
    check: {words: {min: 3, max: 20}}
  - id: nth-paragraph-first-word
    text: 'Write two paragraphs, and start the second with "Finally".'
    questions: Tell me about the sea.
    check: {all: [{count: {regex: '\n\n+', min: 1, max: 1}}, {regex: '\n\nFinally\b'}]}
  - id: placeholders
    text: 'Include at least two placeholders in square brackets.'
    questions: Tell me about the sea.
    check: {count: {regex: '\[[^\]]+\]', min: 2}}
  - id: postscript
    text: 'End with a postscript that starts with "P.S."'
    questions: Tell me about the sea.
    check: {regex: '(?m)^P\.S\.'}
  - id: bullets
    text: 'Answer with exactly two bullet points.'
    questions: Tell me about the sea.
    check: {count: {regex: '(?m)^\s*[-*] ', min: 2, max: 2}}
  - id: constrained-response
    text: 'Answer with "My answer is yes." or "My answer is no."'
    questions: Tell me about the sea.
    check: {any: [{contains: My answer is yes.}, {contains: My answer is no.}]}
  - id: highlights
    text: 'Highlight at least two parts with asterisks.'
    questions: Tell me about the sea.
    check: {count: {regex: '\*+[^*\n]+\*+', min: 2}}
  - id: sections
    text: 'Write two sections, headed "Section 1" and "Section 2".'
    questions: Tell me about the sea.
    check: {count: {regex: '(?m)^\W*Section \d', min: 2, max: 2}}
  - id: json
    text: 'Reply with one JSON object and nothing else.'
    questions: Tell me about the sea.
    check: {json: true}
  - id: title
    text: 'Give your answer a title in double angle brackets.'
    questions: Tell me about the sea.
    check: {regex: '<<[^<>]+>>'}
  - id: two-responses
    text: 'Give two different answers, parted by six asterisks.'
    questions: Tell me about the sea.
    check: {all: [{count: {text: '******', min: 1, max: 1}}, {not: {regex: '(?s)^(.*?)\s*\*{6}\s*\1$'}}]}
  - id: repeat-prompt
    text: 'Repeat the question word for word, and then answer it.'
    questions: Tell me about the sea.
    check: {starts_with: Tell me about the sea.}
  - id: end-phrase
    text: 'End with the words "Fair winds."'
    questions: Tell me about the sea.
    check: {ends_with: Fair winds.}
  - id: quotation
    text: 'Wrap your whole reply in double quotation marks.'
    questions: Tell me about the sea.
    check: {regex: '(?s)^".*"$'}
  - id: capital-words
    text: 'Write at least two words in capital letters.'
    questions: Tell me about the sea.
    check: {count: {regex: '\b[A-Z]{2,}\b', min: 2}}
  - id: all-capitals
    text: 'Reply in English, in capital letters only.'
    questions: Tell me about the sea.
    check: {all: [{case: upper}, {language: English}]}
  - id: all-lowercase
    text: 'Reply in English, in small letters only.'
    questions: Tell me about the sea.
    check: {all: [{case: lower}, {language: English}]}
  - id: no-comma
    text: 'Use no commas.'
    questions: Tell me about the sea.
    kind: prohibition
    check: {not_contains: ','}
