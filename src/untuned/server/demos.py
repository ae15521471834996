"""The routes with which the page browses, searches and changes the pool."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import ConfigDict

from untuned.errors import DataError
from untuned.pool import Library
from untuned.pool.pool import UnknownDemo
from untuned.records import demo_json
from untuned.server.body import Body, read
from untuned.server.failures import ApiError


class _NewDemo(Body):
    model_config = ConfigDict(extra="forbid")

    question: str
    answer: str
    pinned: bool = False


class _Edit(Body):
    model_config = ConfigDict(extra="forbid")

    question: str | None = None
    answer: str | None = None
    pinned: bool | None = None


def demo_routes(library: Library, read_only: bool) -> APIRouter:
    router = APIRouter()

    @contextmanager
    def changing() -> Iterator[None]:
        if read_only:
            raise ApiError(403, "This server was started with --read-only.", code="read_only")
        with _refusals():
            yield

    @router.get("/api/demos")
    def browse(
        q: Annotated[str, Query(max_length=1000)] = "",
        offset: Annotated[int, Query(ge=0, le=2**53)] = 0,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
    ) -> dict[str, Any]:
        demos = library.search(q, limit) if q.strip() else library.page(offset, limit)
        return {"total": len(library), "demos": [demo_json(demo) for demo in demos]}

    @router.get("/api/demos/{id}")
    def get(id: str) -> dict[str, Any]:
        with _refusals():
            return demo_json(library.get(id))

    @router.post("/api/demos", status_code=201)
    async def add(request: Request) -> dict[str, Any]:
        with changing():
            new = (await read(request, _NewDemo)).model_dump()
            return demo_json(await run_in_threadpool(library.add, source="web page", **new))

    @router.patch("/api/demos/{id}")
    async def edit(id: str, request: Request) -> dict[str, Any]:
        with changing():
            changes = (await read(request, _Edit)).model_dump()
            return demo_json(await run_in_threadpool(library.edit, id, **changes))

    @router.delete("/api/demos/{id}")
    def remove(id: str) -> dict[str, Any]:
        with changing():
            library.remove(id)
        return {"id": id, "deleted": True}

    return router


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except UnknownDemo as error:
        raise ApiError(404, str(error), code="unknown_demo") from error
    except DataError as error:
        raise ApiError(400, str(error)) from error
