"""Identifies weights by their content, so that no cache outlives a change to them."""

from collections.abc import Sequence
from pathlib import Path

from untuned.disk import checksum, digest
from untuned.paths import cache_dir, replacing


def fingerprint(files: Sequence[Path]) -> str:
    """A hash of the files' bytes, read again only after one of them has been written to."""
    files = sorted(files)
    # The change time moves even when a copy preserves the modification time.
    stamps = [
        (str(file.resolve()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for file, stat in ((file, file.stat()) for file in files)
    ]
    key = digest(stamps)
    memo = cache_dir() / "fingerprints" / key
    known = memo.read_bytes().decode(errors="replace") if memo.exists() else ""
    # The second half checks the first.
    if known[32:] != digest(key, known[:32]):
        found = digest(*map(checksum, files))
        known = found + digest(key, found)
        with replacing(memo) as scratch:
            scratch.write_text(known)
    return known[:32]
