"""The routes, behind their guard."""

import time
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, JSONResponse, Response
from pydantic import Field
from starlette.exceptions import HTTPException

from untuned.assistant import Assistant
from untuned.server import markdown
from untuned.server.access import Access
from untuned.server.body import Body, read
from untuned.server.chat_request import ChatRequest
from untuned.server.completion import Completion, Json
from untuned.server.demos import demo_routes
from untuned.server.failures import ApiError
from untuned.server.guard import Guard
from untuned.server.places import Places
from untuned.settings import METHOD_NAMES

# Named here, since some systems' own tables call JavaScript plain text.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_PAGE = {path.name: path for path in (Path(__file__).parent / "page").iterdir()}


class _Markdown(Body):
    text: str = Field(max_length=100_000)


def create_app(assistant: Assistant, access: Access, places: Places) -> FastAPI:
    # No generated docs: their pages load scripts from elsewhere.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Guard, access=access)
    if access.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    app.add_exception_handler(HTTPException, _no_route)
    app.add_exception_handler(RequestValidationError, _bad_query)
    app.include_router(demo_routes(assistant.library, access.read_only))

    settings = assistant.settings
    name = _public_name(settings.model)
    model = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "untuned"}

    @app.post("/v1/chat/completions")
    async def complete(request: Request) -> Response:
        return Completion(await read(request, ChatRequest), assistant, name, places)

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{any_name:path}")
    async def get_model() -> Json:
        return model

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Json:
        return {"status": "ok", "requests": places.taken, "queue": places.limit}

    @app.get("/api/settings")
    async def page_settings() -> Json:
        shown = ("method", "temperature", "max_tokens", "seed")
        return {option: getattr(settings, option) for option in shown} | {
            "model": name,
            "methods": [m for m in METHOD_NAMES if m != "chat-template" or m == settings.method],
            "read_only": access.read_only,
        }

    @app.post("/api/markdown")
    async def parse_markdown(request: Request) -> Response:
        given = await read(request, _Markdown)
        return JSONResponse(await run_in_threadpool(markdown.tree, given.text))

    @app.api_route("/", methods=["GET", "HEAD"])
    async def index() -> Response:
        return await page_file("index.html")

    @app.get("/page/{file}")
    async def page_file(file: str) -> Response:
        if file not in _PAGE:
            raise HTTPException(404)
        return FileResponse(_PAGE[file], media_type=_TYPES.get(_PAGE[file].suffix))

    return app


def _public_name(model: str) -> str:
    """A folder goes by its last part, which keeps the server's paths from its clients."""
    folder = Path(model).expanduser()
    return folder.resolve().name if folder.is_dir() else model


async def _no_route(request: Request, error: Any) -> Response:
    message = (
        f"There is no {request.method} {request.url.path}. "
        "Chat with POST /v1/chat/completions; a client's base URL ends in /v1."
    )
    return ApiError(error.status_code, message, headers=error.headers or {}).response()


async def _bad_query(_: Request, error: Any) -> Response:
    first = error.errors()[0]
    return ApiError(400, f"{first['loc'][-1]}: {first['msg']}.", first["loc"][-1]).response()
