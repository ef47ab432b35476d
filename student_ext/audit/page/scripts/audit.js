"use strict";
// The audit's data, and the few helpers that every other script uses.
// Users' names and texts reach the page only as textContent.
const $ = (id) => document.getElementById(id);
const count = (n) => n.toLocaleString("en");
const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
const element = (tag, textContent, className = "") =>
  Object.assign(document.createElement(tag), { textContent, className });

const data = JSON.parse($("data").textContent);
$("data").remove(); // its text may take a hundred megabytes
const { samples, classes } = data;

// A label is a class's name, "" for none, or DROP.
const DROP = null;
const actionOf = (given, label) => (label === DROP ? "drop" : label === given ? "keep" : "relabel");

// Each sample knows its group of duplicates, which lists the best copy first.
const groups = Map.groupBy(samples, (sample) => sample.group);
for (const sample of samples) {
  sample.given = classes[sample.given] ?? "";
  sample.suggested = classes[sample.suggested] ?? "";
  sample.advice = { keep: sample.given, relabel: sample.suggested, drop: DROP }[sample.advice];
  sample.copies = sample.group < 0 ? [sample] : groups.get(sample.group);
}
