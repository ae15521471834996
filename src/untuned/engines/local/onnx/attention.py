"""One layer's attention, with a faster way to decode rows that start with the same tokens."""

from typing import Any

import numpy as np

from untuned.engines.local.onnx.architecture import Architecture
from untuned.onnx_graph import Graph


def attend(graph: Graph, shape: Architecture, layer: int, qkv: str) -> str:
    """Attend over the layer's KV, after adding the new tokens to it in place."""
    presents = [f"present.{2 * layer}", f"present.{2 * layer + 1}"]
    return graph.ops(
        "If",
        ["", *presents],
        graph.input("is_shared", np.bool_),
        then_branch=graph.branch(lambda: _attend_shared(graph, shape, layer, qkv)),
        else_branch=graph.branch(lambda: _attend_rows(graph, shape, layer, qkv, 3)),
    )[0]


def _attend_rows(
    graph: Graph,
    shape: Architecture,
    layer: int,
    qkv: str,
    outputs: int,
    *more: str,
    **attributes: Any,
) -> list[str]:
    return graph.ops(
        "GroupQueryAttention",
        [""] * outputs,
        qkv,
        "",
        "",
        graph.input(f"past.{2 * layer}"),
        graph.input(f"past.{2 * layer + 1}"),
        graph.input("last_indices", np.int32),
        graph.input("longest", np.int32),
        graph.input("cos"),
        graph.input("sin"),
        *more,
        num_heads=shape.heads,
        kv_num_heads=shape.kv_heads,
        local_window_size=shape.windows[layer] or -1,
        do_rotary=1,
        **attributes,
    )


def _attend_shared(graph: Graph, shape: Architecture, layer: int, qkv: str) -> list[str]:
    """Reads the common prefix once for all rows, as Hydragen does. `past` holds what follows it."""
    op, size = graph.op, shape.head_size
    group = shape.heads // shape.kv_heads

    def by_kv_head(x: str) -> str:
        """One matrix for each KV head, with a line for every query that reads it."""
        swapped = op("Transpose", op("Reshape", x, [0, shape.kv_heads, -1]), perm=[1, 0, 2])
        return op("Reshape", swapped, graph.input("by_kv_head", np.int64))

    positions = graph.input("positions", np.int64)
    own, keys, values, own_scores = _attend_rows(
        graph, shape, layer, qkv, 4, positions, qk_output=1
    )
    own_scores = op("Where", graph.input("is_written", np.bool_), own_scores, np.float32(-np.inf))

    queries = op("Slice", qkv, [0], [shape.heads * size], [2])
    queries = op("RotaryEmbedding", queries, positions, "cos", "sin")
    queries = op("Mul", by_kv_head(queries), np.float32(size**-0.5))
    scores = op("MatMul", queries, graph.input(f"shared.{2 * layer}"))
    weights = op("Softmax", op("Concat", scores, by_kv_head(own_scores), axis=-1))
    shared_weights, own_weights = graph.ops(
        "Split", ["", ""], weights, graph.input("parts", np.int64), axis=-1
    )
    from_shared = op("MatMul", shared_weights, graph.input(f"shared.{2 * layer + 1}"))
    mixed = op("Add", from_shared, op("Mul", by_kv_head(own), op("ReduceSum", own_weights, [-1])))
    rows = op("Transpose", op("Reshape", mixed, [0, -1, group * size]), perm=[1, 0, 2])
    return [op("Reshape", rows, [0, 1, -1]), keys, values]
