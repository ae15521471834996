"""HTTP to one server: its key, its streams, and every failure as an `EngineError`."""

import json
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import aiohttp

from untuned.engines.remote.address import Address, read_key
from untuned.engines.remote.retry import ServerError, TransientError, retrying, seconds_until
from untuned.engines.remote.watchdog import Watchdog

Json = dict[str, Any]

MAX_MESSAGE_BYTES = 64 * 2**20
_CONNECT_SECONDS = 10
# Under the 5 s after which uvicorn and llama-server hang up, so that the two never cross.
_IDLE_SECONDS = 4
_NOT_EVENTS = (b":", b"event:", b"id:", b"retry:")


class Client:
    """Talks to one address only: it follows no redirect, so its key goes nowhere else."""

    def __init__(self, address: Address, patience: float, key_variable: str | None = None) -> None:
        self.address = address
        self.name = f"The server at {address.root}"
        self._watchdog = Watchdog(patience)
        self._key_variable = key_variable or address.key_variable()
        self._key = read_key(self._key_variable) if self._key_variable else None
        self._session: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def call(self, url: str, body: Json | None = None, *, retry: bool = True) -> Json:
        """GET, or POST `body`. The reply must be a JSON object."""

        async def attempt() -> Json:
            reply = bytearray()
            await self._request(url, body, lambda data: self._keep(reply, data))
            return self._parse(reply)

        return await retrying(attempt, lambda: retry)

    async def stream(self, url: str, body: Json, take: Callable[[Json], bool]) -> None:
        """POST once, and pass on each server-sent event or JSON line. True from `take` hangs up."""
        pending = bytearray()

        def read_line(line: bytes | bytearray) -> bool:
            event = line.removeprefix(b"data:").strip()
            if not event or event == b"[DONE]" or line.startswith(_NOT_EVENTS):
                return False
            return take(self._parse(event))

        def read(data: bytes) -> bool:
            self._keep(pending, data)
            if b"\n" not in data:
                return False
            *lines, rest = pending.split(b"\n")
            pending[:] = rest
            return any(map(read_line, lines))

        hung_up = await self._request(url, body, read)
        # Half of an event is the mark of a cut stream, which the caller notices and reports.
        if not hung_up and not pending.startswith(b"data:"):
            read_line(pending)

    @contextmanager
    def expecting(self, what: str) -> Iterator[None]:
        """Around code that reads a reply, so that one of another shape is a clear error."""
        try:
            yield
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise ServerError(f"{self.name} did not reply with {what}. Check its URL.") from error

    async def _request(self, url: str, body: Json | None, read: Callable[[bytes], bool]) -> bool:
        """Give `read` the reply's bytes as they come. True if it asked to hang up."""
        self._session = self._session or self._open_session()
        method = "GET" if body is None else "POST"
        try:
            async with (
                self._watchdog.watch() as feed,
                self._session.request(method, url, json=body, allow_redirects=False) as response,
            ):
                if response.status >= 300:
                    raise await self._refusal(response)
                async for data in response.content.iter_any():
                    feed()
                    if read(data):
                        return True
                return False
        except (aiohttp.ClientSSLError, aiohttp.InvalidURL) as error:
            raise ServerError(
                f"{self.name} cannot be used ({error}). Check the URL, and its certificate."
            ) from error
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            refused = isinstance(error.__cause__, ConnectionRefusedError)
            cause = "connection refused" if refused else error.strerror or "timed out"
            raise TransientError(
                f"{self.name} cannot be reached ({cause}). Start it, or check the URL."
            ) from error
        except TimeoutError as error:
            raise ServerError(
                f"{self.name} stalled: it sent nothing for {self._watchdog.patience:g} s. "
                "If it is only slow, set UNTUNED_TIMEOUT to more seconds."
            ) from error
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise TransientError(f"{self.name} broke the connection. See its log.") from error

    def _open_session(self) -> aiohttp.ClientSession:
        # aiohttp's own `trust_env` would also send passwords from ~/.netrc.
        direct = self.address.is_loopback or urllib.request.proxy_bypass(self.address.host)
        scheme = self.address.api.partition(":")[0]
        return aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=None if direct else urllib.request.getproxies().get(scheme),
        )

    def _keep(self, kept: bytearray, data: bytes) -> bool:
        kept.extend(data)
        if len(kept) > MAX_MESSAGE_BYTES:
            raise ServerError(
                f"{self.name} sent a message of over {MAX_MESSAGE_BYTES} bytes. Check its URL."
            )
        return False

    def _parse(self, data: bytes | bytearray) -> Json:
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

    async def _refusal(self, response: aiohttp.ClientResponse) -> ServerError:
        status, said = response.status, bytearray()
        async for data in response.content.iter_any():
            self._keep(said, data)
        cause = f"{self.name} answered {status} to {response.url.path}: {self._quote(said)}."
        if status in (408, 429) or (status >= 500 and status != 501):
            fix = "Lower the concurrency, or try later." if status == 429 else "See its log."
            wait = seconds_until(response.headers.get("Retry-After", ""))
            return TransientError(f"{cause} {fix}", status, wait)
        if status in (401, 403) and self._key:
            fix = f"Check the key in {self._key_variable}."
        elif status in (401, 403):
            fix = (
                "No key was sent, as none is set for this URL. Set UNTUNED_REMOTE_KEY to the key "
                f"and UNTUNED_URL={self.address.root} beside it."
            )
        elif status < 400:
            fix = "Redirects are not followed, so give the final URL."
        else:
            fix = "Check the URL, the model's name and the settings."
        return ServerError(f"{cause} {fix}", status)

    def _quote(self, data: bytes | bytearray) -> str:
        """The server's own words, short and without the key."""
        said: Any = data.decode(errors="replace")
        with suppress(ValueError, RecursionError):
            said = json.loads(said)
        for name in ("error", "message", "detail"):
            if isinstance(said, dict):
                said = said.get(name, said)
        text = str(said).replace(self._key, "<key>") if self._key else str(said)
        return repr(" ".join(text[:3000].split())[:300])


def clean_text(text: str | None) -> str:
    """A server's text, safe to print and store: JSON can carry half of a surrogate pair."""
    return "" if text is None else text.encode(errors="replace").decode()
