// One question under two methods, with the same seed.

import { Answer } from "./answer.js";
import { AskingView, bubble } from "./asking.js";
import { $, el } from "./dom.js";
import { METHODS, firstSeed, listMethods, server } from "./settings.js";

export function startCompare() {
  const view = new AskingView($("#compare-view"), compare);
  const { first, second } = view.fields;

  function compare(question) {
    const seed = firstSeed();
    view.clear();
    const sides = [first.value, second.value].map((method) => {
      const answer = new Answer({ question, method, seed }, () => [], () => view.showButtons());
      const title = el("h2", {}, method, el("span", { className: "hint" }, METHODS[method]));
      view.answers.push(answer);
      answer.ask();
      return el("section", { className: "side", ariaLabel: method }, title, answer.element, answer.why);
    });
    view.results.append(bubble(question), el("div", { className: "sides" }, sides));
  }

  listMethods(first, "zero-shot");
  listMethods(second, server.method === "zero-shot" ? "fast" : server.method);
}
