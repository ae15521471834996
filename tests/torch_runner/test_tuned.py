"""The tuned runner against plain transformers. Where there is a GPU, it is tested too."""

import logging
from contextlib import contextmanager, nullcontext
from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from tiny_models import CONTEXT, VOCABULARY, plain_logits, random_ids, tiny_model
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from untuned.engines.local.torch import attention, hardware
from untuned.engines.local.torch.llama import Llama, is_llama_like
from untuned.engines.local.torch.pages import PAGE
from untuned.engines.local.torch.tuned import TunedRunner, bucket
from untuned.errors import EngineError, ModelError

CPU = torch.device("cpu")
DEVICES = list(dict.fromkeys([CPU, hardware.find_devices(None)[0]]))
PAGE_BYTES = PAGE * 2 * (2 * 2) * 8 * 4
SCALED = {"factor": 8.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "llama": ("llama", {"num_key_value_heads": 4, "tie_word_embeddings": True}),
    "llama-3": ("llama", {"rope_parameters": LLAMA3}),
    "yarn": ("llama", {"rope_parameters": SCALED | {"rope_type": "yarn"}}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}),
    "mistral": ("mistral", {"sliding_window": 20}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 16}),
}


def runner_for(model, device=CPU, dtype=torch.float32, concurrency=None, context=CONTEXT):
    assert is_llama_like(model.config)
    llama = Llama(deepcopy(model), [device] * model.config.num_hidden_layers, dtype)
    return TunedRunner(llama, "weights", concurrency, context)


def assert_same(found, wanted):
    assert found.dtype == np.float32
    assert_allclose(found, wanted, atol=5e-4)


def run_batch(runner, model):
    """Chunks, shared pages, a padded batch, and rows that cross into new pages and shapes."""
    prompt = random_ids(PAGE - 3)
    texts = [prompt[: len(prompt) - 20 * (row // 2)] + random_ids(6, row) for row in range(9)]
    wanted = [plain_logits(model, text) for text in texts]
    assert runner.prefill(0, prompt[:100], 0, 0).shape == (0, VOCABULARY)
    pairs = [(runner.prefill(0, prompt[100:], 100, 7), wanted[0][len(prompt) - 7 : len(prompt)])]
    for row in range(1, 9):
        runner.copy(0, row, 0, len(texts[row]) - 6)
    for left in range(6, 0, -1):
        found = runner.decode([text[-left] for text in texts], [len(text) - left for text in texts])
        pairs.append((found, np.stack([logits[-left] for logits in wanted])))
    return [np.concatenate(side) for side in zip(*pairs, strict=True)]


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(name, device):
    kind, changes = MODELS[name]
    model = tiny_model(kind, **deepcopy(changes))
    assert_same(*run_batch(runner_for(model, device), model))


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize(("dtype", "limit"), [(torch.bfloat16, 0.05), (torch.float16, 0.01)])
def test_half_precision_stays_close(device, dtype, limit):
    model = tiny_model("qwen3", head_dim=32)
    found, wanted = run_batch(runner_for(model, device, dtype), model)
    assert 0 < np.linalg.norm(found - wanted) / np.linalg.norm(wanted) < limit


@settings(max_examples=15)
@given(st.randoms(use_true_random=True))
def test_rows_never_disturb_each_other(draw):
    model = tiny_model()
    runner = runner_for(model, concurrency=8)
    texts = [[] for _ in range(runner.rows)]

    def place(text):
        return min(len(text), draw.choice([0, 1, PAGE - 1, PAGE, PAGE + 1, CONTEXT, CONTEXT]))

    for _ in range(20):
        row, other = draw.sample(range(runner.rows), 2)
        action = draw.choice(["prefill", "copy", "copy", "decode"])
        if action == "prefill":
            start = min(place(texts[row]), 300)
            texts[row][start:] = ids = random_ids(draw.choice([0, 1, 40, PAGE]), draw.random())
            runner.prefill(row, ids, start, 0)
        elif action == "copy":
            texts[row] = texts[other][: place(texts[other])]
            runner.copy(other, row, 0, len(texts[row]))
        else:
            ids = random_ids(row + 1, draw.random())
            runner.decode(ids, [len(text) for text in texts[: row + 1]])
            for text, token in zip(texts, ids, strict=False):
                text.append(token)
    found = runner.decode([5] * runner.rows, [len(text) for text in texts])
    assert_same(found, np.stack([plain_logits(model, [*text, 5])[-1] for text in texts]))


def cache_bytes(runner):
    return sum(pool.nbytes for pool in runner._pages.pools)


def test_the_cache_grows_with_use_and_copies_cost_nothing():
    runner = runner_for(tiny_model(max_position_embeddings=2**17), context=2**17)
    assert runner.rows == 20 and cache_bytes(runner) == PAGE_BYTES
    runner.prefill(0, random_ids(2 * PAGE), 0, 0)
    used = cache_bytes(runner)
    for row in range(1, runner.rows):
        runner.copy(0, row, 0, 2 * PAGE)
    assert cache_bytes(runner) == used <= 8 * PAGE_BYTES


def test_room_is_kept_however_the_rows_divide_it(monkeypatch):
    monkeypatch.setattr(hardware, "cache_bytes", lambda device: 12 * PAGE_BYTES)
    runner = runner_for(tiny_model(), context=2**17)
    assert (runner.rows, runner.room) == (3, 8 * PAGE)
    for lengths in ([1, 1, runner.room - 2], [runner.room - 514, 257, 257]):
        runner.reserve(0, 0)
        for row, length in enumerate(lengths):
            runner.prefill(row, random_ids(length), 0, 0)
    with pytest.raises(EngineError, match="cache is full"):
        runner.prefill(1, random_ids(4 * PAGE), 257, 0)
    assert cache_bytes(runner) == 12 * PAGE_BYTES


def test_no_memory_for_a_cache_is_explained(monkeypatch):
    monkeypatch.setattr(hardware, "cache_bytes", lambda device: PAGE_BYTES)
    with pytest.raises(ModelError, match="no memory for a KV cache"):
        runner_for(tiny_model())


def test_running_out_of_memory_is_explained_and_survived(monkeypatch):
    model = tiny_model()
    runner = runner_for(model)
    with monkeypatch.context() as patch, pytest.raises(EngineError, match="out of memory"):
        patch.setattr(runner.model, "logits", lambda hidden: torch.empty(2**60, dtype=torch.int8))
        runner.prefill(0, random_ids(5), 0, 1)
    assert_same(*run_batch(runner, model))


def test_a_token_past_the_vocabulary_is_refused():
    with pytest.raises(ModelError, match="--tokenizer"):
        runner_for(tiny_model()).prefill(0, [VOCABULARY], 0, 1)


def test_buckets_are_few_and_close():
    assert all(size <= bucket(size) <= 1.25 * size for size in range(1, 600))
    assert len({bucket(size) for size in range(1, 513)}) == 32


class Recording(TorchDispatchMode):
    """Like a CUDA graph, replays the same operations on the same memory, running no Python."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if not all(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)):
            raise RuntimeError(f"{operation} waits for the host")
        self.operations.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        for operation, args, kwargs, recorded in self.operations:
            results = tree_leaves(operation(*args, **kwargs))
            for old, new in zip(tree_leaves(recorded), results, strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)

    def pool(self):
        return None


@pytest.fixture
def recordings(monkeypatch):
    """Puts `Recording` in the place of CUDA's graphs, and lists those captured."""
    captured = []

    @contextmanager
    def capture(graph, pool, stream, mode):
        with graph:
            yield
        captured.append(graph)

    monkeypatch.setattr(hardware, "has_graphs", lambda devices: True)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Recording)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    for name in ("Stream", "stream", "device", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, nullcontext)
    return captured


def paged_kernel(
    queries, keys, values, bounds, _, tokens, longest, dropout, causal, return_debug_mask, **named
):
    """FlashAttention's rules for a paged cache, written out for the CPU."""
    table, lengths = named["block_table"], named["seqused_k"]
    left, right = named["window_size_left"], 0 if causal else named["window_size_right"]
    assert bounds.dtype == table.dtype == lengths.dtype == torch.int32 and lengths.is_contiguous()
    assert {tensor.stride(-1) for tensor in (queries, keys, values, table)} == {1}
    assert keys.shape[1] % 256 == 0 and lengths.max() <= longest and bounds.diff().max() <= tokens
    mixed = []
    for own, pages, length in zip(
        queries.split(bounds.diff().tolist()), table, lengths.tolist(), strict=True
    ):
        ages = torch.arange(length - len(own), length)[:, None] - torch.arange(length)
        seen = (ages <= (length if left < 0 else left)) & (
            -ages <= (length if right < 0 else right)
        )
        parts = [own, *(pool[pages].flatten(0, 1)[:length] for pool in (keys, values))]
        attended = torch.nn.functional.scaled_dot_product_attention(
            *(part.transpose(0, 1) for part in parts), seen, scale=named["scale"], enable_gqa=True
        )
        mixed.append(attended.transpose(0, 1))
    return torch.cat(mixed), *(torch.empty(0) for _ in range(4))


@contextmanager
def flash_on_cpu(monkeypatch, kernel):
    monkeypatch.setattr(attention, "_has_flash", lambda page: True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", kernel, "CPU")
        yield


@pytest.mark.parametrize("uses_flash", [False, True])
@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_captured_steps_replay_correctly(name, uses_flash, recordings, monkeypatch):
    model = tiny_model(name, **MODELS[name][1])
    with flash_on_cpu(monkeypatch, paged_kernel) if uses_flash else nullcontext():
        runner = runner_for(model)
        assert (runner.model.attention[CPU] is attention.flash) == uses_flash
        assert_same(*run_batch(runner, model))
    # Six steps took two shapes: before and after the longest row reached a second page.
    assert runner.graphs.enabled and len(recordings) == 2


def test_graphs_are_captured_again_when_the_cache_moves(recordings):
    model, text = tiny_model(), random_ids(3)
    runner = runner_for(model)
    runner.decode(text[:1], [0])
    for row in range(1, 9):
        runner.prefill(row, text, 0, 0)
    runner.decode(text[1:2], [1])
    assert_same(runner.prefill(0, text[2:], 2, 1), plain_logits(model, text)[2:])
    assert len(recordings) == 2


def test_a_step_that_cannot_be_captured_runs_without_graphs(recordings, monkeypatch, caplog):
    model = tiny_model()
    runner = runner_for(model)
    logits = runner.model.logits
    monkeypatch.setattr(runner.model, "logits", lambda x: logits(x) + 0 * x.sum().item())
    monkeypatch.setattr(logging.getLogger("untuned"), "propagate", True)
    assert_same(*run_batch(runner, model))
    assert not recordings and "CUDA graphs do not work here" in caplog.text


def test_a_flash_kernel_that_disagrees_is_not_used(monkeypatch, caplog):
    def ignores_windows(*args, **named):
        return paged_kernel(*args, **named | {"window_size_left": -1})

    monkeypatch.setattr(logging.getLogger("untuned"), "propagate", True)
    with flash_on_cpu(monkeypatch, ignores_windows):
        assert runner_for(tiny_model()).model.attention[CPU] is attention.portable
    assert "FlashAttention does not work here" in caplog.text


def test_layers_on_two_devices_never_mix_them():
    # Fake tensors have no data, but refuse an operation across devices as GPUs do.
    model, devices = tiny_model(tie_word_embeddings=True), [CPU, torch.device("meta")]
    with FakeTensorMode(allow_non_fake_inputs=True), torch.inference_mode():
        llama = Llama(model, devices, torch.float32)
        pools = llama.new_pools()
        logits = llama.logits(llama.hidden(torch.zeros(3, 2 * 5 + 1, dtype=torch.long), 5, pools))
    assert [pool.device for pool in pools] == devices
    assert (logits.shape, logits.device) == ((15, VOCABULARY), devices[1])
