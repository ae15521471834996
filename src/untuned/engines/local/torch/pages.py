"""The KV cache, in pages that rows share until one of them writes."""

from collections.abc import Callable, Sequence

import torch

from untuned.errors import EngineError

PAGE = 256
"""Tokens in a page: the least that FlashAttention takes."""
SCRATCH = 0
"""The page that no row owns. A batch's padding is written here."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Pages:
    """One pool of pages for each layer, and each row's list of them. Pools grow on demand."""

    def __init__(
        self, pools: Sequence[torch.Tensor], rows: int, limit: int, on_move: Callable[[], None]
    ) -> None:
        self.pools = list(pools)
        """Each is [page, token, key heads then value heads, head size]."""
        self.tables: list[list[int]] = [[] for _ in range(rows)]
        self._limit = limit
        self._on_move = on_move
        self._holders = [1]
        self._free: list[int] = []

    def claim(self, row: int, start: int, end: int) -> None:
        """Forget a row from `start` on, and give it pages of its own up to `end`."""
        self.cut(row, start)
        table = self.tables[row]
        if start % PAGE and end > start and self._holders[shared := table[-1]] > 1:
            own = self._take()
            for pool in self.pools:
                pool[own] = pool[shared]
            self._holders[shared] -= 1
            table[-1] = own
        while len(table) < pages_for(end):
            table.append(self._take())

    def share(self, source: int, target: int, end: int) -> None:
        """Make `target` hold the first `end` tokens of `source`."""
        table = self.tables[source][: pages_for(end)]
        for page in table:
            self._holders[page] += 1
        self.cut(target, 0)
        self.tables[target] = table

    def cut(self, row: int, end: int) -> None:
        """Let go of a row's pages past its first `end` tokens."""
        while len(self.tables[row]) > pages_for(end):
            page = self.tables[row].pop()
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)

    def _take(self) -> int:
        if not self._free:
            self._grow()
        page = self._free.pop()
        self._holders[page] = 1
        return page

    def _grow(self) -> None:
        size = len(self._holders)
        if size >= self._limit:
            raise EngineError(
                f"The KV cache is full at {size * PAGE:,} tokens. Lower --concurrency or --context."
            )
        grown = min(max(2 * size, 8), self._limit)
        self._on_move()
        # A layer at a time, so that the whole cache is never held twice.
        for layer, old in enumerate(self.pools):
            # Zeros, since a masked NaN would still poison attention.
            self.pools[layer] = old.new_zeros(grown, *old.shape[1:])
            self.pools[layer][:size] = old[:size]
        self._holders += [0] * (grown - size)
        self._free += reversed(range(size, grown))
