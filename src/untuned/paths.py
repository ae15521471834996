"""Where files live, and how to write them so that a crash leaves nothing half done."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs


def config_file() -> Path:
    return _folder("config", platformdirs.user_config_path) / "config.toml"


def data_dir() -> Path:
    """Holds what cannot be rebuilt: the user's pools."""
    return _folder("data", platformdirs.user_data_path)


def cache_dir() -> Path:
    """Holds only what can be rebuilt, one subfolder for each kind."""
    return _folder("cache", platformdirs.user_cache_path)


def _folder(kind: str, usual: Callable[[str], Path]) -> Path:
    home = os.environ.get("UNTUNED_HOME")
    return Path(home).expanduser() / kind if home else usual("untuned")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch file that takes the place of `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
