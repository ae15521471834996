"""A JSON Lines file that a long run appends to, and picks up again after a kill.

The first line is `{"untuned": kind, "version": 1, "settings": {...}}`; each other is one record.
"""

import gzip
import json
import os
import reprlib
import threading
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack
from io import BufferedIOBase
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from untuned.errors import DataError
from untuned.paths import replacing

VERSION = 1
_HEADER_START = b'{"untuned":'
_BAD_JSON = (ValueError, RecursionError)
_BAD_GZIP = (gzip.BadGzipFile, EOFError, zlib.error)

Entry = dict[str, Any]


class Journal:
    """Opens `path` for one writer. `records` holds what earlier runs finished.

    A file made with other `settings` is refused, unless only those named in `ignore` differ.
    One whose records are `worthless` is started afresh instead.
    """

    def __init__(
        self,
        path: str | Path,
        kind: str,
        settings: Mapping[str, Any],
        ignore: Collection[str] = (),
        worthless: Callable[[list[Entry]], bool] = lambda records: False,
    ) -> None:
        self.path = Path(path).resolve()
        if self.path.suffix == ".gz" or (self.path.exists() and not self.path.is_file()):
            raise DataError(f"Cannot append to {path}. Name a plain file, such as {kind}.jsonl.")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._writing = threading.Lock()
        header = _line({"untuned": kind, "version": VERSION, "settings": dict(settings)})
        with ExitStack() as stack:
            lock = FileLock(self.path.with_name(f".{self.path.name}.lock"), thread_local=False)
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except Timeout as error:
                raise DataError(
                    f"Another run is writing to {path}. Wait for it, or choose another file."
                ) from error
            self.records: list[Entry] = []
            end = 0
            if self.path.exists() and self.path.stat().st_size:
                with self.path.open("rb") as file:
                    saved, records, length = _parse(file, path, kind)
                if not worthless(records):
                    refuse_changes(path, saved, settings, ignore)
                    self.records, end = records, length
            if not end:
                with replacing(self.path) as scratch:
                    end = scratch.write_bytes(header)
            self._file = stack.enter_context(self.path.open("r+b"))
            self._file.truncate(end)
            self._file.seek(end - 1)
            if self._file.read(1) != b"\n":
                self._file.write(b"\n")
            self._opened = stack.pop_all()

    def append(self, record: Mapping[str, Any]) -> None:
        """Add one record. It is on disk when this returns; `records` does not grow."""
        self.extend([record])

    def extend(self, records: Iterable[Mapping[str, Any]]) -> None:
        with self._writing:
            self._file.writelines(map(_line, records))
            self._file.flush()
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def is_journal(path: str | Path) -> bool:
    if not Path(path).is_file():
        return False
    try:
        with _open(path) as file:
            return file.read(len(_HEADER_START)) == _HEADER_START
    except _BAD_GZIP:
        return False


def read_journal(path: str | Path, kind: str) -> tuple[Entry, list[Entry]]:
    """The settings and the finished records. Safe while a run is still writing."""
    try:
        with _open(path) as file:
            settings, records, _ = _parse(file, path, kind)
    except _BAD_GZIP as error:
        raise DataError(f"{path} is damaged ({error}). Copy or compress it again.") from error
    return settings, records


def _open(path: str | Path) -> BufferedIOBase:
    return gzip.open(path) if Path(path).suffix == ".gz" else Path(path).open("rb")


def _line(record: Mapping[str, Any]) -> bytes:
    # For half a surrogate pair, Python's backslash escape is also JSON's.
    text = json.dumps(record, ensure_ascii=False, allow_nan=False)
    return text.encode(errors="backslashreplace") + b"\n"


def _entry(line: bytes) -> Entry | None:
    try:
        value = json.loads(line)
    except _BAD_JSON:
        return None
    return value if isinstance(value, dict) else None


def _parse(file: Iterable[bytes], path: str | Path, kind: str) -> tuple[Entry, list[Entry], int]:
    """The settings, the records, and the offset at which the last whole one ends."""
    lines = iter(file)
    first = next(lines, b"")
    header = _entry(first) or {}
    if header.get("untuned") != kind:
        holds = f"holds {header['untuned']}" if "untuned" in header else "holds something else"
        raise DataError(f"{path} {holds}, not untuned's {kind}. Choose another file.")
    if header.get("version") != VERSION or not isinstance(header.get("settings"), dict):
        raise DataError(
            f"{path} has format version {header.get('version')}, but this untuned reads "
            f"version {VERSION}. Upgrade untuned to read a newer file."
        )
    records, end = [], len(first)
    for number, line in enumerate(lines, 2):
        if (record := _entry(line)) is not None:
            records.append(record)
        elif not line.endswith(b"\n"):
            break  # A kill tore the last line, so its work is done again.
        elif line.strip():
            raise DataError(f"Line {number} of {path} is damaged. Delete that line and run again.")
        end += len(line)
    return header["settings"], records, end


def refuse_changes(
    path: str | Path, saved: Entry, settings: Mapping[str, Any], ignore: Collection[str]
) -> None:
    given = json.loads(_line(dict(settings)))
    brief = reprlib.Repr()
    brief.maxstring = 80
    changes = [
        f"{name} was {brief.repr(saved.get(name))} and is now {brief.repr(given.get(name))}"
        for name in saved | given
        if name not in ignore and saved.get(name) != given.get(name)
    ]
    if changes:
        raise DataError(
            f"{path} was made with other settings: {'; '.join(changes)}. "
            "Use the same settings to resume, or choose another output file."
        )
