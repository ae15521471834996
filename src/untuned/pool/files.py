"""A data file used as a pool: imported once for each content, into the cache."""

import logging
import shutil
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from untuned import progress
from untuned.paths import cache_dir
from untuned.pool import database
from untuned.pool.derived import derived_file, digest, file_digest
from untuned.pool.store import Store

_log = logging.getLogger("untuned")
_KEPT_SECONDS = 30 * 24 * 3600
_CLOCK_TICK = 2
"""Seconds within which two writes can leave a file with the same timestamps."""


class CachedFile:
    """Finds or builds the database for a file's present content."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._folder = cache_dir() / "pools" / digest(str(path))
        self._known: tuple[Path, object] | None = None

    def database_path(self) -> Path:
        known = self._known
        if known and known[1] == (_signature(self.path), _signature(known[0])):
            return known[0]
        source = _signature(self.path)
        is_settled = abs(time.time() - self.path.stat().st_ctime) > _CLOCK_TICK
        # A new reader may get other demos from the same bytes.
        readers = sorted(Path(__file__).parent.glob("readers/*.py"))
        content = digest(database.FORMAT, *map(file_digest, [self.path, *readers]))
        found = derived_file(self._folder, content, ".db", self._build)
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
        # Files come and go, and their copies would otherwise pile up.
        with suppress(FileNotFoundError):
            for folder in self._folder.parent.iterdir():
                if time.time() - folder.stat().st_mtime > _KEPT_SECONDS:
                    shutil.rmtree(folder, ignore_errors=True)


def _signature(path: Path) -> object:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
