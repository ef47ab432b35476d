"use strict";
// Which sample a record of a decision is about. `clean` follows the same rules, in matching.py.
// A record has the fingerprint, id, given label and position that its sample had, and a new label.
const identity = (() => {
  const pattern = new RegExp(`^${data.fingerprint}$`);
  const sorted = atob(data.hashes); // eight bytes for each sample in the data, shown or not
  const hidden = new Map();

  // A fingerprint of another kind, such as that of a picture's embedding, says nothing here.
  function parse({ fingerprint }) {
    const [, letter, hash, copy, copies] = pattern.exec(fingerprint) ?? [];
    if (letter !== data.letter) return undefined;
    return { hash, shared: Boolean(copy), copy: Number(copy ?? 1), copies: Number(copies ?? 1) };
  }

  function inData(hash) {
    const bytes = String.fromCharCode(...hash.match(/../g).map((byte) => parseInt(byte, 16)));
    let [low, high] = [0, sorted.length / 8];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (sorted.slice(8 * middle, 8 * middle + 8) < bytes) low = middle + 1;
      else high = middle;
    }
    return sorted.startsWith(bytes, 8 * low);
  }

  const idKey = ({ id, position }) => (data.repeats ? `${position} ${id}` : id);
  const copyKey = ({ id, given }, { hash, copy }) =>
    JSON.stringify([hash, copy, given, data.numbered ? "" : id]);
  const byId = new Map(samples.map((sample) => [idKey(sample), sample]));
  const byCopy = new Map();
  const unshared = new Map();
  for (const sample of data.letter ? samples : []) {
    const print = parse(sample);
    byCopy.set(copyKey(sample, print), sample);
    if (!print.shared) unshared.set(print.hash, sample);
  }

  function byContent(record, print) {
    const same = byCopy.get(copyKey(record, print));
    // If a copy has gone since, this one may be the last.
    if (same && parse(same).copies >= print.copies) return same;
    // Content that only one sample has is enough: it may be renamed, or relabelled as decided.
    const only = print.shared ? undefined : unshared.get(print.hash);
    return only && [record.given, record.label].includes(only.given) ? only : undefined;
  }

  // A sample that this audit does not show gets a card from its record, so that it is saved too.
  function standIn({ fingerprint, id, given, position }, name) {
    const key = JSON.stringify([fingerprint, name, given]);
    if (!hidden.has(key)) {
      const sample = { fingerprint, id, given, position, suggested: "", advice: given, tags: [] };
      hidden.set(key, Object.assign(sample, { hidden: true, group: -1, copies: [sample] }));
      samples.push(sample);
    }
    return hidden.get(key);
  }

  return {
    isDamaged: (record) => record.fingerprint !== "" && !pattern.test(record.fingerprint),

    // Says whether the record's fingerprint is that of a sample in this data.
    isOurs(record) {
      const print = parse(record);
      return Boolean(print) && inData(print.hash);
    },

    // Says whether a record that has only a row number shows that the rows have moved.
    hasMoved(record) {
      const sample = data.numbered && !parse(record) && byId.get(idKey(record));
      return Boolean(sample) && sample.given !== record.given;
    },

    // Returns the record's sample, if it is in this data. Without a fingerprint, only `trustIds`
    // lets the id decide.
    sampleOf(record, trustIds) {
      const print = parse(record);
      if (print) {
        if (!inData(print.hash)) return undefined;
        return byContent(record, print) ?? standIn(record, data.numbered ? "" : record.id);
      }
      if (!trustIds) return undefined;
      const named = byId.get(idKey(record));
      return named?.given === record.given ? named : standIn(record, idKey(record));
    },
  };
})();
