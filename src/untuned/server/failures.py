"""Turns every failure into an error in OpenAI's shape."""

import logging
import traceback
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fastapi.responses import JSONResponse

from untuned.errors import ContextOverflow, InputError, ModelError, UntunedError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


@dataclass
class ApiError(Exception):
    """A request that gets no answer, and why."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)

    def body(self) -> dict[str, Any]:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _TYPES.get(self.status, usual)
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, self.headers)


def explain(error: Exception) -> ApiError:
    """What to tell the client. The log never gets an error's text, which may quote a message."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ContextOverflow):
        return ApiError(400, str(error), "messages", "context_length_exceeded")
    # The model is loaded by now, so a ModelError is about what this request asks of it.
    if isinstance(error, InputError | ModelError):
        return ApiError(400, str(error))
    logger, kind = logging.getLogger("untuned"), type(error).__name__
    if isinstance(error, UntunedError):
        logger.error(f"A request failed with {kind}. Its client was told why.")
        return ApiError(500, str(error))
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error(f"A request failed with an unexpected {kind}, at:\n{frames}")
    return ApiError(500, f"The server failed with {kind}. Its log says where.")
