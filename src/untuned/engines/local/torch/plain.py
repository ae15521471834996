"""The runner for every other architecture: transformers' own forward pass, one row."""

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from untuned.engines.local.runner import Runner
from untuned.engines.local.torch import hardware
from untuned.engines.local.torch.guards import check_ids, running

if TYPE_CHECKING:
    from untuned.engines.local.runner import Logits


class PlainRunner(Runner):
    """Reuses its cache where that can be cut, and otherwise runs the text again from its start."""

    name = "torch"
    rows = 1

    def __init__(self, model: Any, weights: str, context: int) -> None:
        self.model = model
        self.weights = weights
        self.precision = hardware.name_of(model.dtype)
        self.room = context
        self._accepted = inspect.signature(model.forward).parameters
        self._cache_name = "state" if "state" in self._accepted else "cache"
        has_cache = "cache" in self._accepted
        self._has_usual_cache = has_cache and model._supports_default_dynamic_cache()
        # LongRoPE turns all positions differently once a text passes this length.
        rope = getattr(model.config, "rope_parameters", None) or {}
        is_long = rope.get("rope_type") == "longrope"
        self._rope_switch = rope["original_max_position_embeddings"] if is_long else context
        self.rewinds = self._rope_switch >= context and self._keeps_only_kv()
        # Not every recurrent model can take several tokens on top of its state.
        self.chunk = 512 if self.rewinds else context
        self._ids: list[int] = []
        self._cache: Any = None

    @running
    def prefill(self, row: int, ids: Sequence[int], start: int, keep: int) -> "Logits":
        vocabulary = len(self.model.get_input_embeddings().weight)
        check_ids(ids, vocabulary)
        # Held here until the pass ends, since one that fails leaves the cache half written.
        cache, self._cache = self._cache, None
        excess = len(self._ids) - start
        self._ids[start:] = ids
        goes_on = not excess and len(ids) == 1 and start != self._rope_switch
        if cache is None or not start or not (self.rewinds or goes_on):
            cache, start = self._new_cache(), 0
        elif excess:
            cache.crop(-excess)
        if not ids:
            self._cache = cache if start else None
            return np.empty((0, vocabulary), np.float32)

        inputs = torch.tensor([self._ids[start:]], device=self.model.device)
        offered = {
            self._cache_name: cache,
            "use_cache": True,
            "position_ids": torch.arange(start, len(self._ids), device=inputs.device)[None],
            "logits_to_keep": max(keep, 1),
        }
        options = {name: value for name, value in offered.items() if name in self._accepted}
        output = self.model(inputs, return_dict=True, **options)
        self._cache = output.get(self._cache_name, cache)
        logits: Logits = output.logits[0, output.logits.shape[1] - keep :].cpu().float().numpy()
        return logits

    def decode(self, ids: Sequence[int], positions: Sequence[int]) -> "Logits":
        return self.prefill(0, ids, positions[0], 1)

    def copy(self, source: int, target: int, start: int, end: int) -> None:
        """With one row, there is nowhere to copy to."""

    def _keeps_only_kv(self) -> bool:
        if not self._has_usual_cache:
            return False
        kinds = {type(layer) for layer in DynamicCache(config=self.model.config).layers}
        return kinds <= {DynamicLayer, DynamicSlidingWindowLayer}

    def _new_cache(self) -> Any:
        if not self._has_usual_cache:
            return None
        # With no config it keeps what slides out of a window, and so can be cut anywhere.
        return DynamicCache() if self.rewinds else DynamicCache(config=self.model.config)
