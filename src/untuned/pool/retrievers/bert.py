"""Writes a BERT checkpoint as an ONNX graph for one unpadded text, in float32 or 8 bits."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
from onnx import TensorProto
from safetensors.numpy import load_file

from untuned.onnx_graph import Graph
from untuned.pool.retrievers.vectors import Vectors

SAMPLE_TEXTS = (
    "Why is the sky blue, and why are sunsets red?",
    "Write a short poem about the sea.",
    "How do I sort a list in Python? I tried `items.sort(key=len)` but it returns None.",
    "What is 15% of 240?",
    'Translate into French: "Good morning, how are you today?"',
    "My landlord has not returned my deposit. It has been two months since I moved out, and he "
    "doesn't answer my emails. What should I do next?",
    "Who was Marie Curie?",
    "Give me five ideas for a cheap, healthy dinner.",
    "¿Cuál es la capital de Perú?",
    "Summarize the causes of the First World War in three sentences.",
)
"""Run before quantizing, to see which channels are always large."""
_SMOOTHING = 0.6
"""How much of a channel's size moves from the activations to the weights (SmoothQuant's alpha)."""


def bert_graph(
    config: dict[str, Any], path: Path, peaks: Sequence[Vectors] | None = None, probe: bool = False
) -> bytes:
    """With `probe`, the graph also outputs what enters each layer's two widening products.

    Given the `peaks` of those outputs, for each channel, the graph is quantized.
    """
    graph = _Bert(config, path, peaks)
    states = graph.embeddings()
    for layer in range(config["num_hidden_layers"]):
        states = graph.layer(f"encoder.layer.{layer}.", states)
    return graph.serialize([states, *graph.widened] if probe else [states])


class _Bert(Graph):
    def __init__(self, config: dict[str, Any], path: Path, peaks: Sequence[Vectors] | None) -> None:
        super().__init__()
        self.widened: list[str] = []
        self._config = config
        self._peaks = peaks
        self._weights = {
            name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias"): value
            for name, value in load_file(path).items()
        }

    def embeddings(self) -> str:
        words, places, kinds = (
            self._weight(f"embeddings.{name}_embeddings.weight")
            for name in ("word", "position", "token_type")
        )
        # Half precision halves the file, which is read at every start.
        word = self.op(
            "Gather",
            words.astype(np.float16) if self._peaks else words,
            self.input("input_ids", np.int64),
        )
        place = self.op("Gather", places + kinds[0], self.input("position_ids", np.int64))
        return self._add_and_norm("embeddings.", self.op("Cast", word, to=TensorProto.FLOAT), place)

    def layer(self, name: str, states: str) -> str:
        parts = [f"{name}attention.self.{part}" for part in ("query", "key", "value")]
        projected = self.ops("Split", [""] * 3, self._widen(states, *parts), axis=2, num_outputs=3)
        heads = self._config["num_attention_heads"]
        attended = self.op("MultiHeadAttention", *projected, num_heads=heads)
        mixed = self._linear(attended, *self._parameters(f"{name}attention.output.dense"))
        states = self._add_and_norm(f"{name}attention.output.", mixed, states)
        wide = self.op("Gelu", self._widen(states, f"{name}intermediate.dense"))
        narrow = self._narrow(wide, f"{name}output.dense")
        return self._add_and_norm(f"{name}output.", narrow, states)

    def _widen(self, states: str, *names: str) -> str:
        weight, bias = self._parameters(*names)
        self.widened.append(states)
        if self._peaks:
            # A few channels are far larger than the rest, and would use up all 256 levels.
            peaks = self._peaks[len(self.widened) - 1].clip(min=0.05)
            factors = peaks**_SMOOTHING / np.sqrt((weight**2).mean(axis=0)) ** (1 - _SMOOTHING)
            states, weight = self.op("Mul", states, 1 / factors), weight * factors
        return self._linear(states, weight, bias)

    def _narrow(self, states: str, name: str) -> str:
        weight, bias = self._parameters(name)
        if not self._peaks:
            return self._linear(states, weight, bias)
        # Here it is a few tokens that are large, so each token gets a scale of its own.
        peak = self.op("Max", self.op("ReduceMax", states, [2]), np.ones(1, np.float32) / 8)
        scaled = self._linear(self.op("Div", states, peak), weight, np.zeros_like(bias))
        return self.op("Add", self.op("Mul", scaled, peak), bias)

    def _linear(self, states: str, weight: Vectors, bias: Vectors) -> str:
        if not self._peaks:
            return self.op("Add", self.op("MatMul", states, weight.T), bias)
        # AVX2 adds neighbouring products in 16 bits, so each pair of weights must fit in 8 too.
        pairs = weight[:, 0::2] + weight[:, 1::2]
        scales = np.maximum(np.abs(weight).max(axis=1), np.abs(pairs).max(axis=1)) / 127
        levels = np.rint(weight.T / scales).astype(np.int8)
        return self.op("DynamicQuantizeMatMul", states, levels, scales, "", bias)

    def _add_and_norm(self, name: str, first: str, second: str) -> str:
        epsilon = self._config.get("layer_norm_eps", 1e-12)
        parameters = self._parameters(f"{name}LayerNorm")
        total = self.op("Add", first, second)
        return self.op("LayerNormalization", total, *parameters, epsilon=epsilon)

    def _parameters(self, *names: str) -> tuple[Vectors, Vectors]:
        """The weights and biases of layers that share an input, stacked."""
        weights = [self._weight(f"{name}.weight") for name in names]
        biases = [self._weight(f"{name}.bias") for name in names]
        return np.concatenate(weights), np.concatenate(biases)

    def _weight(self, name: str) -> Vectors:
        return np.asarray(self._weights[name], np.float32)
