"""Scores the questions of pools against a query: by embeddings, or by BM25."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from untuned.pool.store import Store


@dataclass(frozen=True, slots=True)
class Listing:
    """A pool's rows in order, and the hashes of their questions."""

    rows: NDArray[np.int64]
    hashes: NDArray[np.int64]


class Retriever(Protocol):
    floor: float
    """A score no higher than this is no match at all."""

    def index(self, stores: Sequence[Store], listings: Sequence[Listing]) -> None:
        """Take these pools' questions in place of the last ones."""

    def encode(self, query: str) -> Any:
        """The query as `scores` takes it. Many threads may call this at once."""

    def scores(self, query: Any) -> NDArray[np.float32]:
        """One score for each question, pool after pool."""


def open_retriever(name: str) -> Retriever:
    if name.lower() == "bm25":
        from untuned.pool.retrievers.bm25 import Bm25

        return Bm25()
    from untuned.pool.retrievers.dense import Dense
    from untuned.pool.retrievers.embedder import Embedder

    return Dense(Embedder(name))
