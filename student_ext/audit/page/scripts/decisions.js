"use strict";
// What has been decided, what of it is saved, and how it is undone.
// A step removes records from one of two lists, and adds others: "made" holds the decisions, and
// "saved" those that were last written to a file. Records with different labels are a conflict.
const decisions = (() => {
  const lists = { made: new Map(), saved: new Map() }; // from a sample to its records
  const unsaved = new Set();
  const conflicts = new Set();
  const history = []; // the steps that can be undone

  const records = (sample, list = "made") => lists[list].get(sample) ?? [];
  const labels = (sample, list) => [...new Set(records(sample, list).map(({ label }) => label))];
  const same = (a, b) => ["fingerprint", "id", "given", "label"].every((key) => a[key] === b[key]);
  const sameLabels = (a, b) => a.length === b.length && a.every((label) => b.includes(label));
  const isDecided = (sample) => labels(sample).length === 1;
  const isOpen = (sample) => !lists.made.has(sample);
  const isKept = (sample) => isDecided(sample) && labels(sample)[0] !== DROP;

  function recordOf({ fingerprint, id, given, position }, label, file = "") {
    return { fingerprint, id, given, position, label, file };
  }

  function update(sample, list, next) {
    if (next.length) lists[list].set(sample, next);
    else lists[list].delete(sample);
    const made = labels(sample);
    unsaved[sameLabels(made, labels(sample, "saved")) ? "delete" : "add"](sample);
    conflicts[made.length > 1 ? "add" : "delete"](sample);
  }

  // Applies the part of a step that is about this data, and returns its samples.
  function take(step) {
    const { list, add, remove } = step;
    const here = step.scope === data.scope;
    if (!here && !add.some(identity.isOurs) && !remove.some(identity.isOurs)) return [];
    const touched = [];
    const each = (changed, change) => {
      for (const record of changed) {
        const sample = identity.sampleOf(record, here || !data.numbered);
        if (!sample) continue;
        update(sample, list, change(records(sample, list), record));
        touched.push(sample);
      }
    };
    each(remove, (held, record) => held.filter((other) => !same(other, record)));
    each(add, (held, record) => [...held, record]);
    if (step.undoes) {
      const index = history.findLastIndex(({ id }) => id === step.undoes);
      if (index >= 0) history.splice(index, 1);
    } else if (list === "made") history.push(step);
    return touched;
  }

  function commit(list, remove, add, undoes) {
    if (!remove.length && !add.length) return [];
    const step = { id: `${Date.now()} ${Math.random()}`, scope: data.scope, list, remove, add, undoes };
    journal.append(step);
    return take(step);
  }

  function markSaved() {
    const all = (list) => [...unsaved].flatMap((sample) => records(sample, list));
    commit("saved", all("saved"), all("made"));
  }

  return {
    unsaved, conflicts, take, records, labels, isDecided, isOpen, isKept, markSaved,
    samples: () => [...lists.made.keys()],
    decidedCount: () => lists.made.size - conflicts.size,
    canUndo: () => history.length > 0,

    // Each change is a sample and its new label. An undefined label clears the decision.
    set(changes) {
      const wanted = (label) => (label === undefined ? [] : [label]);
      const real = changes.filter(([sample, label]) => !sameLabels(labels(sample), wanted(label)));
      const add = real.flatMap(([sample, label]) => wanted(label).map((l) => recordOf(sample, l)));
      commit("made", real.flatMap(([sample]) => records(sample)), add);
    },

    // Adds the decisions that were read from a file, as [sample, label], to those here.
    merge(file, read) {
      const fresh = read.filter(([sample, label]) => !labels(sample).includes(label));
      commit("made", [], fresh.map(([sample, label]) => recordOf(sample, label, file)));
      const inFile = Map.groupBy(read, ([sample]) => sample);
      const holds = (sample) => inFile.get(sample)?.length >= labels(sample).length;
      if ([...lists.made.keys()].every(holds)) markSaved();
    },

    // Returns the samples that the last step had changed.
    undo() {
      const step = history.at(-1);
      return step ? commit("made", step.add, step.remove, step.id) : [];
    },

    // Returns the advised label of each of these samples. A group of duplicates is left with one
    // copy: one that has been kept, or else the best that is still open.
    advice(some) {
      const keepers = new Map();
      const keeper = (copies) =>
        copies.find(isKept) ?? copies.find((copy) => isOpen(copy) && copy.advice !== DROP);
      return some.map((sample) => {
        const { copies } = sample;
        if (!keepers.has(copies)) keepers.set(copies, keeper(copies));
        const spare = ![undefined, sample].includes(keepers.get(copies));
        return spare ? DROP : sample.advice;
      });
    },
  };
})();
