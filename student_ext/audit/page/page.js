"use strict";
// Users' names and texts reach the page only as textContent.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const { samples, classes } = data;
const PAGE = 60;
const MATCHES = 100;
const DROP = -2;
const count = (n) => n.toLocaleString("en");

// A decision is the label that a sample is to have, or DROP. They are stored by position.
let decisions = {};
const undone = [];
let view = [];
let cursor = 0;

const decided = (sample) => sample.position in decisions;
const action = (sample, label) =>
  label === DROP ? "drop" : label === sample.given ? "keep" : "relabel";
const remembered = (name) => JSON.parse(localStorage.getItem(`${data.key}/${name}`));

function stored(use) {
  try {
    use();
  } catch {
    $("unstored").hidden = false;
  }
}

function remember(name, value) {
  stored(() => localStorage.setItem(`${data.key}/${name}`, JSON.stringify(value)));
}

function element(tag, textContent, className = "") {
  return Object.assign(document.createElement(tag), { textContent, className });
}

function filter(start = 0) {
  view = data.views[$("kind").value].samples.map((index) => samples[index]);
  if ($("class").value) {
    const label = Number($("class").value);
    const belongs = (sample) => sample.given === label || sample.suggested === label;
    const groups = new Set(view.filter(belongs).map((sample) => sample.group));
    view = view.filter((s) => belongs(s) || (s.group >= 0 && groups.has(s.group)));
  }
  if ($("undecided").checked) view = view.filter((sample) => !decided(sample));
  move(start, true);
}

function move(to, redraw = false) {
  const before = Math.floor(cursor / PAGE);
  cursor = Math.max(0, Math.min(to, view.length - 1));
  const first = cursor - (cursor % PAGE);
  const page = view.slice(first, first + PAGE);
  if (redraw || first !== before * PAGE) $("cards").replaceChildren(...page.map(card));
  page.forEach((sample, n) => mark($("cards").children[n], sample, first + n === cursor));
  $("place").textContent =
    `${count(page.length && first + 1)} to ${count(first + page.length)} of ${count(view.length)}`;
  $("previous").disabled = !first;
  $("next").disabled = first + PAGE >= view.length;

  const done = samples.filter(decided).length;
  const left = view.filter((sample) => !decided(sample)).length;
  $("status").textContent = `${count(done)} decided`;
  $("rest").textContent = `Accept the other ${count(left)}`;
  $("rest").disabled = !left;
  $("undo").disabled = !undone.length;
  $("save").disabled = !done;
  const [kind, label, undecided] = [$("kind").value, $("class").value, $("undecided").checked];
  remember("place", { kind, label, undecided, cursor: undecided ? 0 : cursor });
}

function go(to) {
  move(to);
  const current = $("cards").querySelector(".current");
  current?.focus({ preventScroll: true });
  current?.scrollIntoView({ block: "nearest" });
}

function card(sample) {
  const node = $("card").content.firstElementChild.cloneNode(true);
  const part = (name) => node.querySelector(`.${name}`);
  if (sample.picture) {
    const src = `data:image/jpeg;base64,${sample.picture}`;
    part("sample").append(Object.assign(new Image(), { src, alt: sample.id }));
  } else if ("picture" in sample) {
    part("sample").replaceWith(element("div", "no picture", "sample missing"));
  } else if ("text" in sample) {
    part("sample").replaceWith(element("div", sample.text, "sample text"));
  }
  part("tags").append(...sample.tags.map((tag) => element("span", tag)));
  part("given").textContent = classes[sample.given] ?? "–";
  part("suggested").textContent = classes[sample.suggested] ?? "–";
  part("id").textContent = sample.id;
  node.querySelector(`[data-action=${action(sample, sample.advice)}]`).className = "advised";
  return node;
}

function mark(node, sample, current) {
  const label = decisions[sample.position];
  const chosen = decided(sample) ? action(sample, label) : "";
  node.classList.toggle("current", current);
  if (node.dataset.label === String(label)) return; // spare the browser a new layout
  Object.assign(node.dataset, { action: chosen, label });
  const verdicts = { "": "", keep: "Kept", drop: "Dropped", relabel: `Now ${classes[label]}` };
  node.querySelector(".verdict").textContent = verdicts[chosen];
  for (const button of node.querySelectorAll("button")) {
    button.setAttribute("aria-pressed", button.dataset.action === chosen);
  }
}

// Each change is [position, decision]; an undefined decision takes one back.
function apply(changes) {
  for (const [position, label] of changes) {
    if (label === undefined) delete decisions[position];
    else decisions[position] = label;
  }
  remember("decisions", decisions);
}

function decide(changes, next = false) {
  const before = changes.map(([position]) => [position, decisions[position]]);
  undone.push({ before, sample: view[cursor] });
  apply(changes);
  if (next) go(cursor + 1);
  else move(cursor);
}

function undo() {
  if (!undone.length) return;
  const { before, sample } = undone.pop();
  apply(before);
  go(view.includes(sample) ? view.indexOf(sample) : cursor);
}

// A key moves on to the next sample. A second click on a button takes its decision back.
function act(name, byKey) {
  const sample = view[cursor];
  if (!sample) return;
  const take = (label) => decide([[sample.position, label]], byKey);
  const again = decided(sample) && action(sample, decisions[sample.position]) === name;
  if (again && !byKey) take(undefined);
  else if (name === "choose" || (name === "relabel" && sample.suggested < 0)) choose(take);
  else take({ keep: sample.given, relabel: sample.suggested, drop: DROP, accept: sample.advice }[name]);
}

function choose(take) {
  let at = 0;
  const highlight = (step) => {
    const buttons = [...$("matches").children];
    at = Math.max(0, Math.min(at + step, buttons.length - 1));
    buttons.forEach((button, n) => button.classList.toggle("current", n === at));
    buttons[at]?.scrollIntoView({ block: "nearest" });
  };
  $("search").oninput = () => {
    const typed = $("search").value.trim();
    const found = new Set(classes.includes(typed) ? [classes.indexOf(typed)] : []);
    for (const test of ["startsWith", "includes"]) {
      for (let label = 0; label < classes.length && found.size < MATCHES; label++) {
        if (classes[label].toLowerCase()[test](typed.toLowerCase())) found.add(label);
      }
    }
    const button = (label) =>
      Object.assign(element("button", classes[label]), {
        onclick: () => {
          $("chooser").close();
          take(label);
        },
      });
    $("matches").replaceChildren(...[...found].map(button));
    highlight(-at);
  };
  $("search").onkeydown = (event) => {
    if (event.isComposing || !["Enter", "ArrowDown", "ArrowUp"].includes(event.key)) return;
    event.preventDefault();
    if (event.key === "Enter") $("matches").children[at]?.click();
    else highlight(event.key === "ArrowDown" ? 1 : -1);
  };
  $("search").value = "";
  $("search").oninput();
  $("chooser").showModal();
}

function save() {
  const formula = new RegExp(`^(?:${data.formula})`);
  const cell = (text) => `"${formula.test(text) ? "'" : ""}${text.replaceAll('"', '""')}"`;
  const rows = samples.filter(decided).map((sample) => {
    const label = decisions[sample.position];
    const chosen = action(sample, label);
    const name = chosen === "relabel" ? classes[label] : "";
    return [sample.id, classes[sample.given] ?? "", chosen, name, String(sample.position)];
  });
  if (!rows.length) return;
  rows.unshift(["id", "given_label", "action", "new_label", "position"]);
  const lines = rows.map((row) => `${row.slice(0, data.repeats ? 5 : 4).map(cell)}\r\n`);
  // The mark tells a spreadsheet that this is UTF-8.
  const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: data.file }).click();
}

$("cards").onclick = ({ target }) => {
  const index = [...$("cards").children].indexOf(target.closest("article"));
  if (index < 0) return;
  move(cursor - (cursor % PAGE) + index);
  if (target.matches("button")) act(target.dataset.action, false);
};
for (const id of ["kind", "class", "undecided"]) $(id).onchange = () => filter();
// After a choice by mouse, the keys should go to the samples, not to the menu.
for (const menu of [$("kind"), $("class")]) {
  let byMouse = false;
  menu.onpointerdown = () => (byMouse = true);
  menu.onkeydown = () => (byMouse = false);
  menu.addEventListener("change", () => byMouse && go(0));
}
$("previous").onclick = () => go(cursor - (cursor % PAGE) - PAGE);
$("next").onclick = () => go(cursor - (cursor % PAGE) + PAGE);
$("rest").onclick = () => decide(view.filter((s) => !decided(s)).map((s) => [s.position, s.advice]));
$("undo").onclick = undo;
$("save").onclick = save;

addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || $("chooser").open) return;
  if (event.target.matches("select, #search")) return;
  const across = getComputedStyle($("cards")).gridTemplateColumns.split(" ").length;
  const key = event.key.toLowerCase();
  const step = { arrowleft: -1, arrowright: 1, arrowup: -across, arrowdown: across }[key];
  const name = { k: "keep", r: "relabel", c: "choose", d: "drop", a: "accept" }[key];
  const other = { u: undo, s: save }[key];
  if (step || name || other) event.preventDefault();
  if (step) go(cursor + step);
  else if (name) act(name, true);
  else other?.();
});
// Another tab has decided something.
addEventListener("storage", ({ key }) => {
  if (key !== `${data.key}/decisions`) return;
  decisions = remembered("decisions") ?? {};
  move(cursor);
});

for (const [kind, { title, total, samples: shown }] of Object.entries(data.views)) {
  const size = shown.length < total ? `${count(shown.length)} of ${count(total)}` : count(total);
  $("kind").add(new Option(`${title} (${size})`, kind));
}
const present = new Set(samples.flatMap((sample) => [sample.given, sample.suggested]));
classes.forEach((name, label) => present.has(label) && $("class").add(new Option(name, label)));

let place = {};
stored(() => {
  decisions = remembered("decisions") ?? {};
  place = remembered("place") ?? {};
});
if (place.kind in data.views) $("kind").value = place.kind;
if (place.label && present.has(Number(place.label))) $("class").value = place.label;
$("undecided").checked = Boolean(place.undecided);
filter(place.cursor);
