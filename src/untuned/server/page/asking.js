// What Chat and Compare share: a composer above which answers stream in.

import { poolEvents } from "./demos.js";
import { $, el } from "./dom.js";

export const bubble = (question) => el("p", { className: "asked", dir: "auto" }, question);

export class AskingView {
  answers = [];

  constructor(view, onquestion) {
    const form = $("form", view);
    this.fields = form.elements;
    this.results = $(".results", view);
    const { question, stop } = this.fields;

    const ask = (text) => {
      if (this.busy || !text) return false;
      onquestion(text);
      this.#scroller.scrollTop = this.#scroller.scrollHeight;
      return true;
    };
    form.onsubmit = (event) => {
      event.preventDefault();
      if (ask(question.value.trim())) question.value = "";
      question.focus();
    };
    question.onkeydown = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      form.requestSubmit();
    };
    for (const example of view.querySelectorAll(".examples button")) {
      example.onclick = () => ask(example.textContent) && question.focus();
    }
    stop.onclick = () => {
      this.stop();
      question.focus();
    };
    document.addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !view.hidden && !$("dialog[open]")) this.stop();
    });
    poolEvents.addEventListener("change", ({ detail }) => {
      for (const answer of this.answers) answer.poolChanged(detail);
    });
    this.#scroller = $(".scroll", view);
    this.#followTheEnd();
  }

  #scroller;

  get busy() {
    return this.answers.some((answer) => answer.busy);
  }

  stop() {
    for (const answer of this.answers) answer.stop();
  }

  clear() {
    this.stop();
    this.answers = [];
    this.results.replaceChildren();
    this.showButtons();
  }

  showButtons() {
    this.fields.send.hidden = this.busy;
    this.fields.stop.hidden = !this.busy;
  }

  /** Keep the newest text in sight, unless the user has scrolled up or is opening demos. */
  #followTheEnd() {
    const scroller = this.#scroller;
    let height = 0;
    new ResizeObserver(() => {
      const wasAtEnd = scroller.scrollTop + scroller.clientHeight >= height - 60;
      height = scroller.scrollHeight;
      if (wasAtEnd && !$("details[open]:focus-within", scroller)) scroller.scrollTop = height;
    }).observe(this.results);
  }
}
