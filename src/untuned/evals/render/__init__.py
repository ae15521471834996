"""Shows one `Document` as a terminal table, JSON, Markdown or HTML."""

from pathlib import Path

from untuned.errors import InputError
from untuned.evals.render.document import (
    Cell,
    Chart,
    Column,
    Document,
    Exhibit,
    Gallery,
    Shown,
    Table,
)
from untuned.evals.render.page import as_html
from untuned.evals.render.text import as_json, as_markdown, as_terminal

__all__ = [
    "Cell",
    "Chart",
    "Column",
    "Document",
    "Exhibit",
    "Gallery",
    "Shown",
    "Table",
    "format_for",
    "render",
    "write",
]

_RENDERERS = {"table": as_terminal, "json": as_json, "markdown": as_markdown, "html": as_html}
_SUFFIXES = {".txt": "table", ".json": "json", ".md": "markdown", ".html": "html", ".htm": "html"}


def format_for(path: str | Path | None, asked: str | None = None) -> str:
    """The format that was asked for, or else the one that the file's name implies."""
    if asked:
        if (name := _SUFFIXES.get(f".{asked.lower()}", asked.lower())) not in _RENDERERS:
            raise InputError(f"Unknown format '{asked}'. Use {', '.join(_RENDERERS)}.")
        return name
    suffix = Path(path).suffix.lower() if path else ".txt"
    if suffix not in _SUFFIXES:
        raise InputError(f"{path} names no report format. End it in {', '.join(_SUFFIXES)}.")
    return _SUFFIXES[suffix]


def render(document: Document, format: str = "table") -> str:
    """The report's text, ending in a newline."""
    text = _RENDERERS[format_for(None, format)](document)
    # Half a surrogate pair, which JSON files can hold, cannot be written out as it is.
    return text.encode(errors="backslashreplace").decode()


def write(document: Document, path: str | Path, format: str | None = None) -> None:
    text = render(document, format_for(path, format))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, "utf-8")
