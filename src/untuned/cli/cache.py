"""`cache`: show and clear the files that can be rebuilt."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from untuned.cli.options import JsonFlag
from untuned.cli.output import note, show, show_json
from untuned.errors import InputError
from untuned.paths import cache_dir

app = typer.Typer(rich_markup_mode=None, invoke_without_command=True)


@app.callback()
def cache(context: typer.Context, as_json: JsonFlag = False) -> None:
    """Show or clear converted models, embeddings and other caches."""
    if context.invoked_subcommand:
        return
    sizes = {folder.name: _size(folder) for folder in _kinds()}
    if as_json:
        show_json({"path": str(cache_dir()), "bytes": sizes})
        return
    for name, size in (sizes | {"total": sum(sizes.values())}).items():
        show(f"{name:14}{size / 1e6:10,.1f} MB")
    note(f"In {cache_dir()}. Downloads are in Hugging Face's cache: see `hf cache --help`.")


@app.command("show")
def show_sizes(context: typer.Context, as_json: JsonFlag = False) -> None:
    """Show the size of each kind of cache, as `cache` alone does."""
    cache(context, as_json)


@app.command()
def clear(
    kinds: Annotated[
        list[str] | None, typer.Argument(help="What to clear; by default all.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Delete caches. Pools and settings are kept."""
    folders = {folder.name: folder for folder in _kinds()}
    if unknown := set(kinds or ()) - folders.keys():
        raise InputError(f"There is no cache named '{min(unknown)}'. `untuned cache` lists them.")
    freed = 0
    for name in set(kinds or folders):
        freed += _size(folders[name])
        shutil.rmtree(folders[name])
    if as_json:
        show_json({"freed_bytes": freed})
    else:
        show(f"Freed {freed / 1e6:,.1f} MB.")


def _kinds() -> list[Path]:
    return sorted(path for path in cache_dir().glob("*") if path.is_dir())


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
