"""Runs every stream to one server on one event loop, in a background thread."""

import asyncio
import threading
from collections.abc import AsyncIterator, Coroutine, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar

from untuned.engines.base import Engine
from untuned.engines.job import Job
from untuned.engines.remote.address import Address
from untuned.engines.remote.client import Client
from untuned.engines.remote.detect import open_dialect
from untuned.engines.remote.exchange import Exchange
from untuned.errors import EngineError, InputError
from untuned.settings import Settings
from untuned.tokenizer import Tokenizer

T = TypeVar("T")

_PATIENCE = 120
_CLOSED = "The engine was closed before the reply ended."


class RemoteEngine(Engine):
    """A model on a server. At most `concurrency` samples are written at once."""

    def __init__(self, settings: Settings, tokenizer: Tokenizer) -> None:
        if not settings.url:
            raise InputError(
                f"The {settings.engine} engine needs the server's address. "
                "Give it as in --url http://127.0.0.1:8000"
            )
        self._client = Client(Address.parse(settings.url), _PATIENCE)
        self._lock = threading.Lock()
        self._closed = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="remote", daemon=True)
        self._thread.start()
        try:
            self._dialect = self._wait_for(open_dialect(self._client, settings, tokenizer))
        except BaseException:
            self.close()
            raise
        self.context = self._dialect.context
        self.concurrency = settings.concurrency or self._dialect.concurrency
        self._slots = _Slots(self.concurrency)

    def submit(self, job: Job) -> None:
        def settle(future: Future[None]) -> None:
            if future.cancelled():
                if not job.cancelled:
                    job.fail(EngineError(_CLOSED))
            elif error := future.exception():
                job.fail(error)
            else:
                job.done()

        future = self._start(self._write(job))
        # Cancelling closes the connection, which is how a server learns to stop.
        job.on_cancel = future.cancel
        future.add_done_callback(settle)
        if job.cancelled:
            future.cancel()

    def logprobs(self, ids: Sequence[int], start: int) -> list[float]:
        return self._wait_for(self._score(list(ids)))[start - 1 :]

    def describe(self) -> dict[str, str | None]:
        dialect = self._dialect
        return {"engine": dialect.name, "precision": dialect.precision, "weights": dialect.weights}

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if not self._closed:
                return asyncio.run_coroutine_threadsafe(work, self._loop)
        work.close()
        refused: Future[T] = Future()
        refused.cancel()
        return refused

    def _wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        future = self._start(work)
        try:
            return future.result()
        except CancelledError:
            raise EngineError(_CLOSED) from None
        finally:
            future.cancel()

    async def _write(self, job: Job) -> None:
        samples = range(job.sampling.n)
        size = min(self._dialect.samples_per_request, self.concurrency)
        try:
            async with asyncio.TaskGroup() as requests:
                for first in samples[::size]:
                    requests.create_task(self._exchange(job, samples[first : first + size]))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _exchange(self, job: Job, samples: range) -> None:
        async with self._slots.hold(len(samples)):
            await Exchange(self._dialect, job, samples).run()

    async def _score(self, ids: list[int]) -> list[float]:
        async with self._slots.hold(1):
            found = await self._dialect.logprobs(ids)
        if len(found) != len(ids) - 1:
            raise EngineError(
                f"{self._client.name} scored {len(found) + 1} of {len(ids)} tokens. "
                "Lower --context to what it holds."
            )
        return found

    async def _shut_down(self) -> None:
        others = asyncio.all_tasks() - {asyncio.current_task()}
        for task in others:
            task.cancel()
        await asyncio.gather(*others, return_exceptions=True)
        await self._client.close()


class _Slots:
    """A semaphore that hands out several places at once, in order of arrival."""

    def __init__(self, count: int) -> None:
        self._free = asyncio.Semaphore(count)
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def hold(self, count: int) -> AsyncIterator[None]:
        async with AsyncExitStack() as held:
            # One taker at a time, or two could each hold half of what the other needs.
            async with self._turn:
                for _ in range(count):
                    await held.enter_async_context(self._free)
            yield
