"use strict";
// The dialog in which a class is found by any words of its name.
const chooseClass = (() => {
  const MATCHES = 100;
  const folded = (text) => text.normalize("NFKD").replace(/[\u0300-\u036f]/g, "").toLowerCase();
  let plainNames;
  let at = 0;

  // The exact name comes first, then names that start alike, then those with words that do.
  function matching(typed) {
    plainNames ??= classes.map(folded);
    const plain = folded(typed);
    const words = plain.split(/\s+/);
    const ranks = [[], [], [], []];
    plainNames.forEach((name, n) => {
      if (!words.every((word) => name.includes(word))) return;
      const startsWord = (word) => name.split(/[\s_,./|(-]/).some((part) => part.startsWith(word));
      const rank = classes[n] === typed ? 0 : name.startsWith(plain) ? 1 : words.every(startsWord) ? 2 : 3;
      ranks[rank].push(classes[n]);
    });
    return ranks.flat().slice(0, MATCHES);
  }

  function highlight(to) {
    const buttons = [...$("matches").children];
    at = Math.max(0, Math.min(to, buttons.length - 1));
    buttons.forEach((button, n) => button.classList.toggle("current", n === at));
    buttons[at]?.scrollIntoView({ block: "nearest" });
  }

  $("search").onkeydown = (event) => {
    if (event.isComposing || !["Enter", "ArrowDown", "ArrowUp"].includes(event.key)) return;
    event.preventDefault();
    if (event.key === "Enter") $("matches").children[at]?.click();
    else highlight(at + (event.key === "ArrowDown" ? 1 : -1));
  };
  // The backdrop closes it, though not under the second half of the double click that opened it.
  $("chooser").onclick = ({ target, detail }) => {
    if (target === $("chooser") && detail === 1) $("chooser").close();
  };

  // Calls `take` with the chosen class. `none` names a further choice, which gives "".
  return (take, none) => {
    const button = (name, text = name) =>
      Object.assign(element("button", text), {
        onclick({ detail }) {
          if (detail > 1) return;
          $("chooser").close();
          take(name);
        },
      });
    $("search").oninput = () => {
      const typed = $("search").value.trim();
      const first = none && !typed ? [button("", none)] : [];
      $("matches").replaceChildren(...first, ...matching(typed).map((name) => button(name)));
      highlight(0);
    };
    $("search").value = "";
    $("search").oninput();
    $("chooser").showModal();
  };
})();
