"""The KV cache's memory, and the inputs that tell attention how to read it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from untuned.engines.local.onnx.architecture import Architecture

Floats = NDArray[np.float32]


class KeyValues:
    """For each layer, a buffer of keys and one of values: rows by heads by positions."""

    def __init__(self, shape: Architecture) -> None:
        self._shape = shape
        self.rows = self.capacity = 0
        self.lengths: dict[int, int] = {}
        self.buffers = [self._allocate() for _ in range(2 * shape.layers)]

    def resize(self, rows: int, capacity: int) -> None:
        """Rows take no memory until they are written to."""
        self.rows, self.capacity = rows, capacity
        for index, old in enumerate(self.buffers):
            new = self.buffers[index] = self._allocate()
            for row, length in self.lengths.items():
                new[row, :, :length] = old[row, :, :length]

    def copy(self, source: int, target: int, start: int, end: int) -> None:
        for buffer in self.buffers:
            buffer[target, :, start:end] = buffer[source, :, start:end]
        self.lengths[target] = end

    def parts(self, row: int, length: int) -> list[Floats]:
        """The start of a row, as contiguous views."""
        return [head[:length] for buffer in self.buffers for head in buffer[row]]

    def prefix(self, length: int) -> dict[str, Floats]:
        """Copies of the first row's start, with the keys transposed."""
        starts = (buffer[0, :, :length] for buffer in self.buffers)
        return {
            f"shared.{index}": np.ascontiguousarray(start if index % 2 else start.swapaxes(1, 2))
            for index, start in enumerate(starts)
        }

    def bind(self, binding: Any, rows: range, skipped: int) -> None:
        """Past and present are the same memory, seen from position `skipped` on."""
        for index, buffer in enumerate(self.buffers):
            view = buffer[rows.start : rows.stop]
            place = ("cpu", 0, np.float32, view.shape, view[:, :, skipped:].ctypes.data)
            binding.bind_input(f"past.{index}", *place)
            binding.bind_output(f"present.{index}", *place)

    def _allocate(self) -> Floats:
        # A view that skips positions overhangs its last head, so one more head is allocated.
        heads, size = self._shape.kv_heads, self._shape.head_size
        memory = np.empty((self.rows * heads + 1, self.capacity, size), np.float32)
        return memory[:-1].reshape(self.rows, heads, self.capacity, size)


def attention_inputs(shape: Architecture, lengths: Sequence[int], shared: int) -> dict[str, Any]:
    """For rows that will have these lengths, of which the first `shared` are read once for all."""
    own = np.array(lengths, np.int32) - shared
    longest = own.max()
    return {
        "last_indices": own - 1,
        "longest": np.array(longest),
        "is_shared": np.array(shared > 0),
        "positions": np.array(lengths, np.int64)[:, None] - 1,
        "is_written": np.arange(longest) < own[:, None, None, None],
        "parts": np.array([shared, longest], np.int64),
        "by_kv_head": np.array([0, len(own) * shape.heads // shape.kv_heads, -1], np.int64),
    }
