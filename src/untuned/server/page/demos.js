// A demo as a row that opens, and the dialogs that change the pool.

import { call } from "./api.js";
import { $, button, el, openDialog, toast } from "./dom.js";
import { server } from "./settings.js";

/** Fires "change" after this page changes the pool. `detail` is `{id, demo}`; no demo if removed. */
export const poolEvents = new EventTarget();

const address = (id) => `api/demos/${encodeURIComponent(id)}`;

function announce(message, id, demo) {
  toast(message);
  poolEvents.dispatchEvent(new CustomEvent("change", { detail: { id, demo } }));
}

/** Edit a demo, or add one if it has no id. Resolves to the saved demo, unless cancelled. */
export async function editDemo(demo, title) {
  const fields = $("#demo-dialog form").elements;
  $("#demo-title").textContent = title;
  fields.question.value = demo.question ?? "";
  fields.answer.value = demo.answer ?? "";
  fields.pinned.checked = demo.pinned ?? false;
  fields.answer.autofocus = Boolean(demo.question);
  let saved;
  await openDialog($("#demo-dialog"), async ({ question, answer, pinned }) => {
    const body = { question: question.value, answer: answer.value, pinned: pinned.checked };
    saved = await (demo.id ? call("PATCH", address(demo.id), body) : call("POST", "api/demos", body));
    announce("Demo saved.", saved.id, saved);
  });
  return saved;
}

/** Edit the demo as the pool has it now, which may be newer than what a prompt held. */
async function editCurrent(id) {
  try {
    await editDemo(await call("GET", address(id)), "Edit demo");
  } catch (failure) {
    toast(failure.message);
  }
}

function removeDemo(demo) {
  $("#remove-dialog blockquote").textContent = demo.question;
  openDialog($("#remove-dialog"), async () => {
    await call("DELETE", address(demo.id));
    announce("Demo removed.", demo.id);
  });
}

function score(value) {
  const badge = el("span", { className: "score", title: "Similarity to the question" });
  badge.textContent = value.toFixed(2);
  badge.style.setProperty("--fill", `${Math.max(0, Math.min(1, value)) * 100}%`);
  return badge;
}

export function demoRow(demo, note) {
  const summary = el(
    "summary",
    {},
    demo.score !== null && score(demo.score),
    el("span", { className: "question", dir: "auto" }, demo.question),
    demo.pinned && el("span", { className: "tag" }, "pinned"),
  );
  const about = [note, demo.pool, demo.id].filter(Boolean).join(" · ");
  const footer = el(
    "div",
    { className: "row" },
    el("span", { className: "hint", title: demo.source }, about),
    !server.read_only && [
      button("Edit", () => editCurrent(demo.id), "small push"),
      button("Remove", () => removeDemo(demo), "small"),
    ],
  );
  // The answer is shown as the model saw it, not as Markdown.
  const answer = el("p", { className: "text", dir: "auto" }, demo.answer);
  const row = el("li", { className: "demo" }, el("details", {}, summary, answer, footer));
  row.dataset.id = demo.id;
  return row;
}
