"""The ONNX runner against transformers in fp32."""

import json
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers
from support import ROOT, SMALL_MODEL

from untuned.engines.local.onnx.runner import OnnxRunner
from untuned.engines.local.sampler import log_softmax
from untuned.errors import ModelError, UnsupportedModel
from untuned.hub import Checkpoint
from untuned.settings import Settings
from untuned.tokenizer import Tokenizer

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
ARCHITECTURES = {
    "llama-2": ("llama", {"num_key_value_heads": 4}),
    "llama-3": ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
    "linear-rope": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "intermediate_size": 88}),
    "mistral": ("mistral", {"sliding_window": 5}),
    "qwen2": ("qwen2", {}),
    "qwen2-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 32}),
}


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(Checkpoint.open(SMALL_MODEL))


def tiny_model(kind, **changes):
    sizes = {
        "vocab_size": 300,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 128,
        # Large enough that attention, and so every position detail, shows in the logits.
        "initializer_range": 0.15,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def load(folder, tokenizer, **options):
    return OnnxRunner(Checkpoint.open(str(folder)), Settings(**options), tokenizer)


def our_logits(runner, ids, decoded):
    """Prefills in two chunks, then decodes the last tokens one by one."""
    runner.reserve(1, len(ids))
    middle, end = len(ids) // 2, len(ids) - decoded
    parts = [
        runner.prefill(0, ids[:middle], 0, middle),
        runner.prefill(0, ids[middle:end], middle, end - middle),
    ]
    parts += [runner.decode([ids[i]], [i]) for i in range(end, len(ids))]
    return np.concatenate(parts)


def mean_kl(model, ids, logits):
    with torch.no_grad():
        exact = log_softmax(model(torch.tensor([ids])).logits[0].numpy())
    return float((np.exp(exact) * (exact - log_softmax(logits))).sum(axis=-1).mean())


def test_real_model_stays_close_to_fp32(tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32)
    runner = load(SMALL_MODEL, tokenizer)
    starter = ROOT / "src/untuned/pool/starter"
    for name in ("facts", "writing", "code"):
        demos = map(json.loads, (starter / f"{name}.jsonl").read_text().splitlines())
        text = "\n\n".join(f"{demo['question']}\n{demo['answer']}" for demo in demos)
        ids = tokenizer.encode(text)[:300]
        assert mean_kl(model, ids, our_logits(runner, ids, decoded=20)) <= 0.005


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture_matches_transformers(name, tmp_path, tokenizer):
    kind, changes = ARCHITECTURES[name]
    model = tiny_model(kind, **changes)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    ids = np.random.default_rng(0).integers(300, size=100).tolist()
    assert mean_kl(model, ids, our_logits(load(tmp_path, tokenizer), ids, decoded=10)) < 0.005


@pytest.mark.parametrize("name", ["llama-2", "qwen3", "mistral"])
def test_rows_that_share_a_prefix_match_transformers(name, tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr("untuned.engines.local.onnx.runner._WORTH_SHARING", 1)
    kind, changes = ARCHITECTURES[name]
    model = tiny_model(kind, **changes)
    model.save_pretrained(tmp_path)
    runner, draw = load(tmp_path, tokenizer), np.random.default_rng(0)
    prefix = tuple(range(30))
    rows = [[*prefix, *draw.integers(300, size=own).tolist()] for own in (12, 40, 23)]
    runner.reserve(3, 70)
    logits = [[runner.prefill(i, ids[:-10], 0, len(ids) - 10)] for i, ids in enumerate(rows)]
    runner.share(prefix)
    for step in range(-10, 0):
        found = runner.decode([ids[step] for ids in rows], [len(ids) + step for ids in rows])
        for parts, scores in zip(logits, found, strict=True):
            parts.append(scores[None])
    for ids, parts in zip(rows, logits, strict=True):
        assert mean_kl(model, ids, np.concatenate(parts)) < 0.005


def test_config_of_transformers_4_gives_the_same_rope(tmp_path, tokenizer):
    model = tiny_model("llama", rope_parameters=LLAMA3_ROPE)
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    (tmp_path / "config.json").write_text(json.dumps(config))
    ids = list(range(100))
    assert mean_kl(model, ids, our_logits(load(tmp_path, tokenizer), ids, decoded=2)) < 0.005


def test_four_bits_are_coarser_but_still_the_same_model(tmp_path, tokenizer):
    model = tiny_model("llama")
    model.save_pretrained(tmp_path)
    ids = list(range(60))
    runner = load(tmp_path, tokenizer, precision="int4")
    assert 0.005 < mean_kl(model, ids, our_logits(runner, ids, decoded=5)) < 0.15


def test_overwritten_checkpoint_is_converted_again(tmp_path, tokenizer):
    model, ids = tiny_model("llama"), list(range(40))
    model.save_pretrained(tmp_path)
    before = load(tmp_path, tokenizer)
    our_logits(before, ids, decoded=0)
    before.save(0, ids)

    model.model.layers[0].self_attn.v_proj.weight.data *= -1
    model.save_pretrained(tmp_path)
    after = load(tmp_path, tokenizer)
    after.reserve(1, 40)
    assert before.restore(0, ids)
    assert not after.restore(0, ids)
    assert mean_kl(model, ids, our_logits(after, ids, decoded=2)) < 0.005


def test_prefill_does_not_depend_on_chunks_or_capacity(tokenizer):
    runner = load(SMALL_MODEL, tokenizer)
    ids = tokenizer.encode((ROOT / "LICENSE").read_text() * 3)[:700]
    results = []
    for capacity, cuts in ((700, [0, 700]), (4000, [0, 3, 130, 517, 698, 700])):
        runner.reserve(1, capacity)
        for start, end in pairwise(cuts):
            logits = runner.prefill(0, ids[start:end], start, 1)
        results.append(logits)
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "gpt2"}, "architecture gpt2"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "yarn RoPE"),
        ({"hidden_act": "gelu"}, "activation gelu"),
        ({"quantization_config": {"bits": 4}}, "quantized weights"),
    ],
)
def test_what_the_graph_would_get_wrong_is_refused(changes, cause, tmp_path, tokenizer):
    config = Checkpoint.open(SMALL_MODEL).config | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UnsupportedModel, match=cause):
        load(tmp_path, tokenizer)


def test_half_written_and_missing_weights_are_named(tmp_path, tokenizer):
    tiny_model("llama").save_pretrained(tmp_path, max_shard_size="100KB")
    shard = min(tmp_path.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(ModelError, match=f"{shard.name} is damaged"):
        load(tmp_path, tokenizer)
    shard.unlink()
    with pytest.raises(ModelError, match=f"lacks {shard.name}"):
        load(tmp_path, tokenizer)
