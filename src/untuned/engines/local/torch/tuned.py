"""The runner for Llama-like models: many rows, a paged cache and decoding in fixed shapes."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from untuned.engines.local.cache import SPARE_ROWS
from untuned.engines.local.runner import CONCURRENCY, Runner
from untuned.engines.local.torch import hardware
from untuned.engines.local.torch.attention import flash
from untuned.engines.local.torch.graphs import Graphs
from untuned.engines.local.torch.guards import check_ids, running
from untuned.engines.local.torch.llama import Llama
from untuned.engines.local.torch.pages import PAGE, SCRATCH, Pages, pages_for
from untuned.errors import ModelError

if TYPE_CHECKING:
    from untuned.engines.local.runner import Logits

MAX_BATCH = 256


def bucket(size: int) -> int:
    """Round up to one of few sizes, by at most a quarter: 1 to 8, 10, 12, 14, 16, 20, 24..."""
    step = 1 << max(0, size.bit_length() - 3)
    return -(-size // step) * step


class TunedRunner(Runner):
    """Prefills one row at a time, and decodes all rows as one graph where the device has them."""

    name = "torch"

    def __init__(self, model: Llama, weights: str, concurrency: int | None, context: int) -> None:
        self.model = model
        self.weights = weights
        self.precision = hardware.name_of(model.dtype)
        # The portable attention's mask grows with the chunk.
        self.chunk = 2048 if set(model.attention.values()) == {flash} else 512
        self._device = model.embedding.device
        # A graph holds the work of one GPU.
        self.graphs = Graphs(self._device, hardware.has_graphs(list(model.attention)))

        pools = model.new_pools()
        limit = _affordable_pages(pools)
        self.rows = min(min(concurrency or CONCURRENCY, MAX_BATCH) + SPARE_ROWS, limit // 4)
        if self.rows < 1:
            raise ModelError(f"The weights leave no memory for a KV cache. {hardware.USE_LESS}")
        limit = min(limit, 1 + self.rows * (pages_for(context) + 1))
        # Beside the scratch page, each row may leave part of its last page empty.
        self.room = (limit - 1 - self.rows) * PAGE
        self._pages = Pages(pools, self.rows, limit, self.graphs.clear)
        self._logits = model.head.new_empty(bucket(self.rows), len(model.head), dtype=torch.float32)

    @running
    def prefill(self, row: int, ids: Sequence[int], start: int, keep: int) -> "Logits":
        check_ids(ids, len(self.model.embedding))
        end = start + len(ids)
        self._pages.claim(row, start, end)
        if not ids:
            return self._to_host(0)
        batch = torch.tensor([[*ids, *range(start, end), *self._pages.tables[row]]])
        hidden = self.model.hidden(batch.to(self._device), len(ids), self._pages.pools)
        if not keep:
            return self._to_host(0)
        logits: Logits = self.model.logits(hidden[-keep:]).cpu().float().numpy()
        return logits

    @running
    def decode(self, ids: Sequence[int], positions: Sequence[int]) -> "Logits":
        check_ids(ids, len(self.model.embedding))
        width = bucket(pages_for(max(positions) + 1))
        batch = [[0, 0, *[SCRATCH] * width]] * bucket(len(ids))
        for row, (token, position) in enumerate(zip(ids, positions, strict=True)):
            self._pages.claim(row, position, position + 1)
            table = self._pages.tables[row]
            batch[row] = [token, position, *table, *[SCRATCH] * (width - len(table))]
        self.graphs.run(self._step, torch.tensor(batch))
        return self._to_host(len(ids))

    def copy(self, source: int, target: int, start: int, end: int) -> None:
        # KV is valid only after the tokens it was made from, so the rows agree before `start`.
        self._pages.share(source, target, end)

    def reserve(self, rows: int, tokens: int) -> None:
        for row in range(self.rows):
            self._pages.cut(row, tokens if row < rows else 0)

    def _step(self, batch: torch.Tensor) -> None:
        hidden = self.model.hidden(batch, 1, self._pages.pools)
        self._logits[: len(batch)] = self.model.logits(hidden)

    def _to_host(self, rows: int) -> "Logits":
        wanted = self._logits[:rows]
        host = torch.empty(wanted.shape, dtype=wanted.dtype, pin_memory=wanted.is_cuda)
        logits: Logits = host.copy_(wanted).numpy()
        return logits


def _affordable_pages(pools: Sequence[torch.Tensor]) -> int:
    page_bytes: Counter[torch.device] = Counter()
    for pool in pools:
        page_bytes[pool.device] += pool.nbytes
    return min(hardware.cache_bytes(device) // size for device, size in page_bytes.items())
