"""Which devices run a model, at what precision, and how much memory they have."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

import psutil
import torch

from untuned.errors import InputError, ModelError

USE_LESS = (
    "Free some memory, or use more GPUs (--device auto), 16-bit weights (--precision bfloat16) "
    "or a smaller model."
)
_GIB = 2**30


def find_devices(wanted: str | None) -> list[torch.device]:
    """The devices that `--device` allows. With none named, or `auto`, that is every GPU."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    gpus = gpus if torch.cuda.is_available() else ["mps"] * torch.backends.mps.is_available()
    name = (wanted or "auto").lower()
    if name == "auto":
        return [torch.device(found) for found in gpus or ["cpu"]]
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", name):
        raise InputError(f"Unknown device '{wanted}'. Use cpu, cuda, cuda:N, mps or auto.")
    if (name := "cuda:0" if name == "cuda" else name) not in (*gpus, "cpu"):
        lacks_cuda = name != "mps" and not torch.backends.cuda.is_built()
        hint = ", or install a CUDA build of torch" if lacks_cuda else ""
        raise InputError(
            f"torch {torch.__version__} finds no device '{wanted}' here. "
            f"Use {', '.join([*gpus, 'cpu'])} or auto{hint}."
        )
    return [torch.device(name)]


def choose_dtype(precision: str | None, device: torch.device, stored: object) -> torch.dtype:
    """What was asked for; else float32 on a CPU, and the checkpoint's kind of 16 bits on a GPU."""
    if precision in ("int8", "int4"):
        raise InputError(
            f"The torch engine has no {precision} weights. Use --precision float32, bfloat16 or "
            "float16, or --engine onnx."
        )
    if precision or device.type == "cpu":
        return getattr(torch, precision or "float32")
    lacks_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    return torch.float16 if lacks_bfloat16 or stored == torch.float16 else torch.bfloat16


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def devices_to_use(found: list[torch.device], size: int, spread: bool) -> list[torch.device]:
    """The emptiest device if weights of `size` bytes leave it room to work, else all of them."""
    free = {device: free_bytes(device) for device in found}
    emptiest = max(found, key=free.__getitem__)
    if not spread and size < 0.8 * free[emptiest]:
        return [emptiest]
    if size >= sum(free.values()):
        raise ModelError(
            f"The weights take {size / _GIB:.1f} GiB, but {sum(free.values()) / _GIB:.1f} GiB "
            f"are free on {', '.join(map(str, found))}. {USE_LESS}"
        )
    return found


def map_layers(devices: Sequence[torch.device], layers: int) -> list[torch.device]:
    """A device for each layer, in proportion to free memory, since its KV goes there too."""
    ends = list(accumulate(map(free_bytes, devices)))
    return [devices[bisect_left(ends, (i + 0.5) / layers * ends[-1])] for i in range(layers)]


def has_graphs(devices: Sequence[torch.device]) -> bool:
    return len(devices) == 1 and devices[0].type == "cuda"


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return int(torch.cuda.mem_get_info(device)[0])
    if device.type == "mps":
        torch.mps.empty_cache()
        return int(torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory())
    return int(psutil.virtual_memory().available)


def cache_bytes(device: torch.device) -> int:
    """What the KV cache may grow to. The rest is for activations and, off a card, for others."""
    free = free_bytes(device)
    return max(free // 2, int(0.9 * free) - 2 * _GIB) if device.type == "cuda" else free // 2


def is_out_of_memory(error: BaseException) -> bool:
    # Only CUDA's allocator has an exception type for it.
    said = re.search(r"out of memory|can(no|')t allocate memory|ALLOC_FAILED", str(error), re.I)
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(said)
