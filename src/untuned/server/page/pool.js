// Browsing and searching the pool.

import { call } from "./api.js";
import { demoRow, editDemo, poolEvents } from "./demos.js";
import { $, count } from "./dom.js";
import { server } from "./settings.js";

const PAGE = 20;
let offset = 0;
let latest = 0;

export async function showPool() {
  const q = $("#search").value.trim();
  const request = ++latest;
  const query = new URLSearchParams({ q, offset, limit: PAGE });
  const { demos, total, error } = await call("GET", `api/demos?${query}`).catch((error) => ({ error }));
  if (request !== latest) return;
  if (error) return $("#pool-count").replaceChildren(error.message);
  if (offset && !demos.length) return turnTo(offset - PAGE);

  const list = $("#pool-demos");
  const open = [...list.querySelectorAll("li:has([open])")].map((row) => row.dataset.id);
  const hadFocus = list.contains(document.activeElement);
  list.replaceChildren(...demos.map((demo) => demoRow(demo)));
  for (const row of list.children) $("details", row).open = open.includes(row.dataset.id);
  if (hadFocus) ($("[open] summary", list) ?? $("#search")).focus();

  const range = q ? `The closest ${demos.length}` : `${offset + 1} to ${offset + demos.length}`;
  const none = total ? "No demo matches." : "The pool is empty.";
  $("#pool-count").textContent = demos.length ? `${range} of ${count(total, "demo")}` : none;
  $("#pager").hidden = Boolean(q) || total <= PAGE;
  $("#previous-page").disabled = !offset;
  $("#next-page").disabled = offset + PAGE >= total;
}

function turnTo(start) {
  offset = Math.max(0, start);
  $("#pool-view .scroll").scrollTop = 0;
  return showPool();
}

export function startPool() {
  let typing;
  $("#search").oninput = () => {
    clearTimeout(typing);
    typing = setTimeout(() => turnTo(0), 200);
  };
  $("#previous-page").onclick = () => turnTo(offset - PAGE);
  $("#next-page").onclick = () => turnTo(offset + PAGE);
  $("#add-demo").hidden = server.read_only;
  $("#add-demo").onclick = () => editDemo({}, "Add a demo");
  poolEvents.addEventListener("change", () => $("#pool-view").hidden || showPool());
}
