"""Turns a file's bytes into text."""

import io
import re
from collections.abc import Iterator
from typing import BinaryIO, TextIO

from untuned.pool.readers.record import MAX_RECORD_CHARACTERS, Broken, too_large

_UNDECODED = re.compile("[\udc80-\udcff]")


def open_text(data: BinaryIO) -> TextIO:
    """Bytes that do not decode become surrogates, so that `check_decoded` can name their line."""
    return io.TextIOWrapper(data, "utf-8-sig", errors="surrogateescape", newline="")


def check_decoded(text: str, first_line: int) -> None:
    if not text.isascii() and (found := _UNDECODED.search(text)):
        raise Broken(
            f"the byte 0x{ord(found[0]) & 0xFF:02X} does not fit the encoding of the rest. "
            "Retype that character, or save the file as UTF-8.",
            first_line + text.count("\n", 0, found.start()),
        )


def lines_of(text: TextIO) -> Iterator[str]:
    """Lines with their endings as written."""
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise too_large(number)
        check_decoded(line, number)
        yield line
