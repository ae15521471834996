"""The ONNX Runtime runner: a converted model, and the KV buffers it updates in place."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil
from numpy.typing import NDArray

from untuned.engines.local.cache import SPARE_ROWS
from untuned.engines.local.disk import DiskCache
from untuned.engines.local.onnx.architecture import Architecture
from untuned.engines.local.onnx.session import EMBEDDINGS_FILE, FORMAT, MODEL_FILE, open_session
from untuned.engines.local.runner import CONCURRENCY, Runner
from untuned.engines.local.weights import fingerprint
from untuned.errors import InputError, ModelError, UnsupportedModel
from untuned.hub import SAFETENSORS_FILES, Checkpoint, read_json
from untuned.settings import Settings
from untuned.tokenizer import Tokenizer

if TYPE_CHECKING:
    from untuned.engines.local.runner import Logits

MODELS_BYTES = 32 * 2**30
HEADS_BYTES = 4 * 2**30
_CAPACITY_STEP = 512


class OnnxRunner(Runner):
    name = "onnx"
    chunk = 128

    def __init__(self, checkpoint: Checkpoint, settings: Settings, tokenizer: Tokenizer) -> None:
        self.precision = settings.precision or "int8"
        if not self.precision.startswith("int") or settings.device not in (None, "cpu"):
            raise InputError(
                "The onnx engine runs int8 or int4 weights on the CPU. For another --precision "
                "or --device, use --engine torch."
            )
        self._shape = shape = Architecture.of(checkpoint.name, checkpoint.config)
        weights = _weight_files(checkpoint)
        sources = [checkpoint.folder / "config.json", *weights]
        self.weights = fingerprint(sources)

        def build(folder: Path) -> None:
            from untuned.engines.local.onnx.convert import convert

            convert(weights, shape, tokenizer.encode, int(self.precision[3:]), folder)
            if fingerprint(sources) != self.weights:
                raise ModelError(f"'{checkpoint.name}' changed while it was read. Try again.")

        self._key = f"{self.weights}-{self.precision}-{FORMAT}"
        with DiskCache("models", MODELS_BYTES).open(self._key, build) as folder:
            assert folder
            self._session = open_session(folder / MODEL_FILE)
            self._embeddings = np.load(folder / EMBEDDINGS_FILE, mmap_mode="r")
        self._heads = DiskCache("heads", HEADS_BYTES)
        self.rows = (settings.concurrency or CONCURRENCY) + SPARE_ROWS
        self.room = psutil.virtual_memory().available // 2 // shape.kv_bytes
        empty = np.empty((0, shape.kv_heads, 0, shape.head_size), np.float32)
        self._kv = [empty] * (2 * shape.layers)
        """Keys, then values, for each layer: rows by heads by positions."""
        self._lengths: dict[int, int] = {}
        self._bound: tuple[range, Any] | None = None

    def reserve(self, rows: int, tokens: int) -> None:
        self._lengths = {row: min(n, tokens) for row, n in self._lengths.items() if row < rows}
        held_rows, heads, capacity, size = self._kv[0].shape
        if rows <= held_rows and tokens <= capacity:
            return
        capacity = -(-tokens // _CAPACITY_STEP) * _CAPACITY_STEP
        # Rows take no memory until they are written to.
        rows = max(rows, min(self.rows, self.room // capacity))
        self._bound = None
        self._rotations = self._shape.rotations(capacity)
        for index, old in enumerate(self._kv):
            new = self._kv[index] = np.empty((rows, heads, capacity, size), np.float32)
            for row, length in self._lengths.items():
                new[row, :, :length] = old[row, :, :length]

    def prefill(self, row: int, ids: Sequence[int], start: int, keep: int) -> "Logits":
        wanted = range(len(ids) - max(keep, 1), len(ids))
        logits = self._run(range(row, row + 1), [ids], [start + len(ids)], wanted)
        return logits[0, :keep]

    def decode(self, ids: Sequence[int], positions: Sequence[int]) -> "Logits":
        lengths = [position + 1 for position in positions]
        return self._run(range(len(ids)), [[token] for token in ids], lengths, range(1))[:, 0]

    def copy(self, source: int, target: int, start: int, end: int) -> None:
        for buffer in self._kv:
            buffer[target, :, start:end] = buffer[source, :, start:end]
        self._lengths[target] = end

    def save(self, row: int, ids: Sequence[int]) -> None:
        def write(folder: Path) -> None:
            with (folder / "kv").open("wb") as file:
                file.writelines(part.data for part in self._parts(row, len(ids)))

        try:
            if len(ids) * self._shape.kv_bytes <= HEADS_BYTES:
                with self._heads.open(self._head_key(ids), write):
                    pass
        except OSError as error:
            logging.getLogger("untuned").warning(
                f"The demos' KV was not saved ({error.strerror}), so the next start will be "
                "slower. Free some disk space, or set UNTUNED_HOME."
            )

    def restore(self, row: int, ids: Sequence[int]) -> bool:
        if not self._heads.has(key := self._head_key(ids)):
            return False
        with self._heads.open(key) as folder:
            if folder:
                with (folder / "kv").open("rb") as file:
                    for part in self._parts(row, len(ids)):
                        file.readinto(part.data)
                self._lengths[row] = len(ids)
        return folder is not None

    def _parts(self, row: int, length: int) -> list[NDArray[np.float32]]:
        return [head[:length] for buffer in self._kv for head in buffer[row]]

    def _head_key(self, ids: Sequence[int]) -> str:
        return hashlib.sha256(f"{self._key} {list(ids)}".encode()).hexdigest()[:32]

    def _run(
        self, rows: range, ids: Sequence[Sequence[int]], lengths: list[int], wanted: range
    ) -> "Logits":
        binding = self._binding(rows)
        binding.bind_cpu_input("embedded", self._embed(np.array(ids)))
        binding.bind_cpu_input("last_positions", np.array(lengths, np.int32) - 1)
        binding.bind_cpu_input("longest", np.array(max(lengths), np.int32))
        binding.bind_cpu_input("wanted", np.array(wanted, np.int64))
        logits = np.empty((len(rows), len(wanted), len(self._embeddings)), np.float32)
        binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        self._session.run_with_iobinding(binding)
        self._lengths.update(zip(rows, lengths, strict=True))
        return logits

    def _binding(self, rows: range) -> Any:
        """Past and present KV are bound to the same memory, so that nothing is copied."""
        if self._bound is None or self._bound[0] != rows:
            binding = self._session.io_binding()
            for name, table in self._rotations.items():
                binding.bind_cpu_input(name, table)
            for index, buffer in enumerate(self._kv):
                view = buffer[rows.start : rows.stop]
                place = ("cpu", 0, np.float32, view.shape, view.ctypes.data)
                binding.bind_input(f"past.{index}", *place)
                binding.bind_output(f"present.{index}", *place)
            self._bound = rows, binding
        return self._bound[1]

    def _embed(self, ids: NDArray[np.int64]) -> NDArray[np.float32]:
        if ids.max() >= len(self._embeddings):
            raise ModelError(
                f"The tokenizer gave the id {ids.max()}, but the model knows only "
                f"{len(self._embeddings)} tokens. Check --tokenizer."
            )
        rows = np.asarray(self._embeddings[ids])
        if rows.dtype == np.uint16:
            # bfloat16 is the upper half of a float32.
            return (rows.astype(np.uint32) << 16).view(np.float32)
        return rows.astype(np.float32)


def _weight_files(checkpoint: Checkpoint) -> list[Path]:
    folder = checkpoint.fetch(SAFETENSORS_FILES)
    # As in transformers, a single file wins over shards.
    if (single := folder / "model.safetensors").exists():
        return [single]
    shards = read_json(folder / "model.safetensors.index.json").get("weight_map")
    if not shards:
        raise UnsupportedModel(
            f"The onnx engine cannot run '{checkpoint.name}': it has no model.safetensors."
        )
    files = [folder / name for name in sorted(set(shards.values()))]
    if missing := [file.name for file in files if not file.exists()]:
        raise ModelError(f"'{checkpoint.name}' lacks {missing[0]}. Copy or fetch every shard.")
    return files
