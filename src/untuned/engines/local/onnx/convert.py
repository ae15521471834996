"""Writes a checkpoint as a quantized ONNX model, holding one layer in memory at a time."""

from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from untuned import progress
from untuned.engines.local.onnx import quantize
from untuned.engines.local.onnx.architecture import Architecture
from untuned.engines.local.onnx.decoder import Decoder
from untuned.engines.local.onnx.kv import attention_inputs
from untuned.engines.local.onnx.quantize import Floats
from untuned.engines.local.onnx.session import EMBEDDINGS_FILE, MODEL_FILE, open_session
from untuned.engines.local.onnx.tensors import Tensors
from untuned.onnx_graph import WEIGHTS_FILE, Graph


def convert(
    weights: list[Path],
    shape: Architecture,
    encode: Callable[[str], Sequence[int]],
    bits: int,
    folder: Path,
) -> None:
    """Each layer first runs in fp32 on a sample text, to show where its inputs are large."""
    tensors = Tensors(weights)
    ids = encode((files(__package__) / "sample.txt").read_text("utf-8"))
    sample = _save_embeddings(tensors, ids, folder)
    seen: list[Floats] = []
    with (
        (folder / WEIGHTS_FILE).open("wb") as file,
        progress.task(f"Converting the model to {bits} bits, once", shape.layers + 1) as advance,
    ):
        graph = Graph(file)

        def multiply(x: str, matrix: NDArray[Any]) -> str:
            return quantize.multiply(graph, x, matrix, seen.pop(0), bits)

        decoder = Decoder(graph, shape, tensors, multiply)
        hidden = graph.input("embedded")
        for index in range(shape.layers):
            is_last = index == shape.layers - 1
            sample, *seen[:] = _run_exactly(shape, tensors, index, sample)
            hidden = decoder.layer(
                index, hidden, graph.input("wanted", np.int64) if is_last else None
            )
            advance(1)
        hidden = decoder.norm(hidden, "norm")
        output = tensors.stored("embed_tokens.weight" if shape.tied else "lm_head.weight")
        logits = quantize.multiply(graph, hidden, output, sample, 8, centred=True)
        graph.ops("Identity", ["logits"], logits)
        advance(1)
    presents = [f"present.{index}" for index in range(2 * shape.layers)]
    (folder / MODEL_FILE).write_bytes(graph.serialize(["logits", *presents]))


def _save_embeddings(tensors: Tensors, ids: Sequence[int], folder: Path) -> Floats:
    """Store the embedding table as it came, and return the sample's rows."""
    table = tensors.stored("embed_tokens.weight")
    # NumPy's format has no bfloat16, so that goes as its bits.
    plain = table.view(np.uint16) if table.dtype.name == "bfloat16" else table
    with (folder / EMBEDDINGS_FILE).open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(plain))
        file.write(plain.data)
    return np.asarray(table[np.array(ids) % len(table)], dtype=np.float32)


def _run_exactly(shape: Architecture, tensors: Tensors, index: int, sample: Floats) -> list[Floats]:
    """One layer's output (after the last, the final norm's), then each matrix's input."""
    graph = Graph(feeding=True)
    taps = []

    def multiply(x: str, matrix: NDArray[Any]) -> str:
        taps.append(x)
        rows = graph.op("Gemm", graph.op("Squeeze", x, [0]), matrix.astype(np.float32), transB=1)
        return graph.op("Unsqueeze", rows, [0])

    decoder = Decoder(graph, shape, tensors, multiply)
    output = decoder.layer(index, graph.input("embedded"))
    if index == shape.layers - 1:
        output = decoder.norm(output, "norm")
    tokens = len(sample)
    past = np.zeros((1, shape.kv_heads, tokens, shape.head_size), np.float32)
    feeds = graph.feeds | shape.rotations(tokens) | attention_inputs(shape, [tokens], 0)
    feeds["embedded"] = sample[None]
    for kind in ("past", "shared"):
        feeds |= {f"{kind}.{2 * index}": past, f"{kind}.{2 * index + 1}": past}
    session = open_session(graph.serialize([output, *taps]))
    return [result[0] for result in session.run(None, feeds)]
