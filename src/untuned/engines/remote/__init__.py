"""Engines on a server: one client, and a small dialect for each kind of server."""

from untuned.engines.base import Engine
from untuned.engines.remote.engine import RemoteEngine
from untuned.settings import Settings
from untuned.tokenizer import Tokenizer


def connect(settings: Settings, tokenizer: Tokenizer) -> Engine:
    """Reach the server, and check its kind, model, context and tokenizer."""
    return RemoteEngine(settings, tokenizer)
