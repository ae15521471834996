"""The demos of one pool, within one transaction."""

import hashlib
import json
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from untuned.errors import InputError
from untuned.pool.database import explained
from untuned.records import Demo, content_id


@dataclass(frozen=True, slots=True)
class Added:
    """What became of the rows of an import."""

    added: int
    duplicates: int
    skipped: Counter[str] = field(default_factory=Counter)
    """How many rows gave no demo, by reason."""


def text_hash(*texts: str) -> int:
    """A hash that fits an SQLite integer."""
    digest = hashlib.sha256()
    for text in texts:
        encoded = text.encode(errors="surrogatepass")
        digest.update(b"%d:%b" % (len(encoded), encoded))
    return int.from_bytes(digest.digest()[:8], signed=True)


class Store:
    """Every query on the table of demos. A demo's `row` is its position in order of arrival."""

    def __init__(self, database: sqlite3.Connection, name: str) -> None:
        self.database = database
        self.name = name
        self.stamp: str = self._value("SELECT stamp FROM state")
        """Differs after every change."""

    def count(self) -> int:
        return int(self._value("SELECT count(*) FROM demos"))

    def get(self, id: str) -> Demo | None:
        return next(self._demos("WHERE id = ?", id), None) if id.isprintable() else None

    def with_text(self, question: str, answer: str) -> Demo | None:
        return next(self._demos("WHERE content_hash = ?", text_hash(question, answer)), None)

    def at(self, row: int) -> Demo:
        return next(self._demos("WHERE row = ?", row))

    def page(self, offset: int = 0, limit: int = -1) -> Iterator[Demo]:
        first = "SELECT row FROM demos INDEXED BY questions ORDER BY row LIMIT 1 OFFSET ?"
        return self._demos(f"WHERE row >= ({first}) ORDER BY row LIMIT ?", offset, limit)

    def head(self, *, pinned: bool, limit: int = -1) -> list[Demo]:
        """Earlier additions come first, so that a later one leaves the head as it was."""
        return list(self._demos("WHERE pinned = ? ORDER BY batch, place LIMIT ?", pinned, limit))

    def question_hashes(self) -> Iterator[tuple[int, int]]:
        """Each demo's row and the hash of its question, without reading any text."""
        return self._rows("SELECT row, question_hash FROM demos INDEXED BY questions ORDER BY row")

    def questions(self, rows: Sequence[int]) -> list[str]:
        query = "SELECT question FROM json_each(?) JOIN demos ON row = value ORDER BY key"
        return [question for (question,) in self._rows(query, json.dumps(rows))]

    def fingerprint(self) -> str:
        """A hash of all that can shape a prompt: the text, the pins and the head's order."""
        query = "SELECT content_hash, pinned FROM demos ORDER BY pinned, batch, place"
        digest = hashlib.sha256()
        for row in self._rows(query):
            digest.update(b"%d %d;" % row)
        return digest.hexdigest()

    def add(self, demos: Iterable[Demo]) -> Added:
        """Add, as one batch, those demos whose text is not here yet."""
        batch = self._value("SELECT batches + 1 FROM state")
        is_new = Counter(self.insert(demo, batch) is not None for demo in demos)
        if is_new[True]:
            self.database.execute("UPDATE state SET batches = ?", [batch])
        return Added(is_new[True], is_new[False])

    def insert(self, demo: Demo, batch: int) -> str | None:
        """The new demo's id, or None if its text is here already."""
        _check(demo)
        content = text_hash(demo.question, demo.answer)
        if self._value("SELECT 1 FROM demos WHERE content_hash = ?", content):
            return None
        id = demo.id
        # An edited demo keeps the id of its first text, which may now be coming back.
        while self._value("SELECT 1 FROM demos WHERE id = ?", id):
            id = content_id(id, str(content))
        hashes = (content, text_hash(demo.question))
        self.database.execute(
            "INSERT INTO demos VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (id, *hashes, batch, content, demo.pinned, demo.source, demo.question, demo.answer),
        )
        return id

    def update(self, demo: Demo, **changes: Any) -> Demo:
        """Change a demo's fields. It keeps its id and its place."""
        new = replace(demo, **changes)
        _check(new)
        if (twin := self.with_text(new.question, new.answer)) and twin.id != new.id:
            raise InputError(
                f"Demo {twin.id} already has that question and answer. Remove {new.id} instead."
            )
        hashes = (text_hash(new.question, new.answer), text_hash(new.question))
        self.database.execute(
            "UPDATE demos SET content_hash = ?, question_hash = ?, pinned = ?, question = ?, "
            "answer = ? WHERE id = ?",
            (*hashes, new.pinned, new.question, new.answer, new.id),
        )
        return new

    def delete(self, id: str) -> None:
        self.database.execute("DELETE FROM demos WHERE id = ?", [id])

    def _demos(self, clause: str, *values: object) -> Iterator[Demo]:
        query = f"SELECT question, answer, source, id, pinned FROM demos {clause}"
        for question, answer, source, id, pinned in self._rows(query, *values):
            yield Demo(question, answer, source, id, bool(pinned), self.name)

    def _value(self, query: str, *values: object) -> Any:
        row = next(self._rows(query, *values), None)
        return row and row[0]

    def _rows(self, query: str, *values: object) -> Iterator[Any]:
        try:
            # Not `yield from`, which would close the cursor after its connection has closed.
            for row in self.database.execute(query, values):  # noqa: UP028
                yield row
        except sqlite3.DatabaseError as error:
            # Caught here, since with several pools open only this one knows whose error it is.
            (_, _, path), *_ = self.database.execute("PRAGMA database_list")
            raise explained(error, path) from error


def _check(demo: Demo) -> None:
    for name in ("question", "answer", "source"):
        text = getattr(demo, name)
        if not isinstance(text, str):
            raise InputError(f"A demo's {name} must be text, not {type(text).__name__}.")
        if name != "source" and not text.strip():
            raise InputError(f"A demo's {name} cannot be empty. Write one, or remove the demo.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"Character {error.start + 1} of the {name} is not valid text. Use UTF-8."
            ) from error
