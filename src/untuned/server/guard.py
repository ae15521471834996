"""What every request passes through: the checks on who sent it, safe headers and the log."""

import logging
import time

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from untuned.server.access import Access
from untuned.server.failures import ApiError, explain

_HEADERS = {
    # Trusted types with no policy: the browser refuses to parse any string as HTML.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Guard:
    """Refuses strangers, and answers any failure below it with an error."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        began = time.perf_counter()
        status = None

        async def send_safely(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        try:
            self._check(scope["path"], Headers(scope=scope))
            await self._app(scope, receive, send_safely)
        except ClientDisconnect:
            status = "disconnected"
        except Exception as error:
            failure = explain(error)
            if status is None:
                await failure.response()(scope, receive, send_safely)
        _log(scope, status, time.perf_counter() - began)

    def _check(self, path: str, headers: Headers) -> None:
        access, host, origin = self._access, headers.get("host", ""), headers.get("origin")
        if not access.knows_host(host):
            raise ApiError(
                403,
                f"This server does not answer to the name '{host}'. If that name is yours, "
                "start the server with --allow-host.",
                code="foreign_host",
            )
        is_own = origin in (None, f"http://{host}", f"https://{host}")
        if not (is_own or (origin in access.allowed_origins and path.startswith("/v1/"))):
            raise ApiError(
                403,
                f"Pages from '{origin}' may not use this server. To let one use /v1, "
                "start the server with --allow-origin.",
                code="foreign_origin",
            )
        is_public = path in ("/", "/health") or path.startswith("/page/")
        if not (is_public or access.accepts(headers.get("authorization", ""))):
            raise ApiError(
                401,
                "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'.",
                code="invalid_api_key",
                headers={"WWW-Authenticate": "Bearer"},
            )


def _log(scope: Scope, status: int | str | None, seconds: float) -> None:
    # The route's pattern rather than the URL, which can hold a search or any other text.
    route = getattr(scope.get("route"), "path", "-")
    is_routine = status == 200 and (scope["method"] == "GET" or route == "/api/markdown")
    level = logging.DEBUG if is_routine else logging.INFO
    logging.getLogger("untuned").log(level, f"{scope['method']} {route} {status} {seconds:.2f} s")
