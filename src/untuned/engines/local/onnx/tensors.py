"""Reads a safetensors checkpoint one tensor at a time."""

from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy bfloat16.
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from untuned.errors import ModelError


class Tensors:
    """Tensors by name, without the 'model.' that most checkpoints put first."""

    def __init__(self, files: list[Path]) -> None:
        self._places: dict[str, tuple[Path, str]] = {}
        for file in files:
            try:
                with safe_open(file, "np") as stored:
                    names = stored.keys()
            except SafetensorError as error:
                raise ModelError(
                    f"{file} is damaged or still being written ({error}). Wait for it, or delete "
                    "it and fetch it again."
                ) from error
            self._places |= {name.removeprefix("model."): (file, name) for name in names}

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def stored(self, name: str) -> NDArray[Any]:
        """The tensor in the precision it was saved with."""
        if name not in self._places:
            raise ModelError(f"The checkpoint lacks '{name}'. Check that it matches config.json.")
        file, key = self._places[name]
        # Opened for each tensor, so that the pages already read do not stay in memory.
        with safe_open(file, "np") as stored:
            return np.asarray(stored.get_tensor(key))

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        return self.stored(name).astype(np.float32)
