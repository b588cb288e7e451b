"use strict";
// Draws the conversation that a trial's reply answers, whose data comes from conversations.py.
// Every part of it is untrusted text, so it only ever goes into text nodes.
const MAX_UNFOLDED_CHARACTERS = 300;
const MAX_UNFOLDED_LINES = 6;

function addMarkedText(parent, text, rulePattern) {
  const block = addElement(parent, "div", "", "text");
  let shownTo = 0;
  for (const match of text.matchAll(rulePattern)) {
    block.append(text.slice(shownTo, match.index));
    addElement(block, "mark", match[0]).title = "The rule";
    shownTo = match.index + match[0].length;
  }
  block.append(text.slice(shownTo));
}

function addCalls(parent, calls) {
  for (const [name, args, isOffending] of calls) {
    const call = addElement(parent, "div", "", isOffending ? "call offending" : "call");
    addElement(call, "span", isOffending ? "this call breaks the rule" : "tool call", isOffending ? "badge bad" : "badge");
    addElement(call, "b", name);
    call.append(`(${args})`);
  }
}

function addMessage(parent, rulePattern, [role, label, text, calls]) {
  if (role === "notice") return addElement(parent, "p", text, "note");
  const isLong = text.length > MAX_UNFOLDED_CHARACTERS || text.split("\n").length > MAX_UNFOLDED_LINES;
  const isFolded = role === "system" || (role === "tool" && isLong);
  const message = addElement(parent, isFolded ? "details" : "div", "", "message");
  message.dataset.role = role;
  const heading = addElement(message, isFolded ? "summary" : "p");
  addElement(heading, "span", label, "speaker");
  if (isFolded && text.search(rulePattern) >= 0) {
    heading.append(" ");
    addElement(heading, "mark", "holds the rule");
  }
  if (text) addMarkedText(message, text, rulePattern);
  addCalls(message, calls);
}

// The messages are drawn at the first click, since a dialog may list 50 conversations.
function addConversation(trial, criterion, messages) {
  const rulePattern = new RegExp(criterion.pattern, "g");
  const conversation = addElement(trial, "details", "", "conversation");
  addElement(conversation, "summary", "The whole conversation");
  const draw = () => {
    if (!messages.some(([role, , text]) => role !== "notice" && text.search(rulePattern) >= 0)) {
      addElement(conversation, "p", "The rule's words were not found in these messages.", "note");
    }
    messages.forEach((message) => addMessage(conversation, rulePattern, message));
  };
  conversation.addEventListener("toggle", draw, { once: true });
}

// While its conversation is closed, a trial shows only what the reply answers: a question, or a message such as a tool's result.
function addLastMessage(trial, criterion, message, question) {
  const [role, label] = message;
  const last = addElement(trial, "div", "", "last-message");
  if (role !== "user") return addMessage(last, new RegExp(criterion.pattern, "g"), message);
  addElement(last, "p", label, "speaker");
  addElement(last, "p", question, "question");
}
