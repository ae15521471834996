"""Tells a stalled server from a busy one."""

import asyncio
import math
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress

from untuned.errors import InputError

QUEUE_FACTOR = 10


class Watchdog:
    """Ends a request with `TimeoutError` after `patience` seconds of silence.

    A request with no data yet may be in the server's queue. It waits up to `QUEUE_FACTOR` times
    as long, provided that the server keeps writing to other requests.
    """

    def __init__(self, default_patience: float) -> None:
        self.patience = _patience(default_patience)
        self._heard_by_any = -math.inf

    @asynccontextmanager
    async def watch(self) -> AsyncIterator[Callable[[], None]]:
        """Call what this yields whenever data arrives."""
        loop = asyncio.get_running_loop()
        began = time.monotonic()
        heard: float | None = None
        timer: asyncio.TimerHandle

        def feed() -> None:
            nonlocal heard
            heard = self._heard_by_any = time.monotonic()

        def check() -> None:
            nonlocal timer
            queued = min(max(began, self._heard_by_any), began + (QUEUE_FACTOR - 1) * self.patience)
            left = (heard or queued) + self.patience - time.monotonic()
            if left > 0:
                timer = loop.call_later(left, check)
            else:
                limit.reschedule(loop.time())

        async with asyncio.timeout(None) as limit:
            timer = loop.call_later(self.patience, check)
            try:
                yield feed
            finally:
                timer.cancel()


def _patience(default: float) -> float:
    text = os.environ.get("UNTUNED_TIMEOUT") or str(default)
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise InputError(f"UNTUNED_TIMEOUT must be a number of seconds above 0, not '{text}'.")
