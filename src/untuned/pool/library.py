"""The pools that an assistant draws on, searched as one."""

import hashlib
import os
import random
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from untuned.errors import DataError, InputError
from untuned.pool.pool import Pool, Source, UnknownDemo
from untuned.pool.shipped import STARTER
from untuned.pool.store import Store
from untuned.records import Demo
from untuned.settings import DEFAULT_RETRIEVER

if TYPE_CHECKING:
    from untuned.pool.index import Index


class Library:
    """Several pools and one retriever. Safe to share between threads.

    Nothing is loaded until it is needed, and any change to a pool shows in the next call.
    """

    def __init__(
        self, sources: Sequence[Source | Pool], retriever: str = DEFAULT_RETRIEVER
    ) -> None:
        pools = [one if isinstance(one, Pool) else Pool(one) for one in sources]
        self.pools = list({pool.name: pool for pool in pools}.values())
        self.retriever = os.fspath(retriever)
        self._lock = threading.Lock()
        self._index: Index | None = None
        self._head: tuple[object, list[Demo]] = None, []

    def load(self) -> None:
        """Get ready to search: load the retriever and embed the questions that are new."""
        with self._indexed() as index, self._reading() as stores:
            index.load(stores)

    def search(self, query: str, k: int) -> list[Demo]:
        """The `k` demos whose questions are most like `query`, best first."""
        if k < 1:
            return []
        query = query.encode(errors="replace").decode()
        encoded = index.encode(query) if (index := self._index) else None
        with self._indexed() as index, self._reading() as stores:
            # Each pool may hold its own copy of a demo.
            hits = index.search(stores, query, encoded, k * len(stores))
            return _distinct(replace(store.at(row), score=score) for store, row, score in hits)[:k]

    def sample(self, k: int, draw: random.Random) -> list[Demo]:
        """`k` demos at random."""
        with self._indexed() as index, self._reading() as stores:
            return _distinct(store.at(row) for store, row in index.sample(stores, k, draw))

    def head_order(self, k: int) -> list[Demo]:
        """Every pinned demo, then `k` others in an order that later additions do not change."""
        with self._reading() as stores:
            version, (known, order) = (k, *(store.stamp for store in stores)), self._head
            if version != known:
                order = _head_order(stores, k)
                self._head = version, order
        return list(order)

    def fingerprint(self) -> str:
        """Sixteen hex digits that change when the demos do."""
        with self._reading() as stores:
            joined = " ".join(store.fingerprint() for store in stores)
        return hashlib.sha256(joined.encode()).hexdigest()[:16]

    def __len__(self) -> int:
        return sum(map(len, self.pools))

    def page(self, offset: int, limit: int) -> list[Demo]:
        """Part of the list of all demos, pool after pool, each in order of arrival."""
        if offset < 0 or limit < 0:
            raise InputError(f"The offset and limit cannot be negative: {offset}, {limit}.")
        demos: list[Demo] = []
        with self._reading() as stores:
            for store in stores:
                if offset < (count := store.count()):
                    demos += store.page(offset, min(count, limit - len(demos)))
                offset = max(0, offset - count)
        return demos

    def get(self, id: str) -> Demo:
        return self._holders(id)[0].get(id)

    def add(self, question: str, answer: str, source: str = "user", pinned: bool = False) -> Demo:
        """Add a demo to the user's first named pool, or else to `starter`."""
        named = [pool for pool in self.pools if not pool.is_file]
        if not named:
            raise DataError(
                "Only data files are in use, and they are not changed. Edit the file, or import "
                "it with `untuned pool add NAME FILE` and use --pool NAME."
            )
        chosen = min(named, key=lambda pool: pool.name == STARTER)
        return chosen.add(question, answer, source, pinned)

    def edit(
        self,
        id: str,
        question: str | None = None,
        answer: str | None = None,
        pinned: bool | None = None,
    ) -> Demo:
        """Change a demo in every pool that holds it, so that no old copy shapes an answer."""
        edited = [pool.edit(id, question, answer, pinned) for pool in self._holders(id)]
        return edited[-1]

    def remove(self, id: str) -> None:
        for pool in self._holders(id):
            pool.remove(id)

    def close(self) -> None:
        """Free the retriever and the vectors. A later search loads them again."""
        with self._lock:
            self._index = None

    def _holders(self, id: str) -> list[Pool]:
        """Files come first, so that their refusal precedes any change."""
        if holders := [pool for pool in self.pools if id in pool]:
            return sorted(holders, key=lambda pool: not pool.is_file)
        raise UnknownDemo(f"There is no demo {id!r}. It may have been removed.")

    @contextmanager
    def _reading(self) -> Iterator[list[Store]]:
        with ExitStack() as stack:
            yield [stack.enter_context(pool.reading()) for pool in self.pools]

    @contextmanager
    def _indexed(self) -> Iterator["Index"]:
        from untuned.pool.index import Index

        with self._lock:
            if self._index is None:
                self._index = Index(self.retriever)
            yield self._index


def _head_order(stores: Sequence[Store], k: int) -> list[Demo]:
    pinned = [demo for store in stores for demo in store.head(pinned=True)]
    others: list[Demo] = []
    # The starter leads, so that adding to a small pool of one's own leaves the head alone.
    for store in sorted(stores, key=lambda store: store.name != STARTER):
        others += store.head(pinned=False, limit=k - len(others))
    return _distinct(pinned + others)


def _distinct(demos: Iterable[Demo]) -> list[Demo]:
    first: dict[tuple[str, str], Demo] = {}
    for demo in demos:
        first.setdefault((demo.question, demo.answer), demo)
    return list(first.values())
