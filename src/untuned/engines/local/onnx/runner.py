"""The ONNX Runtime runner: a converted model, and the KV buffers it updates in place."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import psutil
from numpy.typing import NDArray

from untuned.disk import DiskCache, digest
from untuned.engines.local.cache import SPARE_ROWS
from untuned.engines.local.onnx.architecture import Architecture
from untuned.engines.local.onnx.kv import Floats, KeyValues, attention_inputs
from untuned.engines.local.onnx.session import (
    EMBEDDINGS_FILE,
    FORMAT,
    MODEL_FILE,
    open_session,
)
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
_WORTH_SHARING = 2000
"""Tokens of KV that reading a prefix once must save, to pay for its extra steps."""


class OnnxRunner(Runner):
    name = "onnx"
    chunk = 256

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
        self._kv = KeyValues(shape)
        self._common: Sequence[int] = ()
        self._prefix: dict[str, Floats] = {}
        self._bound: tuple[range, int, Any] | None = None

    def reserve(self, rows: int, tokens: int) -> None:
        kv = self._kv
        kv.lengths = {row: min(length, tokens) for row, length in kv.lengths.items() if row < rows}
        if rows > kv.rows or tokens > kv.capacity:
            capacity = -(-tokens // _CAPACITY_STEP) * _CAPACITY_STEP
            self._bound = None
            self._rotations = self._shape.rotations(capacity)
            kv.resize(max(rows, min(self.rows, self.room // capacity)), capacity)

    def share(self, ids: Sequence[int]) -> None:
        if ids != self._common:
            self._common, self._prefix, self._bound = ids, {}, None

    def prefill(self, row: int, ids: Sequence[int], start: int, keep: int) -> "Logits":
        wanted = range(len(ids) - max(keep, 1), len(ids))
        logits = self._run(range(row, row + 1), [ids], [start + len(ids)], wanted)
        return logits[0, :keep]

    def decode(self, ids: Sequence[int], positions: Sequence[int]) -> "Logits":
        shared = len(self._common)
        if (len(ids) - 1) * shared < _WORTH_SHARING or any(self._shape.windows):
            shared = 0
        lengths, tokens = [position + 1 for position in positions], [[token] for token in ids]
        return self._run(range(len(ids)), tokens, lengths, range(1), shared)[:, 0]

    def copy(self, source: int, target: int, start: int, end: int) -> None:
        self._kv.copy(source, target, start, end)

    def save(self, row: int, ids: Sequence[int]) -> None:
        def write(path: Path) -> None:
            with path.open("wb") as file:
                file.writelines(part.data for part in self._kv.parts(row, len(ids)))

        try:
            if len(ids) * self._shape.kv_bytes <= HEADS_BYTES:
                self._heads.file(digest(self._key, *ids), "kv", write)
        except OSError as error:
            logging.getLogger("untuned").warning(
                f"The demos' KV was not saved ({error.strerror}), so the next start will be "
                "slower. Free some disk space, or set UNTUNED_HOME."
            )

    def restore(self, row: int, ids: Sequence[int]) -> bool:
        if not self._heads.has(key := digest(self._key, *ids)):
            return False
        with self._heads.open(key) as folder:
            if folder:
                with (folder / "kv").open("rb") as file:
                    for part in self._kv.parts(row, len(ids)):
                        file.readinto(part.data)
                self._kv.lengths[row] = len(ids)
        return folder is not None

    def _run(
        self,
        rows: range,
        ids: Sequence[Sequence[int]],
        lengths: list[int],
        wanted: range,
        shared: int = 0,
    ) -> "Logits":
        binding = self._binding(rows, shared)
        inputs = {"embedded": self._embed(np.array(ids)), "wanted": np.array(wanted, np.int64)}
        inputs |= attention_inputs(self._shape, lengths, shared)
        for name, value in inputs.items():
            binding.bind_cpu_input(name, value)
        logits = np.empty((len(rows), len(wanted), len(self._embeddings)), np.float32)
        binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        self._session.run_with_iobinding(binding)
        self._kv.lengths.update(zip(rows, lengths, strict=True))
        return logits

    def _binding(self, rows: range, shared: int) -> Any:
        """The inputs that stay the same from step to step."""
        if self._bound is None or self._bound[:2] != (rows, shared):
            if shared and not self._prefix:
                self._prefix = self._kv.prefix(shared)
            binding = self._session.io_binding()
            for name, value in (self._rotations | (self._prefix or self._kv.prefix(0))).items():
                binding.bind_cpu_input(name, value)
            self._kv.bind(binding, rows, shared)
            self._bound = rows, shared, binding
        return self._bound[2]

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
