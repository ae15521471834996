"""One retriever's embeddings on disk, found by the hash of their text.

Two files only ever grow: `vectors` holds float32 rows, and `entries` a hash and a checksum for each
row. A row that fails its checksum counts as missing, so damage costs only that row.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Hashes = NDArray[np.int64]
Vectors = NDArray[np.float32]
_ENTRY_BYTES = 16


class VectorCache:
    """Shared by all pools and processes, so that no text is embedded twice."""

    def __init__(self, folder: Path, dimensions: int) -> None:
        self._folder = folder
        self._dimensions = dimensions
        self.refresh()

    def refresh(self) -> None:
        """Take note of what has been stored since, by any process."""
        self._known = self._count()
        self._entries = self._read_entries(0, self._known)
        self._order = np.argsort(self._entries[:, 0], kind="stable")
        self._sorted = self._entries[self._order, 0]

    def read(self, hashes: Hashes) -> tuple[Vectors, NDArray[np.bool_]]:
        """A vector for each hash, and which of them were there and whole."""
        if not len(self._sorted):
            return np.zeros((len(hashes), self._dimensions), np.float32), np.zeros_like(
                hashes, bool
            )
        # The last copy wins, since it was stored to replace a damaged one.
        rows = self._order[np.searchsorted(self._sorted, hashes, side="right") - 1]
        vectors = self._read_vectors(rows)
        return vectors, self._entries[rows, 1] == _checksums(hashes, vectors)

    def obtain(self, hashes: Hashes, embed: Callable[[list[int]], Vectors]) -> Vectors:
        """Vectors for hashes that `read` lacked. `embed` is given the positions to work out."""
        from filelock import FileLock

        self._folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self._folder / "lock"):
            count = self._count()
            vectors = np.zeros((len(hashes), self._dimensions), np.float32)
            # Another run may have stored some while this one waited.
            recent = self._read_entries(self._known, count)
            places = {key: place for place, key in enumerate(hashes.tolist())}
            for row in np.flatnonzero(np.isin(recent[:, 0], hashes)):
                vector = self._read_vectors(np.array([self._known + row]))
                if recent[row, 1] == _checksums(recent[row, :1], vector)[0]:
                    vectors[places.pop(int(recent[row, 0]), [])] = vector[0]
            if missing := list(places.values()):
                vectors[missing] = embed(missing)
                self._append(count, hashes[missing], vectors[missing])
        return vectors

    def _append(self, count: int, hashes: Hashes, vectors: Vectors) -> None:
        entries = np.stack([hashes, _checksums(hashes, vectors)], axis=1)
        for name, rows in (("vectors", vectors), ("entries", entries)):
            with (self._folder / name).open("ab") as file:
                # Drops what a killed run left half written.
                file.truncate(count * rows[0].nbytes)
                file.write(rows.tobytes())

    def _count(self) -> int:
        try:
            entries = (self._folder / "entries").stat().st_size // _ENTRY_BYTES
            return min(entries, (self._folder / "vectors").stat().st_size // (4 * self._dimensions))
        except FileNotFoundError:
            return 0

    def _read_entries(self, start: int, end: int) -> Hashes:
        if end <= start:
            return np.zeros((0, 2), np.int64)
        path = self._folder / "entries"
        numbers = np.fromfile(path, np.int64, 2 * (end - start), offset=start * _ENTRY_BYTES)
        return numbers.reshape(-1, 2)

    def _read_vectors(self, rows: NDArray[np.intp]) -> Vectors:
        shape = (int(rows.max()) + 1, self._dimensions)
        return np.asarray(np.memmap(self._folder / "vectors", np.float32, "r", shape=shape))[rows]


def _checksums(hashes: Hashes, vectors: Vectors) -> Hashes:
    """Ties a vector's bits to its hash. Sums wrap around."""
    return np.asarray(vectors.view(np.uint32).sum(axis=1, dtype=np.uint32) ^ hashes, np.int64)
