"""The servers that speak /v1/completions and take token ids: vLLM, SGLang and llama-server."""

from collections.abc import Sequence
from typing import ClassVar
from urllib.parse import quote

from untuned.engines.remote.client import Json, clean_text
from untuned.engines.remote.dialect import PROBE, Chunk, Dialect, optional_count
from untuned.engines.remote.retry import ServerError, retrying
from untuned.errors import ModelError
from untuned.records import Prompt, Sampling


class Completions(Dialect):
    """The part of /v1/completions that they all share."""

    owner: ClassVar[str]
    """What the server calls itself in /v1/models."""
    neutral: ClassVar[Json] = {}
    """Turns off the server's own samplers, whatever it or the model sets as their defaults."""
    concurrency = 256

    async def prepare(self, cards: list[Json]) -> None:
        self._use(self._require_card(cards))
        await self._check_tokenizer({"prompt": PROBE, "add_special_tokens": False})

    def body(self, prompt: Prompt, sampling: Sampling, samples: range) -> Json:
        return {
            "model": self.model,
            "prompt": prompt.ids,
            "max_tokens": prompt.max_tokens,
            "n": len(samples),
            "stream": True,
            "stream_options": {"include_usage": True},
            **self._shared_fields(prompt, sampling, samples.start),
            **self.neutral,
        }

    def read(self, event: Json) -> Chunk:
        choice = (event["choices"] or [{"text": ""}])[0]
        chunk = Chunk(
            int(choice.get("index") or 0), clean_text(choice["text"]), choice.get("finish_reason")
        )
        if usage := event.get("usage"):
            details = usage.get("prompt_tokens_details") or {}
            cached = details.get("cached_tokens", (event.get("timings") or {}).get("cache_n"))
            chunk.cached_tokens = optional_count(cached)
            chunk.prompt_tokens = optional_count(usage.get("prompt_tokens"))
            chunk.reply_tokens = optional_count(usage.get("completion_tokens"))
        return chunk

    async def logprobs(self, ids: Sequence[int]) -> list[float]:
        request = {"model": self.model, "prompt": ids, "max_tokens": 1, "echo": True, "logprobs": 1}
        reply = await self.client.call(self.url, request)
        with self.client.expecting("a completion"):
            found = (reply["choices"][0].get("logprobs") or {}).get("token_logprobs") or []
            if len(found) >= len(ids):
                return list(map(float, found[1 : len(ids)]))
        return await super().logprobs(ids)

    def _use(self, card: Json, context: int | None = None) -> None:
        self.url = f"{self.client.address.api}/completions"
        self.model = card["id"]
        self.weights = card.get("root") or self.model
        self.context = self._choose_context(context or card.get("max_model_len"))

    async def _check_tokenizer(self, request: Json) -> None:
        """Ids from another vocabulary would be accepted, and answered with nonsense."""
        url = f"{self.client.address.root}/tokenize"
        try:
            reply = await self.client.call(url, {"model": self.model, **request})
        except ServerError as error:
            if error.status not in (404, 405, 501):
                raise
            # A cluster's router may pass on only the routes under /v1.
            as_ids = await self._probe(self.tokenizer.encode(PROBE))
            matches = as_ids.text == (await self._probe(PROBE)).text
        else:
            with self.client.expecting("tokens"):
                matches = tuple(reply["tokens"]) == self.tokenizer.encode_plain(PROBE)
        if not matches:
            raise ModelError(self._wrong_tokenizer())

    async def _probe(self, prompt: str | Sequence[int]) -> Chunk:
        """A short greedy continuation, with the server's count of the prompt."""
        request = self.body(Prompt("", (), 4), Sampling(temperature=0), range(1))

        async def attempt() -> Chunk:
            whole = Chunk(0, "")

            def take(event: Json) -> bool:
                with self.client.expecting("a completion"):
                    chunk = self.read(event)
                whole.text += chunk.text
                whole.prompt_tokens = chunk.prompt_tokens or whole.prompt_tokens
                return len(whole.text) > len(PROBE)

            await self.client.stream(self.url, request | {"prompt": prompt}, take)
            return whole

        return await retrying(attempt)


class Vllm(Completions):
    name = owner = "vllm"
    neutral: ClassVar[Json] = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}
    has_own_seed = False


class Sglang(Completions):
    name = owner = "sglang"
    neutral = Vllm.neutral
    max_stops = 32
    _RESERVED_TOKENS = 6
    """Its scheduler refuses, or cuts, a prompt that comes this close to the context length."""

    async def prepare(self, cards: list[Json]) -> None:
        await super().prepare(cards)
        if own := next(card for card in cards if card["id"] == self.model).get("max_model_len"):
            self.context = min(self.context, own - self._RESERVED_TOKENS)

    async def logprobs(self, ids: Sequence[int]) -> list[float]:
        request = {
            "input_ids": ids,
            "sampling_params": {"max_new_tokens": 0},
            "return_logprob": True,
            "logprob_start_len": 0,
        }
        reply = await self.client.call(f"{self.client.address.root}/generate", request)
        with self.client.expecting("log-probabilities"):
            return [float(entry[0]) for entry in reply["meta_info"]["input_token_logprobs"][1:]]


class LlamaServer(Completions):
    name = "llama-server"
    owner = "llamacpp"
    max_stops = 64
    neutral: ClassVar[Json] = {
        # Naming the chain drops every other sampler, and puts these two in the usual order.
        "samplers": ["temperature", "top_p"],
        "top_k": 0,
        "min_p": 0,
        "repeat_penalty": 1,
        "mirostat": 0,
        "dynatemp_range": 0,
        "ignore_eos": False,
        "cache_prompt": True,
    }

    async def prepare(self, cards: list[Json]) -> None:
        card = self._require_card(cards)
        # Only as a router of several models does it give each a status.
        which = f"?model={quote(card['id'], safe='')}" if "status" in card else ""
        props = await self.client.call(f"{self.client.address.root}/props{which}")
        self._use(card, props["default_generation_settings"]["n_ctx"])
        # Slots share no cache, but the samples of one request share its prefill.
        self.concurrency = self.samples_per_request = max(1, props.get("total_slots", 1))
        await self._check_tokenizer({"content": PROBE})

    async def logprobs(self, ids: Sequence[int]) -> list[float]:
        return await Dialect.logprobs(self, ids)


KNOWN = {dialect.owner: dialect for dialect in (Vllm, Sglang, LlamaServer)}
