"use strict";
// The cards of one page of samples, with a frame around each group of duplicates.
const cards = (() => {
  const SHORT = 400; // characters of a text that is not expanded
  const nodes = new Map(); // from a sample to its card
  const frames = new Map(); // from a group to its frame
  const clone = (id) => $(id).content.firstElementChild.cloneNode(true);
  const button = (node, command) => node.querySelector(`[data-command=${command}]`);

  function words(sample, label) {
    const action = actionOf(sample.given, label);
    return { keep: "Kept", drop: "Dropped", relabel: `Now ${label}` }[action];
  }

  function showText(node, { text, cut }) {
    const expanded = node.classList.contains("expanded");
    const short = text.slice(0, SHORT).split("\n", 8).join("\n");
    const whole = cut ? `${text}… (${plural(cut, "more character")} did not fit this report)` : text;
    const isLong = short.length < text.length;
    node.querySelector(".sample").textContent = isLong && !expanded ? `${short}…` : whole;
    button(node, "expand").textContent = expanded ? "Show less" : "Show all";
    button(node, "expand").hidden = !isLong;
  }

  const thumbnail = ({ picture, id }) =>
    Object.assign(new Image(), { src: `data:image/jpeg;base64,${picture}`, alt: id });

  // A copy in a test set makes the test's accuracy look better than it is.
  function showLeak(node, leak) {
    const title = node.querySelector("b");
    title.textContent = `${count(leak.count)} ${leak.count > 1 ? "copies" : "copy"} in a test set`;
    if (leak.picture) title.after(thumbnail(leak));
    const label = leak.given in classes && `labelled ${classes[leak.given]}`;
    const lines = [leak.id, label, leak.text?.slice(0, SHORT)];
    node.querySelector("small").textContent = lines.filter(Boolean).join("\n");
    node.hidden = false;
  }

  function card(sample) {
    const node = clone("card");
    const part = (name) => node.querySelector(`.${name}`);
    if (sample.picture) {
      part("sample").append(thumbnail(sample));
    } else if ("text" in sample) {
      part("sample").classList.add("text");
      showText(node, sample);
    } else if (sample.hidden || "picture" in sample) {
      part("sample").classList.add("missing");
      part("sample").textContent = sample.hidden ? "not flagged by this audit" : "no picture";
    }
    if (sample.leak) showLeak(part("leak"), sample.leak);
    part("tags").append(...sample.tags.map((tag) => element("span", tag)));
    part("size").textContent = sample.size ?? "";
    part("given").textContent = sample.given || "–";
    part("suggested").textContent = sample.suggested || "–";
    part("id").textContent = sample.id;
    button(node, "only").hidden = sample.copies.length < 2;
    nodes.set(sample, Object.assign(node, { sample }));
    return node;
  }

  function frame(members) {
    const { copies, group } = members[0];
    const node = clone("group");
    const size = data.groupSizes[group];
    const part = members.length < size ? `${count(members.length)} of ` : "";
    const labels = new Set(copies.map((copy) => copy.given).filter(Boolean));
    const conflict = labels.size > 1 ? " with different labels" : "";
    node.dataset.title = `${part}${count(size)} duplicates${conflict}`;
    node.style.setProperty("--members", members.length);
    node.append(...members.map(card));
    frames.set(copies, Object.assign(node, { sample: members[0] }));
    return node;
  }

  function rival(sample, label, n) {
    const { file } = decisions.records(sample).find((record) => record.label === label);
    const node = element("button", `${words(sample, label)} (${file || "here"})`);
    node.prepend(element("kbd", n + 1), " ");
    node.dataset.command = n + 1;
    return Object.assign(node, { tabIndex: -1 });
  }

  function mark(node, sample, advice) {
    const labels = decisions.labels(sample);
    const unsaved = decisions.unsaved.has(sample);
    const state = JSON.stringify([labels, advice, unsaved]);
    if (node.state === state) return; // this spares the browser a new layout
    node.state = state;
    const conflict = labels.length > 1;
    const action = conflict ? "conflict" : labels.map((l) => actionOf(sample.given, l)).join();
    node.dataset.action = action;
    const verdict = conflict ? "Conflict" : labels.map((label) => words(sample, label)).join();
    node.querySelector(".verdict").textContent = verdict;
    node.querySelector(".unsaved").hidden = !unsaved;
    const rivals = conflict ? labels.map((label, n) => rival(sample, label, n)) : [];
    node.querySelector(".rivals").replaceChildren(...rivals);
    button(node, "clear").hidden = !labels.length;
    for (const choice of node.querySelectorAll(".choices button")) {
      const { command } = choice.dataset;
      choice.setAttribute("aria-pressed", command === action);
      choice.classList.toggle("advised", !action && command === actionOf(sample.given, advice));
    }
  }

  return {
    nodes,

    // Each item lists one sample, or the members of a group.
    draw(items) {
      nodes.clear();
      frames.clear();
      const drawn = items.map((item) => (item[0].group < 0 ? card(item[0]) : frame(item)));
      $("cards").replaceChildren(...drawn);
    },

    update(current) {
      const shown = [...nodes.keys()];
      decisions.advice(shown).forEach((advice, n) => mark(nodes.get(shown[n]), shown[n], advice));
      nodes.forEach((node, sample) => node.classList.toggle("current", sample === current));
      frames.forEach((node, copies) => {
        const emptied = copies.every((copy) => decisions.isDecided(copy) && !decisions.isKept(copy));
        const title = node.dataset.title + (emptied ? ", all dropped" : "");
        node.classList.toggle("emptied", emptied);
        if (node.querySelector(".title").textContent !== title) {
          node.querySelector(".title").textContent = title;
        }
      });
    },

    expand(sample) {
      const node = nodes.get(sample);
      node.classList.toggle("expanded");
      if ("text" in sample) showText(node, sample);
    },

    // Returns the sample whose card is next above (-1) or below (1) this one's, on this page.
    beside(sample, direction) {
      const from = nodes.get(sample).getBoundingClientRect();
      let [nearest, least] = [undefined, Infinity];
      for (const [other, node] of nodes) {
        const to = node.getBoundingClientRect();
        const gap = direction > 0 ? to.top - from.bottom : from.top - to.bottom;
        const distance = gap + Math.abs(to.left - from.left) / 10;
        if (gap >= 0 && distance < least) [nearest, least] = [other, distance];
      }
      return nearest;
    },
  };
})();
