"""Runs an embedding model's transformer: token ids in, a vector for each token out."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnxruntime

from untuned import progress
from untuned.disk import DiskCache
from untuned.errors import ModelError, UnsupportedModel, require
from untuned.pool.retrievers.recipe import Recipe
from untuned.pool.retrievers.vectors import Vectors

_MAX_CONVERTED_BYTES = 1_000_000_000
"""An ONNX file holds 2 GB, and 16-bit weights double on the way in."""
_CACHE_BYTES = 4 * 2**30


class Encoder(Protocol):
    has_own_threads: bool

    def __call__(self, ids: list[int]) -> Vectors: ...


class OnnxEncoder:
    """Runs on the calling thread alone, so nothing spins on a core once a call has returned."""

    has_own_threads = False

    def __init__(self, model: Path | bytes, optimize: bool = False) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        if not optimize:
            # Our own graph is fused already, and the optimizer's SkipLayerNormalization is slower.
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._inputs = [one.name for one in self._session.get_inputs()]

    def __call__(self, ids: list[int]) -> Vectors:
        return self.outputs(ids)[0]

    def outputs(self, ids: list[int]) -> list[Vectors]:
        tokens = np.array([ids], np.int64)
        known = {
            "input_ids": tokens,
            "attention_mask": np.ones_like(tokens),
            "token_type_ids": np.zeros_like(tokens),
            "position_ids": np.arange(len(ids), dtype=np.int64)[None],
        }
        outputs = self._session.run(None, {name: known[name] for name in self._inputs})
        return [output[0] for output in outputs]


class TorchEncoder:
    """Any architecture that transformers knows, on the CPU."""

    has_own_threads = True

    def __init__(self, recipe: Recipe) -> None:
        # transformers would fall back to its own class of that name, and give wrong vectors.
        if "AutoModel" in recipe.config.get("auto_map", ()):
            raise UnsupportedModel(
                f"The retriever '{recipe.name}' needs code from its own repository, which untuned "
                "never runs. Export it to ONNX, or choose another."
            )
        purpose = f"The retriever '{recipe.name}' has no ONNX weights, so it"
        self._torch = require("torch", "torch", purpose)
        transformers = require("transformers", "torch", purpose)
        weights = recipe.fetch("model*.safetensors*") or recipe.fetch("pytorch_model*.bin*")
        if not weights:
            raise ModelError(f"The retriever '{recipe.name}' has no weights. Choose another.")
        model = transformers.AutoModel.from_pretrained(
            recipe.folder, dtype=self._torch.float32, trust_remote_code=False, weights_only=True
        )
        self._model = model.get_encoder() if hasattr(model, "decoder") else model

    def __call__(self, ids: list[int]) -> Vectors:
        with self._torch.inference_mode():
            output = self._model(input_ids=self._torch.tensor([ids]))
        return np.asarray(output.last_hidden_state[0].numpy())


def open_encoder(recipe: Recipe, tokenizer: Any, key: str, quantized: bool) -> Encoder:
    """A plain BERT is converted to ONNX here. Another model runs its own ONNX file, or on torch."""
    if weights := _plain_bert_weights(recipe):

        def convert(target: Path) -> None:
            from untuned.pool.retrievers.bert import SAMPLE_TEXTS, bert_graph

            with progress.task(f"Converting {recipe.name}"):
                peaks = None
                if quantized:
                    probe = OnnxEncoder(bert_graph(recipe.config, weights, probe=True))
                    runs = [probe.outputs(tokenizer.encode(text).ids) for text in SAMPLE_TEXTS]
                    inputs = list(zip(*runs, strict=True))[1:]
                    peaks = [np.abs(np.concatenate(each)).max(axis=0) for each in inputs]
                target.write_bytes(bert_graph(recipe.config, weights, peaks))

        return OnnxEncoder(DiskCache("retrievers", _CACHE_BYTES).file(key, "model.onnx", convert))
    for name in ("onnx/model.onnx", "model.onnx"):
        if recipe.folder / name in recipe.fetch(f"{name}*"):
            return OnnxEncoder(recipe.folder / name, optimize=True)
    return TorchEncoder(recipe)


def _plain_bert_weights(recipe: Recipe) -> Path | None:
    config = recipe.config
    is_plain = (
        config.get("model_type") == "bert"
        and config.get("hidden_act", "gelu") == "gelu"
        and config.get("position_embedding_type", "absolute") == "absolute"
        and not (config.get("is_decoder") or config.get("auto_map"))
    )
    found = recipe.fetch("model.safetensors") if is_plain else []
    return next((path for path in found if path.stat().st_size < _MAX_CONVERTED_BYTES), None)
