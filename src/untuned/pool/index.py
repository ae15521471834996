"""Numbers the demos of several pools in one sequence, to rank or draw from them."""

import random
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from untuned.pool.retrievers import Listing, Retriever, open_retriever
from untuned.pool.store import Store


class Index:
    """Follows its pools as they change. One thread uses it at a time."""

    def __init__(self, retriever: str) -> None:
        self._name = retriever
        self._retriever: Retriever | None = None
        self._listings: dict[str, Listing] = {}
        self._indexed: list[str] | None = None

    def load(self, stores: Sequence[Store]) -> Retriever | None:
        """The retriever, up to date. None if there is nothing to search."""
        listings = self._list(stores)
        if not any(len(listing.rows) for listing in listings):
            return None
        if self._retriever is None:
            self._retriever = open_retriever(self._name)
        if self._indexed != (stamps := [store.stamp for store in stores]):
            self._indexed = None
            self._retriever.index(stores, listings)
            self._indexed = stamps
        return self._retriever

    def encode(self, query: str) -> Any:
        """The slow part of a search, which needs no turn. None until the retriever is loaded."""
        return self._retriever.encode(query) if self._retriever else None

    def search(
        self, stores: Sequence[Store], query: str, encoded: Any, k: int
    ) -> list[tuple[Store, int, float]]:
        """The pool, row and score of the best `k`. Of equals, the earlier demo wins."""
        if (retriever := self.load(stores)) is None:
            return []
        scores = retriever.scores(retriever.encode(query) if encoded is None else encoded)
        best = [position for position in _top(scores, k) if scores[position] > retriever.floor]
        return [(*self._locate(stores, position), float(scores[position])) for position in best]

    def sample(
        self, stores: Sequence[Store], k: int, draw: random.Random
    ) -> list[tuple[Store, int]]:
        total = sum(len(listing.rows) for listing in self._list(stores))
        positions = draw.sample(range(total), min(k, total))
        return [self._locate(stores, position) for position in positions]

    def _list(self, stores: Sequence[Store]) -> list[Listing]:
        known = self._listings
        self._listings = {one.stamp: known.get(one.stamp) or _listing(one) for one in stores}
        return [self._listings[store.stamp] for store in stores]

    def _locate(self, stores: Sequence[Store], position: int) -> tuple[Store, int]:
        for store in stores:
            rows = self._listings[store.stamp].rows
            if position < len(rows):
                return store, int(rows[position])
            position -= len(rows)
        raise IndexError(position)


def _listing(store: Store) -> Listing:
    pairs = np.fromiter(chain.from_iterable(store.question_hashes()), np.int64)
    return Listing(pairs[0::2], pairs[1::2])


def _top(scores: NDArray[np.float32], k: int) -> list[int]:
    # The k-th best of a sample is a bound on the k-th best of all, and far quicker to find.
    sample = scores[:: max(1, len(scores) // (256 * k))]
    bound = np.partition(sample, -k)[-k] if k < len(sample) else -np.inf
    near = np.flatnonzero(scores >= bound)
    return list(near[np.argsort(-scores[near], kind="stable")[:k]].tolist())
