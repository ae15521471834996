"""The sequences being written now: how one joins, and the step they all take together."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from untuned import progress
from untuned.engines.job import Job
from untuned.engines.local.cache import PrefixCache
from untuned.engines.local.runner import Runner
from untuned.engines.local.sampler import Sampler, log_softmax
from untuned.errors import EngineError
from untuned.prompt.packing import shared_length
from untuned.tokenizer import Detokenizer, Tokenizer

if TYPE_CHECKING:
    from untuned.engines.local.runner import Logits

_SHARING_STEP = 32
"""Rounding the common prefix down keeps it the same as requests come and go."""


@dataclass(slots=True)
class Request:
    """A job, and how far its samples have been started."""

    job: Job
    started: int = 0
    logits: "Logits | None" = None
    """The end of its prefill, which all its samples share."""


@dataclass(slots=True)
class Sample:
    job: Job
    index: int
    sampler: Sampler
    detokenizer: Detokenizer
    token: int = -1
    """Drawn, but not yet given to the model."""
    over: bool = False


class Batch:
    """Sample `i` lives in the runner's row `i`."""

    def __init__(self, runner: Runner, tokenizer: Tokenizer, end_ids: frozenset[int]) -> None:
        self._runner = runner
        self._tokenizer = tokenizer
        self._end_ids = end_ids
        # Training pads the output layer with rows that stand for no token.
        self._vocabulary = tokenizer.backend.get_vocab_size()
        self._cache = PrefixCache(runner)
        self._changed = False
        self.samples: list[Sample] = []

    def has_room(self, job: Job) -> bool:
        return self._cache.fits(len(self.samples) + 1, self._longest(_length(job)))

    def start(self, request: Request, abandoned: Callable[[], bool]) -> None:
        """Prefill the request's next sample, where no row holds it, and draw its first token."""
        job, ids, row = request.job, request.job.prompt.ids, len(self.samples)
        repeatable = job.sampling.seed is not None or job.sampling.temperature == 0
        cached = self._cache.open(ids, self._longest(_length(job)), exact=repeatable)
        if cached < len(ids) or request.logits is None:
            request.logits = self._read_prompt(job, row, cached, abandoned)
        if request.logits is None:
            self._cache.close(row)
            return
        index = request.started
        sample = Sample(job, index, Sampler(job.sampling, index), Detokenizer(self._tokenizer, ids))
        self.samples.append(sample)
        self._changed = True
        request.started += 1
        self._advance(sample, request.logits[-1])

    def step(self) -> None:
        """Give every unfinished sample one more token."""
        self.sweep()
        if not self.samples:
            return
        rows = self._cache.rows[: len(self.samples)]
        if self._changed:
            first = self.samples[0].job.prompt.ids
            common = min(shared_length(first, sample.job.prompt.ids) for sample in self.samples)
            self._runner.share(first[: common - common % _SHARING_STEP])
            self._changed = False
        tokens = [sample.token for sample in self.samples]
        logits = self._runner.decode(tokens, [len(row.ids) for row in rows])
        for sample, row, scores in zip(self.samples, rows, logits, strict=True):
            row.ids.append(sample.token)
            self._advance(sample, scores)

    def sweep(self) -> None:
        """Free the rows of finished and cancelled samples."""
        for row in reversed(range(len(self.samples))):
            if self.samples[row].over or self.samples[row].job.cancelled:
                self._cache.close(row)
                self.samples[row] = self.samples[-1]
                self.samples.pop()
                self._changed = True

    def logprobs(self, ids: Sequence[int], start: int) -> list[float]:
        """Needs an empty batch."""
        context = ids[:-1]
        cached = self._cache.open(ids[: start - 1], len(ids), exact=True)
        found: list[float] = []
        for logits in self._prefill(0, context, _resume_at(cached, len(context)), start - 1):
            targets = list(ids[start + len(found) :][: len(logits)])
            if targets:
                found += log_softmax(logits)[np.arange(len(targets)), targets].tolist()
        self._cache.close(0)
        return found

    def fail(self, error: EngineError) -> None:
        """End every sample, and trust no KV, after the runner failed."""
        for job in {sample.job for sample in self.samples}:
            job.cancel()
            job.fail(error)
        self.samples = []
        self._cache.clear()

    def _read_prompt(
        self, job: Job, row: int, cached: int, abandoned: Callable[[], bool]
    ) -> "Logits | None":
        """The logits at the prompt's end, or None if it was abandoned on the way."""
        ids = job.prompt.ids
        head = ids[: job.prompt.head_tokens]
        # After a cut, most of a head is already here, and is not worth a file of its own.
        is_new = cached < len(head) // 2
        if is_new and self._runner.restore(row, head):
            self._cache.wrote(row, head, 0)
            cached, is_new = len(head), False
        cached = _resume_at(cached, len(ids))
        if job.cached_tokens is None:
            job.cached_tokens = cached
        with progress.task("Reading the fixed demos") if is_new else nullcontext():
            for chunk in self._prefill(row, ids, cached, keep_from=len(ids) - 1):
                if abandoned():
                    return None
                logits = chunk
            if is_new:
                self._runner.save(row, head)
        return logits

    def _prefill(
        self, row: int, ids: Sequence[int], start: int, keep_from: int
    ) -> Iterator["Logits"]:
        """Yields, chunk by chunk, the logits of the positions from `keep_from` on."""
        # Even chunks never leave a single token, which would take the decoding kernel.
        chunks = -(-(len(ids) - start) // self._runner.chunk)
        for left in range(chunks, 0, -1):
            end = start + (len(ids) - start) // left
            keep = max(0, end - max(start, keep_from))
            logits = self._runner.prefill(row, ids[start:end], start, keep)
            self._cache.wrote(row, ids[start:end], start)
            start = end
            yield logits

    def _advance(self, sample: Sample, logits: "Logits") -> None:
        job = sample.job
        sample.token = sample.sampler.draw(logits[: self._vocabulary])
        ended = sample.token in self._end_ids
        stopped = job.write(sample.index, "" if ended else sample.detokenizer.add(sample.token))
        if ended or stopped or job.tokens[sample.index] >= job.prompt.max_tokens:
            sample.over = True
            job.finish(sample.index, "stop" if ended else "length")
            if job.all_finished:
                job.done()

    def _longest(self, new: int) -> int:
        return max([new, *(_length(sample.job) for sample in self.samples)])


def _length(job: Job) -> int:
    return job.prompt.tokens + job.prompt.max_tokens


def _resume_at(cached: int, length: int) -> int:
    # At least two tokens are fed: one would take the decoding kernel, and round differently.
    return max(0, min(cached, length - 2))
