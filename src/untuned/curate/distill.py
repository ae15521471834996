"""Makes demos the paper's way: a teacher model answers a list of questions."""

import asyncio
import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from untuned import progress
from untuned.engines.remote.chat import ChatClient
from untuned.engines.remote.retry import ServerError
from untuned.errors import EngineError, InputError
from untuned.journal import Entry, Journal
from untuned.paths import data_dir
from untuned.pool import Pool
from untuned.records import Demo, Message

CUT_OFF = "cut off at the token limit"
_FINISHED = ("stop", "eos", "eos_token", "end_turn")
_FAILURES_IN_A_ROW = 10
# Statuses that one question can cause, by its length or content, while others still succeed.
_ABOUT_THE_QUESTION = (400, 413, 422, 500)


@dataclass(frozen=True, slots=True)
class Teacher:
    """A chat model at an OpenAI-compatible URL, and how it is asked."""

    url: str
    model: str
    system: str | None = None
    temperature: float = 0.7
    max_tokens: int = 1000
    seed: int | None = None
    key_variable: str | None = None
    """The environment variable that holds the server's key."""

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"temperature must be 0 or more, not {self.temperature}.")
        if self.max_tokens < 1:
            raise InputError(f"max_tokens must be at least 1, not {self.max_tokens}.")


@dataclass(frozen=True, slots=True)
class Distilled:
    """What became of the questions."""

    added: int
    duplicates: int
    """Questions that were repeated, or that this teacher has already answered in the pool."""
    left_out: Counter[str]
    """Answers that are unfit to be demos, by reason."""
    failures: dict[str, str]
    """The error for each question that got no answer. The next run asks these again."""
    asked: int
    """Answers received in this run. The others were saved by earlier ones."""
    journal: Path
    """The file that holds every answer."""


def distill(
    pool: Pool, questions: Iterable[str], teacher: Teacher, *, concurrency: int = 8
) -> Distilled:
    """Add the teacher's answers to `pool`. After any failure, the same call resumes.

    Each answer is saved as it arrives, so none is asked for twice.
    """
    listed = [question.strip() for question in questions]
    if not all(listed):
        raise InputError(f"Question {listed.index('') + 1} is empty. Remove it.")
    chat = ChatClient(
        teacher.url, teacher.model, concurrency=concurrency, key_variable=teacher.key_variable
    )
    # A pool that cannot be written must fail before anything is paid for.
    pool.extend([])
    source = f"distilled from {teacher.model}"
    known = {demo.question for demo in pool if demo.source == source}
    wanted = [question for question in dict.fromkeys(listed) if question not in known]

    with _open_journal(pool, teacher) as journal:
        run = _Run(teacher, journal)
        try:
            asyncio.run(run.ask(chat, wanted, concurrency))
        except EngineError as error:
            saved = "The answers so far are saved; run the same command to go on."
            raise EngineError(f"{error} {saved}" if run.entries else str(error)) from error
        finally:
            # In the questions' order, so that the pool does not depend on which reply was faster.
            entries = [run.entries[question] for question in wanted if question in run.entries]
            answered = [entry for entry in entries if "answer" in entry]
            result = pool.extend(
                Demo(entry["question"], entry["answer"].strip(), source)
                for entry in answered
                if not _flaw(entry)
            )
    return Distilled(
        added=result.added,
        duplicates=result.duplicates + len(listed) - len(wanted),
        left_out=Counter(flaw for entry in answered if (flaw := _flaw(entry))),
        failures={entry["question"]: entry["error"] for entry in entries if "error" in entry},
        asked=run.received,
        journal=journal.path,
    )


def _open_journal(pool: Pool, teacher: Teacher) -> Journal:
    # The URL is left out, since a server may come back on another port.
    settings = {
        "model": teacher.model,
        "system": teacher.system,
        "temperature": float(teacher.temperature),
        "seed": teacher.seed,
    }
    digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:12]
    return Journal(data_dir() / "distilled" / f"{pool.name}-{digest}.jsonl", "distill", settings)


def _flaw(entry: Entry) -> str | None:
    """Why an answer would be a bad example, if it would."""
    reason, answer = entry["finish_reason"], entry["answer"]
    if reason == "length":
        return CUT_OFF
    if reason not in _FINISHED:
        return f"ended with '{reason}'"
    if not answer.strip():
        return "empty"
    return None if answer.encode(errors="ignore").decode() == answer else "not valid text"


class _Run:
    """Asks for the answers that the journal lacks."""

    def __init__(self, teacher: Teacher, journal: Journal) -> None:
        self.entries = {entry["question"]: entry for entry in journal.records}
        """The latest outcome for each question."""
        self.received = 0
        self._teacher = teacher
        self._journal = journal
        self._failures_in_a_row = 0
        self._fatal: EngineError | None = None

    async def ask(self, chat: ChatClient, questions: list[str], concurrency: int) -> None:
        pending = [question for question in questions if self._is_pending(question)]
        # Those that failed before go last, so that they cannot hold up the rest for ever.
        pending.sort(key=lambda question: "error" in self.entries.get(question, {}))
        queue = iter(pending)
        async with chat:
            if pending:
                with progress.task(f"Asking {self._teacher.model}", len(pending)) as advance:
                    workers = range(min(concurrency, len(pending)))
                    await asyncio.gather(*(self._work(chat, queue, advance) for _ in workers))
        if self._fatal:
            raise self._fatal

    def _is_pending(self, question: str) -> bool:
        entry = self.entries.get(question)
        if entry is None or "error" in entry:
            return True
        return _flaw(entry) == CUT_OFF and entry["max_tokens"] < self._teacher.max_tokens

    async def _work(
        self, chat: ChatClient, queue: Iterator[str], advance: progress.Advance
    ) -> None:
        # A fatal error starts no more requests, but lets those already paid for finish.
        while not self._fatal and (question := next(queue, None)):
            try:
                outcome = await self._answer(chat, question)
                self.received += 1
                self._failures_in_a_row = 0
            except EngineError as error:
                if not (isinstance(error, ServerError) and error.status in _ABOUT_THE_QUESTION):
                    self._fatal = error
                    return
                outcome = {"error": str(error)}
                self._failures_in_a_row += 1
                if self._failures_in_a_row >= _FAILURES_IN_A_ROW:
                    self._fatal = error
            self.entries[question] = {"question": question} | outcome
            self._journal.append(self.entries[question])
            advance(1)

    async def _answer(self, chat: ChatClient, question: str) -> Entry:
        teacher = self._teacher
        system = [Message("system", teacher.system)] if teacher.system else []
        reply = await chat.complete(
            [*system, Message("user", question)],
            temperature=teacher.temperature,
            max_tokens=teacher.max_tokens,
            seed=teacher.seed,
        )
        return {
            "answer": reply.text,
            "finish_reason": reply.finish_reason,
            "max_tokens": teacher.max_tokens,
        }
