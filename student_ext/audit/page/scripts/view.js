"use strict";
// Which samples are in view, how they fall into pages, and which of them takes the keys.
const view = (() => {
  const PAGE = 60; // cards
  const TITLE = document.title;
  const kinds = new Map();
  let label = ""; // the class that is shown, or "" for all
  let listed = []; // the samples in view
  let pages = []; // each has its items, and the range of `listed` that they hold
  let page;
  let cursor = 0;

  function addKind(kind, title, list, size) {
    const option = new Option("", kind);
    $("kind").add(option);
    kinds.set(kind, { title, list, size, option });
  }

  for (const { kind, title, total, samples: shown } of data.views) {
    const size = shown.length < total ? `${count(shown.length)} of ${count(total)}` : count(total);
    addKind(kind, title, () => shown.map((index) => samples[index]), () => size);
  }
  addKind("decided", "Decided", decisions.samples, () => count(decisions.decidedCount()));
  for (const [kind, title] of [["unsaved", "Unsaved"], ["conflicts", "Conflicts"]]) {
    addKind(kind, title, () => [...decisions[kind]], () => count(decisions[kind].size));
  }

  // A group stays whole and on one page, unless it is larger than a page.
  function paginate(chosen) {
    listed = [];
    pages = [{ items: [], start: 0, end: 0 }];
    for (const copies of new Set(chosen.map((sample) => sample.copies))) {
      for (let n = 0; n < copies.length; n += PAGE) {
        const item = copies.slice(n, n + PAGE);
        const full = listed.length + item.length > pages.at(-1).start + PAGE;
        if (full) pages.push({ items: [], start: listed.length });
        pages.at(-1).items.push(item);
        pages.at(-1).end = listed.push(...item);
      }
    }
  }

  function setText(node, text) {
    if (node.textContent !== text) node.textContent = text;
  }

  function updateControls() {
    const { unsaved, conflicts } = decisions;
    const decided = decisions.decidedCount();
    const warnings = [];
    if (conflicts.size) warnings.push(plural(conflicts.size, "conflict"));
    if (unsaved.size) warnings.push(`${count(unsaved.size)} unsaved`);
    const saved = decided && !unsaved.size ? ", all saved" : "";
    const marked = warnings.flatMap((warning) => [", ", element("b", warning)]);
    $("status").replaceChildren(`${count(decided)} decided${saved}`, ...marked);
    document.title = unsaved.size ? `Unsaved: ${TITLE}` : TITLE;
    kinds.forEach(({ title, size, option }) => setText(option, `${title} (${size()})`));
    setText($("class"), label || "all classes");
    $("undo").disabled = !decisions.canUndo();
    $("save").disabled = !decided && !conflicts.size && !unsaved.size;
    $("save").classList.toggle("needed", unsaved.size > 0);

    const first = Math.min(page.start + 1, page.end);
    setText($("place"), `${count(first)} to ${count(page.end)} of ${count(listed.length)}`);
    $("previous").disabled = page === pages[0];
    $("next").disabled = page === pages.at(-1);
    for (const [id, some, where] of [
      ["accept-page", onPage(), "on this page"],
      ["accept-all", listed, "on all pages"],
    ]) {
      const left = some.filter(decisions.isOpen).length;
      setText($(id), `Accept ${count(left)} ${where}`);
      $(id).disabled = !left;
    }
    $("accept-all").hidden = pages.length < 2;
  }

  const onPage = () => listed.slice(page.start, page.end);

  // Makes the sample at this place the current one, without scrolling.
  function select(to = cursor) {
    cursor = Math.max(0, Math.min(to, listed.length - 1));
    const holder = pages.findLast(({ start }) => start <= cursor);
    if (holder !== page) cards.draw((page = holder).items);
    cards.update(listed[cursor]);
    updateControls();
    const undecided = $("undecided").checked;
    journal.rememberPlace({ kind: $("kind").value, label, undecided, cursor: undecided ? 0 : cursor });
  }

  function go(to) {
    select(to);
    const node = cards.nodes.get(listed[cursor]);
    node?.focus({ preventScroll: true });
    node?.scrollIntoView({ block: "nearest" });
  }

  // Changes any of the filters, and goes to the start of what they leave.
  function show(place = {}) {
    if (kinds.has(place.kind)) $("kind").value = place.kind;
    $("undecided").checked = place.undecided ?? $("undecided").checked;
    label = place.label ?? label;
    let chosen = kinds.get($("kind").value).list();
    if (label) chosen = chosen.filter(({ given, suggested }) => [given, suggested].includes(label));
    if ($("undecided").checked) chosen = chosen.filter((sample) => !decisions.isDecided(sample));
    paginate(chosen);
    go(place.cursor ?? 0);
  }

  return {
    show, select, go, onPage,
    all: () => listed,
    current: () => listed[cursor],
    placeOf: (sample) => listed.indexOf(sample),
    step: (by) => go(cursor + by),
    turn: (by) => go(pages[pages.indexOf(page) + by]?.start ?? cursor),

    stepRow(direction) {
      const next = listed.length && cards.beside(listed[cursor], direction);
      go(next ? listed.indexOf(next) : direction > 0 ? page.end : page.start - 1);
    },

    nextKind(by) {
      const names = [...kinds.keys()];
      show({ kind: names.at((names.indexOf($("kind").value) + by) % names.length) });
    },
  };
})();
