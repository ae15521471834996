"""Any other /v1/completions. Two short requests show how it treats ids, text and BOS."""

from collections.abc import Sequence

from untuned.engines.remote.client import Json
from untuned.engines.remote.completions import KNOWN, Completions
from untuned.engines.remote.dialect import PROBE, TEXT_SLACK, Chunk, Dialect, log
from untuned.engines.remote.retry import ServerError
from untuned.records import Prompt, Sampling


class Generic(Completions):
    name = "openai"
    concurrency = 16
    has_own_seed = False
    _takes_ids = False

    async def prepare(self, cards: list[Json]) -> None:
        card = self._find_card(cards) or {"id": self.settings.model}
        self._use(card, (card.get("meta") or {}).get("n_ctx") or card.get("context_length"))
        # A host may refuse fields outside the standard, so only those we know get them.
        known = KNOWN.get(str(cards[0].get("owned_by"))) if cards else None
        self._neutral = known.neutral if known else {}
        self.has_own_seed = bool(known and known.has_own_seed)

        as_text, as_ids = await self._probe(PROBE), await self._probe_ids()
        agree = as_ids is None or as_ids.text == as_text.text
        if as_ids and as_ids.text and agree:
            # A host that adds a BOS of its own to ids would make it two.
            self._takes_ids = as_ids.prompt_tokens in (len(self.tokenizer.encode(PROBE)), None)
        if not self._takes_ids:
            self._prepare_for_text(as_text.prompt_tokens, agree)

    def body(self, prompt: Prompt, sampling: Sampling, samples: range) -> Json:
        body = super().body(prompt, sampling, samples) | self._neutral
        if not body["stop"]:
            del body["stop"]
        return body if self._takes_ids else body | {"prompt": self._text(prompt)}

    async def logprobs(self, ids: Sequence[int]) -> list[float]:
        return await (super().logprobs(ids) if self._takes_ids else Dialect.logprobs(self, ids))

    async def _probe_ids(self) -> Chunk | None:
        """None if the host takes only text."""
        try:
            return await self._probe(self.tokenizer.encode(PROBE))
        except ServerError as error:
            if error.status in (429, 503):
                raise
            return None

    def _prepare_for_text(self, counted: int | None, ids_agree: bool) -> None:
        added = None if counted is None else counted - self.tokenizer.count(PROBE)
        self.count_slack = TEXT_SLACK if ids_agree and added in (0, 1) else None
        if added == 0:
            self._add_bos_to_text()
        if not ids_agree or added not in (None, 0, 1):
            log.warning(
                f"{self._wrong_tokenizer()} Or it wraps prompts in a chat template: turn that off. "
                "It is sent text, and token counts will be off."
            )
