"""What the local loop needs from a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    Logits = NDArray[np.float32]
    """One row for each token asked about, one column for each token of the vocabulary."""


CONCURRENCY = 16
"""Samples decoded together, unless the settings or memory say otherwise."""


class Runner(ABC):
    """A model with `rows` KV caches, each holding one sequence. One thread uses it at a time."""

    name: str
    precision: str
    weights: str
    """Changes whenever the weights do."""
    rows: int
    chunk: int
    """Most tokens to give one `prefill`."""
    rewinds: bool = True
    """False for a cache that cannot be cut or copied. It has one row, and starts over at 0."""
    room: int
    """How many tokens of KV, over all rows, the memory budget holds."""

    @abstractmethod
    def prefill(self, row: int, ids: Sequence[int], start: int, keep: int) -> "Logits":
        """Write `ids` at `start`, forgetting what followed. Logits of the last `keep` (or 0)."""

    @abstractmethod
    def decode(self, ids: Sequence[int], positions: Sequence[int]) -> "Logits":
        """Write one token to each of the first `len(ids)` rows, each at its position."""

    @abstractmethod
    def copy(self, source: int, target: int, start: int, end: int) -> None:
        """Copy the KV of positions `start` to `end` from one row to another."""

    def reserve(self, rows: int, tokens: int) -> None:  # noqa: B027
        """Called before use: `rows` rows will hold up to `tokens` each. Later rows are free."""

    def save(self, row: int, ids: Sequence[int]) -> None:  # noqa: B027
        """Keep the KV of `ids`, with which the row starts, for later processes."""

    def restore(self, row: int, ids: Sequence[int]) -> bool:
        """Start the row with what `save` kept for `ids`, if there is any."""
        return False

    def share(self, ids: Sequence[int]) -> None:  # noqa: B027
        """Called before decoding a changed batch: all of its rows start with `ids`."""
