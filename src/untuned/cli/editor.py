"""Lets the user rewrite a demo in their text editor."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from untuned.errors import DataError, InputError, UntunedError
from untuned.records import Demo


@contextmanager
def edited(demo: Demo) -> Iterator[dict[str, str]]:
    """The fields that the user changed. If they cannot be read or saved, their file is kept."""
    command = _editor()
    rule = "==="
    while rule in demo.question + demo.answer:
        rule *= 2
    headings = f"{rule} question {rule}", f"{rule} answer {rule}"
    before = f"{headings[0]}\n{demo.question}\n{headings[1]}\n{demo.answer}\n"
    with tempfile.NamedTemporaryFile(prefix="demo-", suffix=".md", delete=False) as file:
        file.write(before.encode())
    path = Path(file.name)
    try:
        _run(command, path)
        old, new = _fields(before.encode(), headings), _fields(path.read_bytes(), headings)
        yield {name: text for name, text in new.items() if text != old[name]}
    except UntunedError as error:
        if path.exists() and path.read_bytes() != before.encode():
            raise DataError(f"{error} Nothing was changed; your text is in {path}") from error
        path.unlink(missing_ok=True)
        raise
    path.unlink()


def _editor() -> str:
    if command := os.environ.get("VISUAL") or os.environ.get("EDITOR"):
        return command
    if not sys.stdin.isatty():
        raise InputError("Give --question, --answer, --pin or --unpin, or set EDITOR.")
    return "notepad" if os.name == "nt" else "vi"


def _run(command: str, path: Path) -> None:
    try:
        status = subprocess.call([*shlex.split(command, posix=os.name != "nt"), path])
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot start the editor '{command}' ({error}). Set EDITOR.") from error
    if status:
        raise DataError(f"The editor '{command}' failed with status {status}.")


def _fields(data: bytes, headings: tuple[str, str]) -> dict[str, str]:
    # Bytes that are not UTF-8 are refused on saving, with their position.
    text = data.decode("utf-8-sig", "surrogateescape").replace("\r\n", "\n")
    first, second = map(re.escape, headings)
    if not (match := re.fullmatch(rf"\s*{first} *\n(.*?)^{second} *$(.*)", text, re.S | re.M)):
        raise DataError(f"Keep the lines '{headings[0]}' and '{headings[1]}', in that order.")
    return {"question": match[1].strip("\n"), "answer": match[2].strip("\n")}
