"""The `untuned` command: gathers the subcommands and turns failures into messages."""

import errno
import logging
import sys
from typing import Annotated

import typer

from untuned import progress
from untuned.cli import ask, cache, chat, evaluate, pool, serve
from untuned.cli.output import note, progress_bar, show
from untuned.errors import ContextOverflow, InputError, UntunedError

# Plain help, since importing rich would double the time that --help takes.
app = typer.Typer(rich_markup_mode=None, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(ask.ask)
app.command()(chat.chat)
app.command()(ask.prompt)
app.add_typer(pool.app, name="pool")
app.add_typer(serve.app)
app.add_typer(evaluate.app)
app.add_typer(cache.app, name="cache")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        show(f"untuned {version('untuned')}")
        raise typer.Exit


@app.callback()
def _untuned(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True),
    ] = False,
) -> None:
    """Make a base language model answer like an assistant, with retrieved examples."""


def main() -> None:
    progress.display = progress_bar
    logger = logging.getLogger("untuned")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        app(prog_name="untuned")
    except UntunedError as error:
        note(f"Error: {error}")
        is_usage = isinstance(error, InputError) and not isinstance(error, ContextOverflow)
        sys.exit(2 if is_usage else 1)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "Free some disk space, or set UNTUNED_HOME to a larger disk." if full else ""
        note(f"Error: {error}. {fix}".rstrip())
        sys.exit(1)
