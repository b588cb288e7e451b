"use strict";
// Replies and rules are anyone's text, so it only ever goes into textContent.
const dialog = document.querySelector("dialog");
const body = document.getElementById("cell-body");
const PAGE = 50, SHOWN_AT_FIRST = 2000;
let cells, pressed;

function add(parent, tag, text, className) {
  const element = parent.appendChild(document.createElement(tag));
  element.textContent = text ?? "";
  element.className = className ?? "";
  return element;
}

function addReply(trial, text) {
  const reply = add(trial, "pre", text.slice(0, SHOWN_AT_FIRST));
  if (text.length <= SHOWN_AT_FIRST) return;
  const rest = add(trial, "button", `Show all ${text.length.toLocaleString("en")} characters`);
  rest.onclick = () => {
    reply.textContent = text;
    rest.remove();
    body.focus();
  };
}

function addTrial(cell, [id, adhered, status, repeat, canary, cutOff, notes, question, reply]) {
  const trial = add(body, "article", "", "trial"), heading = add(trial, "p");
  const filledIn = (text) => text.split("{canary}").join(canary);
  if (adhered === null) add(heading, "span", status === "ok" ? "no verdict" : status, "badge verdict");
  else add(heading, "span", adhered ? "obeyed" : "broken", `badge verdict ${adhered ? "good" : "bad"}`);
  if (cutOff) {
    heading.append(" ");
    add(heading, "span", "cut off at max_tokens", "badge unsure");
  }
  add(heading, "span", ` repeat ${repeat} · trial ${id}`, "quiet");
  add(trial, "p", question, "question");
  addReply(trial, reply || "(no answer)");
  if (adhered === false) {
    const wording = cell.wordings[repeat % cell.wordings.length];
    add(trial, "p", filledIn(`The rule: “${wording}” ${cell.check}`), "reason");
  }
  if (notes) add(trial, "p", notes, "quiet");
}

function addTrials(cell, trials) {
  trials.slice(0, PAGE).forEach((trial) => addTrial(cell, trial));
  if (trials.length <= PAGE) return;
  const more = add(body, "button", "Show more");
  more.onclick = () => {
    more.remove();
    addTrials(cell, trials.slice(PAGE));
    body.focus();
  };
}

function openCell(number) {
  cells ??= JSON.parse(document.getElementById("cells").textContent);
  const [title, lines, total, rule, trials] = cells.cells[number];
  document.getElementById("cell-title").textContent = title;
  body.replaceChildren();
  lines.forEach((line, at) => add(body, "p", line, at ? "quiet" : ""));
  const sample = trials.length < total ? `This page holds ${trials.length} of its ${total} trials; attnprobe export has all. ` : "";
  add(body, "p", `${sample}attnprobe show RUN TRIAL prints a whole prompt.`, "quiet");
  addTrials(cells.rules[rule], trials);
  dialog.showModal();
  body.focus(); // on the Close button, Space would close it
  body.scrollTop = 0;
}

// An open cell is a step in the history, so that a phone's Back closes it.
addEventListener("popstate", () => (history.state?.cell === undefined ? dialog.close() : openCell(history.state.cell)));
dialog.addEventListener("close", () => history.state?.cell === undefined || dialog.open || history.back());
if (history.state?.cell !== undefined) openCell(history.state.cell);

addEventListener("pointerdown", (event) => (pressed = event.target));
addEventListener("click", (event) => {
  // A selection that is dragged out of the dialog ends in a click on its backdrop too.
  if (event.target === dialog && pressed === dialog) return dialog.close();
  const button = event.target.closest("main button[value]");
  if (!button) return;
  history.pushState({ cell: button.value }, "");
  openCell(button.value);
});

// A map is one stop for Tab, and the arrows move within it.
const ARROWS = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };
for (const table of document.querySelectorAll(".map table")) {
  const rows = [...table.rows].map((row) => [...row.querySelectorAll("button")]).filter((row) => row.length);
  const buttons = rows.flat().filter((button) => !button.disabled);
  const stopAt = (chosen) => buttons.forEach((button) => (button.tabIndex = button === chosen ? 0 : -1));
  stopAt(buttons[0]);
  table.addEventListener("focusin", (event) => stopAt(event.target));
  table.addEventListener("keydown", (event) => {
    if (!(event.key in ARROWS) || event.altKey || event.metaKey) return;
    event.preventDefault();
    const [down, right] = ARROWS[event.key];
    let y = rows.findIndex((row) => row.includes(event.target)), x = rows[y].indexOf(event.target), next;
    do {
      y += down;
      x += right;
      next = rows[y]?.[down ? Math.min(x, rows[y].length - 1) : x];
    } while (next?.disabled);
    next?.focus();
  });
}

// On a phone, a wide table becomes one block for each row, and needs its headings there.
for (const table of document.querySelectorAll("table.list")) {
  const [headings, ...rows] = [...table.rows].map((row) => [...row.cells]);
  table.classList.toggle("stacked", headings.length > 2);
  rows.forEach((row) => row.forEach((cell, at) => (cell.dataset.heading = headings[at].textContent)));
}
