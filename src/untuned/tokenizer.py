"""The model's tokenizer, set so that users' text is only ever text."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import tokenizers

from untuned.errors import ModelError, require
from untuned.hub import Checkpoint, read_json

_SLOW_FILES = ("vocab.json", "merges.txt", "tokenizer.model", "special_tokens_map.json")


class Tokenizer:
    """Turns text into token ids and back."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.folder = checkpoint.folder
        self.config: dict[str, Any] = read_json(self.folder / "tokenizer_config.json")
        self.backend = _load(checkpoint)
        # A saved tokenizer can carry a training run's truncation, which would cut silently.
        self.backend.no_truncation()
        self.backend.no_padding()
        # Spell out "<|endoftext|>" and its like instead of reading them as control tokens.
        self.backend.encode_special_tokens = True
        self.bos = self._find_bos()
        self.count = lru_cache(maxsize=32768)(self._count)
        self.encode_cached = lru_cache(maxsize=16)(self.encode)

    def encode(self, text: str) -> tuple[int, ...]:
        """A whole prompt's ids, after exactly one BOS if the model expects one."""
        return self.bos + self.encode_plain(text)

    def encode_plain(self, text: str) -> tuple[int, ...]:
        # The batch call skips offsets and releases the GIL.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=False)
        return tuple(encoding.ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(ids, skip_special_tokens=True))

    def special(self, name: str) -> str | None:
        """The text of the token that the config calls `name`, such as 'eos_token'."""
        token = self.config.get(name)
        return token["content"] if isinstance(token, dict) else token

    def special_ids(self, name: str) -> tuple[int, ...]:
        found = self.backend.token_to_id(self.special(name) or "")
        return () if found is None else (found,)

    @cached_property
    def chat_template(self) -> str | None:
        """The Jinja source of a fine-tuned model's own prompt format."""
        if (path := self.folder / "chat_template.jinja").exists():
            return path.read_text(encoding="utf-8", errors="replace")
        found = self.config.get("chat_template")
        if isinstance(found, list):
            found = {one["name"]: one["template"] for one in found}.get("default")
        return found

    def _count(self, text: str) -> int:
        return len(self.encode_plain(text))

    def _find_bos(self) -> tuple[int, ...]:
        probe = self.backend.encode("a")
        if probe.special_tokens_mask[:1] == [1]:
            return (probe.ids[0],)
        return self.special_ids("bos_token") if self.config.get("add_bos_token") else ()


class Detokenizer:
    """Decodes a reply token by token, holding back half of a character until it is whole."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int]) -> None:
        self._decode = tokenizer.decode
        # A token's text can depend on what precedes it: SentencePiece drops a first space.
        self._shown = list(before[-4:])
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self._decode(self._shown + self._held)
        if text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        if new := text[len(self._decode(self._shown)) :]:
            self._shown, self._held = self._held, []
        return new


def _load(checkpoint: Checkpoint) -> Any:
    path = checkpoint.folder / "tokenizer.json"
    if not path.exists():
        return _convert(checkpoint)
    try:
        return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises no narrower type.
        raise ModelError(f"{path} cannot be read ({error}). Restore or delete it.") from error


def _convert(checkpoint: Checkpoint) -> Any:
    folder = checkpoint.fetch(_SLOW_FILES)
    if not any((folder / name).exists() for name in ("vocab.json", "tokenizer.model")):
        raise ModelError(
            f"'{checkpoint.name}' has no tokenizer files. Name the tokenizer with --tokenizer."
        )
    transformers = require("transformers", "torch", "A tokenizer with no tokenizer.json")
    return transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer
