"""Draws the next token."""

import numpy as np
from numpy.typing import NDArray

from untuned.errors import EngineError
from untuned.records import Sampling

_BLOCK = 512


class Sampler:
    """The random choices of one sample. Each sample has its own, so batching cannot alter them."""

    def __init__(self, sampling: Sampling, sample: int) -> None:
        self._sampling = sampling
        seed = None if sampling.seed is None else [sampling.seed % 2**64, sample]
        self._random = np.random.default_rng(seed)

    def draw(self, logits: NDArray[np.float32]) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise EngineError(
                "The model's output is not a number. Its weights may be damaged or have "
                "diverged; if not, try --precision float32."
            )
        temperature, top_p = self._sampling.temperature, self._sampling.top_p
        # Below this, dividing would overflow, and the best token always wins anyway.
        if temperature < 1e-6:
            return best
        weights = np.exp((logits - logits[best]) / np.float32(temperature))
        if top_p == 1:
            return self._pick(weights)
        total = weights.sum()
        # Tokens below this weight sum to less than 1 - top_p, so they need no sorting.
        likely = np.flatnonzero(weights >= min(1, (1 - top_p) * total / len(weights)))
        likely = likely[np.argsort(-weights[likely], kind="stable")]
        kept = likely[: np.searchsorted(weights[likely].cumsum(), top_p * total) + 1]
        return int(kept[self._pick(weights[kept])])

    def _pick(self, weights: NDArray[np.float32]) -> int:
        # First a block, then a token in it: a running sum over a whole vocabulary is slow.
        block = self._choose(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
        return block * _BLOCK + self._choose(weights[block * _BLOCK :][:_BLOCK])

    def _choose(self, weights: NDArray[np.float32]) -> int:
        bounds = weights.cumsum(dtype=np.float64)
        return int(np.searchsorted(bounds, self._random.random() * bounds[-1], side="right"))


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))
