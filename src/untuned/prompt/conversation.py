"""Reads what the caller asked into a system text, past exchanges and a question."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from untuned.errors import InputError
from untuned.records import Message

MAX_CHARACTERS = 4_000_000

Messages = str | Sequence[Message | Mapping[str, str]]
Turn = tuple[str, str]
"""A question and its answer."""


@dataclass(frozen=True, slots=True)
class Conversation:
    """A question, with what was said before it."""

    question: str
    turns: tuple[Turn, ...] = ()
    system: str = ""

    @classmethod
    def of(cls, messages: Messages, system: str | None = None) -> "Conversation":
        """System messages follow `system`; neighbours of one role are joined."""
        given = [Message("user", messages)] if isinstance(messages, str) else messages
        parsed = [_parse(message) for message in (Message("system", system or ""), *given)]
        if (size := sum(len(message.content) for message in parsed)) > MAX_CHARACTERS:
            raise InputError(
                f"The messages have {size:,} characters; the limit is {MAX_CHARACTERS:,}. "
                "Shorten them."
            )
        spoken = [message for message in parsed if message.role != "system"]
        if spoken and spoken[-1].role != "user":
            raise InputError("The last message is the assistant's. End with the user's question.")
        texts = [_join(list(run)) for _, run in groupby(spoken, lambda message: message.role)]
        if not spoken or not spoken[-1].content:
            raise InputError("The question is empty. Give some text to answer.")
        if spoken[0].role == "assistant":
            texts.insert(0, "")
        turns = tuple(zip(texts[:-1:2], texts[1::2], strict=True))
        return cls(texts[-1], turns, _join([m for m in parsed if m.role == "system"]))


def _join(messages: list[Message]) -> str:
    return "\n\n".join(message.content for message in messages if message.content)


def _parse(message: Message | Mapping[str, str]) -> Message:
    if isinstance(message, Mapping):
        role, content = message.get("role"), message.get("content")
    else:
        role, content = getattr(message, "role", None), getattr(message, "content", None)
    role = "system" if role == "developer" else role
    if role not in ("system", "user", "assistant") or not isinstance(content, str):
        raise InputError(
            "Each message needs a role (system, developer, user or assistant) and text as its "
            f"content; one has the role {role!r} and {type(content).__name__} content."
        )
    try:
        content.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"A message is not valid Unicode at character {error.start}. Send it as UTF-8."
        ) from error
    return Message(role, content.strip())  # type: ignore[arg-type]
