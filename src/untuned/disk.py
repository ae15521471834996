"""A bounded cache of large files: written atomically, and checked before each use."""

import hashlib
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash
from filelock import FileLock, Timeout

from untuned.paths import cache_dir

_MANIFEST = "checksums"
log = logging.getLogger("untuned")


def digest(*parts: object) -> str:
    """A name for whatever is made from these parts."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


class DiskCache:
    """Folders by key. Past `limit` bytes, those least recently used are deleted."""

    def __init__(self, kind: str, limit: int) -> None:
        self._root = cache_dir() / kind
        self._limit = limit

    def file(self, key: str, name: str, write: Callable[[Path], object]) -> Path:
        """The one file of the key's folder, which `write` makes if need be."""
        with self.open(key, lambda folder: write(folder / name)):
            return self._root / key / name

    @contextmanager
    def open(
        self, key: str, build: Callable[[Path], object] | None = None
    ) -> Iterator[Path | None]:
        """Hold the key's folder, after building it if it is missing or damaged and we can."""
        folder = self._root / key
        self._root.mkdir(parents=True, exist_ok=True)
        with self._lock(key):
            if folder.exists() and not _is_sound(folder):
                log.warning(f"The cached files in {folder} are damaged, and will be rebuilt.")
                shutil.rmtree(folder)
            if build and not folder.exists():
                _build(folder, build)
                self._evict(folder)
            if folder.exists():
                # The file system's own clock is too coarse to order two uses.
                os.utime(folder, ns=(time.time_ns(),) * 2)
                yield folder
            else:
                yield None

    def has(self, key: str) -> bool:
        return (self._root / key).exists()

    def _lock(self, key: str, timeout: float = -1) -> FileLock:
        return FileLock(self._root / f"{key}.lock", timeout=timeout)

    def _evict(self, newest: Path) -> None:
        used = _size(newest)
        # Another process may be evicting too; whatever is missed goes next time.
        with suppress(FileNotFoundError):
            others = [path for path in self._root.iterdir() if path.is_dir() and path != newest]
            for folder in sorted(others, key=lambda path: -path.stat().st_mtime_ns):
                used += _size(folder)
                if used > self._limit or folder.suffix == ".partial":
                    with suppress(Timeout), self._lock(folder.stem, timeout=0):
                        shutil.rmtree(folder, ignore_errors=True)


def _build(folder: Path, build: Callable[[Path], object]) -> None:
    scratch = folder.with_suffix(".partial")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        build(scratch)
        (scratch / _MANIFEST).write_bytes(_manifest(scratch))
        scratch.rename(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _manifest(folder: Path) -> bytes:
    files = sorted(path for path in folder.iterdir() if path.name != _MANIFEST)
    return "".join(f"{checksum(file)} {file.name}\n" for file in files).encode()


def _is_sound(folder: Path) -> bool:
    manifest = folder / _MANIFEST
    return manifest.exists() and manifest.read_bytes() == _manifest(folder) != b""


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir())
