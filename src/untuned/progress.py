"""Lets slow library work report progress without printing. The CLI plugs in a display."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

Advance = Callable[[int], None]
Display = Callable[[str, int | None], AbstractContextManager[Advance]]

display: Display | None = None


def task(description: str, total: int | None = None) -> AbstractContextManager[Advance]:
    """Open a progress bar; call what it yields with each number of steps done."""
    return display(description, total) if display else nullcontext(lambda steps: None)
