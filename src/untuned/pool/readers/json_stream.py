"""Streams records out of JSON Lines, JSON arrays and the objects that wrap them."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from untuned.pool.readers.columns import ASSISTANTS, SYSTEMS, USERS, Named, find_columns, speaker
from untuned.pool.readers.record import (
    MAX_RECORD_CHARACTERS,
    Broken,
    Record,
    check_limits,
    too_deep,
    too_large,
)
from untuned.pool.readers.text import check_decoded

_CHUNK = 1 << 16
# Joining files leaves byte order marks between their records.
_SPACE = re.compile(r"[\s\ufeff]*")
# What people add to JSON as they type or paste it: lines of comment or Markdown fence, last commas.
_COMMENT = re.compile(r"\n[ \t]*(?://|#|```).*")
_STRING_OR_LAST_COMMA = re.compile(r'("(?:[^"\\\n]|\\.)*+"?)|,(?=\s*[}\]])')
_START = re.compile(r"""[\s\ufeff]*(\{\s*["'}]|\[\s*["{\[\]])""")
_WRAPPERS = {"data", "rows", "items", "records", "examples", "train"}
_ROLES = USERS | ASSISTANTS | SYSTEMS
_WRAPPER_DEPTH = 5
_STANDS_ALONE = ("question", "prompt", "instruction")
_UNFINISHED = object()


class _Number(float):
    """A number that still prints as it was written: an answer of 2.50 is not "2.5"."""

    def __init__(self, written: str) -> None:
        self.written = written

    def __str__(self) -> str:
        return str(self.written)


_DECODER = json.JSONDecoder(parse_float=_Number)


def is_json(start: str) -> bool:
    return bool(_START.match(_COMMENT.sub("\n", "\n" + start)))


def json_records(text: TextIO, named: Named) -> Iterator[Record]:
    scanner = _Scanner(text)
    while scanner.next_character():
        yield from _records(scanner, named, depth=0)
        scanner.take(",")


def _records(
    scanner: "_Scanner", named: Named, depth: int, key: str | None = None
) -> Iterator[Record]:
    """The records in the next value: itself, or those that it lists or wraps."""
    opening, line = scanner.next_character(), scanner.line
    may_list = opening == "[" and (depth == 0 or key is not None)
    value, end = scanner.decode(may_list)
    if value is _UNFINISHED and (depth > _WRAPPER_DEPTH or not (may_list or opening == "{")):
        raise too_large(line)
    is_listing = depth == 0 and isinstance(value, list) and not _is_conversation(value)
    if not (value is _UNFINISHED or is_listing or _wraps(value, named, key)):
        scanner.advance(end)
        # What stands beside the records in a wrapper, such as a version, is not one of them.
        if key is None or _is_pair(value, named):
            check_limits(value, line)
            yield from (Record(line, row) for row in _rows(value, named))
        return
    inner = (
        record
        for name in scanner.members()
        for record in _records(scanner, named, depth + 1, key=name)
    )
    if value is _UNFINISHED and opening == "{":
        # Too long to see whole: either it wraps records, or it is one and breaks the limit.
        first = next(inner, None)
        if first is None or not isinstance(first.value, dict) or _is_conversation([first.value]):
            raise too_large(line)
        yield first
    yield from inner


def _is_conversation(value: list[Any]) -> bool:
    return bool(value) and speaker(value[0]) in _ROLES and "message_id" not in value[0]


def _rows(value: Any, named: Named) -> list[Any]:
    """The record itself; or, if it is a whole table saved column by column, its rows."""
    name = find_columns(value, named).question if isinstance(value, dict) else None
    questions = _by_index(value[name]) if name else {}
    if not questions or not all(isinstance(text, str | None) for text in questions.values()):
        return [value]
    columns = {name: _by_index(column) for name, column in value.items()}
    columns = {name: column for name, column in columns.items() if len(column) >= len(questions)}
    return [{name: column.get(row) for name, column in columns.items()} for row in questions]


def _by_index(column: Any) -> dict[str, Any]:
    """A column is a list, or in pandas an object whose keys are row numbers."""
    if isinstance(column, list):
        return {str(index): cell for index, cell in enumerate(column)}
    return column if isinstance(column, dict) and all(map(str.isdigit, column)) else {}


def _is_record(value: Any, named: Named) -> bool:
    if not isinstance(value, dict) or _is_conversation([value]):
        return False
    columns = find_columns(value, named)
    held = value.get(columns.question or columns.conversation or "")
    if columns.answer or not (held and isinstance(held, list) and isinstance(held[0], dict)):
        return columns.asks
    if _is_conversation(held):
        return True
    # {"questions": [{...}]} and {"conversations": [{"messages": ...}]} only wrap records, whereas
    # {"conversation": [{"human": ..., "assistant": ...}]} is one.
    inner = find_columns(held[0], named)
    return not (columns.question or inner.conversation or inner.question in _STANDS_ALONE)


def _is_pair(value: Any, named: Named) -> bool:
    if not _is_record(value, named):
        return False
    columns = find_columns(value, named)
    return bool(columns.answer or columns.conversation)


def _wraps(value: Any, named: Named, key: str | None = None, depth: int = 0) -> bool:
    if depth > _WRAPPER_DEPTH or not value:
        return False
    if isinstance(value, list):
        if not isinstance(value[0], dict) or _is_conversation(value):
            return False
        return key in _WRAPPERS or any(
            _is_record(item, named) or _wraps(item, named, None, depth + 1) for item in value
        )
    if not isinstance(value, dict) or _is_record(value, named):
        return False
    is_keyed_by_id = sum(_is_pair(item, named) for item in value.values()) > 1
    return is_keyed_by_id or any(
        _wraps(item, named, name, depth + 1) for name, item in value.items()
    )


class _Scanner:
    """A window on JSON text, never much longer than one record may be."""

    def __init__(self, text: TextIO) -> None:
        self.line = 1
        self._text = text
        self._window = ""
        self._is_mended = False
        self._position = 0

    def next_character(self) -> str:
        """Pass over white space. Empty at the end of the file."""
        while True:
            space = _SPACE.match(self._window, self._position)
            self.advance(space.end() if space else self._position)
            if self._position < len(self._window) or not self._read_more():
                return self._window[self._position : self._position + 1]

    def take(self, character: str) -> bool:
        if found := self.next_character() == character:
            self._position += 1
        return found

    def advance(self, position: int) -> None:
        self.line = self._line_at(position)
        self._position = position

    def decode(self, may_list: bool = False) -> tuple[Any, int]:
        """The next value and its end, without passing it; `_UNFINISHED` if it is too long.

        So is a list of records with a limit broken inside, so that the right line is blamed.
        """
        while True:
            is_full = len(self._window) - self._position > MAX_RECORD_CHARACTERS
            try:
                value, end = _DECODER.raw_decode(self._window, self._position)
            except json.JSONDecodeError as error:
                if self._drop_last_commas(error.pos):
                    continue
                # The window may have cut the value short, unless the fault is on a whole line.
                if self._window.find("\n", error.pos) < 0:
                    if is_full:
                        return _UNFINISHED, 0
                    if self._read_more():
                        continue
                raise self._invalid(error.msg.removesuffix(" at"), error.pos) from None
            except (RecursionError, ValueError) as error:
                if may_list and self.line < self._line_at(len(self._window)):
                    return _UNFINISHED, 0
                if isinstance(error, RecursionError):
                    raise too_deep(self.line) from None
                raise self._invalid("a number has too many digits", self._position) from None
            if end - self._position > MAX_RECORD_CHARACTERS:
                return _UNFINISHED, 0
            # A number at the window's edge may go on.
            if end < len(self._window) - 2 or not self._read_more():
                return value, end

    def members(self) -> Iterator[str | None]:
        """Stop before each value of the next array, or of the next object, giving its key."""
        closing = "]" if self.next_character() == "[" else "}"
        self._position += 1
        while not self.take(closing):
            key = None
            if closing == "}":
                key, end = self.decode()
                if isinstance(key, str):
                    self.advance(end)
                if not isinstance(key, str) or not self.take(":"):
                    raise self._invalid("Expecting a name and ':'", self._position)
            yield key
            if not self.take(",") and self.next_character() != closing:
                raise self._invalid(f"Expecting ',' or '{closing}'", self._position)

    def _drop_last_commas(self, fault: int) -> bool:
        if self._is_mended or self._window[fault : fault + 1] not in ("}", "]", ","):
            return False
        self._is_mended = True
        rest = self._window[self._position :]
        mended = _STRING_OR_LAST_COMMA.sub(lambda found: found[1] or " ", rest)
        self._window = self._window[: self._position] + mended
        return True

    def _read_more(self) -> bool:
        # Doubling keeps the work of decoding a long value again linear.
        held = len(self._window) - self._position
        more = self._text.read(max(_CHUNK, held)) + self._text.readline(_CHUNK)
        if more:
            last = self._window[-1:] or "\n"
            more = _COMMENT.sub("\n", last + more)[1:] or " "
            check_decoded(more, self._line_at(len(self._window)))
            self._window = self._window[self._position :] + more
            self._position = 0
            self._is_mended = False
        return bool(more)

    def _line_at(self, position: int) -> int:
        return self.line + self._window.count("\n", self._position, position)

    def _invalid(self, cause: str, position: int) -> Broken:
        # A line that lacks its end is only noticed at the start of the next, or at the file's end.
        before = self._window[self._position : position].rstrip()
        is_cut = self._window[position : position + 1] in ("", "{")
        line = self._line_at(self._position + len(before) if is_cut else position)
        return Broken(f"this is not valid JSON ({cause}). Mend or remove it.", line)
