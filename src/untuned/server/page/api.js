// Talks to the server. Addresses are relative, so the page works under a proxy's prefix.

import { $, openDialog, stored } from "./dom.js";

const savedKey = stored("sessionStorage", "key");
let key = savedKey.get();
let asking = null;

const authorization = (key) => (key ? { Authorization: `Bearer ${key}` } : {});

function askForKey() {
  asking ??= openDialog($("#key-dialog"), async (fields) => {
    const typed = fields.key.value.trim();
    const response = await fetch("v1/models", { headers: authorization(typed) });
    if (response.status === 401) throw new Error("That is not this server's key.");
    savedKey.set((key = typed));
    fields.key.value = "";
  }).finally(() => (asking = null));
  return asking;
}

async function send(method, path, body, signal) {
  const headers = { "Content-Type": "application/json", ...authorization(key) };
  const response = await fetch(path, { method, headers, signal, body: JSON.stringify(body) }).catch(
    () => {
      throw new Error("The server cannot be reached. Check that `untuned serve` is running.");
    },
  );
  if (response.status === 401 && (await askForKey())) return send(method, path, body, signal);
  if (response.ok) return response;
  const failure = await response.json().catch(() => null);
  throw new Error(failure?.error?.message ?? `The server answered with ${response.status}.`);
}

export const call = async (...request) => (await send(...request)).json();

/** Yield the chunks of a streamed answer. Throws unless the stream reaches its proper end. */
export async function* chunks(request, signal) {
  const options = { stream: true, stream_options: { include_usage: true }, include_prompt: true };
  const response = await send("POST", "v1/chat/completions", { ...request, ...options }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Error("The connection was lost before the answer ended.");
    const events = (unread + value).split("\n\n");
    unread = events.pop();
    for (const event of events.filter((event) => event.startsWith("data: "))) {
      if (event === "data: [DONE]") return;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}
