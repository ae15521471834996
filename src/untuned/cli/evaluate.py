import typer

from untuned.cli import judge

app = typer.Typer(rich_markup_mode=None, no_args_is_help=True)
app.command()(judge.judge)
app.command()(judge.report)
