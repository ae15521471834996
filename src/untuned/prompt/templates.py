"""How demos and a conversation are written out as one text."""

from collections.abc import Sequence
from dataclasses import dataclass

from untuned.errors import InputError
from untuned.prompt.conversation import Conversation
from untuned.records import Demo


@dataclass(frozen=True, slots=True)
class Template:
    """The fixed text around questions and answers. Parts are joined, never formatted."""

    before_question: str
    before_answer: str
    after_answer: str
    stops: tuple[str, ...]
    preamble: str = ""
    opening: str = ""
    """Starts each demo and the conversation, so that the model can tell them apart."""
    before_system: str = ""

    def demo(self, demo: Demo) -> str:
        """A demo with its separator: the text that counts against a budget."""
        return self.opening + self.turn(demo.question, demo.answer)

    def turn(self, question: str, answer: str) -> str:
        return self.before_question + question + self.before_answer + answer + self.after_answer

    def head(self, demos: Sequence[Demo]) -> str:
        return self.preamble + "".join(map(self.demo, demos))

    def render(self, head: Sequence[Demo], tail: Sequence[Demo], chat: Conversation) -> str:
        return "".join(
            [
                self.head(head),
                *map(self.demo, tail),
                self.opening,
                f"{self.before_system}{chat.system}\n\n" if chat.system else "",
                *(self.turn(*turn) for turn in chat.turns),
                # A last space would become a token of its own, which models rarely see.
                self.before_question + chat.question + self.before_answer.rstrip(" "),
            ]
        )


PAPER = Template("Question: ", "\n\nHere’s an example answer: ", "\n\n", ("\nQuestion:",))
DEFAULT = PAPER
NAMED = {"paper": PAPER, "default": DEFAULT}


def parse_template(text: str) -> Template:
    """A named template, or one written like 'Q: {question}\\nA: {answer}'."""
    if text in NAMED:
        return NAMED[text]
    # A shell passes \n on as two characters.
    before, _, rest = text.replace("\\n", "\n").partition("{question}")
    between, found, after = rest.partition("{answer}")
    if not found or not before.strip() or "{question}" in rest or "{answer}" in before + after:
        raise InputError(
            f"The template {text!r} needs a marker, then {{question}}, then {{answer}}, once "
            "each, as in 'Q: {question}\\nA: {answer}'. Or use 'default' or 'paper'."
        )
    stops = ["\n" + before.strip(), after.strip()]
    return Template(before, between, after.rstrip("\n") + "\n\n", tuple(filter(None, stops)))
