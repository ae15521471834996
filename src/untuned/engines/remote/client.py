"""HTTP to one server: its key, retries, and every failure as an `EngineError`."""

import asyncio
import json
import math
import os
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from email.utils import parsedate_to_datetime
from itertools import count
from typing import Any, TypeVar

import httpx2

from untuned.engines.remote.address import Address, read_key
from untuned.errors import EngineError, InputError

T = TypeVar("T")
Json = dict[str, Any]

ATTEMPTS = 5
FIRST_BACKOFF = 0.5
LONGEST_WAIT = 60.0
MAX_REPLY_BYTES = 32 * 2**20
_CONNECT_SECONDS = 10.0


class ServerError(EngineError):
    """A failed request. `status` is None where the failure is not an HTTP status."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class TransientError(ServerError):
    """A failure that may pass. `wait` is how long the server asked us to stay away."""

    wait = 0.0


async def retrying(
    attempt: Callable[[], Awaitable[T]], repeatable: Callable[[], bool] = lambda: True
) -> T:
    """Run `attempt` until it succeeds, with backoff, for as long as it is `repeatable`."""
    for number in count(1):
        try:
            return await attempt()
        except TransientError as error:
            if not repeatable():
                raise ServerError(f"{error} The answer is incomplete.", error.status) from error
            if error.wait > LONGEST_WAIT:
                asked = f"It asks for a wait of {error.wait:.0f} s."
                raise ServerError(f"{error} {asked}", error.status) from error
            if number == ATTEMPTS:
                raise ServerError(f"{error} (Tried {number} times.)", error.status) from error
            # Jitter keeps many requests that failed together from returning together.
            backoff = FIRST_BACKOFF * 2 ** (number - 1) * random.uniform(0.5, 1)
            await asyncio.sleep(error.wait + backoff)
    raise AssertionError("unreachable")


class Client:
    """Talks to one address only: it follows no redirect, so its key goes nowhere else."""

    def __init__(self, address: Address, patience: float, key_variable: str | None = None) -> None:
        self.address = address
        self.name = f"The server at {address.root}"
        self._patience = _patience(patience)
        self._key_variable = key_variable or address.key_variable()
        self._key = read_key(self._key_variable) if self._key_variable else None
        self._http = httpx2.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx2.Timeout(self._patience, connect=_CONNECT_SECONDS),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=32),
            trust_env=not address.is_loopback,
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def call(self, url: str, body: Json | None = None) -> Json:
        """GET, or POST `body`, with retries. The reply must be a JSON object."""

        async def attempt() -> Json:
            async with self._open(url, body) as response:
                return self._parse(await self._read(response))

        return await retrying(attempt)

    @contextmanager
    def expecting(self, what: str) -> Iterator[None]:
        """Around code that reads a reply, so that one of another shape is a clear error."""
        try:
            yield
        except (LookupError, TypeError, AttributeError) as error:
            raise ServerError(f"{self.name} did not reply with {what}. Check its URL.") from error

    @asynccontextmanager
    async def _open(self, url: str, body: Json | None) -> AsyncIterator[httpx2.Response]:
        content = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"} if content else {}
        try:
            method = "POST" if content else "GET"
            async with self._http.stream(method, url, content=content, headers=headers) as response:
                if not response.is_success:
                    raise self._refusal(response, await self._read(response))
                yield response
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise TransientError(
                f"{self.name} cannot be reached ({error or 'timed out'}). "
                "Start it, or check the URL."
            ) from error
        except httpx2.TimeoutException as error:
            raise ServerError(
                f"{self.name} stalled: it sent nothing for {self._patience:g} s. "
                "If it is only slow, set UNTUNED_TIMEOUT to more seconds."
            ) from error
        except httpx2.HTTPError as error:
            raise TransientError(f"{self.name} broke the connection. See its log.") from error

    async def _read(self, response: httpx2.Response) -> bytes:
        data = bytearray()
        async for chunk in response.aiter_bytes():
            data += chunk
            if len(data) > MAX_REPLY_BYTES:
                raise ServerError(f"{self.name} sent over {MAX_REPLY_BYTES} bytes. Check its URL.")
        return bytes(data)

    def _parse(self, data: bytes) -> Json:
        try:
            value = json.loads(data)
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise ServerError(
                f"{self.name} sent a reply that is not a JSON object: {self._quote(data)}. "
                "Check its URL."
            )
        if value.get("error") or value.get("object") == "error":
            raise ServerError(f"{self.name} failed: {self._quote(data)}. See its log.")
        return value

    def _refusal(self, response: httpx2.Response, data: bytes) -> ServerError:
        status = response.status_code
        cause = f"{self.name} answered {status} to {response.url.path}: {self._quote(data)}."
        if status in (408, 429) or (status >= 500 and status != 501):
            fix = "Lower the concurrency, or try later." if status == 429 else "See its log."
            error = TransientError(f"{cause} {fix}", status)
            error.wait = _seconds_until(response.headers.get("Retry-After", ""))
            return error
        if status in (401, 403) and self._key:
            fix = f"Check the key in {self._key_variable}."
        elif status in (401, 403):
            fix = (
                "No key was sent, as none is set for this URL. "
                f"Set UNTUNED_REMOTE_KEY to the key and UNTUNED_URL to {self.address.root}"
            )
        elif status < 400:
            fix = "Redirects are not followed, so give the final URL."
        else:
            fix = "Check the URL, the model's name and the settings."
        return ServerError(f"{cause} {fix}", status)

    def _quote(self, data: bytes) -> str:
        """The server's own words, short and without the key."""
        said: Any = data.decode(errors="replace")
        with suppress(ValueError, RecursionError):
            said = json.loads(said)
        for name in ("error", "message", "detail"):
            if isinstance(said, dict):
                said = said.get(name, said)
        text = str(said).replace(self._key, "<key>") if self._key else str(said)
        return repr(" ".join(text.split())[:300])


def _patience(default: float) -> float:
    text = os.environ.get("UNTUNED_TIMEOUT") or str(default)
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise InputError(f"UNTUNED_TIMEOUT must be a number of seconds above 0, not '{text}'.")


def _seconds_until(retry_after: str) -> float:
    """Retry-After holds seconds or a date."""
    with suppress(ValueError):
        return max(0, float(retry_after))
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0
