"""A report as one HTML file, with no script and nothing fetched."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from untuned.evals.render.document import Chart, Column, Document
from untuned.records import Demo


@dataclass(frozen=True, slots=True)
class _Axis:
    ticks: list[float]
    place: Callable[[float], str]
    """A value's distance along the axis, as a CSS percentage."""


def as_html(document: Document) -> str:
    # Each demo's text is written once, however many answers drew on it.
    numbers: dict[Demo, int] = {}
    pages = Environment(
        loader=PackageLoader(__package__ or "", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return pages.get_template("page.html.jinja").render(
        document=document,
        axis_of=_axis,
        figure=lambda chart, estimate: Column("", chart.digits).text(estimate),
        numbers=numbers,
        number_of=lambda demo: numbers.setdefault(demo, len(numbers) + 1),
    )


def _axis(chart: Chart) -> _Axis:
    ends = (end for _, e in chart.points if e for end in (e.low, e.value, e.high))
    values = chart.span or [x for x in (*ends, chart.mark) if x is not None] or [0]
    low, high = min(values), max(values)
    if high - low < 1e-9:
        low, high = low - 1, high + 1
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * size for size in (1, 2, 5, 10) if (high - low) / (unit * size) <= 6)
    ticks = [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]
    return _Axis(ticks, lambda value: f"{(value - ticks[0]) / (ticks[-1] - ticks[0]):.2%}")
