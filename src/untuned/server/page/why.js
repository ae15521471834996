// The panel beside an answer: the demos that shaped it, and the exact prompt.

import { demoRow } from "./demos.js";
import { $, button, copy, count, el, openDialog } from "./dom.js";

const SHOWN = 5;

function showPrompt(prompt) {
  const dialog = $("#prompt-dialog");
  const text = $("pre", dialog);
  text.textContent = prompt;
  $("[name=copy]", dialog).onclick = (event) => copy(prompt, event.target);
  openDialog(dialog);
  text.scrollTop = text.scrollHeight;
}

export function whyPanel(demos, { method, prompt }) {
  const row = (demo) => demoRow(demo, `${demos.indexOf(demo) + 1} of ${demos.length} in the prompt`);
  const list = (some) => el("ul", { className: "demos" }, some.map(row));
  const folded = (some, noun, open = false) =>
    some.length > 0 &&
    el("details", { className: "more", open }, el("summary", {}, count(some.length, noun)), list(some));

  const matched = demos.filter((demo) => demo.score !== null).sort((a, b) => b.score - a.score);
  const others = demos.filter((demo) => demo.score === null);
  const otherKind = method === "random" ? "random demo" : "fixed demo";
  return [
    el(
      "header",
      { className: "row" },
      el("h3", {}, "Why this answer"),
      button("Exact prompt", () => showPrompt(prompt), "quiet push"),
    ),
    !demos.length && el("p", { className: "hint" }, "The prompt held no demos."),
    matched.length > 0 && list(matched.slice(0, SHOWN)),
    folded(matched.slice(SHOWN), "more matched demo"),
    folded(others, otherKind, !matched.length && others.length <= SHOWN),
  ].filter(Boolean);
}

/** Mark a demo that has changed since the prompt was built. Its text stays as the model saw it. */
export function markChanged(panel, { id, demo }) {
  for (const row of panel.querySelectorAll(".demo")) {
    if (row.dataset.id !== id) continue;
    $(".changed", row)?.remove();
    $("summary", row).append(el("span", { className: "tag changed" }, demo ? "edited" : "removed"));
    for (const action of row.querySelectorAll("button")) action.disabled = !demo;
  }
}
