"""Make a base language model answer like an assistant, with retrieved examples."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from untuned.errors import UntunedError
from untuned.records import Demo, Message, Prompt, Reply

if TYPE_CHECKING:
    from untuned.assistant import Assistant
    from untuned.pool import Pool

__all__ = ["Assistant", "Demo", "Message", "Pool", "Prompt", "Reply", "UntunedError"]

# ONNX Runtime reports its use to Microsoft unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Imported on first use, so that `untuned --help` does not wait for NumPy.
_LAZY = {"Assistant": "untuned.assistant", "Pool": "untuned.pool"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'untuned' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
