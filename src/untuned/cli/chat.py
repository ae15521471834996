"""`chat`: a conversation in the terminal."""

import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from untuned.cli.ask import demo_list, note_cut
from untuned.cli.options import Options, with_options
from untuned.cli.output import note, show
from untuned.errors import UntunedError
from untuned.records import Message, Prompt

if TYPE_CHECKING:
    from untuned.assistant import Assistant

HELP = """\
/demos  list the demos behind the last answer
/retry  answer the last question again
/reset  start a new conversation
/exit   leave (or Ctrl-D)
Ctrl-C stops a reply. Alt-Enter adds a line."""


@with_options()
def chat(options: Options) -> None:
    """Hold a conversation."""
    from untuned.assistant import Assistant

    with Assistant(**options) as assistant:
        session = Chat(assistant.load())
        for line in _typed_lines() if sys.stdin.isatty() else sys.stdin:
            if line.strip().lower() in ("/exit", "/quit"):
                break
            session.handle(line.strip())


class Chat:
    """The conversation so far, and what each typed line does to it."""

    def __init__(self, assistant: "Assistant") -> None:
        self._assistant = assistant
        self._history: list[Message] = []
        self._question: str | None = None
        self._before_question: list[Message] = []
        self._prompt: Prompt | None = None
        self._retries = 0

    def handle(self, line: str) -> None:
        commands: dict[str, Callable[[], None]] = {
            "/demos": self._show_demos,
            "/retry": self._retry,
            "/reset": self._reset,
            "/help": lambda: note(HELP),
        }
        if line.lower() in commands:
            commands[line.lower()]()
        elif line.startswith("/") and line[1:].isalpha():
            note(f"There is no command {line}.\n{HELP}")
        elif line:
            self._question, self._before_question, self._retries = line, self._history, 0
            self._answer(line)

    def _answer(self, question: str) -> None:
        messages = [*self._before_question, Message("user", question)]
        seed = self._assistant.settings.seed
        pieces: list[str] = []
        try:
            # Under --seed, a retry would otherwise repeat the same answer.
            stream = self._assistant.stream(
                messages, seed=None if seed is None else seed ^ self._retries
            )
            self._note_dropped(stream.prompt)
            with stream:
                for piece in stream:
                    pieces.append(piece)
                    show(piece, end="")
            show("\n")
            note_cut(stream.replies)
        except KeyboardInterrupt:
            show("")
            note("(Stopped.)")
        except UntunedError as error:
            note(f"\nError: {error}")
            return
        if pieces:
            self._history = [*messages, Message("assistant", "".join(pieces))]

    def _note_dropped(self, prompt: Prompt) -> None:
        if prompt.dropped_turns > (self._prompt.dropped_turns if self._prompt else 0):
            note(
                f"(The chat has outgrown the context of {self._assistant.context} tokens. "
                f"Oldest turns dropped: {prompt.dropped_turns}.)"
            )
        self._prompt = prompt

    def _show_demos(self) -> None:
        show(demo_list(self._prompt.demos) if self._prompt else "Nothing has been asked yet.")

    def _retry(self) -> None:
        if self._question is None:
            note("Nothing has been asked yet.")
        else:
            self._retries += 1
            self._answer(self._question)

    def _reset(self) -> None:
        self._history, self._question, self._prompt = [], None, None
        note("(New conversation.)")


def _typed_lines() -> Iterator[str]:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    # History stays in memory: what people ask is not written to disk.
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys)
    note("Ask anything. /help lists the commands.")
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
