"""Multiplies by a matrix in integers, with one scale for each token and one for each output.

ONNX Runtime's plain integer kernel is over twice as fast as its block-wise one, but one scale
cannot cover the outliers of a language model. Three steps, none of which changes the product,
remove them first: the few huge channels are multiplied in fp32, the others are evened out
between input and matrix (as in SmoothQuant), and both are rotated (as in QuaRot).
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from untuned.onnx_graph import Graph

Floats = NDArray[np.float32]
_ROTATION = 64
_HUGE = 200
"""A channel stays in fp32 if it ever exceeds the typical one this many times."""
_MOST_HUGE = 16
_INT4_BLOCK = 32
_ROWS_AT_ONCE = 2048
_TINY = np.float32(1e-12)


def multiply(
    graph: Graph, x: str, matrix: NDArray[Any], seen: Floats, bits: int, *, centred: bool = False
) -> str:
    """Add nodes for `x @ matrix.T`, where `seen` holds a row of `x` for each sample token.

    `centred` subtracts the mean row: a softmax ignores it, and it would use up precision.
    """
    width = matrix.shape[1]
    offset = matrix.mean(axis=0, dtype=np.float32) if centred else np.zeros(width, np.float32)
    starts = range(0, len(matrix), _ROWS_AT_ONCE)

    def part(start: int) -> Floats:
        return np.asarray(matrix[start : start + _ROWS_AT_ONCE].astype(np.float32) - offset)

    # The first token is left out of the sizes: models park huge values there.
    sizes = np.sqrt(np.square(seen[1:]).mean(axis=0))
    typical = np.median(sizes) + _TINY
    peaks = np.abs(seen).max(axis=0)
    huge = [int(i) for i in np.argsort(-peaks)[:_MOST_HUGE] if peaks[i] > _HUGE * typical]
    columns = np.sqrt(sum(np.square(part(start)).sum(axis=0) for start in starts))
    # The medians keep a channel that is quiet in the sample from being scaled far up.
    balance = np.sqrt((sizes + typical / 2) / (columns + np.median(columns) / 2 + _TINY))
    shrink = 1 / balance
    balance[huge] = shrink[huge] = 0

    rotation = _hadamard(math.gcd(width, _ROTATION))
    blocks = graph.op("Reshape", graph.op("Mul", x, shrink), [0, 0, -1, len(rotation)])
    rotated = graph.op("Reshape", graph.op("MatMul", blocks, rotation), [0, 0, -1])

    def prepared(start: int) -> Floats:
        rows = (part(start) * balance).reshape(-1, len(rotation)) @ rotation
        return np.asarray(rows.reshape(-1, width))

    product = _int4 if bits == 4 and width % _INT4_BLOCK == 0 else _int8
    y = product(graph, rotated, map(prepared, starts))
    if not huge:
        return y
    exact = (matrix[:, huge].astype(np.float32) - offset[huge]).T
    return graph.op("Add", y, graph.op("MatMul", graph.op("Gather", x, huge, axis=-1), exact))


def _int8(graph: Graph, x: str, parts: Iterable[Floats]) -> str:
    def largest(rows: Floats) -> Floats:
        # AVX2 adds neighbouring products in 16 bits, so each pair's sum must fit in 8 bits too.
        pairs = np.add.reduceat(rows, np.arange(0, rows.shape[1], 2), axis=1)
        return np.asarray(np.maximum(np.abs(rows).max(axis=1), np.abs(pairs).max(axis=1)))

    values, scales = _round((rows, largest(rows) / np.float32(127)) for rows in parts)
    zero, step = np.uint8(128), np.float32(1 / 127)
    peak = graph.op("ReduceMax", graph.op("Abs", x), [-1])
    integers = graph.op("QuantizeLinear", graph.op("Div", x, peak), step, zero)
    return graph.op("MatMulIntegerToFloat", integers, values.T, peak, scales * step, zero)


def _int4(graph: Graph, x: str, parts: Iterable[Floats]) -> str:
    blocks = (rows.reshape(len(rows), -1, _INT4_BLOCK) for rows in parts)
    values, scales = _round((each, np.abs(each).max(axis=-1) / 7) for each in blocks)
    nibbles = (values + 8).astype(np.uint8)
    packed = nibbles[..., ::2] | nibbles[..., 1::2] << 4
    shape = {"N": len(values), "K": values[0].size, "bits": 4, "block_size": _INT4_BLOCK}
    return graph.op("MatMulNBits", x, packed, scales, accuracy_level=4, **shape)


def _round(parts: Iterable[tuple[Floats, Floats]]) -> tuple[NDArray[np.int8], Floats]:
    """Each part's last axis as whole multiples of its scale, with the parts joined again."""
    rounded = [
        (np.rint(x / (scale[..., None] + _TINY)).astype(np.int8), scale) for x, scale in parts
    ]
    values, scales = zip(*rounded, strict=True)
    return np.concatenate(values), np.concatenate(scales)


def _hadamard(size: int) -> Floats:
    """An orthogonal matrix that spreads each channel evenly over `size` of them."""
    matrix: NDArray[Any] = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.kron(matrix, [[1, 1], [1, -1]])
    # Random signs keep a common offset from piling up in one channel.
    signs = np.random.default_rng(0).choice([-1, 1], (size, 1))
    return np.asarray(signs * matrix / math.sqrt(size), dtype=np.float32)
