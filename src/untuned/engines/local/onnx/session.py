"""Opens a converted model in ONNX Runtime."""

import os
from pathlib import Path
from typing import Any

import onnxruntime
import psutil

FORMAT = 4
"""Part of every cache key. Raise it when a conversion or its KV would come out differently."""
MODEL_FILE = "model.onnx"
EMBEDDINGS_FILE = "embeddings.npy"


def open_session(model: Path | bytes) -> Any:
    options = onnxruntime.SessionOptions()
    # The graph is already made of fused operators; searching it for more only slows loading.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Shapes change with every prompt, so planned allocations would only pile up.
    options.enable_mem_pattern = False
    # Errors reach us as exceptions, and need not be printed too.
    options.log_severity_level = 4
    options.intra_op_num_threads = _threads()
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _threads() -> int:
    if (wanted := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        return int(wanted)
    # The runtime's own count ignores a container's or a scheduler's share of the cores.
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(filter(None, (allowed, psutil.cpu_count(logical=False))), default=1)
