"""A pool's SQLite file: its format, and transactions that either finish or change nothing.

Each transaction has a connection of its own, so threads and processes need no other locking.
"""

import logging
import sqlite3
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from untuned.errors import DataError

FORMAT = 1
_SCHEMA = """
CREATE TABLE demos (
    row INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    content_hash INTEGER NOT NULL UNIQUE,
    question_hash INTEGER NOT NULL,
    batch INTEGER NOT NULL,  -- which addition brought it
    place INTEGER NOT NULL,  -- its order for the head, within that batch
    pinned INTEGER NOT NULL,
    source TEXT NOT NULL,
    question TEXT NOT NULL,
    answer TEXT NOT NULL
);
CREATE INDEX questions ON demos (row, question_hash);  -- lets search start without the text
CREATE INDEX head ON demos (pinned, batch, place);
CREATE TABLE shipped (question_hash INTEGER PRIMARY KEY, id TEXT, content_hash INTEGER);
CREATE TABLE state (stamp TEXT, batches INTEGER, release TEXT);
INSERT INTO state VALUES ('', 0, '')
"""
_PATIENCE = 2
"""Seconds that SQLite waits for a lock at a time. It cannot be interrupted meanwhile."""


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection | None]:
    """The pool as it is now, whatever is written meanwhile. None if there is no such pool."""
    if not path.exists():
        yield None
        return
    with _connect(path, "rw") as database:
        database.execute("BEGIN")
        # A first import that failed leaves a file with no tables.
        yield database if _has_tables(database, path) else None


@contextmanager
def writing(path: Path) -> Iterator[sqlite3.Connection]:
    """The pool, made if need be. Writers take turns; readers are not held up."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with _connect(path, "rwc") as database:
        _has_tables(database, path)
        _wait_for(database, "PRAGMA journal_mode = WAL")
        database.execute("PRAGMA cache_size = -65536")
        _wait_for(database, "BEGIN IMMEDIATE")
        if not _has_tables(database, path):
            for statement in _SCHEMA.split(";"):
                database.execute(statement)
            database.execute(f"PRAGMA user_version = {FORMAT}")
        yield database
        if database.total_changes and _has_tables(database, path):
            database.execute("UPDATE state SET stamp = ?", [uuid.uuid4().hex])
        database.execute("COMMIT")
        if not _has_tables(database, path):
            _wait_for(database, "VACUUM")


def erase(database: sqlite3.Connection) -> None:
    """Delete a pool. Its file stays, empty, since another process may have it open."""
    for table in ("demos", "shipped", "state"):
        database.execute(f"DROP TABLE {table}")
    database.execute("PRAGMA user_version = 0")


@contextmanager
def _connect(path: Path, mode: str) -> Iterator[sqlite3.Connection]:
    address = f"{path.absolute().as_uri()}?mode={mode}"
    try:
        # An iterator over a pool may be resumed on another thread, though never on two at once.
        connection = sqlite3.connect(
            address, _PATIENCE, isolation_level=None, check_same_thread=False, uri=True
        )
        with closing(connection):
            yield connection
    except sqlite3.DatabaseError as error:
        raise explained(error, path) from error


def explained(error: sqlite3.Error, path: Path) -> DataError:
    if _code(error) in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
        fix = "Free some disk space, or set UNTUNED_HOME to a larger disk."
    elif _code(error) in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY):
        fix = "Make it and its folder writable, or set UNTUNED_HOME."
    else:
        fix = "If it is damaged, restore it from a backup, or delete it and import again."
    return DataError(f"Cannot use the pool in {path}: {error}. {fix}")


def _has_tables(database: sqlite3.Connection, path: Path) -> bool:
    (version,) = _wait_for(database, "PRAGMA user_version").fetchone()
    if version > FORMAT:
        raise DataError(
            f"The pool in {path} has format version {version}, but this untuned reads only "
            f"version {FORMAT}. Upgrade untuned."
        )
    return bool(version)


def _wait_for(database: sqlite3.Connection, statement: str) -> sqlite3.Cursor:
    start, told = time.monotonic(), False
    while True:
        try:
            return database.execute(statement)
        except sqlite3.OperationalError as error:
            if _code(error) != sqlite3.SQLITE_BUSY:
                raise
        if not told and (told := time.monotonic() - start > _PATIENCE):
            logging.getLogger("untuned").info("Waiting for another change to the pool to end...")
        time.sleep(0.01)


def _code(error: sqlite3.Error) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF
