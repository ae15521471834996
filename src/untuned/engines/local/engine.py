"""The local engine: one thread that admits waiting requests and steps the batch."""

import atexit
import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from untuned.engines.base import Engine
from untuned.engines.job import Job
from untuned.engines.local.batch import Batch, Request
from untuned.engines.local.runner import CONCURRENCY, Runner
from untuned.errors import EngineError, InputError
from untuned.tokenizer import Tokenizer

_CLOSED = "The engine was closed before the reply ended."


@dataclass(slots=True)
class _Scoring:
    ids: Sequence[int]
    start: int
    result: Future[list[float]]


class LocalEngine(Engine):
    """Batches continuously: a request joins as soon as there is a row for it."""

    def __init__(
        self,
        runner: Runner,
        tokenizer: Tokenizer,
        end_ids: frozenset[int],
        context: int,
        concurrency: int | None = None,
    ) -> None:
        self.context = context
        self._description = {
            "engine": runner.name,
            "precision": runner.precision,
            "weights": runner.weights,
        }
        self._batch = Batch(runner, tokenizer, end_ids)
        self._concurrency = concurrency or CONCURRENCY
        self._waiting: deque[Request | _Scoring] = deque()
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="untuned-engine", daemon=True)
        self._thread.start()
        # A thread that is still inside the runtime when Python exits would crash the process.
        atexit.register(self.close)

    def submit(self, job: Job) -> None:
        self._enqueue(Request(job))

    def logprobs(self, ids: Sequence[int], start: int) -> list[float]:
        if start < 1 or len(ids) > self.context:
            raise InputError(f"Scoring needs a prompt, and at most {self.context} tokens in all.")
        if start >= len(ids):
            return []
        scoring = _Scoring(ids, start, Future())
        self._enqueue(scoring)
        return scoring.result.result()

    def describe(self) -> dict[str, str | None]:
        return dict(self._description)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()
        atexit.unregister(self.close)

    def _enqueue(self, work: Request | _Scoring) -> None:
        with self._changed:
            if self._closed:
                raise EngineError("This engine is closed. Make a new assistant.")
            self._waiting.append(work)
            self._changed.notify()

    def _run(self) -> None:
        while self._wait_for_work():
            starting = None
            try:
                self._batch.sweep()
                if self._waiting and self._can_start(self._waiting[0]):
                    starting = self._waiting[0]
                    if self._start(starting):
                        self._waiting.popleft()
                else:
                    self._batch.step()
            except Exception as cause:
                error = EngineError(f"The model failed: {cause or type(cause).__name__}")
                error.__cause__ = cause
                if starting:
                    _fail(self._waiting.popleft(), error)
                self._batch.fail(error)
        self._batch.fail(EngineError(_CLOSED))
        for work in self._waiting:
            _fail(work, EngineError(_CLOSED))
        del self._batch

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._waiting or self._batch.samples)
            return not self._closed

    def _can_start(self, work: Request | _Scoring) -> bool:
        if isinstance(work, _Scoring):
            return not self._batch.samples
        has_place = len(self._batch.samples) < self._concurrency
        return work.job.cancelled or (has_place and self._batch.has_room(work.job))

    def _start(self, work: Request | _Scoring) -> bool:
        """Start one sample, or score. True when nothing of `work` is left waiting."""
        if isinstance(work, _Scoring):
            work.result.set_result(self._batch.logprobs(work.ids, work.start))
            return True
        job = work.job
        if not job.cancelled:
            self._batch.start(work, abandoned=lambda: job.cancelled or self._closed)
        return job.cancelled or work.started == job.sampling.n


def _fail(work: Request | _Scoring, error: EngineError) -> None:
    if isinstance(work, _Scoring):
        work.result.set_exception(error)
    else:
        work.job.fail(error)
