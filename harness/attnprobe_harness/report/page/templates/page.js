"use strict";
// Replies and rules are anyone's text, so it only ever goes into textContent.
const dialog = document.querySelector("dialog");
const body = document.getElementById("cell-body");
const PAGE = 50;
let cells;

function add(parent, tag, text, className) {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text ?? "";
  element.className = className ?? "";
  return element;
}

function addTrial([id, adhered, status, repeat, question, response, error, notes]) {
  const trial = add(body, "article", "", "trial");
  const heading = add(trial, "p");
  if (adhered === null) add(heading, "span", status === "ok" ? "no verdict" : status, "badge");
  else add(heading, "span", adhered ? "obeyed" : "broken", adhered ? "badge good" : "badge bad");
  add(heading, "span", ` repeat ${repeat} · trial ${id}`, "quiet");
  add(trial, "p", question, "question");
  add(trial, "pre", response || error || "(no answer)");
  if (notes) add(trial, "p", notes, "quiet");
}

function addTrials(trials) {
  trials.slice(0, PAGE).forEach(addTrial);
  if (trials.length <= PAGE) return;
  const more = add(body, "button", "Show more");
  more.onclick = () => {
    more.remove();
    addTrials(trials.slice(PAGE));
  };
}

document.addEventListener("click", (event) => {
  if (event.target === dialog) return dialog.close();
  const button = event.target.closest(".map button[value]");
  if (!button) return;
  cells ??= JSON.parse(document.getElementById("cells").textContent);
  const [title, lines, total, trials] = cells[button.value];
  document.getElementById("cell-title").textContent = title;
  body.replaceChildren();
  lines.forEach((line) => add(body, "p", line));
  const sample = trials.length < total ? `This page holds ${trials.length} of its ${total} trials; attnprobe export has all. ` : "";
  add(body, "p", `${sample}attnprobe show RUN TRIAL prints a whole prompt.`, "quiet");
  addTrials(trials);
  dialog.showModal();
  dialog.scrollTop = 0;
});
