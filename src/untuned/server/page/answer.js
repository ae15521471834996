// One answer: its text as it streams, what can be done with it, and why it came out so.

import { call, chunks } from "./api.js";
import { editDemo } from "./demos.js";
import { button, copy, count, el } from "./dom.js";
import { Markdown } from "./markdown.js";
import { chatRequest, randomSeed, server } from "./settings.js";
import { markChanged, whyPanel } from "./why.js";

export class Answer {
  element = el("article", { className: "answer", ariaLabel: "Answer", tabIndex: -1 });
  why = el("aside", { className: "why card", ariaLabel: "Why this answer", hidden: true });
  #markdown = new Markdown();
  #footer = el("div", { className: "footer" });
  #controller = null;

  /**
   * `state` is plain data: at least `question`, `method` and `seed`. `history()` gives the
   * messages before the question. `onchange()` is called when the answer starts and ends.
   */
  constructor(state, history, onchange) {
    Object.assign(this, { state, history, onchange });
    this.element.append(this.#markdown.element, this.#footer);
    this.#markdown.show(state.text ?? "");
    this.#showWhy();
    this.#showFooter();
  }

  get busy() {
    return this.#controller !== null;
  }

  stop() {
    this.#controller?.abort();
  }

  async ask(seed = this.state.seed) {
    if (this.busy) return;
    const { question, method, demoId, text, previous } = this.state;
    const state = { question, method, seed, demoId, text: "", previous: text || previous };
    const request = chatRequest([...this.history(), { role: "user", content: question }]);
    const { signal } = (this.#controller = new AbortController());
    this.state = state;
    this.#markdown.show("");
    this.#showWhy();
    this.#showFooter();
    this.onchange();
    try {
      for await (const chunk of chunks({ ...request, method, seed }, signal)) this.#take(chunk);
    } catch (failure) {
      if (!signal.aborted) state.error = failure.message;
    }
    this.#controller = null;
    this.#showFooter();
    this.onchange();
  }

  poolChanged(change) {
    this.state.stale = !["zero-shot", "chat-template"].includes(this.state.method);
    markChanged(this.why, change);
    this.#showFooter();
  }

  #take({ choices: [choice], demos, usage, untuned }) {
    const { state } = this;
    state.details = { ...state.details, ...untuned };
    if (usage) state.usage = usage;
    if (choice?.finish_reason) state.finish = choice.finish_reason;
    if (choice?.delta.content) this.#markdown.show((state.text += choice.delta.content));
    if (demos) {
      state.demos = demos;
      this.#showWhy();
    }
  }

  async #correct() {
    const { question, text, demoId } = this.state;
    // A second correction edits the first, rather than leave two demos that disagree.
    const earlier = demoId && (await call("GET", `api/demos/${demoId}`).catch(() => null));
    const saved = await editDemo(earlier || { question, answer: text }, "Correct this answer");
    if (saved) this.state.demoId = saved.id;
    this.onchange();
  }

  #showWhy() {
    const { demos, details } = this.state;
    this.why.hidden = !demos;
    this.why.replaceChildren(...(demos ? whyPanel(demos, details) : []));
  }

  #showFooter() {
    this.element.ariaBusy = this.busy;
    // The buttons are about to go; the keyboard's place must not go with them.
    if (this.#footer.contains(document.activeElement)) this.element.focus({ preventScroll: true });
    this.#footer.replaceChildren(...(this.busy ? [] : this.#footerParts().filter(Boolean)));
  }

  #footerParts() {
    const { text, error, stale, previous } = this.state;
    const copyButton = button("Copy", () => copy(text, copyButton));
    const actions = [
      text && copyButton,
      button("Retry", () => this.ask(randomSeed())),
      !server.read_only && button("Correct and save", () => this.#correct()),
    ];
    const again = button("Ask again", () => this.ask(), "primary small push");
    const before = el("p", { className: "text", dir: "auto" }, previous);
    return [
      error && el("p", { className: "error", role: "alert" }, error),
      stale && el("p", { className: "notice row" }, "The pool has changed since this answer.", again),
      el("div", { className: "row actions" }, actions),
      el("p", { className: "hint facts" }, this.#facts().filter(Boolean).join(" · ")),
      previous && el("details", { className: "more" }, el("summary", {}, "Previous answer"), before),
    ];
  }

  #facts() {
    const { method, seed, usage, details, finish, error } = this.state;
    const cached = usage?.prompt_tokens_details?.cached_tokens;
    return [
      !finish && !error && "Stopped",
      finish === "length" && "Cut at the token limit",
      method,
      usage && `${count(usage.completion_tokens, "token")} in ${details.seconds.total.toFixed(1)} s`,
      usage && count(usage.prompt_tokens, "prompt token"),
      cached && `${cached.toLocaleString("en")} cached`,
      details?.dropped_turns && `${count(details.dropped_turns, "old turn")} left out`,
      `seed\u00a0${seed}`,
    ];
  }
}
