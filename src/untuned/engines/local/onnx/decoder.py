"""A Llama-like decoder as graph nodes. How a matrix is multiplied is left to the caller."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from untuned.engines.local.onnx.architecture import Architecture
from untuned.engines.local.onnx.attention import attend
from untuned.engines.local.onnx.tensors import Tensors
from untuned.onnx_graph import Graph

Multiply = Callable[[str, NDArray[Any]], str]
"""Adds nodes for `input @ matrix.T`, and returns their output."""


@dataclass(frozen=True, slots=True)
class Decoder:
    graph: Graph
    shape: Architecture
    tensors: Tensors
    multiply: Multiply

    def layer(self, index: int, hidden: str, wanted: str | None = None) -> str:
        """One block. `wanted` keeps only those positions once attention has seen them all."""
        op, name = self.graph.op, f"layers.{index}."
        attended = self._attend(index, self.norm(hidden, name + "input_layernorm"))
        if wanted:
            attended, hidden = (op("Gather", x, wanted, axis=1) for x in (attended, hidden))
        hidden = op("Add", hidden, self._linear(attended, name + "self_attn.o_proj"))
        normed = self.norm(hidden, name + "post_attention_layernorm")
        both = self._linear(normed, name + "mlp.gate_proj", name + "mlp.up_proj")
        gate, up = self.graph.ops("Split", ["", ""], both, axis=-1, num_outputs=2)
        # QuickGelu with alpha 1 is SiLU.
        gated = op("Mul", op("QuickGelu", gate, alpha=1.0), up)
        return op("Add", hidden, self._linear(gated, name + "mlp.down_proj"))

    def norm(self, x: str, name: str) -> str:
        gain, epsilon = self.tensors[name + ".weight"], float(self.shape.norm_epsilon)
        return self.graph.op("SimplifiedLayerNormalization", x, gain, axis=-1, epsilon=epsilon)

    def _attend(self, index: int, x: str) -> str:
        graph, shape, name = self.graph, self.shape, f"layers.{index}.self_attn."
        qkv = self._linear(x, *(f"{name}{part}_proj" for part in "qkv"))
        if name + "q_norm.weight" in self.tensors:
            sizes = [count * shape.head_size for count in (shape.heads, *[shape.kv_heads] * 2)]
            parts = graph.ops("Split", ["", "", ""], qkv, sizes, axis=-1)
            for i, part in enumerate("qk"):
                heads = graph.op("Reshape", parts[i], [0, 0, -1, shape.head_size])
                parts[i] = graph.op("Reshape", self.norm(heads, f"{name}{part}_norm"), [0, 0, -1])
            qkv = graph.op("Concat", *parts, axis=-1)
        return attend(graph, shape, index, qkv)

    def _linear(self, x: str, *names: str) -> str:
        """The named projections side by side, as one multiplication."""
        y = self.multiply(x, np.concatenate([self.tensors.stored(n + ".weight") for n in names]))
        if names[0] + ".bias" not in self.tensors:
            return y
        return self.graph.op("Add", y, np.concatenate([self.tensors[n + ".bias"] for n in names]))
