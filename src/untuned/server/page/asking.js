// What Chat and Compare share: a composer above which answers stream in.

import { poolEvents } from "./demos.js";
import { $, el } from "./dom.js";

export const bubble = (question) => el("p", { className: "asked", dir: "auto" }, question);

export class AskingView {
  answers = [];

  constructor(view, onquestion) {
    const form = $("form", view);
    this.fields = form.elements;
    this.scroller = $(".scroll", view);
    this.results = $(".results", view);
    const { question, stop } = this.fields;

    const ask = (text) => {
      if (this.busy || !text) return false;
      onquestion(text);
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
  }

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
}
