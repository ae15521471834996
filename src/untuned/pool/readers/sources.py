"""Opens a path, stdin or a data set on the Hugging Face Hub as bytes that can be read twice."""

import gzip
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import BinaryIO, cast

from untuned.errors import DataError
from untuned.hub import explain

Source = str | Path

_HUB_ADDRESS = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/\w+/\w+|[^/]+))?/?(.*)")
_DATA_SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx")
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


@dataclass(frozen=True, slots=True)
class File:
    """One file of a source."""

    name: str
    """What messages call it."""
    path: Path | None
    """None for stdin."""

    @property
    def suffix(self) -> str:
        return _suffix(self.name)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """The bytes, unzipped if they are gzipped."""
        with ExitStack() as stack:
            data = stack.enter_context(self.path.open("rb")) if self.path else sys.stdin.buffer
            if not data.seekable() or data.tell():
                copy = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(data, copy)
                copy.seek(0)
                data = copy
            if peek(data, 2) == b"\x1f\x8b":
                data = cast(BinaryIO, stack.enter_context(gzip.open(data)))
            yield data


def peek(data: BinaryIO, size: int) -> bytes:
    start = data.read(size)
    data.seek(0)
    return start


def source_name(source: Source) -> str:
    return "stdin" if source == "-" else str(source)


def files_of(source: Source) -> Iterator[File]:
    name = source_name(source)
    if source == "-":
        yield File(name, None)
    elif name.startswith("hf://"):
        yield from _hub_files(name)
    elif re.match(r"https?://", name):
        raise DataError(
            f"{name} is a web address. Download the file first, or for Hugging Face write "
            "hf://datasets/OWNER/NAME/FILE."
        )
    elif (path := Path(source).expanduser()).is_dir():
        raise DataError(f"{name} is a folder. Name the files in it.")
    elif not path.exists():
        raise DataError(f"There is no file {name}. Check the path.")
    else:
        yield File(name, path)


def _suffix(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def _hub_files(address: str) -> Iterator[File]:
    from huggingface_hub import hf_hub_download, list_repo_files

    if not (parts := _HUB_ADDRESS.fullmatch(address)):
        raise DataError(f"{address} names no data set. Write hf://datasets/OWNER/NAME[/FILE].")
    repo, revision, wanted = parts.groups()
    try:
        # A file that is named outright needs no listing, so a cached one works offline.
        names = [wanted]
        if "*" in wanted or _suffix(wanted) not in (*_DATA_SUFFIXES, ".txt"):
            listed = list_repo_files(repo, repo_type="dataset", revision=revision)
            names = _choose(listed, wanted, address)
        for name in names:
            path = hf_hub_download(repo, name, repo_type="dataset", revision=revision)
            yield File(f"{address[: parts.start(3)].rstrip('/')}/{name}", Path(path))
    except DataError:
        raise
    except Exception as error:
        raise DataError(f"Could not fetch {address}: {explain(error, 'data set')}") from error


def _choose(listed: list[str], wanted: str, address: str) -> list[str]:
    """The files that match a pattern; or, of a folder, its only table or its training split."""
    if matches := sorted(name for name in listed if fnmatchcase(name, wanted)):
        return matches
    names = sorted(
        name
        for name in listed
        if PurePosixPath(name).is_relative_to(wanted)
        and _suffix(name) in _DATA_SUFFIXES
        and PurePosixPath(name).name not in _METADATA
    )
    if not names:
        raise DataError(f"{address} holds no JSON, CSV, xlsx or Parquet file. Check the path.")
    chosen = [name for name in names if re.search(r"(?<![a-z])train", name.lower())] or names
    if len({re.sub(r"\d{4,5}(-of-\d+(-\w+)?)?(?=\.)", "", name) for name in chosen}) == 1:
        return chosen
    raise DataError(
        f"{address} holds several tables. Add one's path, or a pattern with *, to the address: "
        + ", ".join(names[:20])
        + (f" and {len(names) - 20} more." if len(names) > 20 else ".")
    )
