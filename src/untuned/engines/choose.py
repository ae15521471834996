"""Picks and starts the engine that the settings call for."""

import platform
import shutil
import sys
from importlib.util import find_spec

from untuned.engines.base import Engine
from untuned.engines.local.runner import Runner
from untuned.errors import InputError, UnsupportedModel, require
from untuned.hub import Checkpoint
from untuned.settings import Settings
from untuned.tokenizer import Tokenizer


def start_engine(settings: Settings, tokenizer: Tokenizer) -> Engine:
    if settings.is_remote:
        from untuned.engines.remote import connect

        return connect(settings, tokenizer)
    if settings.url:
        raise InputError(f"The {settings.engine} engine runs here, so leave out --url.")

    from untuned.engines.local.engine import LocalEngine

    checkpoint = Checkpoint.open(settings.model, settings.revision)
    context = checkpoint.context(settings.context)
    end_ids = checkpoint.end_ids().union(tokenizer.special_ids("eos_token"))
    runner = _load_runner(settings, checkpoint, tokenizer, context)
    return LocalEngine(runner, tokenizer, end_ids, context, settings.concurrency)


def _load_runner(
    settings: Settings, checkpoint: Checkpoint, tokenizer: Tokenizer, context: int
) -> Runner:
    purpose = "The torch engine"
    if (settings.engine or _preferred(settings)) == "onnx":
        from untuned.engines.local.onnx.runner import OnnxRunner

        try:
            return OnnxRunner(checkpoint, settings, tokenizer)
        except UnsupportedModel as error:
            if settings.engine or settings.precision:
                raise UnsupportedModel(f"{error} Use --engine torch.") from error
            purpose = f"{error} The torch engine can, and it"
    require("transformers", "torch", purpose)
    require("torch", "torch", purpose)
    from untuned.engines.local.torch.load import load_runner

    return load_runner(checkpoint, settings, context)


def _preferred(settings: Settings) -> str:
    if settings.precision:
        return "onnx" if settings.precision.startswith("int") else "torch"
    if settings.device:
        return "onnx" if settings.device == "cpu" else "torch"
    return "torch" if _has_gpu() else "onnx"


def _has_gpu() -> bool:
    # Importing torch takes seconds, so first look for a sign of a GPU.
    apple = sys.platform == "darwin" and platform.machine() == "arm64"
    if not (apple or shutil.which("nvidia-smi") or shutil.which("rocm-smi")):
        return False
    if not (find_spec("torch") and find_spec("transformers")):
        return False
    import torch

    return bool(torch.cuda.is_available() or torch.backends.mps.is_available())
