"""Writes demos as JSON Lines or CSV, in a form that the readers bring back unchanged."""

import csv
import io
import json
from collections.abc import Iterable
from typing import BinaryIO

from untuned.errors import InputError
from untuned.pool.readers.columns import EXPORTED
from untuned.pool.readers.tables import FORMULA
from untuned.records import Demo

FORMATS = ("jsonl", "csv")


def write_demos(demos: Iterable[Demo], file: BinaryIO, format: str = "jsonl") -> int:
    """Write each demo's id, question, answer, source and pin. Returns how many there were."""
    if format not in FORMATS:
        raise InputError(f"There is no format '{format}'. Choose one of: {', '.join(FORMATS)}.")
    if format == "csv":
        # Without a byte order mark, Excel does not read the file as UTF-8.
        file.write(_csv_line(EXPORTED).encode("utf-8-sig"))
    count = 0
    for demo in demos:
        row = {name: getattr(demo, name) for name in EXPORTED}
        if format == "csv":
            line = _csv_line(_guarded(str(cell)) for cell in row.values())
        else:
            line = json.dumps(row, ensure_ascii=False) + "\n"
        file.write(line.encode())
        count += 1
    return count


def _guarded(cell: str) -> str:
    return f"'{cell}" if FORMULA.match(cell) else cell


def _csv_line(cells: Iterable[str]) -> str:
    line = io.StringIO()
    # Quoting all keeps a cell whole in a spreadsheet that also splits at semicolons or tabs.
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(cells)
    return line.getvalue()
