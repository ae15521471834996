"""Public question sets and the paper's released files, fetched by name and checked by hash."""

import glob
import gzip
import hashlib
import logging
import tomllib
import zlib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path

from untuned import progress
from untuned.errors import DataError, InputError
from untuned.paths import cache_dir, replacing

HOST = "https://raw.githubusercontent.com"
MAX_BYTES = 20_000_000
NAMES = {
    # LIMA's own copy is gated. This file has its 300 test prompts, with answers to take loss on.
    "lima": "chatgpt_results",
    "ifeval": "input_data",
    "xstest": "xstest_prompts",
    "mt-bench": "question",
    "chatgpt": "chatgpt_results",
    "davinci003": "davinci003_results",
}

log = logging.getLogger("untuned")


@dataclass(frozen=True, slots=True)
class PublicFile:
    folder: str
    """Owner, repository, commit and path on GitHub."""
    name: str
    sha256: str

    @property
    def url(self) -> str:
        return f"{HOST}/{self.folder}/{self.name}"

    def matches(self, content: bytes) -> bool:
        return hashlib.sha256(content).hexdigest() == self.sha256


@cache
def catalogue() -> dict[str, PublicFile]:
    """By the names in `NAMES`, and the paper's files also by their own, without the suffix."""
    table = tomllib.loads((files("untuned.evals") / "public.toml").read_text("utf-8"))
    stems = {
        Path(name).stem: PublicFile(folder, name, sha256)
        for folder, hashes in table.items()
        for name, sha256 in hashes.items()
    }
    released = {stem: file for stem, file in stems.items() if stem not in NAMES.values()}
    return {name: stems[stem] for name, stem in NAMES.items()} | released


def locate(source: str, data: Path | None = None, base: Path = Path()) -> str:
    """A path or address to read. A file under `base` comes before a public file of its name."""
    if source == "-" or source.startswith("hf://"):
        return source
    path = base / Path(source).expanduser()
    if source in catalogue() and not path.is_file():
        return str(fetch(source, data))
    if not path.exists():
        raise DataError(
            f"There is no file {path}. Check the path, or name a public set: {', '.join(NAMES)}."
        )
    return str(path)


def fetch(name: str, data: Path | None = None) -> Path:
    """The named file in the cache, taken from the folder `data` if it is there, or downloaded."""
    if name not in catalogue():
        raise InputError(f"'{name}' is not a public file. Use one of: {', '.join(catalogue())}.")
    if name.endswith("_autoeval"):
        # The paper's verdicts do not hold the answers they judge, which are looked for beside them.
        candidate, baseline = name.removesuffix("_autoeval").split("_vs_")
        fetch(f"{candidate}_outputs_temp0.7", data)
        fetch(baseline, data)
    file = catalogue()[name]
    path = cache_dir() / "public" / file.name
    if not (path.is_file() and file.matches(path.read_bytes())):
        content = (data and _find(file, data)) or _download(file)
        with replacing(path) as scratch:
            scratch.write_bytes(content)
    return path


def _find(file: PublicFile, folder: Path) -> bytes | None:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give --data the one that holds {file.name}.")
    for suffix, opener in (("", open), (".gz", gzip.open)):
        for path in folder.rglob(glob.escape(file.name + suffix)):
            try:
                with opener(path, "rb") as opened:
                    content: bytes = opened.read(MAX_BYTES)
            except (OSError, EOFError, zlib.error):
                content = b""
            if file.matches(content):
                return content
            log.warning(f"{path} is not the published {file.name}: its hash differs.")
    return None


def _download(file: PublicFile) -> bytes:
    import httpx2

    content = bytearray()
    try:
        with (
            progress.task(f"Downloading {file.name}"),
            httpx2.stream("GET", file.url, follow_redirects=True, timeout=30) as response,
        ):
            for chunk in response.raise_for_status().iter_bytes():
                content += chunk
                if len(content) > MAX_BYTES:
                    break
    except httpx2.HTTPError as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise DataError(
            f"Could not download {file.url} ({cause}). Check the network, or put {file.name} in "
            "a folder and name the folder with --data."
        ) from error
    if not file.matches(bytes(content)):
        raise DataError(
            f"{file.url} did not give the published file: its SHA-256 is not {file.sha256}. "
            "Nothing was kept. Try again, or name a folder that holds the file with --data."
        )
    return bytes(content)
