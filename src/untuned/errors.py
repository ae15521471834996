"""Failures a user can act on. Each message names the cause, then the fix."""

from importlib import import_module
from types import ModuleType


class UntunedError(Exception):
    """An expected failure: shown as a message, never as a traceback."""


class InputError(UntunedError, ValueError):
    """A question or setting that cannot be used as given."""


class ContextOverflow(InputError):
    """The question does not fit in the model's context."""


class DataError(UntunedError):
    """A pool, data file or result file that cannot be read or changed."""


class ModelError(UntunedError):
    """A model or tokenizer that cannot be found, fetched or loaded."""


class UnsupportedModel(ModelError):
    """A sound model that this engine cannot run."""


class EngineError(UntunedError):
    """Generation failed; any text received so far is incomplete."""


class MissingExtra(UntunedError):
    """An optional dependency is not installed."""


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtra(
            f"{purpose} needs the '{extra}' extra ({error}). "
            f'In a clone of untuned, run: pip install ".[{extra}]"'
        ) from error
