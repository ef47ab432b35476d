"use strict";
// Decisions as a CSV file, which `clean` applies and another browser loads.
const files = (() => {
  const formula = new RegExp(`^(?:${data.formula})`); // text that a spreadsheet would run
  const quoted = (text) => `"${formula.test(text) ? "'" : ""}${text.replaceAll('"', '""')}"`;
  const unguarded = (text) => (text[0] === "'" && formula.test(text) ? text.slice(1) : text);

  // A conflict is saved as two rows, so that neither decision is lost.
  function save() {
    const header = ["id", "given_label", "action", "new_label", "fingerprint", "position"];
    const rows = decisions.samples().flatMap((sample) =>
      decisions.labels(sample).map((label) => {
        const { id, given, fingerprint, position } = sample;
        const action = actionOf(given, label);
        return [id, given, action, action === "relabel" ? label : "", fingerprint, `${position}`];
      }),
    );
    const width = header.length - (data.repeats ? 0 : 1);
    const lines = [header, ...rows].map((row) => `${row.slice(0, width).map(quoted)}\r\n`);
    // The mark tells a spreadsheet that this is UTF-8.
    const href = URL.createObjectURL(new Blob(["\ufeff", ...lines], { type: "text/csv" }));
    Object.assign(document.createElement("a"), { href, download: data.file }).click();
    decisions.markSaved();
  }

  // Returns each row as an object. A spreadsheet may have saved semicolons or tabs.
  function parse(text) {
    const separator = /[,;\t]/.exec(text)?.[0] ?? ",";
    const plain = `[^${separator}\\r\\n]*`;
    const cell = new RegExp(`(?:"((?:[^"]|"")*)"|(${plain}))(${separator}|\\r\\n?|\\n|$)`, "gy");
    const rows = [[]];
    for (const [, inQuotes, bare, end] of text.matchAll(cell)) {
      rows.at(-1).push(unguarded((inQuotes?.replaceAll('""', '"') ?? bare).trim()));
      if (end !== separator) rows.push([]);
    }
    const [header = [], ...body] = rows.filter((row) => row.some(Boolean));
    if (!["id", "given_label", "action"].every((name) => header.includes(name))) {
      throw Error("it needs the columns id, given_label and action");
    }
    return body.map((row) => Object.fromEntries(header.map((name, n) => [name, row[n] ?? ""])));
  }

  function recordsIn(text) {
    if (text.includes("\ufffd")) throw Error('it is not UTF-8, so save it as "CSV UTF-8"');
    // A spreadsheet saves the class 007 as 7.
    const known = new Map(classes.filter(Number).map((name) => [`${Number(name)}`, name]));
    for (const name of classes) known.set(name, name);
    const rows = parse(text).filter((row) => row.action);
    return rows.map(({ id, given_label, action, new_label, fingerprint = "", position = "" }) => {
      const given = known.get(given_label) ?? given_label;
      const label = { keep: given, drop: DROP, relabel: known.get(new_label) }[action.toLowerCase()];
      const record = { fingerprint, id, given, position, label };
      if (label === undefined) throw Error(`"${action} ${new_label}" for ${id} fits no class or action`);
      if (identity.isDamaged(record)) throw Error(`the fingerprint of ${id} is damaged`);
      if (identity.hasMoved(record)) throw Error(`row ${id} had another label, so the rows have moved`);
      return record;
    });
  }

  // Merges a file's decisions with those here, and returns a sentence that says how it went.
  async function load(file) {
    let records;
    try {
      records = recordsIn(await file.text());
    } catch (error) {
      return `${file.name} was not loaded: ${error.message}.`;
    }
    const pairs = records.map((record) => [identity.sampleOf(record, true), record.label]);
    const read = pairs.filter(([sample]) => sample);
    decisions.merge(file.name, read);
    const others = records.length - read.length;
    const rest = others ? ` Left out, as their samples are not in this data: ${count(others)}.` : "";
    return `Loaded ${plural(read.length, "decision")} from ${file.name}.${rest}`;
  }

  return { save, load };
})();
