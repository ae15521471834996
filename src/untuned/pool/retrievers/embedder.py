"""Turns text into vectors with all-MiniLM-L6-v2 on ONNX Runtime."""

from collections.abc import Sequence

import numpy as np
import onnxruntime
import tokenizers

from untuned.errors import ModelError
from untuned.hub import locate
from untuned.pool.retrievers.vectors import Vectors
from untuned.settings import DEFAULT_RETRIEVER


class Embedder:
    key = "minilm-0"
    dimensions = 384

    def __init__(self, name: str) -> None:
        if name != DEFAULT_RETRIEVER:
            raise ModelError(f"The retriever '{name}' is not supported.")
        folder = locate("Xenova/all-MiniLM-L6-v2", ["tokenizer.json", "onnx/model.onnx"])
        self._tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(256)
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._session = onnxruntime.InferenceSession(str(folder / "onnx/model.onnx"), options)

    def query(self, text: str) -> Vectors:
        ids = np.array([self._tokenizer.encode(text).ids])
        feed = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        vector = self._session.run(None, feed)[0][0].mean(axis=0)
        return np.asarray(vector / np.linalg.norm(vector))

    def documents(self, texts: Sequence[str]) -> Vectors:
        return np.stack([self.query(text) for text in texts])
