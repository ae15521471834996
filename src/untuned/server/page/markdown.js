// Shows Markdown. The server parses it to a tree, and only the elements listed here are built.

import { call } from "./api.js";
import { button, copy, el } from "./dom.js";

const TAGS = new Set(
  "a blockquote br code em h1 h2 h3 h4 h5 h6 hr li ol p s strong table tbody td th thead tr ul".split(" "),
);
const PAUSE_MS = 100;

function build(node) {
  if (typeof node === "string") return node;
  if (node.tag === "pre") return codeBlock(node.children[0], node.language);
  const element = el(TAGS.has(node.tag) ? node.tag : "span", {}, node.children.map(build));
  if (node.start !== undefined) element.start = node.start;
  if (/^(https?:\/\/|mailto:)/i.test(node.href ?? "")) {
    const { href } = node;
    Object.assign(element, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
  }
  return element;
}

function codeBlock(code, language) {
  const copyButton = button("Copy", () => copy(code, copyButton));
  const caption = el("figcaption", {}, el("span", {}, language || "text"), copyButton);
  return el("figure", { dir: "ltr" }, caption, el("pre", { tabIndex: 0 }, el("code", {}, code)));
}

/** An element that follows a growing text, with one request to the server at a time. */
export class Markdown {
  element = el("div", { className: "markdown", dir: "auto" });
  #wanted = "";
  #shown = "";
  #working = false;

  async show(text) {
    this.#wanted = text;
    if (!text) this.element.replaceChildren();
    if (this.#working) return;
    this.#working = true;
    while (this.#shown !== this.#wanted) {
      const next = (this.#shown = this.#wanted);
      const nodes = await call("POST", "api/markdown", { text: next }).then(
        (tree) => tree.map(build),
        () => [el("p", {}, next)],
      );
      if (this.#wanted) this.#replace(nodes);
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MS));
    }
    this.#working = false;
  }

  // Blocks that have not changed stay, so that a selection in them survives.
  #replace(nodes) {
    const old = [...this.element.childNodes];
    let same = 0;
    while (same < nodes.length && old[same]?.isEqualNode(nodes[same])) same++;
    for (const node of old.slice(same)) node.remove();
    this.element.append(...nodes.slice(same));
  }
}
