"""Turns a file's bytes into text."""

import io
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, TextIO

from untuned.pool.readers.record import MAX_RECORD_CHARACTERS, Broken, too_large

_UNDECODED = re.compile("[\udc80-\udcff]")
_NOT_ASCII = re.compile("[^\0-\x7f]")
_SAMPLE_BYTES = 1 << 16
# What Excel saves CSV as in the largest regions. Given more, the detector garbles Western text.
_SPREADSHEET_ENCODINGS = ["utf-16", "cp1252", "cp1251", "cp932", "gb18030", "cp949", "big5"]


@contextmanager
def open_text(data: BinaryIO) -> Iterator[TextIO]:
    """Bytes that do not decode become surrogates, so that `check_decoded` can name their line."""
    encoding = _encoding(_sample(data))
    if not encoding.lower().startswith("utf"):
        logging.getLogger("untuned").warning(
            "The file is not UTF-8, and is read as %s. If letters look wrong, save it as UTF-8.",
            encoding,
        )
    text = io.TextIOWrapper(data, encoding, errors="surrogateescape", newline="")
    try:
        yield text
    finally:
        # Closing it would close stdin too.
        text.detach()


def _sample(data: BinaryIO) -> bytes:
    """The first lines that are not plain ASCII, however late in the file they come."""
    sample = b""
    while len(sample) < _SAMPLE_BYTES and (block := data.read(_SAMPLE_BYTES)):
        if not block.isascii():
            # Ending on a line's end keeps the last character whole.
            lines = (block + data.readline(_SAMPLE_BYTES)).splitlines(keepends=True)
            sample += b"".join(line for line in lines if not line.isascii())
    data.seek(0)
    return sample


def _encoding(sample: bytes) -> str:
    # UTF-8 is never left to a guess: one damaged byte would garble every accent in the file.
    text = sample.decode(errors="surrogateescape")
    if 2 * len(_UNDECODED.findall(text)) <= len(_NOT_ASCII.findall(text)):
        return "utf-8-sig"
    from chardet import detect

    return str(detect(sample, include_encodings=_SPREADSHEET_ENCODINGS)["encoding"])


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
