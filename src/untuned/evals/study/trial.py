"""One arm on one set of questions, and the files that keep its work."""

import logging
import re
import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from untuned.assistant import Assistant
from untuned.engines.base import Engine
from untuned.engines.local.weights import fingerprint
from untuned.errors import EngineError, UntunedError
from untuned.evals.answers import Answers, read_answers
from untuned.evals.generate import MAY_CHANGE, generate, recipe
from untuned.evals.measures.prompts import Measured, measure_prompts, read_measured
from untuned.evals.questions import Case, digest
from untuned.evals.score import MEASURES, Scores, score_prompts
from untuned.evals.study.plan import PER_REQUEST, QuestionSet
from untuned.hub import Checkpoint
from untuned.journal import is_journal, read_journal
from untuned.pool import Library
from untuned.settings import Settings
from untuned.tokenizer import Tokenizer

_MODEL_FILES = ("config.json", "model*.safetensors", "pytorch_model*.bin")


@dataclass(frozen=True, slots=True)
class Exam:
    """A set's questions, read and sampled."""

    name: str
    spec: QuestionSet
    cases: Sequence[Case]
    chosen: Sequence[int]
    measures: Sequence[str]

    @property
    def asked(self) -> list[Case]:
        return [self.cases[index] for index in self.chosen]

    @property
    def answer_measures(self) -> list[str]:
        return [name for name in self.measures if name in MEASURES]


@dataclass(slots=True)
class Trial:
    """It has `settings` to run, or else `answers` that were made elsewhere."""

    arm: str
    exam: Exam
    settings: Settings | None = None
    answers: Answers | None = None
    scores: Scores = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)
    """The `answers` and the `prompts`, where the measures need them."""
    failures: list[str] = field(default_factory=list)
    """Measures that could not be taken. They do not cost the study its other results."""

    def name_files(self, folder: Path) -> None:
        """A name holds a hash of all that decides the content, so no result is ever stale."""
        if self.settings is None:
            return
        exam, spec = self.exam, self.exam.spec
        inputs = digest(_fingerprint(self.settings), [asdict(case) for case in exam.cases])
        if exam.answer_measures or "judge" in exam.measures:
            self.files["answers"] = folder / "answers" / self.file_name(inputs, spec.n)
        if {"loss", "demo-tokens"} & set(exam.measures):
            self.files["prompts"] = folder / "prompts" / self.file_name(inputs, self._loss_tokens)

    def file_name(self, *inputs: Any) -> str:
        names = [self.exam.name, self.arm]
        plain = ".".join(re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:60] for name in names)
        return f"{plain}.{digest(names, inputs)[:10]}.jsonl"

    def run(self, owner: Assistant) -> None:
        """Do what the files lack. `owner`'s model is loaded only if something is missing."""
        assert self.settings
        exam, wanted = self.exam, set(self.exam.chosen)
        with _Guest(owner, self.settings) as assistant:
            if path := self.files.get("prompts"):
                try:
                    self.scores |= score_prompts(self._measured(assistant, path), exam.cases)
                except EngineError as error:
                    self.fail("has no loss", error)
            if path := self.files.get("answers"):
                stored = read_answers(path).questions if is_journal(path) else ()
                if wanted - {question.index for question in stored}:
                    source = exam.spec.questions or exam.name
                    only = exam.chosen
                    generate(assistant, exam.cases, path, exam.spec.n, only=only, source=source)
                answers = read_answers(path)
                questions = tuple(one for one in answers.questions if one.index in wanted)
                self.answers = replace(answers, name=self.arm, questions=questions)

    def fail(self, what: str, error: UntunedError) -> None:
        self.failures.append(f"{self.arm} on {self.exam.name} {what}. {error}")
        logging.getLogger("untuned").warning(self.failures[-1])

    def describe(self) -> dict[str, Any]:
        """The settings that its results were made with, as their file records them."""
        if self.answers:
            return dict(self.answers.settings)
        path = self.files.get("prompts")
        return read_journal(path, "prompts")[0] if path and is_journal(path) else {}

    def _measured(self, assistant: Assistant, path: Path) -> list[Measured]:
        exam = self.exam
        stored = read_measured(path) if is_journal(path) else {}
        if all(index in stored for index in exam.chosen):
            return [stored[index] for index in exam.chosen]
        return measure_prompts(assistant, exam.cases, exam.chosen, self._loss_tokens, path)

    @property
    def _loss_tokens(self) -> int | None:
        return self.exam.spec.loss_tokens if "loss" in self.exam.measures else None


def engine_settings(settings: Settings) -> Settings:
    """Equal for arms that can share a loaded model."""
    unshared = (*PER_REQUEST, "pool", "retriever")
    return Settings(**{k: value for k, value in asdict(settings).items() if k not in unshared})


class _Guest(Assistant):
    """An assistant with pools and settings of its own, on another's model."""

    def __init__(self, owner: Assistant, settings: Settings) -> None:
        super().__init__(**asdict(settings))
        self._owner = owner

    @property
    def tokenizer(self) -> Tokenizer:
        return self._owner.tokenizer

    @property
    def engine(self) -> Engine:
        return self._owner.engine


def _fingerprint(settings: Settings) -> list[Any]:
    """What `run_header` records, as far as it can be known without loading the model."""
    with closing(Library(settings.pool, settings.retriever)) as library:
        pool_hash = library.fingerprint()
    weights: object = None
    if not settings.is_remote:
        model = Checkpoint.open(settings.model, settings.revision)
        weights = model.revision or fingerprint(
            [path for pattern in _MODEL_FILES for path in model.folder.glob(pattern)]
        )
    options = {key: value for key, value in asdict(settings).items() if key not in MAY_CHANGE}
    return [options, recipe(settings, sys.maxsize), pool_hash, weights]
