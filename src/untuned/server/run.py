"""Listens, serves until told to stop, and stops cleanly."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn

from untuned.assistant import Assistant
from untuned.errors import UntunedError
from untuned.server.access import Access
from untuned.server.app import create_app
from untuned.server.places import Places

GRACE_SECONDS = 5.0


def listen(access: Access) -> socket.socket:
    """Take the port. Do it before loading a model, so that a clash is found at once."""
    family = socket.AF_INET6 if ":" in access.host else socket.AF_INET
    try:
        listener = socket.create_server((access.host, access.port), family=family)
    except OSError as error:
        raise UntunedError(
            f"Cannot listen on {access.host}, port {access.port}: {error.strerror}. "
            "Choose another --port or --host."
        ) from error
    # asyncio leaves this off on a socket it did not make, which delays each reply by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """Run it with `run([listener])`. Stop it with a signal, or by setting `should_exit`."""

    def __init__(
        self, assistant: Assistant, access: Access, on_ready: Callable[[], object] = lambda: None
    ) -> None:
        self.interrupted = False
        self._places = Places(access.queue)
        self._on_ready = on_ready
        self._hurry = False
        app = create_app(assistant, access, self._places)
        # uvicorn's access log would hold URLs, and so searches.
        config = uvicorn.Config(
            app, lifespan="off", ws="none", log_level="error", access_log=False, server_header=False
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # uvicorn's own handler raises the signal again later, which would skip closing the engine.
        self.interrupted |= sig == signal.SIGINT
        self._hurry = self.should_exit
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        ending = asyncio.create_task(self._end_requests())
        await super().shutdown(sockets)
        ending.cancel()

    async def _end_requests(self) -> None:
        if self._places.taken:
            logging.getLogger("untuned").info(
                f"Stopping. Answers in progress have {GRACE_SECONDS:g} s; Ctrl-C ends them now."
            )
        clock = asyncio.get_running_loop().time
        deadline = clock() + GRACE_SECONDS
        while clock() < deadline and not self._hurry:
            await asyncio.sleep(0.05)
        self._places.closed.set()
        # Time to send the errors. Whoever is still there is neither reading nor sending.
        await asyncio.sleep(1)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
