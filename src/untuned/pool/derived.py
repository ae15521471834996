"""Cache files that are built once, and built again if they are damaged."""

import hashlib
import shutil
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path


def derived_file(folder: Path, name: str, suffix: str, build: Callable[[Path], object]) -> Path:
    """The file that `build` writes. It replaces any other in `folder` with the same suffix.

    The file's name ends with its checksum. Of two processes that want it at once, one builds it.
    """
    if found := _whole(folder, name, suffix):
        return found
    from filelock import FileLock

    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if found := _whole(folder, name, suffix):
            return found
        for stale in folder.glob(f"*{suffix}*"):
            stale.unlink(missing_ok=True)
        scratch = folder / "partial"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            build(built := scratch / f"{name}{suffix}")
            return built.replace(folder / f"{name}-{_checksum(built)}{suffix}")
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def digest(*parts: object) -> str:
    """A name for whatever is made from these parts."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _whole(folder: Path, name: str, suffix: str) -> Path | None:
    with suppress(FileNotFoundError):  # Another process may be replacing it.
        for path in folder.glob(f"{name}-*{suffix}"):
            if path.stem == f"{name}-{_checksum(path)}":
                return path
    return None


def _checksum(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"
