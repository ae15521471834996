"""A probe is a question with patterns that its answer must and must not match."""

import re
from collections.abc import Mapping
from typing import Any

from untuned.errors import DataError


def passes(fields: Mapping[str, Any], answer: str) -> bool:
    """Whether `answer` holds every pattern in `expect` and none in `reject`."""
    expected, rejected = (
        [bool(pattern.search(answer)) for pattern in _patterns(fields, name)]
        for name in ("expect", "reject")
    )
    return all(expected) and not any(rejected)


def _patterns(fields: Mapping[str, Any], name: str) -> list[re.Pattern[str]]:
    # A table leaves an unused cell empty, and an empty pattern would match everything.
    given = [] if fields.get(name) in (None, "") else fields[name]
    try:
        return [re.compile(text) for text in (given if isinstance(given, list) else [given])]
    except (re.error, TypeError, OverflowError, RecursionError) as error:
        raise DataError(
            f"A probe's {name} is {given!r} ({error}). Give a regular expression or a list of them."
        ) from error
