"""Finds texts that are nearly the same, in time linear in their number (MinHash with banding)."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

_SHINGLE = 4
"""Texts are compared as sets of runs of this many characters."""
# Two texts meet in some band 99.98% of the time at a similarity of 0.7, and 87% at 0.5.
_BANDS, _BAND_HASHES = 32, 4
_CHUNK = 256
_ESTIMATE_ERROR = 0.15
"""Over three standard deviations of a similarity estimated from 128 hashes."""


def similarity(first: str, second: str) -> float:
    """The share of their character runs that two texts have in common (Jaccard)."""
    ours, theirs = _shingles(first), _shingles(second)
    return len(ours & theirs) / len(ours | theirs)


def earlier_likes(
    texts: Sequence[str], threshold: float, among: int | None = None
) -> Iterator[tuple[int, int, float]]:
    """For each text that is like an earlier one: its position, that one's, and their similarity.

    A text is compared only with the first of each of its buckets, so that a thousand copies of
    one text cost a thousand comparisons and not half a million. With `among`, the earlier one
    must be one of the first so many texts.
    """
    if not texts:
        return
    chunks = (texts[start : start + _CHUNK] for start in range(0, len(texts), _CHUNK))
    signatures = np.concatenate([_signatures(chunk) for chunk in chunks])
    candidates = np.zeros((len(texts), _BANDS), np.intp)
    estimates = np.zeros((len(texts), _BANDS), np.float32)
    for band, hashes in enumerate(np.split(signatures, _BANDS, axis=1)):
        keys = np.ascontiguousarray(hashes).view(f"V{hashes[0].nbytes}").ravel()
        _, firsts, buckets = np.unique(keys, return_index=True, return_inverse=True)
        candidates[:, band] = first = firsts[buckets]
        later = np.flatnonzero(first < np.minimum(np.arange(len(texts)), among or len(texts)))
        estimates[later, band] = (signatures[later] == signatures[first[later]]).mean(axis=1)
    likely = estimates > max(0, threshold - _ESTIMATE_ERROR)
    for position in np.flatnonzero(likely.any(axis=1)).tolist():
        bands = np.argsort(-estimates[position], kind="stable")[: likely[position].sum()]
        for other in list(dict.fromkeys(candidates[position, bands].tolist()))[:3]:
            if (score := similarity(texts[position], texts[other])) >= threshold:
                yield position, other, score
                break


def _padded(text: str) -> str:
    return f" {text} ".ljust(_SHINGLE)


def _shingles(text: str) -> set[str]:
    text = _padded(text)
    return {text[start : start + _SHINGLE] for start in range(len(text) - _SHINGLE + 1)}


def _signatures(texts: Sequence[str]) -> NDArray[np.uint32]:
    padded = [_padded(text) for text in texts]
    codes = np.frombuffer("".join(padded).encode("utf-32-le", "surrogatepass"), np.uint32)
    lengths = np.array([len(text) for text in padded])
    ends = np.cumsum(lengths)
    runs = np.zeros(len(codes), np.uint32)
    for offset in range(_SHINGLE):
        runs = (runs ^ np.roll(codes, -offset)) * np.uint32(0x9E3779B1)
        runs ^= runs >> 15
    # A run that crosses into the next text becomes a repeat of the last whole one.
    for offset in range(1, _SHINGLE):
        runs[ends - offset] = runs[ends - _SHINGLE]
    factors = np.random.default_rng(0).integers(2**32, size=_BANDS * _BAND_HASHES, dtype=np.uint32)
    least = [np.minimum.reduceat(runs * factor, ends - lengths) for factor in factors | 1]
    return np.stack(least, axis=1)
