from copy import deepcopy

import pytest
from numpy.testing import assert_allclose
from tiny_models import CONTEXT, VOCABULARY, plain_logits, random_ids, tiny_model

from untuned.engines.local.torch.llama import is_llama_like
from untuned.engines.local.torch.plain import PlainRunner

LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


@pytest.mark.parametrize(
    ("kind", "changes", "rewinds"),
    [
        ("gpt2", {"use_cache": False}, True),
        ("gpt_neox", {}, True),
        ("gemma2", {"sliding_window": 8, "head_dim": 8}, True),
        ("llama", {"hidden_act": "gelu"}, True),
        ("mamba", {}, False),
        ("recurrent_gemma", {"num_hidden_layers": 3, "head_dim": 8}, False),
        ("rwkv", {}, False),
        ("openai-gpt", {}, False),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32}, False),
    ],
)
def test_logits_match_one_pass_with_no_cache(kind, changes, rewinds):
    model, text = tiny_model(kind, **changes), random_ids(36)
    assert not is_llama_like(model.config)
    reference = deepcopy(model)
    runner = PlainRunner(model, "weights", CONTEXT)
    assert (runner.rows, runner.rewinds) == (1, rewinds)

    def check(found, text):
        assert_allclose(found, plain_logits(reference, text)[-len(found) :], atol=5e-4)

    check(runner.prefill(0, text[:30], 0, 3), text[:30])
    for position in range(30, 36):
        check(runner.decode([text[position]], [position]), text[: position + 1])
    start = 12 if rewinds else 0
    text[start:] = random_ids(10, seed=1)
    assert runner.prefill(0, text[start:], start, 0).shape == (0, VOCABULARY)
    check(runner.decode([5], [len(text)]), [*text, 5])


@pytest.mark.parametrize("kind", ["gpt2", "mamba"])
def test_decoding_feeds_only_the_new_token(kind):
    model, fed = tiny_model(kind), []
    model.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].shape[1]))
    runner = PlainRunner(model, "weights", CONTEXT)
    runner.prefill(0, random_ids(20), 0, 1)
    runner.decode([5], [20])
    assert fed == [20, 1]
