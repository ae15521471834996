"""A thin way to write an ONNX graph, whose large tensors need not be held in memory."""

import itertools
from collections.abc import Callable, Sequence
from typing import IO, Any

import numpy as np
import onnx
from numpy.typing import NDArray

_CONTRIB = {
    "DynamicQuantizeMatMul",
    "GroupQueryAttention",
    "MatMulIntegerToFloat",
    "MatMulNBits",
    "MultiHeadAttention",
    "QuickGelu",
    "RotaryEmbedding",
}
_INLINE_BYTES = 1024
_ALIGNMENT = 64
WEIGHTS_FILE = "weights"


class Graph:
    """Large constants go to `file`, or with `feeding` to `feeds`, or else into the graph itself."""

    def __init__(self, file: IO[bytes] | None = None, *, feeding: bool = False) -> None:
        self._file = file
        self._feeding = feeding
        self._nodes: list[Any] = []
        self._numbers = itertools.count()
        self._inputs: dict[str, Any] = {}
        self._constants: list[Any] = []
        self._small: dict[tuple[Any, ...], str] = {}
        self.feeds: dict[str, NDArray[Any]] = {}

    def input(self, name: str, dtype: Any = np.float32) -> str:
        kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._inputs[name] = onnx.helper.make_tensor_value_info(name, kind, None)
        return name

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node with one output. An input is a name, or a value to store."""
        return self.ops(kind, [""], *inputs, **attributes)[0]

    def ops(self, kind: str, outputs: Sequence[str], *inputs: Any, **attributes: Any) -> list[str]:
        """Add a node with several outputs; empty names are filled in."""
        names = [name or str(next(self._numbers)) for name in outputs]
        sources = [one if isinstance(one, str) else self._constant(one) for one in inputs]
        domain = "com.microsoft" if kind in _CONTRIB else ""
        self._nodes.append(onnx.helper.make_node(kind, sources, names, domain=domain, **attributes))
        return names

    def branch(self, build: Callable[[], Sequence[str]]) -> Any:
        """The nodes that `build` adds, with the outputs it returns, as a branch for `If`."""
        outer, self._nodes = self._nodes, []
        results = _results(build())
        inner, self._nodes = self._nodes, outer
        return onnx.helper.make_graph(inner, "branch", [], results)

    def serialize(self, outputs: Sequence[str]) -> bytes:
        helper, inputs, results = onnx.helper, list(self._inputs.values()), _results(outputs)
        graph = helper.make_graph(self._nodes, "untuned", inputs, results, self._constants)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        return bytes(model.SerializeToString())

    def _constant(self, value: Any) -> str:
        array = np.asarray(value, dtype=np.int64 if isinstance(value, list) else None, order="C")
        name = f"c{len(self._constants) + len(self.feeds)}"
        if array.nbytes <= _INLINE_BYTES:
            key = (array.dtype, array.shape, array.tobytes())
            if key not in self._small:
                self._small[key] = name
                self._constants.append(onnx.numpy_helper.from_array(array, name))
            return self._small[key]
        if self._feeding:
            self.feeds[name] = array
            return self.input(name, array.dtype)
        if self._file is None:
            self._constants.append(onnx.numpy_helper.from_array(array, name))
            return name
        self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
        tensor = onnx.TensorProto(
            name=name,
            dims=array.shape,
            data_type=onnx.helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
        )
        place = {"location": WEIGHTS_FILE, "offset": self._file.tell(), "length": array.nbytes}
        for field, text in place.items():
            tensor.external_data.add(key=field, value=str(text))
        self._file.write(array.data)
        self._constants.append(tensor)
        return name


def _results(names: Sequence[str]) -> list[Any]:
    return [onnx.helper.make_tensor_value_info(one, onnx.TensorProto.FLOAT, None) for one in names]
