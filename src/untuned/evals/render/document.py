"""What a report holds, apart from how it is shown."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from untuned.evals.stats import Estimate
from untuned.records import Demo

Cell = str | int | float | Estimate | None


@dataclass(frozen=True, slots=True)
class Column:
    """A heading, and how the numbers under it are written."""

    name: str
    digits: int = 1
    signed: bool = False

    def text(self, cell: Cell) -> str:
        if cell is None:
            return "n/a"
        if isinstance(cell, str):
            return " ".join(cell.split())
        if isinstance(cell, int):
            return f"{cell:,}"
        if isinstance(cell, Estimate):
            bounded = cell.low is not None and cell.high is not None
            ends = f"{self.text(cell.low)}, {self.text(cell.high)}" if bounded else "no bounds"
            return f"{self.text(float(cell.value))} [{ends}]"
        return f"{cell:{'+' if self.signed else ''}z,.{self.digits}f}"


@dataclass(frozen=True, slots=True)
class Table:
    """Each row starts with its name."""

    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str] = ()

    @property
    def texts(self) -> list[list[str]]:
        return [
            [column.text(cell) for column, cell in zip(self.columns, row, strict=True)]
            for row in self.rows
        ]


@dataclass(frozen=True, slots=True)
class Chart:
    """Named estimates on one axis, each a dot with its interval. Drawn in HTML only."""

    title: str
    points: Sequence[tuple[str, Estimate | None]]
    span: tuple[float, float] | None = None
    """The ends of the axis. By default it fits the points."""
    mark: float | None = None
    """A value to draw a line at, such as 50 for an even match."""
    digits: int = 1


@dataclass(frozen=True, slots=True)
class Shown:
    """One answer, as a reader sees it."""

    text: str
    label: str = ""
    tone: Literal["good", "bad", "plain"] = "plain"
    demos: Sequence[Demo] = ()
    remarks: Sequence[tuple[str, str]] = ()
    """Titled texts folded under the answer, such as a judge's reasons."""


@dataclass(frozen=True, slots=True)
class Exhibit:
    """One question, with a named column of answers for each side."""

    question: str
    sides: Sequence[tuple[str, Sequence[Shown]]]
    label: str = ""


@dataclass(frozen=True, slots=True)
class Gallery:
    """Answers side by side. Shown in HTML only."""

    title: str
    exhibits: Sequence[Exhibit]
    note: str = ""


@dataclass(frozen=True, slots=True)
class Document:
    """A whole report. `data` is its JSON form, and may hold dataclasses such as `Estimate`."""

    title: str
    tables: Sequence[Table]
    data: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()
    charts: Sequence[Chart] = ()
    galleries: Sequence[Gallery] = ()
