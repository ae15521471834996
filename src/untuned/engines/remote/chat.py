"""Asks an OpenAI-style chat model, such as a teacher or a judge, for whole replies."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Self

from untuned.engines.remote.address import OPENAI_URL, Address
from untuned.engines.remote.client import Client, Json, clean_text
from untuned.errors import InputError
from untuned.records import Message

_PATIENCE = 300


@dataclass(frozen=True, slots=True)
class ChatReply:
    """A chat model's answer."""

    text: str
    finish_reason: str
    """As the server gave it, or 'unknown'. Only 'stop' means that the text is whole."""


class ChatClient:
    """Use it with `async with`. `key_variable` names the environment variable of the key."""

    def __init__(
        self, url: str, model: str, *, concurrency: int = 8, key_variable: str | None = None
    ) -> None:
        if concurrency < 1:
            raise InputError(f"concurrency must be at least 1, not {concurrency}.")
        self._model = model
        self._slots = asyncio.Semaphore(concurrency)
        self._client = Client(Address.parse(url), _PATIENCE, key_variable)

    async def complete(
        self,
        messages: Sequence[Message | Mapping[str, str]],
        *,
        temperature: float,
        max_tokens: int,
        seed: int | None = None,
    ) -> ChatReply:
        """One reply. Failures that may pass are retried; the rest are an `EngineError`."""
        api = self._client.address.api
        body: Json = {
            "model": self._model,
            "messages": [asdict(m) if isinstance(m, Message) else dict(m) for m in messages],
            "temperature": temperature,
            # OpenAI's newer models refuse the old name, and many other servers ignore the new.
            "max_completion_tokens" if api == OPENAI_URL else "max_tokens": max_tokens,
        }
        if seed is not None:
            body["seed"] = seed
        async with self._slots:
            reply = await self._client.call(f"{api}/chat/completions", body)
        with self._client.expecting("a chat completion"):
            choice = reply["choices"][0]
            text = clean_text(choice["message"].get("content"))
            return ChatReply(text, str(choice.get("finish_reason") or "unknown"))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._client.close()
