"""Signs that a base model lost its way: it repeats itself, or writes out its template."""

import re
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from untuned.prompt.templates import PAPER

_WINDOW = 600
_GRAM = 24
_SHORTEST_LOOP = 60
_LIST_NUMBER = re.compile(r"^[ \t]*\d+[.)]", re.MULTILINE)


def loops(text: str) -> bool:
    """Whether, in some stretch of 600 characters, most runs of 24 have already occurred in it."""
    # Characters, not words, so that it works for any script; a looping list still counts up.
    plain = " ".join(_LIST_NUMBER.sub("", text).split())
    if len(plain) < _SHORTEST_LOOP:
        return False
    last = max(len(plain) - _WINDOW, 0)
    for start in (*range(0, last, _WINDOW // 2), last):
        window = plain[start : start + _WINDOW]
        runs = [window[at : at + _GRAM] for at in range(len(window) - _GRAM + 1)]
        if len(set(runs)) < len(runs) / 2:
            return True
    return False


def template_pattern(settings: Mapping[str, Any]) -> re.Pattern[str]:
    """Finds the labels of a run's template, or of the paper's where a file names none."""
    template = (settings.get("recipe") or {}).get("template") or asdict(PAPER)
    # The preamble is left out, since it holds ordinary sentences.
    texts = [text for key, text in template.items() if isinstance(text, str) and key != "preamble"]
    patterns = []
    for label in (line.strip() for text in texts for line in text.splitlines()):
        # Bare punctuation, such as a code fence, is also part of sound answers.
        if words := re.findall(r"\w+", label):
            pattern = re.sub("['’]", "['’]", re.escape(label))
            # So is a short label like "Question:", unless it starts a line.
            patterns.append(pattern if len(words) > 2 else rf"^[ \t*#>]*{pattern}")
    return re.compile("|".join(patterns) or "(?!)", re.MULTILINE)
