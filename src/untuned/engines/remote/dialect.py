"""What differs from one kind of server to the next."""

import logging
import random
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import ClassVar

from untuned.engines.remote.client import Client, Json
from untuned.errors import EngineError, ModelError
from untuned.records import Prompt, Sampling
from untuned.settings import Settings
from untuned.tokenizer import Tokenizer

# Varied enough to tell vocabularies apart, and plain enough that every port of one tokenizer
# splits it alike. Its continuation is obvious, so rounding does not change it.
PROBE = (
    "Photosynthesis surprised Tchaikovsky 1234567890 times, writes Müller (Ελλάδα, 東京, Москва). "
    "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday. Monday, Tuesday,"
)
TEXT_SLACK = 0.03
"""Ports of one tokenizer differ a little on rare text, and so do their counts."""
log = logging.getLogger("untuned")


@dataclass(slots=True)
class Chunk:
    """What one event of a stream says about one sample."""

    index: int
    text: str
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    reply_tokens: int | None = None


class Dialect(ABC):
    """Writes one kind of server's requests, and reads its events."""

    name: ClassVar[str]
    max_stops: ClassVar[int] = 4
    cut_advice: ClassVar[str] = "See its log."

    concurrency: int
    """The default limit on streams."""
    samples_per_request = 1
    has_own_seed = True
    """Whether the server may be set up with a seed, which would make all samples alike."""
    count_slack: float | None = 0
    """The share by which the server's count of a prompt may fall short. None if it is no guide."""
    precision: str | None = None
    url: str
    model: str
    weights: str
    context: int

    def __init__(self, client: Client, settings: Settings, tokenizer: Tokenizer) -> None:
        self.client = client
        self.settings = settings
        self.tokenizer = tokenizer
        added = tokenizer.backend.get_added_tokens_decoder()
        self._special = {number: token.content for number, token in added.items() if token.special}
        self._spelled = re.compile("|".join(map(re.escape, self._special.values())) or "(?!)")
        self._text_bos = ""

    @abstractmethod
    async def prepare(self, cards: list[Json]) -> None:
        """Learn the model's name, context and tokenizer. `cards` is what /v1/models lists."""

    @abstractmethod
    def body(self, prompt: Prompt, sampling: Sampling, samples: range) -> Json:
        """The request for these samples of a prompt."""

    @abstractmethod
    def read(self, event: Json) -> Chunk: ...

    async def logprobs(self, ids: Sequence[int]) -> list[float]:
        """The log-probability of each token but the first."""
        raise EngineError(
            f"{self.client.name} gives no log-probabilities for a prompt. "
            "Use the onnx, torch, vllm or sglang engine."
        )

    def _shared_fields(self, prompt: Prompt, sampling: Sampling, first_sample: int) -> Json:
        """The sampling settings that all servers name alike."""
        # Servers refuse a top_p of 0, which leaves only the likeliest token.
        fields: Json = {
            "temperature": sampling.temperature if sampling.top_p else 0,
            "top_p": sampling.top_p or 1,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            # A server would match a blank stop in the space before the reply; we do not.
            "stop": [stop for stop in prompt.stops if stop.strip()][: self.max_stops],
        }
        if sampling.seed is not None:
            fields["seed"] = (sampling.seed + first_sample) % 2**31
        elif self.has_own_seed:
            fields["seed"] = random.getrandbits(31)
        return fields

    def _find_card(self, cards: list[Json]) -> Json | None:
        """The listed model that --model means."""
        wanted = self.settings.model
        for card in cards:
            names = [card["id"], card["id"].removesuffix(":latest"), *(card.get("aliases") or ())]
            if wanted.lower() in map(str.lower, names):
                return card
        if len(cards) != 1:
            return None
        # Beside --tokenizer, --model can only be the server's name, but llama-server needs none.
        if self.settings.tokenizer and cards[0].get("owned_by") != "llamacpp":
            return None
        served = f"{cards[0]['id']} {cards[0].get('root')}"
        if _letters(wanted.rstrip("/").rpartition("/")[2]) not in _letters(served):
            log.warning(f"{self.client.name} runs '{cards[0]['id']}'; using it for '{wanted}'.")
        return cards[0]

    def _require_card(self, cards: list[Json]) -> Json:
        if card := self._find_card(cards):
            return card
        names = ", ".join(card["id"] for card in cards[:20]) or "none"
        raise ModelError(
            f"{self.client.name} has no model '{self.settings.model}'. It has: {names}. "
            "Give its name as --model, and its Hugging Face name or folder as --tokenizer."
        )

    def _choose_context(self, own: int | None) -> int:
        wanted = self.settings.context
        if own and wanted and wanted > own:
            raise ModelError(
                f"{self.client.name} holds {own} tokens for each request, not {wanted}. "
                "Lower --context, or start the server with a longer context."
            )
        if chosen := wanted or own:
            return int(chosen)
        raise ModelError(f"{self.client.name} does not state its context length. Give --context.")

    def _wrong_tokenizer(self) -> str:
        return (
            f"{self.client.name} runs '{self.model}', which does not share the tokenizer of "
            f"'{self.settings.tokenizer or self.settings.model}'. Name the model's own on Hugging "
            "Face, or its folder, with --tokenizer."
        )

    def _add_bos_to_text(self) -> None:
        """For a server that takes text and does not add the BOS that the model expects."""
        self._text_bos = "".join(map(self.tokenizer.backend.id_to_token, self.tokenizer.bos))

    def _text(self, prompt: Prompt) -> str:
        """The prompt for a server that takes no ids, and reads "<|endoftext|>" as a command."""
        if not self._spelled.search(prompt.text):
            return self._text_bos + prompt.text
        # Only the ids tell a chat template's control tokens from those a user spelled out.
        parts = [self._text_bos]
        for special, run in groupby(prompt.ids[len(self.tokenizer.bos) :], self._special.get):
            ids = list(run)
            text = self.tokenizer.decode(ids)
            parts.append(special * len(ids) if special else self._spelled.sub(_break_up, text))
        return "".join(parts)


def optional_count(value: int | None) -> int | None:
    return None if value is None else int(value)


def _break_up(token: re.Match[str]) -> str:
    return f"{token[0][0]}\N{ZERO WIDTH SPACE}{token[0][1:]}"


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
