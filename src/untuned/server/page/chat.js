// The conversation. It is kept in this tab, and never on the server.

import { Answer } from "./answer.js";
import { AskingView, bubble } from "./asking.js";
import { $, el, stored } from "./dom.js";
import { METHODS, firstSeed, listMethods, server } from "./settings.js";

/** Keep the end of a growing answer in sight, unless the user has scrolled away from it. */
function follow(answer, scroller) {
  let height = 0;
  new ResizeObserver(() => {
    const { bottom, height: now } = answer.getBoundingClientRect();
    const hidden = bottom + 16 - scroller.getBoundingClientRect().bottom;
    if (hidden > 0 && hidden <= now - height + 40) scroller.scrollTop += hidden;
    height = now;
  }).observe(answer);
}

export function startChat() {
  const saved = stored("sessionStorage", "chat");
  const view = new AskingView($("#chat-view"), (question) =>
    add({ question, method: method.value, seed: firstSeed() }).ask(),
  );
  const { method, fresh, question } = view.fields;

  function add(state) {
    const earlier = [...view.answers];
    const history = () =>
      earlier
        .filter(({ state }) => state.text)
        .flatMap(({ state }) => [
          { role: "user", content: state.question },
          { role: "assistant", content: state.text },
        ]);
    const answer = new Answer(state, history, () => view.showButtons());
    const exchange = el("div", {}, bubble(state.question), answer.element);
    view.answers.push(answer);
    view.results.append(el("div", { className: "turn" }, exchange, answer.why));
    view.scroller.scrollTop = view.scroller.scrollHeight;
    follow(answer.element, view.scroller);
    return answer;
  }

  listMethods(method, server.method);
  method.onchange = () => ($("#method-hint").textContent = METHODS[method.value]);
  method.onchange();
  fresh.onclick = () => {
    view.clear();
    question.focus();
  };
  for (const state of saved.get() ?? []) add(state);
  addEventListener("pagehide", () => saved.set(view.answers.map(({ state }) => state)));
}
