// Starts the views, and shows the one that the address names.

import { startChat } from "./chat.js";
import { startCompare } from "./compare.js";
import { $ } from "./dom.js";
import { showPool, startPool } from "./pool.js";
import { loadSettings } from "./settings.js";

function route() {
  const links = [...document.querySelectorAll("nav a")];
  const current = links.find((link) => link.hash === location.hash) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link === current ? "page" : null;
    $(`${link.hash}-view`).hidden = link !== current;
  }
  if (current.hash === "#pool") showPool();
  // On a phone, focus would raise the keyboard over half the page.
  if (matchMedia("(pointer: fine)").matches) $(`${current.hash}-view :is(textarea, input)`).focus();
}

try {
  await loadSettings();
  startChat();
  startCompare();
  startPool();
  addEventListener("hashchange", route);
  route();
} catch (failure) {
  const textContent = `${failure.message} Then reload this page.`;
  Object.assign($("#unreachable"), { textContent, hidden: false });
}
