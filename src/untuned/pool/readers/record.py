"""What every container yields, and the limits that all of them keep."""

from dataclasses import dataclass
from typing import Any

MAX_RECORD_CHARACTERS = 4_000_000
MAX_NESTING = 100


@dataclass(frozen=True, slots=True)
class Record:
    """One row of a table or one JSON value."""

    line: int
    """Where it starts: a line of text, or a row of a sheet or Parquet file."""
    value: Any


class Broken(Exception):
    """A fault in a file. Whoever knows the file's name turns it into a DataError."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


def too_large(line: int) -> Broken:
    return Broken(
        f"the record is longer than the limit of {MAX_RECORD_CHARACTERS:,} characters. "
        "Shorten or remove it, or look for a quote that is never closed.",
        line,
    )


def too_deep(line: int) -> Broken:
    return Broken(
        f"the record is nested deeper than the limit of {MAX_NESTING} levels. "
        "Flatten or remove it.",
        line,
    )


def check_limits(value: Any, line: int) -> None:
    """Refuse a decoded record that is too deep or holds too much text."""
    level, characters = [value], 0
    for _ in range(MAX_NESTING + 1):
        characters += sum(len(item) for item in level if isinstance(item, str))
        if characters > MAX_RECORD_CHARACTERS:
            raise too_large(line)
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return
        level = [
            child
            for item in nested
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    raise too_deep(line)
