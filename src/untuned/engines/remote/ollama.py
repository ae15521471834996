"""Ollama, through its own API: its /v1/completions always applies the chat template."""

from untuned.engines.remote.client import Json, clean_text
from untuned.engines.remote.dialect import PROBE, TEXT_SLACK, Chunk, Dialect, log, optional_count
from untuned.records import Prompt, Sampling

DEFAULT_CONTEXT = 8192
"""Ollama sets memory aside for the whole context, so a model's own 128,000 is no default."""


class Ollama(Dialect):
    name = "ollama"
    max_stops = 64
    concurrency = 1
    count_slack: float | None = TEXT_SLACK
    cut_advice = "Ollama does that when the model repeats one token 30 times. Else see its log."

    async def prepare(self, cards: list[Json]) -> None:
        root = self.client.address.root
        self.url = f"{root}/api/generate"
        self.model = self.weights = self._require_card(cards)["id"]
        # Asked of the model's file, since a trial prompt would evict the one cached prefix.
        shown = await self.client.call(f"{root}/api/show", {"model": self.model, "verbose": True})
        facts = shown.get("model_info") or {}
        self.precision = (shown.get("details") or {}).get("quantization_level")
        own = facts.get(f"{facts.get('general.architecture')}.context_length")
        self.context = self._choose_context(own)
        if not self.settings.context:
            self.context = min(self.context, DEFAULT_CONTEXT)
        if facts.get("tokenizer.ggml.add_bos_token") is False:
            self._add_bos_to_text()
        if not self._shares_vocabulary(facts.get("tokenizer.ggml.tokens")):
            self.count_slack = None
            log.warning(f"{self._wrong_tokenizer()} It is sent text, and token counts will be off.")

    def body(self, prompt: Prompt, sampling: Sampling, samples: range) -> Json:
        return {
            "model": self.model,
            "prompt": self._text(prompt),
            "raw": True,
            "stream": True,
            # Left on, these drop the start of a long prompt without a word.
            "truncate": False,
            "shift": False,
            "options": {
                "num_ctx": self.context,
                "num_predict": prompt.max_tokens,
                "top_k": 0,
                "min_p": 0,
                "repeat_penalty": 1,
                **self._shared_fields(prompt, sampling, samples.start),
            },
        }

    def read(self, event: Json) -> Chunk:
        return Chunk(
            index=0,
            text=clean_text(event["response"]),
            finish_reason=event.get("done_reason", "unknown") if event.get("done") else None,
            prompt_tokens=optional_count(event.get("prompt_eval_count")),
            reply_tokens=optional_count(event.get("eval_count")),
        )

    def _shares_vocabulary(self, theirs: list[str] | None) -> bool:
        if not theirs:
            return True
        ours = self.tokenizer.backend.id_to_token
        return all(theirs[i : i + 1] == [ours(i)] for i in self.tokenizer.encode_plain(PROBE))
