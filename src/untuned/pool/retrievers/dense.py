"""Exact search over the embeddings of questions."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from untuned import progress
from untuned.pool.retrievers import Listing
from untuned.pool.retrievers.embedder import Embedder
from untuned.pool.retrievers.vectors import Hashes, VectorCache, Vectors
from untuned.pool.store import Store

_BLOCK_ROWS = 16384
"""Vectors are held in blocks, so that an edit reloads one block and threads share a search."""
_SAVE_EVERY = 256
"""Questions embedded between writes: the most that an interrupted run loses."""


class Dense:
    """Scores are dot products; the embedder normalises where its model asks for cosines."""

    floor = -np.inf

    def __init__(self, embedder: Embedder) -> None:
        self._embedder = embedder
        self._blocks: list[tuple[bytes, Vectors]] = []
        self._threads = ThreadPoolExecutor(min(8, os.cpu_count() or 1))

    def index(self, stores: Sequence[Store], listings: Sequence[Listing]) -> None:
        cache = VectorCache(self._embedder.folder, self._embedder.dimensions)
        loaded = dict(self._blocks)
        blocks, gaps = [], []
        for store, listing in zip(stores, listings, strict=True):
            for rows, hashes in _split(listing):
                if (key := hashes.tobytes()) not in loaded:
                    loaded[key], found = cache.read(hashes)
                    if not found.all():
                        gaps.append((store, rows, hashes, loaded[key], np.flatnonzero(~found)))
                blocks.append((key, loaded[key]))
        if total := sum(len(gap[-1]) for gap in gaps):
            with progress.task(
                f"Embedding {total:,} question{'s' * (total > 1)}", total
            ) as advance:
                for store, rows, hashes, vectors, missing in gaps:
                    for part in np.split(missing, range(_SAVE_EVERY, len(missing), _SAVE_EVERY)):
                        vectors[part] = self._embed(cache, store, rows[part], hashes[part])
                        advance(len(part))
        self._blocks = blocks

    def encode(self, query: str) -> Vectors:
        return self._embedder.query(query)

    def scores(self, query: Vectors) -> Vectors:
        # Unlike a matrix product, this gives a row the same score wherever it lies, and it starts
        # no BLAS threads, which would spin on the language model's cores afterwards.
        def score(block: tuple[bytes, Vectors]) -> Vectors:
            return np.vecdot(block[1], query)  # type: ignore[no-any-return]

        each = self._threads.map if len(self._blocks) > 2 else map
        return np.concatenate(list(each(score, self._blocks)))

    def _embed(self, cache: VectorCache, store: Store, rows: Hashes, hashes: Hashes) -> Vectors:
        distinct, first, spread = np.unique(hashes, return_index=True, return_inverse=True)

        def embed(places: list[int]) -> Vectors:
            return self._embedder.documents(store.questions(rows[first[places]].tolist()))

        return cache.obtain(distinct, embed)[spread]


def _split(listing: Listing) -> Iterator[tuple[Hashes, Hashes]]:
    """Cut by row number, so that removing a demo does not shift the later blocks."""
    if len(listing.rows):
        cuts = np.flatnonzero(np.diff(listing.rows // _BLOCK_ROWS)) + 1
        yield from zip(np.split(listing.rows, cuts), np.split(listing.hashes, cuts), strict=True)
