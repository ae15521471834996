"""Joins a pool, a prompt and an engine into replies."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import asdict, replace
from typing import Any, Self

from untuned.engines.base import Engine
from untuned.engines.choose import start_engine
from untuned.engines.job import Piece
from untuned.engines.stream import Stream
from untuned.errors import EngineError, InputError, ModelError
from untuned.hub import Checkpoint
from untuned.pool import Library
from untuned.prompt.conversation import Conversation, Messages
from untuned.prompt.methods import method_for, temperature_for
from untuned.prompt.packing import build_prompt, shared_length
from untuned.records import Prompt, Reply, Sampling
from untuned.retrieval import Exclude, Retrieval
from untuned.settings import DEFAULT_MODEL, MAX_SAMPLES, Settings
from untuned.tokenizer import Tokenizer


class Assistant:
    """A base model that answers questions. Safe to share between threads and tasks.

    Keywords are the fields of `Settings`. Those that describe one request, such as `method`,
    `system`, `seed` and `max_tokens`, can also be given to each call. Parts load on first use.
    """

    def __init__(self, model: Any = DEFAULT_MODEL, **options: Any) -> None:
        self.settings = Settings.of(model=model, **options)
        self.library = Library(self.settings.pool, self.settings.retriever)
        self._loading = threading.RLock()
        self._tokenizer: Tokenizer | None = None
        self._engine: Engine | None = None
        self._context: int | None = None
        self._can_search = False
        self._closed = False

    def ask(self, messages: Messages, **overrides: Any) -> Reply:
        """Answer a question, or the last message of a conversation."""
        return self.sample(messages, 1, **overrides)[0]

    def sample(self, messages: Messages, n: int, **overrides: Any) -> list[Reply]:
        """`n` answers to the same prompt."""
        return self.stream(messages, n=n, **overrides).collect()

    def stream(
        self, messages: Messages, *, n: int = 1, exclude: Exclude | None = None, **overrides: Any
    ) -> Stream:
        """The answer as pieces of text. Bad input is refused here, before any is generated."""
        settings = self.settings.for_request(**overrides)
        if not (isinstance(n, int) and 1 <= n <= MAX_SAMPLES):
            raise InputError(f"n must be a whole number from 1 to {MAX_SAMPLES}, not {n!r}.")
        chat = Conversation.of(messages, settings.system)
        self._load_prompt_parts(settings)
        asked = time.perf_counter()
        prompt = self._prompt(chat, settings, exclude)
        spent = time.perf_counter() - asked
        sampling = Sampling(temperature_for(settings), settings.top_p, settings.seed, n)
        return Stream(self.engine, prompt, sampling, spent)

    async def aask(self, messages: Messages, **overrides: Any) -> Reply:
        return (await self.asample(messages, 1, **overrides))[0]

    async def asample(self, messages: Messages, n: int, **overrides: Any) -> list[Reply]:
        stream = await asyncio.to_thread(self.stream, messages, n=n, **overrides)
        return await stream.acollect()

    async def astream(self, messages: Messages, **overrides: Any) -> AsyncIterator[Piece]:
        stream = await asyncio.to_thread(self.stream, messages, **overrides)
        async with aclosing(stream.__aiter__()) as pieces:
            async for piece in pieces:
                yield piece

    def prompt(
        self, messages: Messages, *, exclude: Exclude | None = None, **overrides: Any
    ) -> Prompt:
        """What the model would be given. Loads no weights. `exclude` rules demos out."""
        settings = self.settings.for_request(**overrides)
        return self._prompt(Conversation.of(messages, settings.system), settings, exclude)

    def logprobs(self, messages: Messages, answer: str, **overrides: Any) -> list[float]:
        """The log-probability of each token of `answer`, up to `max_tokens` of them."""
        prompt = self.prompt(messages, **overrides)
        gap = "" if prompt.text[-1].isspace() else " "
        # Tokenized after the prompt's end, since a text's first token is a special case.
        before = self.tokenizer.encode_plain(prompt.text[-32:])
        joined = self.tokenizer.encode_plain(prompt.text[-32:] + gap + answer.strip())
        answer_ids = joined[shared_length(before, joined) :][: prompt.max_tokens]
        return self.engine.logprobs(prompt.ids + answer_ids, prompt.tokens)

    def load(self) -> Self:
        """Load everything now, rather than on the first question."""
        self._load_prompt_parts(self.settings)
        _ = self.engine
        return self

    def describe(self) -> dict[str, Any]:
        """The settings, with what they resolved to: all that is needed to repeat a run."""
        resolved = {
            "context": self.context,
            "pool_hash": self.library.fingerprint(),
            "temperature": temperature_for(self.settings),
        }
        return asdict(self.settings) | resolved | self.engine.describe()

    @property
    def tokenizer(self) -> Tokenizer:
        with self._loading:
            if self._tokenizer is None:
                name, model = self.settings.tokenizer, self.settings.model
                revision = None if name else self.settings.revision
                try:
                    self._tokenizer = Tokenizer(Checkpoint.open(name or model, revision))
                except ModelError as error:
                    if name or not self.settings.is_remote:
                        raise
                    raise ModelError(
                        f"{error} If '{model}' is only the server's name for the model, give its "
                        "hub name or folder as --tokenizer."
                    ) from error
            return self._tokenizer

    @property
    def engine(self) -> Engine:
        with self._loading:
            if self._closed:
                raise EngineError("This assistant is closed. Make a new one.")
            if self._engine is None:
                self._engine = start_engine(self.settings, self.tokenizer)
            return self._engine

    @property
    def context(self) -> int:
        settings = self.settings
        if self._context is None:
            self._context = (
                self.engine.context
                if settings.is_remote
                else Checkpoint.open(settings.model, settings.revision).context(settings.context)
            )
        return self._context

    def close(self) -> None:
        with self._loading:
            self._closed = True
            if self._engine:
                self._engine.close()
                self._engine = None
            self.library.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _load_prompt_parts(self, settings: Settings) -> None:
        _ = self.tokenizer, self.context
        if settings.method != "chat-template" and not self._can_search:
            method = method_for(settings, self.context)
            if method.tail_tokens and method.tail == "retrieved":
                self.library.load()
                self._can_search = True

    def _prompt(self, chat: Conversation, settings: Settings, exclude: Exclude | None) -> Prompt:
        if settings.method == "chat-template":
            from untuned.prompt.chat_template import chat_template_prompt

            prompt = chat_template_prompt(chat, self.tokenizer, self.context, settings.max_tokens)
            return replace(prompt, stops=prompt.stops + settings.stop)

        method = method_for(settings, self.context)
        retrieval = Retrieval(self.library, method, exclude)
        found = retrieval.candidates(chat, self.tokenizer.count, self.context, settings.seed)
        prompt = build_prompt(
            chat, method, found, self.tokenizer, self.context, settings.max_tokens
        )
        return replace(prompt, stops=prompt.stops + settings.stop, excluded=len(retrieval.excluded))
