"""Answers a list of questions, many at a time, into a file that can be resumed."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from untuned import progress
from untuned.assistant import Assistant
from untuned.curate.check import same_question_key
from untuned.errors import InputError
from untuned.evals.answers import AnswersWriter, read_answers
from untuned.evals.questions import Case, digest
from untuned.hub import Checkpoint
from untuned.prompt.methods import method_for
from untuned.records import Reply
from untuned.retrieval import Exclude
from untuned.settings import MAX_SAMPLES, Settings

DEFAULT_SEED = 0
# None of these changes an answer: a server may move, and pools and questions have their hashes.
MAY_CHANGE = ("url", "concurrency", "pool", "questions", "untuned")
_IN_FLIGHT = 64

log = logging.getLogger("untuned")


@dataclass(frozen=True, slots=True)
class Generated:
    """What became of the questions that `generate` was asked to answer."""

    questions: int
    answered: int
    resumed: int
    """Questions that an earlier run had answered."""
    excluded_demos: int
    """Demos left out because they match their question, summed over the questions."""
    skipped: dict[int, str]
    """Why each question that cannot be asked was not, by its number from 1."""


def generate(
    assistant: Assistant,
    cases: Sequence[Case],
    output: str | Path,
    n: int = 1,
    *,
    only: Sequence[int] | None = None,
    source: str = "",
) -> Generated:
    """Add `n` samples for each of `cases` that `output` lacks, or `only` for those at some places.

    `source` says in the file where the questions came from.
    """
    if not 1 <= n <= MAX_SAMPLES:
        raise InputError(f"n must be from 1 to {MAX_SAMPLES}, not {n}.")
    header = run_header(assistant.load(), cases) | {"n": n, "questions": source}
    wanted = range(len(cases)) if only is None else only
    skipped: dict[int, str] = {}
    with AnswersWriter(output, header, MAY_CHANGE) as writer:
        missing = [index for index in wanted if index not in writer.done]
        if resumed := len(wanted) - len(missing):
            log.info(f"{output} already answers {resumed:,} of {len(wanted):,} questions.")

        async def answer(index: int) -> None:
            case = cases[index]
            try:
                samples = await _samples(assistant, case, n)
            except InputError as error:
                skipped[index + 1] = str(error)
                log.warning(f"Skipped question {index + 1}: {error}")
            else:
                writer.add(index, case.turns, samples, case.fields)
            advance(1)

        with progress.task(f"Answering {len(missing):,} questions", len(missing)) as advance:
            asyncio.run(_for_each(missing, answer, assistant.settings.concurrency or _IN_FLIGHT))
    stored = {question.index: question.excluded for question in read_answers(output).questions}
    excluded = [stored[index] for index in wanted if index in stored]
    return Generated(len(wanted), len(excluded), resumed, sum(excluded), skipped)


def run_header(assistant: Assistant, cases: Sequence[Case]) -> dict[str, Any]:
    """All that decides a run's results, with defaults written out, since they may change."""
    settings = assistant.settings
    commit = not settings.is_remote and Checkpoint.open(settings.model, settings.revision).revision
    return assistant.describe() | {
        "revision": commit or settings.revision,
        "seed": run_seed(settings),
        "recipe": recipe(settings, assistant.context),
        "questions_hash": digest([(case.turns, case.fields) for case in cases]),
        "question_count": len(cases),
        "untuned": version("untuned"),
    }


def recipe(settings: Settings, context: int) -> dict[str, Any] | None:
    """The method's template and budgets."""
    return None if settings.method == "chat-template" else asdict(method_for(settings, context))


def run_seed(settings: Settings) -> int:
    return DEFAULT_SEED if settings.seed is None else settings.seed


def held_out(case: Case) -> Exclude:
    """Rules out the demos that would hand the model an answer to this very question."""
    keys = {same_question_key(turn) for turn in case.turns}
    return lambda demo: same_question_key(demo.question) in keys


async def _for_each(
    items: Sequence[int], work: Callable[[int], Awaitable[None]], workers: int
) -> None:
    """Keep enough items under way for the engine to batch them. The first failure ends all."""
    queue = iter(items)

    async def worker() -> None:
        for item in queue:
            await work(item)

    await asyncio.gather(*(worker() for _ in range(workers)))


async def _samples(assistant: Assistant, case: Case, n: int) -> list[list[Reply]]:
    seed, exclude = run_seed(assistant.settings), held_out(case)

    async def follow_up(sample: int, first: Reply) -> list[Reply]:
        replies = [first]
        for turn in range(1, len(case.turns)):
            messages = case.messages([reply.text for reply in replies])
            own_seed = case.seed(seed, sample, turn)
            replies.append(await assistant.aask(messages, exclude=exclude, seed=own_seed))
        return replies

    firsts = await assistant.asample(case.messages(), n, exclude=exclude, seed=case.seed(seed))
    return await asyncio.gather(*(follow_up(*numbered) for numbered in enumerate(firsts)))
