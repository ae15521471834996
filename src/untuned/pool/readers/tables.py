"""Reads CSV, TSV and xlsx: finds the header, then gives each row as a record."""

import csv
import datetime
import io
import logging
import re
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain, islice
from typing import Any, BinaryIO

from untuned.pool.readers.columns import EXPORTED, Named, find_columns, is_known
from untuned.pool.readers.record import (
    MAX_RECORD_CHARACTERS,
    Broken,
    Record,
    check_limits,
    too_large,
)

Row = tuple[int, list[str]]

FORMULA = re.compile(r"'*\s*[=+\-@＝＋－＠]")
"""Cells that an export guards with an apostrophe: formulas, and text that looks guarded."""
MAX_COLUMNS = 1000
MAX_WORKBOOK_BYTES = 1 << 30
_HEADER_WITHIN = 30
_PAIR = 2
_MARKDOWN = re.compile(r"```\w*|:?-{3,}:? *")
_DELIMITERS = ",\t;|"
_log = logging.getLogger("untuned")


def has_header(start: str, named: Named) -> bool:
    """Whether text that begins so is a table with known columns, rather than plain lines."""
    rows = _first_rows(start, _find_delimiter(start, named))
    merits = [_merit(cells, named) for cells in rows]
    return bool(merits) and (merits[0] > 0 or max(merits) == _PAIR)


def _find_delimiter(start: str, named: Named) -> str:
    """The one that gives a header with both columns, or else the most rows of its width."""

    def fit(delimiter: str) -> tuple[bool, float]:
        if not (rows := _first_rows(start, delimiter)):
            return False, 0
        index = _header_index(rows, named)
        merit, width = _merit(rows[index], named), len(rows[index])
        share = sum(len(cells) == width for cells in rows) / len(rows)
        if width == 1:
            # In a single column, commas are text.
            share = 0.6 if delimiter == "\t" else 0
        return merit == _PAIR, share + (merit > 0 and index == 0)

    return max(_DELIMITERS, key=fit)


def _first_rows(start: str, delimiter: str) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(csv.Error):
        reader = _reader(io.StringIO(start, newline=""), delimiter)
        rows.extend(islice(filter(_is_filled, reader), _HEADER_WITHIN))
    return rows


def delimited_records(lines: Iterable[str], start: str, named: Named) -> Iterator[Record]:
    """`start` is the first part of the same text."""
    delimiter = _find_delimiter(start, named)
    # Where no line ends in a bare LF, an editor has changed the breaks inside cells too.
    converted = "\r" in start and start.count("\n") == start.count("\r\n")
    for record in _table_records(_delimited_rows(lines, delimiter), named, can_spill=True):
        row = record.value
        if converted and not _is_export(row):
            row.update({name: re.sub("\r\n?", "\n", cell) for name, cell in row.items()})
        yield record


def _reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS + 1))
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _delimited_rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    number, size = 1, 0
    held: list[str] = []

    def watched() -> Iterator[str]:
        nonlocal size
        for line in lines:
            if (size := size + len(line)) > MAX_RECORD_CHARACTERS:
                raise too_large(number)
            held.append(line)
            yield line

    reader = _reader(watched(), delimiter, strict=True)
    while True:
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if delimiter != "\t" or len(held) > 1 or "end of data" in str(error):
                raise Broken(
                    "a quoted cell is not closed, or text follows its closing quote. Put the "
                    'whole cell in quotes, and write each quote inside it twice ("").',
                    number,
                ) from None
            # Plain TSV has no quoting, so a cell may simply begin with a quote.
            cells = held[0].rstrip("\r\n").split("\t")
        yield number, cells
        number, size = number + len(held), 0
        held.clear()


def _is_filled(cells: list[str]) -> bool:
    """A table copied from a chat has Markdown's fences and rules, which are not rows."""
    return any(cell.strip() and not _MARKDOWN.fullmatch(cell) for cell in cells)


def _merit(cells: list[str], named: Named) -> int:
    """How surely a row is the header: it names a pair of columns, only the questions, or none."""
    columns = find_columns([cell for cell in cells if is_known(cell, named)], named)
    if columns.question and columns.answer:
        return _PAIR
    # "Question, is it raining?" is a line of plain text.
    return int(columns.asks and not any(cell.rstrip().endswith(("?", ".")) for cell in cells))


def _header_index(rows: list[list[str]], named: Named) -> int:
    """Titles and notes may stand above the header."""
    ranks = [(_merit(cells, named), sum(map(bool, cells)) > 1) for cells in rows]
    return ranks.index(max(ranks))


def _table_records(rows: Iterable[Row], named: Named, can_spill: bool) -> Iterator[Record]:
    filled = (row for row in rows if _is_filled(row[1]))
    first = list(islice(filled, _HEADER_WITHIN))
    if not first:
        return
    if index := _header_index([cells for _, cells in first], named):
        _log.info("The header is on line %d; what stands above it is left out.", first[index][0])
    heading = [cell.strip() for cell in first[index][1]]
    # Of two columns with one name, the first counts.
    header: dict[str, int] = {}
    for position, name in enumerate(heading):
        if name:
            header.setdefault(name, position)
    if len(header) > MAX_COLUMNS:
        raise Broken(
            f"the header has {len(header):,} columns, but the limit is {MAX_COLUMNS:,}. "
            "Remove those that hold no question or answer.",
            first[index][0],
        )
    for line, cells in chain(first[index + 1 :], filled):
        if can_spill and any(cell.strip() for cell in cells[len(heading) :]):
            raise Broken(
                f"the row has {len(cells)} cells, but the header has {len(heading)}. "
                "Put quotes around a cell that holds the delimiter, or name every column.",
                line,
            )
        if [cell.strip().lstrip("\ufeff") for cell in cells] == heading:
            continue
        row = {name: cells[at] if at < len(cells) else "" for name, at in header.items()}
        if _is_export(row):
            row = {name: _unguarded(cell) for name, cell in row.items()}
        yield Record(line, row)


def _is_export(row: dict[str, str]) -> bool:
    return all(name in row for name in EXPORTED)


def _unguarded(cell: str) -> str:
    return cell.removeprefix("'") if FORMULA.match(cell) else cell


def workbook_records(data: BinaryIO, named: Named) -> Iterator[Record]:
    """The rows of every sheet with known columns; if there is none, those of the first sheet."""
    try:
        with closing(_open_workbook(data)) as workbook:
            sheets = [sheet for sheet in workbook.worksheets if any(map(any, sheet.values))]
            merits = [
                max(_merit(cells, named) for _, cells in islice(rows, _HEADER_WITHIN))
                for rows in map(_sheet_rows, sheets)
            ]
            for index, (sheet, merit) in enumerate(zip(sheets, merits, strict=True)):
                if merit == max(merits) and (merit or index == 0):
                    yield from _table_records(_sheet_rows(sheet), named, can_spill=False)
                else:
                    _log.warning("Left out the sheet '%s', which lacks the columns.", sheet.title)
    except Broken:
        raise
    except Exception as error:  # openpyxl has no error class of its own for a damaged file.
        raise Broken(
            f"it is a zip archive, but not a readable xlsx workbook ({error}). "
            "Unpack it, or save it again as xlsx or CSV."
        ) from error


def _open_workbook(data: BinaryIO) -> Any:
    import openpyxl

    with zipfile.ZipFile(data) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_WORKBOOK_BYTES:
            raise Broken("the workbook unpacks to more than the limit of 1 GiB. Save it as CSV.")
    # It warns of styles and extensions, which are not read here.
    with warnings.catch_warnings(action="ignore"):
        workbook = openpyxl.load_workbook(data, read_only=True, data_only=True)
    for sheet in workbook.worksheets:
        # Some programs state a wrong size, which would cut the sheet short.
        sheet.reset_dimensions()
    return workbook


def _sheet_rows(sheet: Any) -> Iterator[Row]:
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = [_shown(cell) for cell in row]
        check_limits(cells, number)
        if any(cells):
            yield number, cells


def _shown(cell: Any) -> str:
    """A cell's value, close to how the spreadsheet shows it."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and "%" in cell.number_format:
        return f"{value * 100:.15g}%"
    if isinstance(value, float):
        return f"{value:.15g}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return "" if value is None else str(value).replace("_x000D_", "\r")
