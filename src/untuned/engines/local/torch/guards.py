"""Turns the two failures that users meet while a model runs into messages."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

from untuned.engines.local.torch.hardware import is_out_of_memory
from untuned.errors import EngineError, ModelError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def running(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run with no gradients, and explain a lack of memory."""

    @wraps(method)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            with torch.inference_mode():
                return method(*args, **kwargs)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # Raised out here, so that no traceback keeps the failed step's tensors alive.
        raise EngineError(
            "The device ran out of memory while generating. Close other programs that use it, "
            "or lower --concurrency or --context."
        )

    return guarded


def check_ids(ids: Sequence[int], vocabulary: int) -> None:
    # On a GPU, an id out of range would disable CUDA for the rest of the process.
    if (largest := max(ids, default=0)) >= vocabulary:
        raise ModelError(
            f"The tokenizer gave token {largest}, but the model has only {vocabulary}. "
            "Name the tokenizer it was trained with in --tokenizer."
        )
