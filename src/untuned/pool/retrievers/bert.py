"""Writes a BERT checkpoint as an ONNX graph for one unpadded text, in float32 or 8 bits."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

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
_CONTRIB = ("DynamicQuantizeMatMul", "Gelu", "MultiHeadAttention")


def bert_graph(
    config: dict[str, Any], path: Path, peaks: Sequence[Vectors] | None = None, probe: bool = False
) -> bytes:
    """With `probe`, the graph also outputs what enters each layer's two widening products.

    Given the `peaks` of those outputs, for each channel, the graph is quantized.
    """
    graph = _Graph(config, path, peaks)
    states = graph.embeddings()
    for layer in range(config["num_hidden_layers"]):
        states = graph.layer(f"encoder.layer.{layer}.", states)
    names = [states, *graph.widened] if probe else [states]
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, [1, "tokens"])
        for name in ("input_ids", "position_ids")
    ]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
    model = helper.make_model(
        helper.make_graph(graph.nodes, "bert", inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)],
        ir_version=9,
    )
    return bytes(model.SerializeToString())


class _Graph:
    def __init__(self, config: dict[str, Any], path: Path, peaks: Sequence[Vectors] | None) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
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
        word = self._op("Gather", words.astype(np.float16) if self._peaks else words, "input_ids")
        place = self._op("Gather", places + kinds[0], "position_ids")
        return self._add_and_norm(
            "embeddings.", self._op("Cast", word, to=TensorProto.FLOAT), place
        )

    def layer(self, name: str, states: str) -> str:
        parts = [f"{name}attention.self.{part}" for part in ("query", "key", "value")]
        projected = self._ops(3, "Split", self._widen(states, *parts), axis=2)
        heads = self._config["num_attention_heads"]
        attended = self._op("MultiHeadAttention", *projected, num_heads=heads)
        mixed = self._linear(attended, *self._parameters(f"{name}attention.output.dense"))
        states = self._add_and_norm(f"{name}attention.output.", mixed, states)
        wide = self._op("Gelu", self._widen(states, f"{name}intermediate.dense"))
        narrow = self._narrow(wide, f"{name}output.dense")
        return self._add_and_norm(f"{name}output.", narrow, states)

    def _widen(self, states: str, *names: str) -> str:
        weight, bias = self._parameters(*names)
        self.widened.append(states)
        if self._peaks:
            # A few channels are far larger than the rest, and would use up all 256 levels.
            peaks = self._peaks[len(self.widened) - 1].clip(min=0.05)
            factors = peaks**_SMOOTHING / np.sqrt((weight**2).mean(axis=0)) ** (1 - _SMOOTHING)
            states, weight = self._op("Mul", states, 1 / factors), weight * factors
        return self._linear(states, weight, bias)

    def _narrow(self, states: str, name: str) -> str:
        weight, bias = self._parameters(name)
        if not self._peaks:
            return self._linear(states, weight, bias)
        # Here it is a few tokens that are large, so each token gets a scale of its own.
        peak = self._op("Max", self._op("ReduceMax", states, axes=[2]), np.ones(1, np.float32) / 8)
        scaled = self._linear(self._op("Div", states, peak), weight, np.zeros_like(bias))
        return self._op("Add", self._op("Mul", scaled, peak), bias)

    def _linear(self, states: str, weight: Vectors, bias: Vectors) -> str:
        if not self._peaks:
            return self._op("Add", self._op("MatMul", states, weight.T), bias)
        # AVX2 adds neighbouring products in 16 bits, so each pair of weights must fit in 8 too.
        pairs = weight[:, 0::2] + weight[:, 1::2]
        scales = np.maximum(np.abs(weight).max(axis=1), np.abs(pairs).max(axis=1)) / 127
        levels = np.rint(weight.T / scales).astype(np.int8)
        return self._op("DynamicQuantizeMatMul", states, levels, scales, "", bias)

    def _add_and_norm(self, name: str, first: str, second: str) -> str:
        epsilon = self._config.get("layer_norm_eps", 1e-12)
        parameters = self._parameters(f"{name}LayerNorm")
        total = self._op("Add", first, second)
        return self._op("LayerNormalization", total, *parameters, epsilon=epsilon)

    def _parameters(self, *names: str) -> tuple[Vectors, Vectors]:
        """The weights and biases of layers that share an input, stacked."""
        weights = [self._weight(f"{name}.weight") for name in names]
        biases = [self._weight(f"{name}.bias") for name in names]
        return np.concatenate(weights), np.concatenate(biases)

    def _weight(self, name: str) -> Vectors:
        return np.asarray(self._weights[name], np.float32)

    def _op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        return self._ops(1, kind, *inputs, **attributes)[0]

    def _ops(self, count: int, kind: str, *inputs: Any, **attributes: Any) -> list[str]:
        """Add a node with `count` outputs. An input is another node's output, or an array."""
        names = [one if isinstance(one, str) else self._constant(one) for one in inputs]
        outputs = [f"{kind}_{len(self.nodes)}_{number}" for number in range(count)]
        domain = "com.microsoft" if kind in _CONTRIB else ""
        self.nodes.append(helper.make_node(kind, names, outputs, domain=domain, **attributes))
        return outputs

    def _constant(self, array: Any) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.ascontiguousarray(array), name))
        return name
