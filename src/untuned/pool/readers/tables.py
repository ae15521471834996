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

from untuned.pool.readers.columns import EXPORTED, Named, find_columns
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
MAX_WORKBOOK_BYTES = 1 << 30
_HEADER_WITHIN = 30
_DELIMITERS = ",\t;|"
_log = logging.getLogger("untuned")


def find_delimiter(start: str, named: Named) -> tuple[str, bool]:
    """The delimiter under which the text has the best header, and whether any name is known."""

    def merit(delimiter: str) -> tuple[int, int]:
        rows = []
        with suppress(csv.Error):
            for cells in islice(_reader(io.StringIO(start, newline=""), delimiter), _HEADER_WITHIN):
                rows.append(cells)
        return max((_merit(cells, named) for cells in rows), default=(0, 0))

    best = max(_DELIMITERS, key=merit)
    return best, merit(best)[0] > 0


def delimited_records(lines: Iterable[str], start: str, named: Named) -> Iterator[Record]:
    """`start` is the first part of the same text."""
    delimiter, _ = find_delimiter(start, named)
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


def _merit(cells: list[str], named: Named) -> tuple[int, int]:
    """How much a row looks like a header: by the names it holds, then by its width."""
    names = [cell for cell in cells if cell.strip()]
    short = [name for name in names if len(name) < 200]
    columns = find_columns(short, named)
    if columns.question and columns.answer:
        return 2, len(names)
    # "Question, is it raining?" is a line of plain text.
    is_prose = any(name.rstrip().endswith(("?", ".", "!")) and " " in name for name in names)
    return int(columns.asks and not is_prose), len(names)


def _table_records(rows: Iterable[Row], named: Named, can_spill: bool) -> Iterator[Record]:
    filled = (row for row in rows if any(cell.strip() for cell in row[1]))
    first = list(islice(filled, _HEADER_WITHIN))
    if not first:
        return
    # Titles and notes may stand above the header.
    merits = [_merit(cells, named) for _, cells in first]
    index = max(range(len(first)), key=lambda i: (merits[i][0], merits[i][1] > 1))
    heading = [cell.strip() for cell in first[index][1]]
    header: dict[str, None] = {}
    for position, name in enumerate(heading, 1):
        header[name if name and name not in header else f"column {position}"] = None
    for line, cells in chain(first[index + 1 :], filled):
        if can_spill and any(cell.strip() for cell in cells[len(header) :]):
            raise Broken(
                f"the row has {len(cells)} cells, but the header has {len(header)}. "
                "Put quotes around a cell that holds the delimiter, or name every column.",
                line,
            )
        if [cell.strip().lstrip("\ufeff") for cell in cells] == heading:
            continue
        row = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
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
                max(_merit(cells, named)[0] for _, cells in islice(rows, _HEADER_WITHIN))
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
    if isinstance(value, int | float):
        return f"{value * 100:.15g}%" if "%" in cell.number_format else f"{value:.15g}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    return "" if value is None else str(value).replace("_x000D_", "\r")
