"""Files of answers: ours, which `generate` writes, and the paper's and AlpacaEval's."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import TypeAdapter, ValidationError

from untuned.errors import DataError
from untuned.journal import Entry, Journal, is_journal, read_journal
from untuned.pool.readers import read_records
from untuned.records import Demo, FinishReason, Reply

T = TypeVar("T")
QuestionKey = tuple[str, ...]
_KIND = "answers"
_QUESTION_FIELDS = ("prompt", "instruction", "question")
_ANSWER_FIELDS = ("response_list", "response", "output", "completion", "answer")


@dataclass(frozen=True, slots=True)
class Answer:
    """One sample's answer to one turn. What another tool's file does not say is None."""

    text: str
    finish_reason: FinishReason | None = None
    tokens: int | None = None
    demo_ids: tuple[str, ...] | None = None
    """In prompt order."""


@dataclass(frozen=True, slots=True)
class Answered:
    """One question and all its answers: `samples[sample][turn]`."""

    index: int
    """The question's place in its file, from 0."""
    turns: tuple[str, ...]
    samples: tuple[tuple[Answer, ...], ...]
    excluded: int = 0
    """Demos left out because they match the question."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else is kept about the question, such as its label."""

    def __post_init__(self) -> None:
        if not self.turns or {len(sample) for sample in self.samples} != {len(self.turns)}:
            raise ValueError("it needs a sample, and each sample needs an answer for each turn")

    @property
    def key(self) -> QuestionKey:
        return question_key(self.turns)


@dataclass(frozen=True, slots=True)
class Answers:
    """One file, in the order of its questions."""

    name: str
    questions: tuple[Answered, ...]
    settings: Mapping[str, Any] = field(default_factory=dict)
    demos: Mapping[str, Demo] = field(default_factory=dict)
    """By id."""


class AnswersWriter:
    """Starts or resumes a file. `done` holds the indexes of the questions already in it."""

    def __init__(
        self, path: str | Path, settings: Mapping[str, Any], ignore: Collection[str] = ()
    ) -> None:
        self._journal = Journal(path, _KIND, settings, ignore)
        try:
            earlier = _ours(path, {}, self._journal.records)
        except DataError:
            self._journal.close()
            raise
        self.done = {question.index for question in earlier.questions}
        self._stored = set(earlier.demos)

    def add(
        self,
        index: int,
        turns: Sequence[str],
        samples: Sequence[Sequence[Reply]],
        fields: Mapping[str, Any] | None = None,
    ) -> None:
        """Store one finished question; `samples[sample][turn]` is a reply."""
        replies = [reply for sample in samples for reply in sample]
        shared = _demo_ids(replies[0])
        new = {d.id: d for reply in replies for d in reply.demos if d.id not in self._stored}
        self._journal.append(
            {
                "index": index,
                "turns": list(turns),
                "samples": [[_turn_json(reply, shared) for reply in sample] for sample in samples],
                "demo_ids": shared,
                "excluded": max(reply.prompt.excluded for reply in replies),
                "fields": dict(fields or {}),
                "new_demos": [demo_text_json(demo) for demo in new.values()],
            }
        )
        self._stored.update(new)
        self.done.add(index)

    def close(self) -> None:
        self._journal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def read_answers(path: str | Path) -> Answers:
    """Read our format, the paper's (`response`, `response_list`) or AlpacaEval's (`output`)."""
    if is_journal(path):
        return _ours(path, *read_journal(path, _KIND))
    questions = tuple(
        _foreign(index, record.value, f"Line {record.line} of {path}")
        for index, record in enumerate(read_records(str(path)))
    )
    if not questions:
        raise DataError(f"{path} holds no answers. Make some with `untuned generate`.")
    generator = questions[0].fields.get("generator")
    return Answers(generator if isinstance(generator, str) else short_name(path), questions)


def question_key(turns: Sequence[str]) -> QuestionKey:
    """What files are joined on: the text, whatever its spacing and line ends."""
    return tuple(" ".join(turn.split()) for turn in turns)


def short_name(path: str | Path) -> str:
    return Path(str(path).removesuffix(".gz")).stem


def demo_text_json(demo: Demo) -> Entry:
    return {k: v for k, v in asdict(demo).items() if k in ("id", "question", "answer", "source")}


def checked(shape: type[T], value: Any, where: str) -> T:
    """`value`, read from a file, as a `shape`."""
    try:
        parsed: T = _adapter(shape).validate_python(value)  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        cause = f"{place}: {first['msg']}" if place else first["msg"]
        raise DataError(f"{where} cannot be read ({cause}). Fix or delete it.") from error
    return parsed


@cache
def _adapter(shape: type) -> TypeAdapter[Any]:
    return TypeAdapter(shape)


def _demo_ids(reply: Reply) -> list[str]:
    return [demo.id for demo in reply.demos]


def _turn_json(reply: Reply, shared: list[str]) -> Entry:
    own = {} if _demo_ids(reply) == shared else {"demo_ids": _demo_ids(reply)}
    return {"text": reply.text, "finish_reason": reply.finish_reason, "tokens": reply.tokens} | own


@dataclass(frozen=True, slots=True)
class _Stored:
    """The parts of a stored record that differ from an `Answered`."""

    samples: list[list[Entry]]
    demo_ids: tuple[str, ...]
    new_demos: tuple[Demo, ...] = ()


def _ours(path: str | Path, settings: Entry, records: Sequence[Entry]) -> Answers:
    questions: dict[int, Answered] = {}
    demos: dict[str, Demo] = {}
    for line, record in enumerate(records, 2):
        where = f"Line {line} of {path}"
        stored = checked(_Stored, record, where)
        samples = [[{"demo_ids": stored.demo_ids} | turn for turn in s] for s in stored.samples]
        question = checked(Answered, record | {"samples": samples}, where)
        questions[question.index] = question
        demos.update((demo.id, demo) for demo in stored.new_demos)
    return Answers(
        short_name(path), tuple(q for _, q in sorted(questions.items())), settings, demos
    )


def _foreign(index: int, record: Any, where: str) -> Answered:
    fields = dict(record) if isinstance(record, Mapping) else {}
    asked = next((name for name in _QUESTION_FIELDS if name in fields), None)
    answered = next((name for name in _ANSWER_FIELDS if name in fields), None)
    if not (asked and answered):
        raise DataError(
            f"{where} is not an answer: its fields are {', '.join(map(str, fields)) or 'none'}. "
            f"It needs one of {', '.join(_QUESTION_FIELDS)}, and one of "
            f"{', '.join(_ANSWER_FIELDS)}."
        )
    question, texts = fields.pop(asked), fields.pop(answered)
    if isinstance(question, str) and isinstance(extra := fields.get("input"), str) and extra:
        question += f"\n\n{extra}"
    samples = [[{"text": text}] for text in (texts if isinstance(texts, list) else [texts])]
    value = {"index": index, "turns": [question], "samples": samples, "fields": fields}
    return checked(Answered, value, where)
