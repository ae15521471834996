"""One pool of demos: a named one that can be changed, or a data file that is only read."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from untuned import progress
from untuned.errors import DataError, InputError
from untuned.paths import data_dir, replacing
from untuned.pool import database, shipped
from untuned.pool.files import CachedFile
from untuned.pool.shipped import STARTER
from untuned.pool.store import Added, Store
from untuned.records import Demo
from untuned.settings import DEFAULT_RETRIEVER

if TYPE_CHECKING:
    from untuned.pool.library import Library

Source = str | os.PathLike[str]
_NAME = re.compile(r"\w[\w.-]{0,59}")
_DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet", ".gz", ".txt")


class UnknownDemo(DataError, LookupError):
    """No demo has the given id."""


class Pool:
    """Demos under one name, or in one file. Adding to a new name makes the pool.

    Each call is one transaction, and sees every change that any thread or process made before it.
    """

    def __init__(self, name: Source = STARTER) -> None:
        self.name = os.fspath(name)
        self._folder = data_dir() / "pools"
        self._file: CachedFile | None = None
        self._libraries: dict[str, Library] = {}

    def __repr__(self) -> str:
        return f"Pool({self.name!r})"

    def __fspath__(self) -> str:
        """Lets a pool stand wherever its name or path can, as in `Assistant(pool=pool)`."""
        return self.name

    @classmethod
    def names(cls) -> list[str]:
        """The names of all stored pools."""
        found = {path.stem for path in (data_dir() / "pools").glob("*.db")} - {STARTER}
        return [STARTER, *sorted(name for name in found if cls(name)._is_stored())]

    def __len__(self) -> int:
        with self.reading() as store:
            return store.count()

    def __iter__(self) -> Iterator[Demo]:
        """The demos in order of arrival, read as they are needed."""
        with self.reading() as store:
            yield from store.page()

    def __contains__(self, id: object) -> bool:
        with self.reading() as store:
            return isinstance(id, str) and store.get(id) is not None

    def get(self, id: str) -> Demo:
        with self.reading() as store:
            return self._found(store, id)

    def search(self, query: str, k: int = 10, retriever: str = DEFAULT_RETRIEVER) -> list[Demo]:
        """The `k` demos whose questions are most like `query`, best first."""
        from untuned.pool.library import Library

        return self._libraries.setdefault(retriever, Library([self], retriever)).search(query, k)

    def add(self, question: str, answer: str, source: str = "user", pinned: bool = False) -> Demo:
        """Add one demo, and return it. If its text is here already, return that one."""
        with self._writing(create=True) as store:
            store.add([Demo(question, answer, source, pinned=pinned)])
            demo = store.with_text(question, answer)
            assert demo
            return store.update(demo, pinned=True) if pinned and not demo.pinned else demo

    def extend(self, demos: Iterable[Demo]) -> Added:
        """Add all of the demos or, if anything fails, none."""
        with self._writing(create=True) as store:
            return store.add(demos)

    def add_files(
        self,
        *sources: Source,
        question_column: str | None = None,
        answer_column: str | None = None,
        language: str | None = None,
        source: str | None = None,
        pinned: bool = False,
    ) -> Added:
        """Import paths, '-' or hf://datasets/... as one change. `source` relabels the demos."""
        from untuned.pool.readers import read_demos

        skipped: Counter[str] = Counter()

        def demos() -> Iterator[Demo]:
            for name in (os.fspath(one) for one in sources):
                with progress.task(f"Reading {'stdin' if name == '-' else name}"):
                    for demo in read_demos(
                        name,
                        question_column=question_column,
                        answer_column=answer_column,
                        language=language,
                        skipped=skipped,
                    ):
                        if source or pinned:
                            label = source or demo.source
                            demo = replace(demo, source=label, pinned=pinned or demo.pinned)
                        yield demo

        return replace(self.extend(demos()), skipped=skipped)

    def edit(
        self,
        id: str,
        question: str | None = None,
        answer: str | None = None,
        pinned: bool | None = None,
    ) -> Demo:
        """Change what is given, and return the demo. It keeps its id and source."""
        given = {"question": question, "answer": answer, "pinned": pinned}
        changes = {name: value for name, value in given.items() if value is not None}
        with self._writing() as store:
            return store.update(self._found(store, id), **changes)

    def pin(self, id: str, pinned: bool = True) -> Demo:
        """Put a demo in the head of every prompt, or take it out."""
        return self.edit(id, pinned=pinned)

    def remove(self, *ids: str) -> None:
        """Remove all of these demos or, if one is unknown, none."""
        with self._writing() as store:
            for id in dict.fromkeys(ids):
                store.delete(self._found(store, id).id)

    def export(self, path: Source, format: str | None = None) -> int:
        """Write every demo to a file, as 'jsonl' or 'csv'. By default its name tells which."""
        from untuned.pool.export import FORMATS, write_demos

        path = Path(path)
        ending = path.suffix[1:].lower()
        if not format and path.suffix.lower() in _DATA_SUFFIXES and ending not in FORMATS:
            raise InputError(f"Cannot write a .{ending} file. End the name with .jsonl or .csv.")
        with ExitStack() as stack:
            # A pipe or a device can be written to, but must not be replaced.
            if path.is_file() or not path.exists():
                path = stack.enter_context(replacing(path.resolve()))
            file = stack.enter_context(path.open("wb"))
            return write_demos(self, file, format or ("csv" if ending == "csv" else "jsonl"))

    def delete(self) -> int:
        """Delete the pool, and say how many demos it held. `starter` returns to how it shipped."""
        with self._writing() as store:
            count = store.count()
            database.erase(store.database)
        return count

    @property
    def is_file(self) -> bool:
        return self._file is not None or (not self._is_stored() and self._as_file() is not None)

    @contextmanager
    def reading(self) -> Iterator[Store]:
        """The pool as it is now, unaffected by changes made while the block runs."""
        while self._file is None and self._has_valid_name():
            with database.reading(self._path) as connection:
                store = Store(connection, self.name) if connection else None
                if store and (self.name != STARTER or shipped.is_current(store)):
                    yield store
                    return
            if self.name != STARTER:
                break
            with self._writing():
                pass
        if self._file is None and (path := self._as_file()):
            self._file = CachedFile(path)
        # Another process may replace the copy between finding it and opening it.
        while self._file and self._file.path.is_file():
            with database.reading(self._file.database_path()) as connection:
                if connection:
                    yield Store(connection, self.name)
                    return
        raise self._missing()

    @contextmanager
    def _writing(self, create: bool = False) -> Iterator[Store]:
        if self._file or (self.is_file and not (create and self._has_valid_name())):
            raise DataError(
                f"'{self.name}' is a file, not a pool's name, so it is only read. Edit the file "
                "itself, or import it with: untuned pool add NAME FILE"
            )
        if not self._has_valid_name():
            raise InputError(
                f"{self.name!r} cannot name a pool. Use up to 60 letters, digits, '_', '-' and "
                "'.', with no folder and no file ending."
            )
        if not (create or self._is_stored()):
            raise self._missing()
        with database.writing(self._path) as connection:
            store = Store(connection, self.name)
            if self.name == STARTER:
                shipped.upgrade(store)
            yield store

    @property
    def _path(self) -> Path:
        return self._folder / f"{self.name}.db"

    def _as_file(self) -> Path | None:
        # Unlike pathlib, os.path takes any text without raising: '~nobody', or too long a name.
        path = os.path.expanduser(self.name)  # noqa: PTH111
        return Path(path).absolute() if os.path.isfile(path) else None  # noqa: PTH113

    def _has_valid_name(self) -> bool:
        return bool(_NAME.fullmatch(self.name)) and not self.name.lower().endswith(_DATA_SUFFIXES)

    def _is_stored(self) -> bool:
        if self.name == STARTER or not self._has_valid_name():
            return self.name == STARTER
        try:
            with database.reading(self._path) as connection:
                return connection is not None
        except DataError:
            return True  # Whoever uses it is told what is wrong.

    def _found(self, store: Store, id: str) -> Demo:
        if demo := store.get(id):
            return demo
        raise UnknownDemo(
            f"The pool '{self.name}' has no demo {id!r}. "
            f"To see the ids, run: untuned pool list {self.name}"
        )

    def _missing(self) -> DataError:
        return DataError(
            f"There is no pool or file named '{self.name}'. The pools are: "
            f"{', '.join(self.names())}. To make one, run: untuned pool add NAME FILE"
        )
