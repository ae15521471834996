"""Reads a request's JSON, within a limit on its size."""

from typing import TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, ValidationError

from untuned.server.failures import ApiError

MAX_BYTES = 2 * 2**20


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


Shape = TypeVar("Shape", bound=Body)


async def read(request: Request, shape: type[Shape]) -> Shape:
    """The body as `shape`, whatever its Content-Type says: `curl -d` calls JSON a form."""
    _limit(int(request.headers.get("content-length", 0)))
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        _limit(len(data))
    try:
        return shape.model_validate_json(data)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"])) or None
        cause = first["msg"].removeprefix("Value error, ").rstrip(".")
        raise ApiError(400, f"{param or 'The body'}: {cause}.", param) from None


def _limit(size: int) -> None:
    if size > MAX_BYTES:
        raise ApiError(
            413,
            f"The request is over the limit of {MAX_BYTES:,} bytes. Send less text, and no images.",
            code="request_too_large",
        )
