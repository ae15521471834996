"""A chat request: what is honoured, what is ignored and what is refused."""

from dataclasses import fields
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from untuned.server.body import Body
from untuned.server.failures import ApiError
from untuned.settings import Settings

MAX_MESSAGES = 1000
MAX_N = 16
MAX_STOPS = 16
MAX_STOP_CHARACTERS = 200

_NO_TOOLS = "A base model cannot call tools"
# Each field, the values of it that ask for nothing, and why any other cannot be honoured.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "tool_choice": (("auto", "none"), _NO_TOOLS),
    "function_call": (("auto", "none"), _NO_TOOLS),
    "response_format": (({"type": "text"},), "A base model cannot be held to a format"),
    "modalities": ((["text"],), "This model writes only text"),
    "audio": ((), "This model writes only text"),
    "web_search_options": ((), "This server cannot search the web"),
    "logprobs": ((False,), "This server does not return log-probabilities"),
    "top_logprobs": ((0,), "This server does not return log-probabilities"),
    "logit_bias": (({},), "This server does not bias tokens"),
    "frequency_penalty": ((0,), "This server applies no penalties"),
    "presence_penalty": ((0,), "This server applies no penalties"),
} | {option.name: ((), "Only the server's own flags set this") for option in fields(Settings)}


def _text(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if isinstance(kind, str) and kind not in ("text", "refusal"):
            raise ValueError(f"This model reads only text, not '{kind[:40]}' parts. Remove them")
        if not (isinstance(kind, str) and isinstance(part.get(kind), str)):
            raise ValueError('Each part must look like {"type": "text", "text": "..."}')
        texts.append(part[kind])
    return "\n".join(texts)


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_text)] = ""

    @model_validator(mode="before")
    @classmethod
    def _refuse_tool_turns(cls, given: Any) -> Any:
        if isinstance(given, dict):
            calls = given.get("tool_calls") or given.get("function_call")
            if calls or given.get("role") in ("tool", "function"):
                raise ValueError(f"{_NO_TOOLS}. Remove tool calls and their results")
        return given


class StreamOptions(Body):
    include_usage: bool | None = None


class ChatRequest(Body):
    model_config = ConfigDict(extra="allow")

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    model: str | None = None
    """Never looked at: any name gets the one model that is served."""
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = Field(None, ge=1, le=MAX_N)
    seed: int | None = None
    stop: list[Annotated[str, Field(max_length=MAX_STOP_CHARACTERS)]] | None = Field(
        None, max_length=MAX_STOPS, fail_fast=True
    )
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    method: str | None = Field(None, max_length=40)
    include_prompt: bool | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name in _UNSUPPORTED and value is not None:
                harmless, reason = _UNSUPPORTED[name]
                if value not in harmless:
                    message = f"{name}: {reason}. Leave it out."
                    raise ApiError(400, message, name, "unsupported_parameter")
        return self

    @property
    def ignored(self) -> list[str]:
        """The fields that were sent and have no effect, such as `tools` and `user`."""
        extra = self.model_extra or {}
        return [name for name in extra if name not in _UNSUPPORTED and extra[name] is not None]

    def overrides(self, settings: Settings) -> dict[str, Any]:
        """Keywords for `Assistant.stream`. Stops add to the server's own."""
        return self.model_dump(include={"method", "seed", "temperature", "top_p"}) | {
            "n": self.n or 1,
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "stop": (*settings.stop, *(self.stop or ())),
        }
