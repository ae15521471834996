"""Which failures are worth another try, and how long to wait before it."""

import random
import time
from asyncio import sleep
from collections.abc import Awaitable, Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

from untuned.errors import EngineError

T = TypeVar("T")

ATTEMPTS = 5
FIRST_BACKOFF = 0.5
LONGEST_WAIT = 60.0


class ServerError(EngineError):
    """A failed request. `status` is None where the failure is not an HTTP status."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class TransientError(ServerError):
    """A failure that may pass. `wait` is how long the server asked us to stay away."""

    def __init__(self, message: str, status: int | None = None, wait: float = 0) -> None:
        super().__init__(message, status)
        self.wait = wait


async def retrying(
    attempt: Callable[[], Awaitable[T]], repeatable: Callable[[], bool] = lambda: True
) -> T:
    """Run `attempt` until it succeeds, with backoff, for as long as it is `repeatable`."""
    tries = 0
    while True:
        try:
            return await attempt()
        except TransientError as error:
            tries += 1
            if not repeatable():
                raise
            if error.wait > LONGEST_WAIT:
                asked = f"It asks for a wait of {error.wait:.0f} s."
                raise TransientError(f"{error} {asked}", error.status, error.wait) from error
            if tries == ATTEMPTS:
                raise TransientError(f"{error} (Tried {tries} times.)", error.status) from error
            # Jitter keeps many requests that failed together from returning together.
            backoff = FIRST_BACKOFF * 2 ** (tries - 1) * random.uniform(0.5, 1)
            await sleep(error.wait + backoff)


def seconds_until(retry_after: str) -> float:
    """Retry-After holds seconds or a date."""
    with suppress(ValueError):
        return max(0, float(retry_after))
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0
