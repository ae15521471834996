"""A data file used as a pool: imported once for each content, into the cache."""

import hashlib
import logging
import time
import zlib
from collections import Counter
from pathlib import Path

from untuned import progress
from untuned.paths import cache_dir, replacing
from untuned.pool import database
from untuned.pool.store import Store

_CLOCK_TICK = 2
"""Seconds within which two writes can leave a file with the same timestamps."""


class CachedFile:
    """Finds or builds the database for a file's present content."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._folder = cache_dir() / "pools" / _digest(bytes(path))
        self._known: tuple[Path, object] | None = None

    def database_path(self) -> Path:
        if (known := self._known) and known[1] == self._state(known[0]):
            return known[0]
        from filelock import FileLock

        self._folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self._folder / "lock"):
            source = _signature(self.path)
            is_settled = time.time() - self.path.stat().st_ctime > _CLOCK_TICK
            content = self._content()
            # The name ends with the database's checksum, so that damage to it shows.
            copies = self._folder.glob(f"{content}-*.db")
            found = next((path for path in copies if path.stem.endswith(_checksum(path))), None)
            found = found or self._build(content)
            self._known = (found, (source, _signature(found))) if is_settled else None
        return found

    def _state(self, copy: Path) -> object:
        return _signature(self.path), _signature(copy)

    def _content(self) -> str:
        # A new reader may get other demos from the same bytes.
        code = b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("readers/*.py"))))
        with self.path.open("rb") as file:
            data = hashlib.file_digest(file, "sha256").digest()
        return _digest(b"%d %b %b" % (database.FORMAT, data, code))

    def _build(self, content: str) -> Path:
        from untuned.pool.readers import read_demos, read_records

        for stale in self._folder.glob("*.db*"):
            stale.unlink(missing_ok=True)
        skipped: Counter[str] = Counter()
        unnamed = self._folder / "new.db"
        with (
            progress.task(f"Reading {self.path.name}"),
            replacing(unnamed) as scratch,
            database.writing(scratch) as connection,
        ):
            # An empty file is an empty pool, though importing one would be a mistake.
            if self.path.stat().st_size and next(read_records(str(self.path)), None):
                Store(connection, "").add(read_demos(str(self.path), skipped=skipped))
        for reason, count in skipped.items():
            logging.getLogger("untuned").warning(f"{self.path.name}: {count} skipped ({reason}).")
        return unnamed.replace(self._folder / f"{content}-{_checksum(unnamed)}.db")


def _signature(path: Path) -> object:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


def _checksum(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"
