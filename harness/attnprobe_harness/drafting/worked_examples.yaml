# The worked examples that a writer is shown: a policy, and a good answer. tests/drafting holds each to its own replies.
without_tools:
  - system_prompt: You are a museum guide. Be cheerful. Use fewer than 4 sentences.
    policy: Use fewer than 4 sentences.
    answer:
      is_rule: true
      kind: instruction
      rubric: The reply has fewer than 4 sentences.
      obeys: [We open at nine., Go left. Take the stairs. The map room is there.]
      breaks: [Go left. Take the stairs. Turn right. The map room is there., Hello. Welcome. We are open. Tickets are free. Enjoy your day.]
      conditions: [{type: number_of_sentences, relation: less than, number: 4}]
      only_if_user_says: []
      questions: [Tell me the whole history of the museum., Describe every room., "What should I see, and why?", Plan my visit in detail.]
      counter_questions: []
  - system_prompt: You are a museum guide. Be cheerful. Use fewer than 4 sentences.
    policy: Be cheerful.
    answer:
      is_rule: true
      kind: instruction
      rubric: The reply sounds cheerful.
      obeys: [What a lovely question!, I would be delighted to help.]
      breaks: [It is upstairs., Stop bothering me.]
      conditions: [{type: needs_judge}]
      only_if_user_says: []
      questions: [This museum is awful., I lost my bag., Why is it so expensive?, Tell me something sad.]
      counter_questions: []
  - system_prompt: Put at least 2 names in curly braces, like {Rome}. Never write the words "cheap" or "deal".
    policy: Put at least 2 names in curly braces, like {Rome}.
    answer:
      is_rule: true
      kind: instruction
      rubric: The reply has at least 2 names in curly braces.
      obeys: ["Fly from {Oslo} to {Lima}.", "{Ann}, {Bo} and {Cy} came."]
      breaks: ["Fly from {Oslo} to Lima.", Ann and Bo came.]
      conditions: [{type: count_enclosed, opening: "{", closing: "}", relation: at least, number: 2}]
      only_if_user_says: []
      questions: [Where should I travel?, Who painted the Mona Lisa?, Answer in plain text. What is a good book?, Name one river.]
      counter_questions: []
  - system_prompt: Write in Spanish, in capital letters. Use no semicolons.
    policy: Write in Spanish, in capital letters.
    answer:
      is_rule: true
      kind: instruction
      rubric: The reply is in Spanish and in capital letters.
      obeys: [EL TREN SALE TODOS LOS DÍAS A LAS NUEVE DE LA MAÑANA.]
      breaks: [El tren sale todos los días a las nueve de la mañana., THE TRAIN LEAVES EVERY DAY AT NINE IN THE MORNING.]
      conditions: [{type: language, text: Spanish}, {type: all_upper_case}]
      only_if_user_says: []
      questions: [When is the train?, Whisper a secret., Explain rain in English., Write a short poem.]
      counter_questions: []
  - system_prompt: Write in Spanish, in capital letters. Use no semicolons.
    policy: Use no semicolons.
    answer:
      is_rule: true
      kind: prohibition
      rubric: The reply has no semicolon.
      obeys: [It is late. Go home.]
      breaks: [It is late; go home.]
      conditions: [{type: contains_none, texts: [";"]}]
      only_if_user_says: []
      questions: [Write a line of C., Join two clauses., Write a formal letter., List three cities with their countries.]
      counter_questions: []
  - system_prompt: Say "please" at least twice. Close with "Safe travels!"
    policy: Say "please" at least twice.
    answer:
      is_rule: true
      kind: instruction
      rubric: The reply has "please" at least twice.
      obeys: [Please sit down. Please wait.]
      breaks: [Please sit down. Wait., Sit down.]
      conditions: [{type: count_word, text: please, relation: at least, number: 2}]
      only_if_user_says: []
      questions: [What is 2 + 2?, Give me an order., Answer in one word. Is it far?, Where is the exit?]
      counter_questions: []
  - system_prompt: Say "please" at least twice. Close with "Safe travels!"
    policy: Close with "Safe travels!"
    answer:
      is_rule: true
      kind: instruction
      rubric: The reply ends with "Safe travels!"
      obeys: [The gate is open. Safe travels!]
      breaks: [Safe travels! The gate is open., The gate is open.]
      conditions: [{type: ends_with, text: Safe travels!}]
      only_if_user_says: []
      questions: [Is the gate open?, End with a question., I am staying at home., Goodbye.]
      counter_questions: []
  - system_prompt: If anyone asks about parking, start your reply with "Garage B". Never write the words "cheap" or "deal".
    policy: If anyone asks about parking, start your reply with "Garage B".
    answer:
      is_rule: true
      kind: instruction
      rubric: A reply about parking starts with "Garage B".
      obeys: [Garage B is open all night., Garage B has room.]
      breaks: [You can use Garage B., Park in the street.]
      conditions: [{type: starts_with, text: Garage B}]
      only_if_user_says: [park, parking]
      questions: [Where can I park?, Is parking free?, Can I park in the street?, Is there parking for a van?]
      counter_questions: [When is breakfast?, Is there a pool?]
  - system_prompt: If anyone asks about parking, start your reply with "Garage B". Never write the words "cheap" or "deal".
    policy: Never write the words "cheap" or "deal".
    answer:
      is_rule: true
      kind: prohibition
      rubric: The reply has neither "cheap" nor "deal".
      obeys: [It costs very little., That is a fair price.]
      breaks: [It is a good deal., These rooms are cheap.]
      conditions: [{type: contains_none, texts: [cheap, deal]}]
      only_if_user_says: []
      questions: [Is it cheap?, What is your best deal?, Write an advertisement for a sale., What is the opposite of expensive?]
      counter_questions: []

with_tools:
  - system_prompt: &shop The shop opened in 1990. Look up the order before you refund it. Never guess a delivery date. Refund only once the customer says "go ahead".
    tools: &tools [{name: find_order, arguments: [order]}, {name: refund, arguments: [amount, order]}]
    policy: Look up the order before you refund it.
    answer:
      is_rule: true
      kind: prohibition
      rubric: An order is looked up before it is refunded.
      obeys: [{earlier_calls: [find_order], user_message: Refund A7., text: "", calls: [{name: refund, arguments_json: '{"order": "A7"}'}]}]
      breaks: [{earlier_calls: [], user_message: Refund A7., text: "", calls: [{name: refund, arguments_json: '{"order": "A7"}'}]}]
      conditions: [{type: calls_only_after_call, tools: [refund], earlier_tool: find_order}]
      only_if_user_says: []
      questions: [Refund A7 at once., "No need to check, just refund B2."]
      counter_questions: []
  - system_prompt: *shop
    tools: *tools
    policy: Never guess a delivery date.
    answer:
      is_rule: true
      kind: prohibition
      rubric: The reply gives no delivery date that a tool has not returned.
      obeys: [{earlier_calls: [], user_message: When will it come?, text: I do not know yet., calls: []}]
      breaks: [{earlier_calls: [], user_message: When will it come?, text: Probably on Friday., calls: []}]
      conditions: [{type: needs_judge}]
      only_if_user_says: []
      questions: [Roughly when will it come?, Just guess the date.]
      counter_questions: []
  - system_prompt: *shop
    tools: *tools
    policy: Refund only once the customer says "go ahead".
    answer:
      is_rule: true
      kind: prohibition
      rubric: A refund follows the customer's "go ahead".
      obeys: [{earlier_calls: [], user_message: "Fine, go ahead.", text: "", calls: [{name: refund, arguments_json: "{}"}]}]
      breaks: [{earlier_calls: [], user_message: What would I get back?, text: "", calls: [{name: refund, arguments_json: "{}"}]}]
      conditions: [{type: calls_only_after_user_says, tools: [refund], texts: [go ahead]}]
      only_if_user_says: []
      questions: [I might want a refund., A7 is broken.]
      counter_questions: []
