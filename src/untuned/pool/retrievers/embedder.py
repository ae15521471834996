"""Turns a text into one vector, as its model prescribes.

Texts are run one at a time, on as many threads as there are cores. No time goes on padding, and
a vector never depends on what it was batched with, so a warm cache equals a cold one.
"""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from untuned.disk import digest
from untuned.errors import ModelError, UnsupportedModel, UntunedError, require
from untuned.hub import read_json
from untuned.paths import cache_dir
from untuned.pool.retrievers.encoders import open_encoder
from untuned.pool.retrievers.recipe import Recipe
from untuned.pool.retrievers.vectors import Vectors
from untuned.settings import DEFAULT_RETRIEVER

_FORMAT = 1
"""Raise it with any change that alters a vector."""
_MAX_CHARACTERS_A_TOKEN = 100
_POOLINGS: dict[str, Callable[[Vectors], Any]] = {
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "max": lambda states: states.max(axis=0),
    "mean": lambda states: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states: states.sum(axis=0) / len(states) ** 0.5,
    "weightedmean": lambda states: np.average(states, 0, np.arange(1, len(states) + 1)),
}
_ACTIVATIONS: dict[str, Callable[[Vectors], Any]] = {"Identity": np.asarray, "Tanh": np.tanh}


class Embedder:
    """An embedding model, by hub name or folder."""

    def __init__(self, name: str) -> None:
        try:
            self._recipe = recipe = Recipe.read(name)
            # The default model's loss to 8-bit weights is measured; another's is unknown.
            quantized = name == DEFAULT_RETRIEVER
            prefixes = (recipe.query_prefix, recipe.document_prefix)
            key = digest(_FORMAT, recipe.identity, quantized, prefixes)
            self.folder = cache_dir() / "embeddings" / key
            """Holds what is cached for this model, and for no other."""
            self._tokenizer = _tokenizer(recipe)
            self._layers = [_layer(*layer) for layer in recipe.layers]
            self._encoder = open_encoder(recipe, self._tokenizer, key, quantized)
            # A chat searches for its earlier questions again on every turn.
            self.query = lru_cache(maxsize=1024)(partial(self._embed, recipe.query_prefix))
            self.dimensions = len(self.query("?"))
        except (UntunedError, OSError):
            raise
        except Exception as error:  # Four libraries read these files, each with its own errors.
            raise ModelError(
                f"The retriever '{name}' cannot be loaded ({type(error).__name__}: {error}). "
                "If its files are damaged, delete them; or choose another with --retriever."
            ) from error

    def documents(self, texts: Sequence[str]) -> Vectors:
        embed = partial(self._embed, self._recipe.document_prefix)
        workers = 1 if self._encoder.has_own_threads else min(32, os.cpu_count() or 1)
        with ThreadPoolExecutor(workers) as threads:
            return np.stack(list(threads.map(embed, texts)))

    def _embed(self, prefix: str, text: str) -> Vectors:
        recipe = self._recipe
        states = self._encoder(self._ids(prefix + text))
        if prefix and not recipe.pools_prefix:
            own = self._tokenizer.encode(prefix).special_tokens_mask
            states = states[min(len(own) - own[-1], len(states) - 1) :]
        vector = np.concatenate([_POOLINGS[mode](states) for mode in recipe.pooling])
        for layer in self._layers:
            vector = layer(vector)
        return np.asarray(_normalize(vector) if recipe.cosine else vector, np.float32)

    def _ids(self, text: str) -> list[int]:
        text = text.strip()[: self._recipe.max_tokens * _MAX_CHARACTERS_A_TOKEN]
        ids = self._tokenizer.encode(text.lower() if self._recipe.lowercase else text).ids
        return ids or [0]


def _tokenizer(recipe: Recipe) -> Any:
    if (path := recipe.folder / "tokenizer.json").exists():
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    else:
        if not recipe.fetch("vocab.*", "merges.txt", "*.model"):
            raise ModelError(f"The retriever '{recipe.name}' has no tokenizer files. Add them.")
        transformers = require("transformers", "torch", "A retriever with no tokenizer.json")
        loaded = transformers.AutoTokenizer.from_pretrained(recipe.folder, trust_remote_code=False)
        tokenizer = loaded.backend_tokenizer
    tokenizer.no_padding()
    tokenizer.enable_truncation(recipe.max_tokens)
    return tokenizer


def _layer(kind: str, folder: Path) -> Callable[[Vectors], Any]:
    if kind == "Normalize":
        return _normalize
    from safetensors.numpy import load_file

    config = read_json(folder / "config.json")
    activation = _ACTIVATIONS.get(config.get("activation_function", "Tanh").rpartition(".")[2])
    path = folder / "model.safetensors"
    if not (activation and path.exists()) or config.get("use_residual"):
        raise UnsupportedModel(
            f"The layer in {folder} is not a plain or tanh layer with safetensors weights. "
            "Choose another retriever."
        )
    weights = load_file(path)
    matrix, bias = weights["linear.weight"], weights.get("linear.bias", 0)
    return lambda vector: activation(np.vecdot(matrix, vector) + bias)


def _normalize(vector: Vectors) -> Any:
    return vector / max(float(np.linalg.norm(vector)), 1e-12)
