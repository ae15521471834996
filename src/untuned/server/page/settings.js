// The server's defaults, and the user's choices on top of them.

import { call } from "./api.js";
import { $, el, openDialog, stored } from "./dom.js";

export const METHODS = {
  fast: "Fixed demos, then the best matches",
  paper: "As many matches as fit",
  static: "Fixed demos only",
  random: "Demos drawn at random",
  "zero-shot": "No demos",
  "chat-template": "The model's own chat format",
};

export const server = {};
const saved = stored("localStorage", "settings");
let chosen = saved.get() ?? {};

const applyTheme = () => (document.documentElement.dataset.theme = chosen.theme ?? "");

export async function loadSettings() {
  applyTheme();
  Object.assign(server, await call("GET", "api/settings"));
  $("#model").textContent = server.model;
  $("#open-settings").onclick = editSettings;
}

function editSettings() {
  const names = ["system", "temperature", "max_tokens", "theme"];
  const fields = $("#settings-dialog form").elements;
  for (const name of names) {
    Object.assign(fields[name], { value: chosen[name] ?? "" });
    if (name in server) fields[name].placeholder = server[name] ?? "The method's own";
  }
  openDialog($("#settings-dialog"), () => {
    chosen = Object.fromEntries(names.map((name) => [name, fields[name].value.trim()]));
    saved.set(chosen);
    applyTheme();
  });
}

/** A chat request for these messages. What the user left empty is left to the server. */
export function chatRequest(messages) {
  const system = chosen.system ? [{ role: "system", content: chosen.system }] : [];
  const number = (name) => (chosen[name] ? Number(chosen[name]) : undefined);
  return {
    messages: [...system, ...messages],
    temperature: number("temperature"),
    max_tokens: number("max_tokens"),
  };
}

export const randomSeed = () => Math.floor(Math.random() * 1e6);
export const firstSeed = () => (Number.isSafeInteger(server.seed) ? server.seed : randomSeed());

export function listMethods(select, value) {
  select.replaceChildren(...server.methods.map((name) => el("option", {}, name)));
  select.value = value;
}
