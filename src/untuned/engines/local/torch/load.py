"""Loads a checkpoint with transformers, running none of its code, and picks its runner."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from untuned import progress
from untuned.engines.local.runner import Runner
from untuned.engines.local.torch import hardware
from untuned.engines.local.torch.llama import Llama, is_llama_like
from untuned.engines.local.torch.plain import PlainRunner
from untuned.engines.local.torch.tuned import TunedRunner
from untuned.engines.local.weights import fingerprint
from untuned.errors import ModelError, UnsupportedModel, UntunedError
from untuned.hub import SAFETENSORS_FILES, Checkpoint
from untuned.settings import Settings

_TORCH_FILES = ("pytorch_model*.bin", "pytorch_model.bin.index.json")
# What DistributedDataParallel and torch.compile add to the names of the weights they save.
_WRAPPER_NAMES = {r"^(?:module\.|_orig_mod\.)+": ""}


def load_runner(checkpoint: Checkpoint, settings: Settings, context: int) -> Runner:
    found = hardware.find_devices(settings.device)
    with _explained(checkpoint.name), _quiet():
        config = _read_config(checkpoint)
        dtype = hardware.choose_dtype(settings.precision, found[0], config.dtype)
        spread = (settings.device or "").lower() == "auto"
        devices = hardware.devices_to_use(found, _size(config, dtype), spread)
        files = _weight_files(checkpoint)
        with progress.task(f"Loading {checkpoint.name}"):
            weights, folder = fingerprint(files), files[0].parent
            if not is_llama_like(config):
                model = _load(folder, config, dtype=dtype, **_placement(devices))
                return PlainRunner(model, weights, context)
            # Left as stored, the weights are mapped from disk and take no RAM on their way to
            # the GPU. Fusing them after transformers had placed them would fragment its memory.
            as_stored = devices[0].type != "cpu" and dtype != torch.float32
            model = _load(folder, config, dtype="auto" if as_stored else dtype)
            llama = Llama(model, hardware.map_layers(devices, config.num_hidden_layers), dtype)
            del model
            return TunedRunner(llama, weights, settings.concurrency, context)


def _read_config(checkpoint: Checkpoint) -> Any:
    kind = checkpoint.config.get("model_type")
    if kind not in transformers.CONFIG_MAPPING:
        raise UnsupportedModel(
            f"transformers {transformers.__version__} does not know the architecture {kind!r} of "
            f"'{checkpoint.name}', and code that comes with a checkpoint is never run. "
            "Upgrade transformers, or put the model behind a server and give --url."
        )
    config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        or config.is_encoder_decoder
        or (is_masked and not getattr(config, "is_decoder", False))
    ):
        raise UnsupportedModel(
            f"'{checkpoint.name}' is a {kind} model, which does not continue text. "
            "Give a causal language model."
        )
    # A training run's choice of kernels may not be installed, or may name code on the hub.
    config._attn_implementation = config._experts_implementation = None
    return config


def _size(config: Any, dtype: torch.dtype) -> int:
    """The bytes that the weights will take, known before any are downloaded."""
    if getattr(config, "quantization_config", None):
        return 0
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(deepcopy(config), trust_remote_code=False)
    return int(empty.num_parameters() * dtype.itemsize)


def _weight_files(checkpoint: Checkpoint) -> list[Path]:
    for patterns in (SAFETENSORS_FILES, _TORCH_FILES):
        if files := sorted(checkpoint.fetch(patterns).glob(patterns[0])):
            return files
    raise ModelError(
        f"'{checkpoint.name}' has no model.safetensors or pytorch_model.bin, whole or in shards. "
        "Give a folder written by transformers' save_pretrained."
    )


def _placement(devices: list[torch.device]) -> dict[str, Any]:
    if len(devices) == 1:
        return {"device_map": devices[0]}
    free = {device.index: hardware.free_bytes(device) for device in devices}
    return {"device_map": "auto", "max_memory": free}


def _load(folder: Path, config: Any, **options: Any) -> Any:
    model, report = AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        # Sampling is ours, and a run's own settings may not even validate.
        generation_config=GenerationConfig(),
        trust_remote_code=False,
        use_kernels=False,
        weights_only=True,
        key_mapping=_WRAPPER_NAMES,
        ignore_mismatched_sizes=True,  # They are refused below, by name.
        output_loading_info=True,
        **options,
    )
    # transformers would fill these with random numbers.
    if missing := report["missing_keys"]:
        raise ModelError(
            f"{folder} lacks weights that its config.json calls for: {_some(missing)}. "
            "Give a whole checkpoint of a causal language model."
        )
    if mismatched := report["mismatched_keys"]:
        name, stored, wanted = min(mismatched)
        raise ModelError(
            f"In {folder}, {name} has the shape {list(stored)}, but config.json calls for "
            f"{list(wanted)}. Correct config.json."
        )
    if unused := report["unexpected_keys"]:
        logging.getLogger("untuned").warning(
            f"config.json has no use for some weights in {folder}: {_some(unused)}."
        )
    return model


def _some(names: Collection[str]) -> str:
    shown = ", ".join(sorted(names)[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more"


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except UntunedError:
        raise
    except UnpicklingError as error:
        raise ModelError(
            f"The weights of '{name}' are damaged, or hold Python objects as well as tensors, "
            "which are unsafe to load. Save them as safetensors."
        ) from error
    except Exception as error:  # transformers and its file readers raise every type.
        if hardware.is_out_of_memory(error):
            raise ModelError(f"Memory ran out loading '{name}'. {hardware.USE_LESS}") from error
        reason = " ".join(str(error).split())[:300] or type(error).__name__
        raise ModelError(
            f"transformers cannot load '{name}' ({reason}). Check that its files are complete."
        ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back transformers' own progress bars and loading report."""
    logs = transformers.logging
    verbosity = logs.get_verbosity()
    logs.set_verbosity_error()
    hook = logs.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        logs.set_tqdm_hook(hook)
        logs.set_verbosity(verbosity)
