"""Turns a source's records into demos or questions, and counts those that give neither."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from untuned.errors import DataError
from untuned.pool.readers import oasst
from untuned.pool.readers.columns import EXPORTED, Named, find_columns
from untuned.pool.readers.containers import file_records
from untuned.pool.readers.shapes import (
    NO_ANSWER,
    NO_QUESTION,
    Exchange,
    exchange_of,
    text_of,
    truth,
)
from untuned.pool.readers.sources import Source, files_of, source_name
from untuned.records import Demo

_SURROGATE = re.compile("[\ud800-\udfff]")
_ID = re.compile("[0-9a-f]{16}")
_SHOWN = 30


@dataclass(frozen=True, slots=True)
class Question:
    """A question from a file, with the answer that came with it, if any."""

    turns: tuple[str, ...]
    """Several only where the file lists follow-up questions, as MT-Bench does."""
    answer: str | None
    fields: Mapping[str, Any]
    """The whole record."""

    @property
    def text(self) -> str:
        return self.turns[0]


def read_demos(
    source: Source,
    *,
    question_column: str | None = None,
    answer_column: str | None = None,
    language: str | None = None,
    skipped: Counter[str] | None = None,
) -> Iterator[Demo]:
    """Stream a source's pairs, duplicates included, and count in `skipped` why others are not.

    Raises DataError, possibly after some demos, if the source is broken or has no pair at all.
    """
    named = Named(question_column, answer_column)
    name = source_name(source)
    origin = name if name.startswith("hf://") else Path(name).name
    # A file's name need not be valid text.
    origin = origin.encode(errors="replace").decode()
    for exchange, row in _Reading(source, named, language, skipped, needs_answer=True):
        columns = find_columns(row, named)
        is_export = all(column in row for column in EXPORTED)
        stated = row[columns.source] if columns.source else None
        stated = stated if isinstance(stated, str) and not _SURROGATE.search(stated) else ""
        kept_id = text_of(row["id"]) if is_export else ""
        yield Demo(
            exchange.question,
            exchange.answer,
            source=stated if is_export and kept_id else stated.strip() or origin,
            id=kept_id if _ID.fullmatch(kept_id) else "",
            pinned=bool(columns.pinned and truth(row[columns.pinned])),
        )


def read_questions(
    source: Source,
    *,
    question_column: str | None = None,
    language: str | None = None,
    skipped: Counter[str] | None = None,
) -> Iterator[Question]:
    """Like `read_demos`, but no answer is needed, and plain text gives a question a line."""
    named = Named(question_column)
    for exchange, row in _Reading(source, named, language, skipped, needs_answer=False):
        yield Question((exchange.question, *exchange.follow_ups), exchange.answer or None, row)


class _Reading:
    """One pass over a source. It remembers enough to explain a pass that found nothing."""

    def __init__(
        self,
        source: Source,
        named: Named,
        language: str | None,
        skipped: Counter[str] | None,
        needs_answer: bool,
    ) -> None:
        self._source = source
        self._named = named
        self._wanted = [_tag(code) for code in language.split(",")] if language else []
        self._skipped = Counter[str]() if skipped is None else skipped
        self._needs_answer = needs_answer
        self._columns: dict[str, None] = {}
        self._languages: dict[str, None] = {}

    def __iter__(self) -> Iterator[tuple[Exchange, dict[str, Any]]]:
        earlier, found = self._skipped.copy(), False
        for exchange, row in self._exchanges():
            if reason := self._language_problem(row) or self._problem(exchange):
                self._skipped[reason] += 1
                if len(self._columns) < _SHOWN:
                    self._columns |= dict.fromkeys(row)
            else:
                found = True
                yield exchange, row
        if not found:
            raise DataError(self._explain(self._skipped - earlier))

    def _exchanges(self) -> Iterator[tuple[Exchange, dict[str, Any]]]:
        forest = oasst.Forest(self._skipped)
        by_shape = self._named.question is None
        for file in files_of(self._source):
            for record in file_records(file, self._named, plain_text=not self._needs_answer):
                value = record.value
                if by_shape and (root := oasst.tree_root(value)):
                    yield oasst.of_tree(root), root | value
                elif by_shape and oasst.is_flat_message(value):
                    forest.add(value)
                else:
                    yield exchange_of(value, self._named), value if isinstance(value, dict) else {}
        for root in forest.trees():
            yield oasst.of_tree(root), root

    def _problem(self, exchange: Exchange) -> str | None:
        if not exchange.question:
            return exchange.problem or NO_QUESTION
        if self._needs_answer and not exchange.answer:
            return exchange.problem or NO_ANSWER
        if any(map(_SURROGATE.search, (exchange.question, exchange.answer, *exchange.follow_ups))):
            return "half of a Unicode character (a lone surrogate)"
        return None

    def _language_problem(self, row: dict[str, Any]) -> str | None:
        if not self._wanted:
            return None
        column = find_columns(row, self._named).language
        if not (tag := _tag(text_of(row[column])) if column else ""):
            return "no language stated"
        if len(self._languages) < _SHOWN:
            self._languages[tag] = None
        is_wanted = any(f"{tag}-".startswith(f"{code}-") for code in self._wanted)
        return None if is_wanted else "another language"

    def _explain(self, reasons: Counter[str]) -> str:
        wanted = "question-and-answer pairs" if self._needs_answer else "questions"
        opening = f"{source_name(self._source)} has no {wanted}"
        if not reasons:
            return f"{opening}: it is empty, or has a single row, which is read as the header."
        counts = "; ".join(f"{reason}: {count:,}" for reason, count in reasons.most_common())
        columns = ", ".join(repr(name[:60]) for name in islice(self._columns, _SHOWN)) or "none"
        given = (self._named.question, self._named.answer)
        found = find_columns(self._columns, self._named)
        fix = "Name the right one with --question-column."
        if self._needs_answer:
            fix = "Name the right ones with --question-column and --answer-column."
        if "another language" in reasons:
            fix = f"Choose --language from: {', '.join(sorted(self._languages))}."
        elif "no language stated" in reasons:
            fix = "Leave out --language, which needs a 'lang' or 'language' column."
        elif found.question and found.answer and reasons.keys() <= {NO_QUESTION, NO_ANSWER}:
            fix = f"No row has text in both {found.question!r} and {found.answer!r}. {fix}"
        elif not found.asks:
            fix += " A table needs a header row, such as: question,answer"
        elif NO_ANSWER in reasons and not found.answer:
            fix += " If it holds only questions, `untuned pool distill` can get answers."
        for name, column in zip(given, (found.question, found.answer), strict=True):
            if name is not None and column is None:
                fix = f"There is no column {name!r}. {fix}"
        return f"{opening} ({counts}). Columns found: {columns}. {fix}"


def _tag(language: str) -> str:
    return language.strip().lower().replace("_", "-")
