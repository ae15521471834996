"""Results go to stdout; progress, notes and errors go to stderr."""

import json
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from untuned.progress import Advance

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_LINES = 30


def show(text: str, end: str = "\n") -> None:
    """Print a result."""
    print(_inert(text) if sys.stdout.isatty() else text, end=end, flush=True)


def show_json(value: Any) -> None:
    print(json.dumps(value, ensure_ascii=False, allow_nan=False), flush=True)


def note(text: str) -> None:
    print(_inert(text), file=sys.stderr, flush=True)


def one_line(text: str, width: int = 80) -> str:
    line = " ".join(text.split())
    return line if len(line) <= width else line[: width - 1] + "…"


def _inert(text: str) -> str:
    # A demo or a reply must not be able to send commands to the terminal.
    return _CONTROL.sub("\N{REPLACEMENT CHARACTER}", text.replace("\r", ""))


@contextmanager
def progress_bar(description: str, total: int | None) -> Iterator[Advance]:
    if not sys.stderr.isatty():
        yield _progress_lines(description, total)
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
        bar = bars.add_task(escape(description), total=total)
        yield lambda steps: bars.advance(bar, steps)


def _progress_lines(description: str, total: int | None) -> Advance:
    """Progress for a log file: a line now and then."""
    note(f"{description}...")
    done, shown = 0, time.monotonic()

    def advance(steps: int) -> None:
        nonlocal done, shown
        done += steps
        if time.monotonic() - shown >= _SECONDS_BETWEEN_LINES:
            shown = time.monotonic()
            note(f"{description}: {done:,}" + (f" of {total:,}" if total else ""))

    return advance
