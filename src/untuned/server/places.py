"""The bounded queue: each request holds a place until it is answered or abandoned."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from untuned.server.failures import ApiError

RETRY_SECONDS = 5


class Places:
    """Counts requests in progress. The engine decides which of them run and which wait."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.taken = 0
        self.closed = asyncio.Event()
        """Set it to end the requests in progress with an error."""

    async def hold(self, work: Callable[[], Coroutine[Any, Any, None]], receive: Receive) -> None:
        """Do `work` in a place, cancelling it as soon as the client leaves or the server stops."""
        if self.taken >= self.limit:
            raise ApiError(
                429,
                f"The queue is full, with {self.limit} requests in progress. Try again shortly.",
                code="queue_full",
                headers={"Retry-After": str(RETRY_SECONDS)},
            )
        self.taken += 1
        working = asyncio.create_task(work())
        closed = asyncio.create_task(self.closed.wait())
        # The body has been read, so the only message still to come is the disconnect.
        tasks = [working, closed, asyncio.ensure_future(receive())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self.taken -= 1
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        if working in done:
            return working.result()
        if closed in done:
            raise ApiError(503, "The server is shutting down. Ask again when it is back.")
        raise ClientDisconnect
