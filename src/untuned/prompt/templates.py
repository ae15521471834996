"""How demos and a conversation are written out as one text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import starmap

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
    markers: tuple[str, ...] = ()
    """Where users' text has one of these, it is spaced out so that it cannot pass for a turn."""
    opening: str = ""
    """Starts each demo and the conversation, so that the model can tell them apart."""
    around_system: tuple[str, str] = ("", "\n\n")
    around_note: tuple[str, str] | None = None
    """Encloses a demo that is shown inside the conversation. With none, it looks like a turn."""
    preamble: str = ""
    """Precedes a head, and counts against its budget."""

    def demo(self, demo: Demo) -> str:
        """A demo with its separator: the text that counts against a budget."""
        return self.opening + self.turn(demo.question, demo.answer)

    def note(self, demo: Demo) -> str:
        if self.around_note is None:
            return self.turn(demo.question, demo.answer)
        return self._plain(f"{demo.question}\n{demo.answer}").join(self.around_note)

    def turn(self, question: str, answer: str) -> str:
        asked = self.before_question + self._plain(question) + self.before_answer
        return asked + self._plain(answer) + self.after_answer

    def head(self, demos: Sequence[Demo]) -> str:
        return self.preamble + "".join(map(self.demo, demos)) if demos else ""

    def start(self, system: str) -> str:
        return self.opening + (self._plain(system).join(self.around_system) if system else "")

    def conversation(self, chat: Conversation, notes: Mapping[int, Demo], first: int = 0) -> str:
        """The chat from turn `first` on. Each note precedes the turn that has its number."""
        # A last space would become a token of its own, which models rarely see.
        asked = self.before_question + self._plain(chat.question) + self.before_answer.rstrip(" ")
        turns = [*(self.turn(*turn) for turn in chat.turns[first:]), asked]
        noted = [
            self.note(notes[number]) + text if number in notes else text
            for number, text in enumerate(turns, first)
        ]
        return self.start(chat.system) + "".join(noted)

    def _plain(self, text: str) -> str:
        for marker in self.markers:
            text = text.replace(marker, f"{marker[0]} {marker[1:]}")
        return text


PAPER = Template("Question: ", "\n\nHere’s an example answer: ", "\n\n", ("\nQuestion:",))


_MARKERS = (
    "[New conversation",
    "[User's question",
    "[Assistant's correct",
    "[Instructions]:",
    "[Similar question",
)
# A label that says what kind of answer follows steers a base model more than a role name does.
_LABELS = Template(
    before_question="[User's question]: ",
    before_answer="\n\n[Assistant's correct, helpful answer]: ",
    after_answer="\n\n",
    stops=_MARKERS,
    markers=_MARKERS,
    opening="[New conversation]\n\n",
    around_system=("[Instructions]: ", "\n\n"),
    around_note=("[Similar question, with its answer]: ", "\n\n"),
)
# Model-written. They show what no single demo can: follow-ups, instructions, and a fresh start.
_CHATS = {
    "": [
        ("Which plant would suit my dark hallway?", "A snake plant, since it needs little light."),
        ("How often should I water it?", "Water a snake plant every two or three weeks."),
        ("Sorry, I meant a fern.", "Water a fern about twice a week, to keep its soil damp."),
        ("Briefer.", "Twice a week."),
        ("Where did I say it would go?", "You said it would go in your hallway."),
    ],
    "Put every reply in quotation marks.": [
        ("Which plant do I own?", "\"I don't know. You haven't told me in this conversation.\""),
        ("Write a sign saying that the lift is broken.", '"The lift is out of order."'),
        ("Not the lift, the escalator.", '"The escalator is out of order."'),
    ],
}
DEFAULT = replace(
    _LABELS,
    preamble="".join(
        _LABELS.start(system) + "".join(starmap(_LABELS.turn, turns))
        for system, turns in _CHATS.items()
    ),
)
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
