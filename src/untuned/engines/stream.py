"""One request as its caller sees it: text to read, from plain or async code."""

import asyncio
import queue
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import suppress
from typing import Self

from untuned.engines.base import Engine
from untuned.engines.job import Event, Job, Piece
from untuned.errors import EngineError
from untuned.records import Prompt, Reply, Sampling


class Stream:
    """Yields a reply's text as it is written, to `for` or `async for`.

    Generation starts with the iteration. Leaving the loop, or `close`, ends it.
    """

    def __init__(
        self, engine: Engine, prompt: Prompt, sampling: Sampling, spent: float = 0
    ) -> None:
        self.prompt = prompt
        self.replies: list[Reply] = []
        """One for each sample, once the stream has been read to its end."""
        self._engine = engine
        self._sampling = sampling
        self._spent = spent
        self._job: Job | None = None
        self._closed = False

    @property
    def reply(self) -> Reply:
        if not self.replies:
            raise EngineError("The reply is not finished. Read the stream to its end first.")
        return self.replies[0]

    def __iter__(self) -> Generator[Piece, None, None]:
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._start(events.put)
        try:
            while (piece := self._unwrap(events.get())) is not None:
                yield piece
        finally:
            self.close()

    def __aiter__(self) -> AsyncGenerator[Piece, None]:
        return self._aread(pieces=True)

    async def _aread(self, pieces: bool) -> AsyncGenerator[Piece, None]:
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[Event] = asyncio.Queue()

        def emit(event: Event) -> None:
            # Waking the reader's loop for each token costs more than reading the token did.
            if not pieces and isinstance(event, Piece):
                return
            with suppress(RuntimeError):  # The reader's loop has closed.
                loop.call_soon_threadsafe(events.put_nowait, event)

        self._start(emit)
        try:
            while (piece := self._unwrap(await events.get())) is not None:
                yield piece
        finally:
            self.close()

    def collect(self) -> list[Reply]:
        for _ in self:
            pass
        return self.replies

    async def acollect(self) -> list[Reply]:
        async for _ in self._aread(pieces=False):
            pass
        return self.replies

    def close(self) -> None:
        if self._job and not self._closed and not self.replies:
            self._job.cancel()
            # Wakes a reader in another thread or task.
            self._job.fail(EngineError("The stream was closed before the reply ended."))
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start(self, emit: Callable[[Event], None]) -> None:
        if self._job or self._closed:
            raise EngineError("A stream can be read only once. Ask again for a new one.")
        self._job = Job(self.prompt, self._sampling, emit, self._spent)
        self._engine.submit(self._job)

    def _unwrap(self, event: Event) -> Piece | None:
        if isinstance(event, BaseException):
            raise event
        if isinstance(event, Piece):
            return event
        self.replies = event
        return None
