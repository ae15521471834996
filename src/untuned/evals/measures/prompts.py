"""What a prompt costs, and how likely it makes a reference answer. Nothing is generated."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

from untuned import progress
from untuned.assistant import Assistant
from untuned.errors import ContextOverflow
from untuned.evals.answers import checked
from untuned.evals.generate import MAY_CHANGE, held_out, run_header, run_seed
from untuned.evals.questions import Case, digest
from untuned.journal import Journal, read_journal

LOSS_TOKENS = 128
_KIND = "prompts"


@dataclass(frozen=True, slots=True)
class Measured:
    """One question's prompt."""

    index: int
    uncached_demo_tokens: int
    loss: float | None
    """Nats a token, over the start of the reference answer."""


def measure_prompts(
    assistant: Assistant,
    cases: Sequence[Case],
    only: Sequence[int],
    loss_tokens: int | None = LOSS_TOKENS,
    output: Path | None = None,
) -> list[Measured]:
    """For the cases at the places in `only`. With no `loss_tokens`, no loss is taken.

    `output` is a file to keep results in, and to resume from.
    """
    with ExitStack() as stack:
        journal, done = None, {}
        if output:
            references = digest([case.reference for case in cases])
            extra = {"loss_tokens": loss_tokens, "references_hash": references}
            header = run_header(assistant, cases) | extra
            journal = stack.enter_context(Journal(output, _KIND, header, MAY_CHANGE))
            done = read_measured(output)
        missing = [index for index in only if index not in done]
        if loss_tokens:
            assistant.load()
        with progress.task("Measuring prompts", len(missing)) as advance:
            for index in missing:
                try:
                    done[index] = one = _measure(assistant, index, cases[index], loss_tokens)
                except ContextOverflow as error:
                    logging.getLogger("untuned").warning(f"Skipped question {index + 1}: {error}")
                else:
                    if journal:
                        journal.append(asdict(one))
                advance(1)
    return [done[index] for index in only if index in done]


def read_measured(path: Path) -> dict[int, Measured]:
    """By index."""
    _, records = read_journal(path, _KIND)
    read = (checked(Measured, one, f"Line {at} of {path}") for at, one in enumerate(records, 2))
    return {one.index: one for one in read}


def _measure(assistant: Assistant, index: int, case: Case, loss_tokens: int | None) -> Measured:
    messages, exclude = case.messages(), held_out(case)
    seed = case.seed(run_seed(assistant.settings))
    prompt = assistant.prompt(messages, exclude=exclude, seed=seed)
    head_only = assistant.prompt(messages, exclude=exclude, seed=seed, tail_tokens=0)
    # The head is computed once for all questions, so only the tail's demos cost anything.
    uncached = max(prompt.tokens - head_only.tokens, 0)
    if not (loss_tokens and case.reference):
        return Measured(index, uncached, None)
    logprobs = assistant.logprobs(
        messages, case.reference, max_tokens=loss_tokens, exclude=exclude, seed=seed
    )
    return Measured(index, uncached, -fmean(logprobs) if logprobs else None)
