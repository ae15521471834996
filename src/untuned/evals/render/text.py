"""A report as a terminal table, as Markdown and as JSON."""

import json
import re
import shutil
import textwrap
from dataclasses import asdict

from rich.cells import cell_len

from untuned.evals.render.document import Document, Table

_MARKUP = re.compile(r"[\\`*<>\[\]|&~$]|(?<![^\W_])_|_(?![^\W_])")
_NOTE_WIDTH = 100
_GAP = "  "


def as_terminal(document: Document) -> str:
    # In a pipe there is no width to fit, and a row that stays on one line can be searched.
    width = shutil.get_terminal_size(fallback=(1000, 24)).columns
    blocks = []
    for table in document.tables:
        blocks += [f"{table.title}\n{_grid(table, width)}", *_wrapped(table, width)]
    return "\n\n".join([*blocks, *_wrapped(document, width)]) + "\n"


def as_markdown(document: Document) -> str:
    blocks = [f"# {_escaped(document.title)}"]
    for table in document.tables:
        rows = [
            [_escaped(column.name) for column in table.columns],
            ["---", *["---:"] * (len(table.columns) - 1)],
            *([_escaped(text) for text in row] for row in table.texts),
        ]
        lines = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        blocks += [f"## {_escaped(table.title)}", lines, *map(_escaped, table.notes)]
    return "\n\n".join([*blocks, *map(_escaped, document.notes)]) + "\n"


def as_json(document: Document) -> str:
    return json.dumps(document.data, ensure_ascii=False, allow_nan=False, default=asdict) + "\n"


def _grid(table: Table, width: int) -> str:
    """Columns that do not fit go in another block, under the same row names."""
    cells = [[column.name for column in table.columns], *table.texts]
    sizes = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    blocks = [[0]]
    for index in range(1, len(sizes)):
        needed = sum(sizes[one] + len(_GAP) for one in blocks[-1]) + sizes[index]
        if needed > width and len(blocks[-1]) > 1:
            blocks.append([0])
        blocks[-1].append(index)

    def padded(row: list[str], index: int) -> str:
        spaces = " " * (sizes[index] - cell_len(row[index]))
        return spaces + row[index] if index else row[index] + spaces

    texts = []
    for block in blocks:
        heading, *rows = (_GAP.join(padded(row, index) for index in block) for row in cells)
        texts.append("\n".join([heading, "-" * cell_len(heading), *rows]))
    return "\n\n".join(texts)


def _wrapped(part: Table | Document, width: int) -> list[str]:
    return [textwrap.fill(note, min(width, _NOTE_WIDTH)) for note in part.notes]


def _escaped(text: str) -> str:
    # Brackets around an interval make no link, so they stay readable.
    parts = re.split(r"(\[[-+\d., ]+\]$)", " ".join(text.split()))
    return _MARKUP.sub(r"\\\g<0>", parts[0]) + "".join(parts[1:])
