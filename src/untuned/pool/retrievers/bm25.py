"""Search by shared words. It needs no model."""

import hashlib
import re
import shutil
import unicodedata
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import bm25s
import numpy as np
from numpy.typing import NDArray

from untuned.paths import cache_dir, replacing
from untuned.pool.retrievers import Listing
from untuned.pool.store import Store

_FORMAT = 1
_KEPT_INDEXES = 8
# Thai, kana and Chinese characters are written without spaces, so each counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
# \w leaves out the vowel signs of Indic scripts, which would cut their words apart.
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[\u0900-\u0963\u0970-\u0dff])+")


class Bm25:
    """One index covers all the pools, since a word's weight depends on how rare it is."""

    floor = 0.0

    def index(self, stores: Sequence[Store], listings: Sequence[Listing]) -> None:
        hashes = np.concatenate([listing.hashes for listing in listings])
        name = f"{_FORMAT}-{bm25s.__version__}-{hashlib.sha256(hashes.data).hexdigest()[:24]}.zip"
        path = cache_dir() / "bm25" / name
        # A zip file, because it is one file and carries checksums.
        with suppress(OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
            self._index = _load(path)
            return
        questions = (
            question
            for store, listing in zip(stores, listings, strict=True)
            for question in store.questions(listing.rows.tolist())
        )
        self._index = bm25s.BM25()
        # The library fails on a corpus with no words at all.
        self._index.index([_words(text) or ["?"] for text in questions], show_progress=False)
        _save(self._index, path)

    def encode(self, query: str) -> list[str]:
        return _words(query)

    def scores(self, query: list[str]) -> NDArray[np.float32]:
        known = self._index.get_tokens_ids(query)
        return np.asarray(self._index.get_scores_from_ids(known), np.float32)


def _words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def _load(path: Path) -> bm25s.BM25:
    with TemporaryDirectory(dir=path.parent) as folder:
        shutil.unpack_archive(path, folder)
        return bm25s.BM25.load(folder, allow_pickle=False, show_progress=False)


def _save(index: bm25s.BM25, path: Path) -> None:
    with (
        replacing(path) as scratch,
        TemporaryDirectory(dir=path.parent) as folder,
        zipfile.ZipFile(scratch, "w") as archive,
    ):
        index.save(folder, show_progress=False)
        for file in Path(folder).iterdir():
            archive.write(file, file.name)
    with suppress(FileNotFoundError):  # Another process may be tidying too.
        by_age = sorted(path.parent.glob("*.zip"), key=lambda one: one.stat().st_mtime)
        for old in by_age[:-_KEPT_INDEXES]:
            old.unlink()
