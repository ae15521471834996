"""Checkpoint folders as training runs leave them, and the choice of hardware."""

import argparse
import json
import logging

import pytest
import torch
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file
from tiny_models import CONTEXT, plain_logits, random_ids, tiny_model

from untuned.engines.local.torch import hardware
from untuned.engines.local.torch.load import load_runner
from untuned.engines.local.torch.plain import PlainRunner
from untuned.engines.local.torch.tuned import TunedRunner
from untuned.errors import InputError, ModelError
from untuned.hub import Checkpoint
from untuned.settings import Settings

GIB = 2**30
GPUS = [torch.device("cuda", index) for index in range(2)]


def load(folder, device="cpu", **options):
    return load_runner(Checkpoint.open(str(folder)), Settings(device=device, **options), CONTEXT)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_runs_as(runner, model):
    text = random_ids(9)
    runner.prefill(0, text[:8], 0, 0)
    assert_allclose(runner.decode(text[8:], [8]), plain_logits(model, text)[8:], atol=5e-4)


@pytest.fixture
def folder(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(("kind", "expected"), [("llama", TunedRunner), ("gpt_neox", PlainRunner)])
def test_a_sharded_folder_from_a_training_run(tmp_path, kind, expected, capfd):
    model = tiny_model(kind, use_cache=False)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    edit_config(tmp_path, attn_implementation="flash_attention_2", dtype="bfloat16")
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": -1}')
    capfd.readouterr()
    before = load(tmp_path).weights
    for name in ("optimizer.pt", "optimizer.safetensors", "training_args.bin", "rng_state.pth"):
        (tmp_path / name).write_text("not weights")
    runner = load(tmp_path)
    assert (type(runner), runner.precision, runner.weights) == (expected, "float32", before)
    assert capfd.readouterr() == ("", "")
    assert_runs_as(runner, model)


@pytest.mark.parametrize("prefix", ["", "module._orig_mod."])
def test_pytorch_model_bin(folder, prefix):
    before = load(folder).weights
    (folder / "model.safetensors").unlink()
    model = tiny_model()
    model.lm_head.weight *= 2
    weights = {prefix + name: weight for name, weight in model.state_dict().items()}
    torch.save(weights, folder / "pytorch_model.bin")
    runner = load(folder)
    assert runner.weights != before
    assert_runs_as(runner, model)


def test_pickled_objects_are_refused(folder):
    (folder / "model.safetensors").unlink()
    weights = tiny_model().state_dict() | {"args": argparse.Namespace()}
    torch.save(weights, folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="unsafe to load"):
        load(folder)


def test_a_checkpoints_own_code_is_never_run(folder):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit_config(folder, auto_map={"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B"})
    assert_runs_as(load(folder), tiny_model())
    edit_config(folder, model_type="own")
    with pytest.raises(ModelError, match="never run"):
        load(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.1.mlp.up_proj.weight"])
def test_missing_weights_are_an_error(folder, name):
    weights = load_file(folder / "model.safetensors")
    kept = {other: weight.clone() for other, weight in weights.items() if other != name}
    save_file(kept, folder / "model.safetensors")
    with pytest.raises(ModelError, match=f"lacks weights.*{name}"):
        load(folder)


def test_unused_weights_are_a_warning(folder, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("untuned"), "propagate", True)
    edit_config(folder, num_hidden_layers=1)
    load(folder)
    assert "no use for some weights" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 150}, r"shape \[160, 32\], but config.json calls for \[150, 32\]"),
        ({"model_type": "bert"}, "does not continue text"),
        ({"model_type": "vit"}, "does not continue text"),
        ({"hidden_size": "wide"}, "cannot load"),
        ({"vocab_size": 2**36}, "The weights take 16384.0 GiB"),
    ],
)
def test_a_config_that_cannot_work_is_explained(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(ModelError, match=message):
        load(folder)


def test_cut_or_absent_files_are_explained(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ModelError, match="files are complete"):
        load(folder)
    path.unlink()
    with pytest.raises(ModelError, match=r"has no model\.safetensors"):
        load(folder)


def test_running_out_of_memory_while_loading_is_explained(folder, monkeypatch):
    def full(devices, layers):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(hardware, "map_layers", full)
    with pytest.raises(ModelError, match=r"Memory ran out.*--device auto"):
        load(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "Unknown device 'gpu'"),
        ({"device": "cuda:99"}, "finds no device 'cuda:99'"),
        ({"precision": "int8"}, "no int8 weights"),
    ],
)
def test_bad_hardware_options_are_explained(folder, options, message):
    with pytest.raises(InputError, match=message):
        load(folder, **options)


def test_precision_and_concurrency_are_obeyed(folder):
    runner = load(folder, precision="bfloat16", concurrency=2)
    assert (runner.precision, runner.model.head.dtype) == ("bfloat16", torch.bfloat16)
    assert runner.rows == 6


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(
        torch.cuda, "get_device_capability", lambda gpu: [(9, 0), (7, 5)][gpu.index]
    )
    monkeypatch.setattr(hardware, "free_bytes", lambda gpu: [20 * GIB, 60 * GIB][gpu.index])


def test_one_gpu_is_used_unless_more_are_needed_or_asked_for(two_gpus):
    assert hardware.find_devices(None) == hardware.find_devices("auto") == GPUS
    assert hardware.find_devices("cuda") == GPUS[:1] and hardware.find_devices("CUDA:1") == GPUS[1:]
    assert hardware.devices_to_use(GPUS, 26 * GIB, spread=False) == GPUS[1:]
    assert hardware.devices_to_use(GPUS, 26 * GIB, spread=True) == GPUS
    assert hardware.devices_to_use(GPUS, 65 * GIB, spread=False) == GPUS
    with pytest.raises(ModelError, match=r"130.0 GiB, but 80.0 GiB are free on cuda:0, cuda:1"):
        hardware.devices_to_use(GPUS, 130 * GIB, spread=False)
    assert hardware.map_layers(GPUS, 8) == GPUS[:1] * 2 + GPUS[1:] * 6


def test_a_gpu_takes_16_bits_that_it_can_compute_in(two_gpus):
    assert hardware.choose_dtype(None, GPUS[0], torch.float32) == torch.bfloat16
    assert hardware.choose_dtype(None, GPUS[0], torch.float16) == torch.float16
    assert hardware.choose_dtype(None, GPUS[1], torch.bfloat16) == torch.float16
