"use strict";
// What the keys and the buttons do, and the start of the page.
(async () => {
  const asKept = (sample) => (decisions.isKept(sample) ? decisions.labels(sample)[0] : sample.given);

  // Runs one of a card's commands. After a key, the next card becomes the current one.
  function decide(command, sample, byKey) {
    const { copies } = sample;
    const apply = (changes, last = sample) => {
      decisions.set(changes);
      if (!decisions.conflicts.size) $("notice").textContent = "";
      if (byKey && command !== "clear") view.go(view.placeOf(last) + 1);
      else view.select();
    };
    const take = (label) => apply([[sample, label]]);
    const takeGroup = (label) => apply(copies.map((copy) => [copy, label(copy)]), copies.at(-1));
    const commands = {
      keep: () => take(sample.given),
      drop: () => take(DROP),
      relabel: () => (sample.suggested ? take(sample.suggested) : chooseClass(take)),
      choose: () => chooseClass(take),
      accept: () => take(decisions.advice([sample])[0]),
      clear: () => take(undefined),
      only: () => takeGroup((copy) => (copy === sample ? asKept(copy) : DROP)),
      group: () => takeGroup(asKept),
      expand() {
        cards.expand(sample);
        view.step(0);
      },
    };
    const rivals = decisions.labels(sample);
    if (command in commands) commands[command]();
    else if (rivals.length > 1 && command <= rivals.length) take(rivals[command - 1]);
  }

  function accept(some) {
    const open = some.filter(decisions.isOpen);
    decisions.set(decisions.advice(open).map((label, n) => [open[n], label]));
    view.select();
  }

  function undo() {
    const changed = decisions.undo();
    const place = view.placeOf(changed[0]);
    $("notice").textContent = place < 0 && changed.length ? `Undone: ${changed[0].id}` : "";
    if (place < 0) view.select();
    else view.go(place);
  }

  function save() {
    if ($("save").disabled) return;
    files.save();
    const unsettled = decisions.conflicts.size ? " Settle the conflicts, or clean refuses it." : "";
    $("notice").textContent = `Saved ${data.file} among the browser's downloads.${unsettled}`;
    $("apply").open = true;
    view.select();
  }

  async function load() {
    const lines = [];
    for (const file of [...$("file").files]) lines.push(await files.load(file));
    $("file").value = "";
    if (decisions.conflicts.size) {
      lines.push("The decisions below conflict. Choose one of each, by its button or its number.");
      view.show({ kind: "conflicts", label: "" });
    } else view.step(0);
    $("notice").textContent = lines.join("\n");
  }

  const CARD_KEYS = {
    k: "keep", r: "relabel", c: "choose", d: "drop", a: "accept",
    x: "clear", o: "only", g: "group", e: "expand",
  };
  const BUTTONS = {
    class: () => chooseClass((label) => view.show({ label }), "all classes"),
    undo,
    save,
    load: () => $("file").click(),
    previous: () => view.turn(-1),
    next: () => view.turn(1),
    "accept-page": () => accept(view.onPage()),
    "accept-all": () => accept(view.all()),
  };
  const PAGE_KEYS = {
    f: BUTTONS.class,
    u: undo,
    s: save,
    l: BUTTONS.load,
    p: BUTTONS["accept-page"],
    v: ({ shiftKey }) => view.nextKind(shiftKey ? -1 : 1),
    h: () => view.show({ undecided: !$("undecided").checked }),
  };
  const MOVES = {
    ArrowLeft: () => view.step(-1),
    ArrowRight: () => view.step(1),
    ArrowUp: () => view.stepRow(-1),
    ArrowDown: () => view.stepRow(1),
    PageUp: BUTTONS.previous,
    PageDown: BUTTONS.next,
  };

  function commandFor(event) {
    // On a keyboard without Latin letters, a key counts by its place.
    const typed = /^[ -~]+$/.test(event.key) ? event.key : event.code.replace("Key", "");
    const key = typed.toLowerCase();
    if (event.altKey) return undefined;
    if (event.ctrlKey || event.metaKey) return event.shiftKey ? undefined : { z: undo, s: save }[key];
    // A menu, a table and a long text scroll with these keys.
    const scrolls = event.target.matches("select, .scroll, .expanded:has(.text)");
    if (event.key in MOVES) return scrolls && !/Left|Right/.test(event.key) ? undefined : MOVES[event.key];
    const command = CARD_KEYS[key] ?? Number(key);
    if (command && view.current()) return () => decide(command, view.current(), true);
    return PAGE_KEYS[key];
  }

  view.show(await journal.open(decisions.take, () => view.select()));
  scrollTo(0, view.current() === view.all()[0] ? 0 : scrollY);

  addEventListener("keydown", (event) => {
    const command = !$("chooser").open && commandFor(event);
    if (!command) return;
    event.preventDefault();
    command(event);
  });
  // The second half of a double click does nothing, whatever has come to lie under it.
  $("cards").onclick = ({ target, detail }) => {
    const command = target.closest("button")?.dataset.command;
    if (command && detail < 2) decide(command, target.closest("article, section").sample, false);
  };
  $("cards").addEventListener("focusin", ({ target }) => {
    const { sample } = target.closest("article, section");
    if (sample !== view.current()) view.select(view.placeOf(sample));
  });
  for (const [id, command] of Object.entries(BUTTONS)) $(id).onclick = () => command();
  for (const id of ["kind", "undecided"]) $(id).onchange = () => view.show();
  $("file").onchange = load;
  addEventListener("beforeunload", (event) => decisions.unsaved.size && event.preventDefault());
})();
