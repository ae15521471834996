"""The plain data that passes between layers."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length"]
Role = Literal["system", "user", "assistant"]


@dataclass(frozen=True, slots=True)
class Demo:
    """One question and the answer a base model should imitate."""

    question: str
    answer: str
    source: str = ""
    id: str = ""
    """A hash of the text when the demo was made. Edits keep it."""
    pinned: bool = False
    pool: str = field(default="", compare=False)
    """The name of the pool or file it was read from."""
    score: float | None = field(default=None, compare=False)
    """Similarity to the question, where the demo was retrieved."""

    def __post_init__(self) -> None:
        if not self.id:
            object.__setattr__(self, "id", content_id(self.question, self.answer))


def content_id(question: str, answer: str) -> str:
    """Sixteen hex digits that identify a pair by its text."""
    text = f"{len(question)}:{question}{answer}"
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]


@dataclass(frozen=True, slots=True)
class Message:
    """One turn of a conversation."""

    role: Role
    content: str


@dataclass(frozen=True, slots=True)
class Prompt:
    """The text a model continues, and how it came about."""

    text: str
    ids: tuple[int, ...]
    """The whole text as tokens, with the model's BOS if it has one."""
    max_tokens: int
    """The limit on the reply, already clamped to the room left."""
    stops: tuple[str, ...] = ()
    demos: tuple[Demo, ...] = ()
    """In prompt order."""
    head_tokens: int = 0
    """How many leading ids every question shares."""
    dropped_turns: int = 0
    """Old exchanges left out for lack of room."""
    excluded: int = 0
    """Demos passed over because the caller ruled them out."""

    @property
    def tokens(self) -> int:
        return len(self.ids)


@dataclass(frozen=True, slots=True)
class Sampling:
    """How tokens are drawn. Whatever is not named here is neutral."""

    temperature: float = 0.7
    top_p: float = 1.0
    seed: int | None = None
    n: int = 1


@dataclass(frozen=True, slots=True)
class Usage:
    """The prompt's size, and how much of it was not computed again."""

    prompt_tokens: int
    cached_tokens: int | None
    """None where the server does not say."""


@dataclass(frozen=True, slots=True)
class Seconds:
    """Time counted from the question, with loading left out."""

    first_token: float
    total: float


@dataclass(frozen=True, slots=True)
class Reply:
    """One finished answer."""

    text: str
    finish_reason: FinishReason
    tokens: int
    prompt: Prompt = field(repr=False)
    usage: Usage
    seconds: Seconds

    @property
    def demos(self) -> tuple[Demo, ...]:
        return self.prompt.demos


def demo_json(demo: Demo) -> dict[str, Any]:
    """A demo as the CLI and the API show it."""
    names = ("id", "question", "answer", "score", "source", "pool", "pinned")
    return {name: getattr(demo, name) for name in names}
