"""A data file used as a pool: imported once for each content, into the cache."""

import logging
import time
from collections import Counter
from pathlib import Path

from untuned import progress
from untuned.disk import DiskCache, checksum, digest
from untuned.pool import database
from untuned.pool.store import Store

_log = logging.getLogger("untuned")
_COPIES_BYTES = 2 * 2**30
_CLOCK_TICK = 2
"""Seconds within which two writes can leave a file with the same timestamps."""


class CachedFile:
    """Finds or builds the database for a file's present content."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._copies = DiskCache("pools", _COPIES_BYTES)
        self._known: tuple[Path, object] | None = None

    def database_path(self) -> Path:
        known = self._known
        if known and known[1] == (_signature(self.path), _signature(known[0])):
            return known[0]
        source = _signature(self.path)
        is_settled = abs(time.time() - self.path.stat().st_ctime) > _CLOCK_TICK
        # A new reader may get other demos from the same bytes.
        readers = sorted(Path(__file__).parent.glob("readers/*.py"))
        content = digest(database.FORMAT, str(self.path), *map(checksum, [self.path, *readers]))
        found = self._copies.file(content, "pool.db", self._build)
        self._known = (found, (source, _signature(found))) if is_settled else None
        return found

    def _build(self, target: Path) -> None:
        from untuned.pool.readers import read_demos, read_records

        skipped: Counter[str] = Counter()
        with progress.task(f"Reading {self.path.name}"), database.writing(target) as connection:
            # An empty file is an empty pool, though importing one would be a mistake.
            if next(read_records(self.path), None):
                Store(connection, "").add(read_demos(self.path, skipped=skipped))
            else:
                _log.warning(f"{self.path.name} holds no demos.")
        for reason, count in skipped.items():
            _log.warning(f"{self.path.name}: {count:,} skipped: {reason}")


def _signature(path: Path) -> object:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
