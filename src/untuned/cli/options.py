"""The options that commands share. A flag beats the environment, then the config file."""

import functools
import inspect
import os
import tomllib
from collections.abc import Callable
from dataclasses import Field, fields
from typing import Annotated, Any

import typer

from untuned.errors import InputError
from untuned.paths import config_file
from untuned.settings import Settings

Options = dict[str, Any]
"""Keywords for `Assistant`."""
JsonFlag = Annotated[bool, typer.Option("--json", help="Print only JSON.")]

Command = Callable[..., None]
_FIELDS = {field.name: field for field in fields(Settings)}


def with_options(*names: str) -> Callable[[Command], Command]:
    """Give a command the named settings as flags (all, if none is named).

    The command takes them as one parameter, `options`, which holds only the values that were set.
    """
    chosen = names or tuple(_FIELDS)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            flags = {name: arguments.pop(name) for name in chosen}
            given = {name: value for name, value in flags.items() if value not in (None, [])}
            saved = saved_options()
            options = {name: saved[name] for name in chosen if name in saved} | given
            Settings.of(**options)
            command(options=options, **arguments)

        own = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for parameter in inspect.signature(command).parameters.values()
            if parameter.name != "options"
        ]
        parameters = own + [_flag(_FIELDS[name]) for name in chosen]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def saved_options() -> Options:
    """What the config file sets, overridden by the `UNTUNED_*` variables."""
    path = config_file()
    try:
        table = tomllib.loads(path.read_text("utf-8-sig")) if path.exists() else {}
        options = {key.replace("-", "_"): value for key, value in table.items()}
        Settings.of(**options)
    except ValueError as error:
        raise InputError(f"In {path}: {error}") from error
    for name, field in _FIELDS.items():
        variable = f"UNTUNED_{name.upper()}"
        if text := os.environ.get(variable):
            try:
                options[name] = field.metadata["kind"](text)
            except ValueError as error:
                raise InputError(f"{variable} must be a number, not '{text}'.") from error
    return options


def _flag(field: Field[Any]) -> inspect.Parameter:
    rules = field.metadata
    text = rules["help"]
    if rules["choices"]:
        text += f" One of: {', '.join(rules['choices'])}."
    default = ", ".join(field.default) if rules["many"] else field.default  # type: ignore[arg-type]
    if default:
        text += f"  [default: {default}]"
    kind: Any = list[str] if rules["many"] else rules["kind"]
    option = typer.Option("--" + field.name.replace("_", "-"), help=text, show_default=False)
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, option],
    )
