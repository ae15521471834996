"""The prefix cache: which tokens each of a runner's KV rows holds."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from untuned.engines.local.runner import Runner
from untuned.prompt.packing import shared_length

SPARE_ROWS = 4
"""Finished sequences kept beyond the busiest moment's: a chat, and its client's side requests."""


@dataclass(slots=True)
class Row:
    ids: list[int] = field(default_factory=list)
    prefilled: int = 0
    """How many leading tokens were never decoded. Decoding rounds differently from prefill."""
    used: int = 0


class PrefixCache:
    """Keeps live sequences in the first rows, as decoding needs, and finished ones after them."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._clock = itertools.count(1)
        self._busiest = 0
        self._limit = 1
        self.rows: list[Row] = []
        self.live = 0

    def fits(self, rows: int, tokens: int) -> bool:
        """Whether memory allows that many live rows of that length. One is always allowed."""
        return rows == 1 or (rows <= self._runner.rows and rows * tokens <= self._runner.room)

    def open(self, ids: Sequence[int], longest: int, *, exact: bool) -> int:
        """Make the next row live, holding as much of `ids` as any row does; return how much.

        `longest` is the length any live row may reach. With `exact`, only KV that equals a fresh
        prefill's is reused.
        """
        target = self.live
        self._reserve(longest)
        lengths = [self._reusable(row, ids, exact) for row in self.rows]
        length = max(lengths)
        source = target if lengths[target] == length else lengths.index(length)
        if length < len(self.rows[target].ids):
            self._park(target, sparing=source)
        self._copy(source, target, length)
        self.live += 1
        return length

    def wrote(self, index: int, ids: Sequence[int], start: int) -> None:
        """Record a prefill."""
        row = self.rows[index]
        row.ids[start:] = ids
        if row.prefilled >= start:
            row.prefilled = len(row.ids)

    def close(self, index: int) -> None:
        """End a live row, keeping its KV for reuse. The last live row takes its place."""
        self.rows[index].used = next(self._clock)
        last = self.live - 1
        if index != last:
            self._park(index, sparing=last)
            self._copy(last, index, len(self.rows[last].ids))
            self.rows[last].used = 0
        self.live = last

    def clear(self) -> None:
        self.rows, self.live = [], 0

    def _reserve(self, longest: int) -> None:
        needed = self.live + 1
        self._busiest = max(self._busiest, needed)
        for row in self.rows[self.live :]:
            # One long finished sequence must not keep several short ones from running.
            if not self.fits(needed, len(row.ids)):
                del row.ids[longest:]
                row.prefilled = min(row.prefilled, longest)
        tokens = max([longest, *(len(row.ids) for row in self.rows)])
        allowed = min(self._busiest + SPARE_ROWS, self._runner.rows, self._runner.room // tokens)
        self._limit = max(needed, allowed)
        del self.rows[self._limit :]
        if len(self.rows) < needed:
            self.rows.append(Row())
        self._runner.reserve(self._limit, tokens)

    def _reusable(self, row: Row, ids: Sequence[int], exact: bool) -> int:
        if not self._runner.rewinds:
            return 0
        length = shared_length(row.ids, ids)
        return min(length, row.prefilled) if exact else length

    def _park(self, index: int, sparing: int) -> None:
        """Move a row that is about to be overwritten to the idle row that is worth least."""
        row = self.rows[index]
        if not row.used:
            return
        idle = [i for i in range(self.live, len(self.rows)) if i not in (index, sparing)]
        target = min(idle, key=lambda i: self.rows[i].used, default=None)
        if (target is None or self.rows[target].used) and len(self.rows) < self._limit:
            target = len(self.rows)
            self.rows.append(Row())
        if target is not None and self.rows[target].used < row.used:
            self._copy(index, target, len(row.ids))
            self.rows[target].used = row.used

    def _copy(self, source: int, target: int, length: int) -> None:
        old, new = self.rows[target], self.rows[source]
        if source != target:
            same = min(shared_length(old.ids, new.ids), old.prefilled, new.prefilled)
            if same < length:
                self._runner.copy(source, target, same, length)
        self.rows[target] = Row(new.ids[:length], min(new.prefilled, length))
