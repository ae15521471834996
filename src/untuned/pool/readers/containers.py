"""Tells a file's container from its content, and reads the records in it."""

import gzip
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from untuned.errors import DataError, require
from untuned.pool.readers.columns import Named
from untuned.pool.readers.json_stream import is_json, json_records
from untuned.pool.readers.record import Broken, Record, check_limits
from untuned.pool.readers.sources import File, Source, files_of, peek
from untuned.pool.readers.tables import delimited_records, has_header, workbook_records
from untuned.pool.readers.text import lines_of, open_text

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_UNREADABLE = {
    b"\xd0\xcf\x11\xe0": "it is an old or password-protected Excel file. Save it as xlsx or CSV.",
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd. Unpack it first.",
    b"\xfd7zXZ": "it is compressed with xz. Unpack it first.",
    b"BZh91AY": "it is compressed with bzip2. Unpack it first.",
    b"%PDF-": "it is a PDF. Give JSON, CSV, xlsx or Parquet.",
    b"version https://git-lfs": "it is only a Git LFS pointer. Run `git lfs pull` to get the file.",
}


def read_records(source: Source) -> Iterator[Record]:
    """Every record of a source, whatever its columns. A table's cells are all text."""
    for file in files_of(source):
        yield from file_records(file, Named())


def file_records(file: File, named: Named, plain_text: bool = False) -> Iterator[Record]:
    """With `plain_text`, text that has no known header gives a string for each line."""
    try:
        with file.open() as data:
            start = peek(data, 32)
            for magic, problem in _UNREADABLE.items():
                if start.startswith(magic):
                    raise Broken(problem)
            if start.startswith(b"PAR1"):
                yield from _parquet_records(data)
            elif start.startswith(b"PK\x03\x04"):
                yield from workbook_records(data, named)
            else:
                yield from _text_records(data, file.suffix, named, plain_text)
    except Broken as error:
        place = f"{file.name}, line {error.line}" if error.line else f"Cannot read {file.name}"
        raise DataError(f"{place}: {error}") from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise DataError(
            f"{file.name} is a damaged or incomplete gzip file ({error}). Get a new copy."
        ) from error
    except UnicodeError as error:
        raise DataError(
            f"{file.name} is damaged text ({error}). Save it again as UTF-8."
        ) from error
    except OSError as error:
        raise DataError(f"Cannot read {file.name}: {error.strerror or error}.") from error


def _text_records(data: BinaryIO, suffix: str, named: Named, plain_text: bool) -> Iterator[Record]:
    with open_text(data) as text:
        start = text.read(1 << 18)
        text.seek(0)
        if "\0" in start[:16]:
            raise Broken("it is not JSON, a table or Parquet. If it is text, save it as UTF-8.")
        if is_json(start):
            yield from json_records(text, named)
        elif suffix in (".csv", ".tsv") or has_header(start, named):
            yield from delimited_records(lines_of(text), start, named)
        elif suffix in _JSON_SUFFIXES:
            yield from json_records(text, named)
        elif plain_text:
            numbered = enumerate(map(str.strip, lines_of(text)), 1)
            yield from (Record(number, line) for number, line in numbered if line)
        else:
            yield from delimited_records(lines_of(text), start, named)


def _parquet_records(data: BinaryIO) -> Iterator[Record]:
    arrow = require("pyarrow", "parquet", "Reading Parquet")
    parquet = require("pyarrow.parquet", "parquet", "Reading Parquet")
    try:
        batches = parquet.ParquetFile(data).iter_batches(batch_size=256, use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            check_limits(row, number)
            yield Record(number, row)
    except (arrow.ArrowException, OSError, ValueError) as error:
        raise Broken(f"it is a damaged Parquet file ({error}). Get a new copy.") from error
