"""The torch runners under the shared loop, from a question to its replies."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import INSTRUCT_MODEL, ROOT, SMALL_MODEL
from tiny_models import tiny_model
from transformers import AutoModelForCausalLM

from untuned import Assistant
from untuned.engines.local.torch import hardware

SHORT = {"engine": "torch", "device": "cpu", "method": "static", "head_tokens": 300}


def greedy_text(model, assistant, reply):
    ids = torch.tensor([reply.prompt.ids])
    padding = list(range(assistant.tokenizer.backend.get_vocab_size(), model.config.vocab_size))
    written = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        max_new_tokens=reply.tokens,
        suppress_tokens=padding or None,
    )
    return assistant.tokenizer.decode(written[0, ids.shape[1] :].tolist()).strip()


def test_a_real_model_writes_what_transformers_writes():
    options = SHORT | {"method": "chat-template", "temperature": 0, "max_tokens": 12}
    with Assistant(INSTRUCT_MODEL, **options) as assistant:
        model = AutoModelForCausalLM.from_pretrained(INSTRUCT_MODEL, dtype=torch.float32)
        first, second = assistant.sample("What is the capital of France?", 2)
        assert first.text == second.text == greedy_text(model, assistant, first)
        assert "Paris" in first.text and first.finish_reason == "stop"


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mamba"])
def test_a_padded_checkpoint_with_its_tokenizer_elsewhere(tmp_path, kind):
    model = tiny_model(kind, vocab_size=49152 + 4096, use_cache=False)
    model.get_output_embeddings().weight[49152:] *= 10
    model.save_pretrained(tmp_path)
    options = SHORT | {"tokenizer": SMALL_MODEL, "temperature": 0, "max_tokens": 4}
    with Assistant(tmp_path, **options) as assistant:
        assistant.ask("Why is the sky blue?")
        first, second = assistant.sample("What is a prime?", 2)
        assert first.text and first.text == second.text == greedy_text(model, assistant, first)
        assert (first.usage.cached_tokens > 100) == (kind != "mamba")
        assert len(assistant.logprobs("What is a prime?", "A number")) == 2


def test_many_requests_in_little_memory_give_the_same_replies(tmp_path, monkeypatch):
    tiny_model(vocab_size=49152).save_pretrained(tmp_path)
    questions = [f"{n} " + "word " * (90 * (n % 7)) for n in range(12)]

    def replies(**options):
        with Assistant(tmp_path, tokenizer=SMALL_MODEL, temperature=0, **SHORT | options) as one:
            streams = [one.stream(q, n=2, max_tokens=3 + n % 5) for n, q in enumerate(questions)]
            with ThreadPoolExecutor(len(streams)) as threads:
                return list(threads.map(lambda s: [reply.text for reply in s.collect()], streams))

    alone = replies(concurrency=1)
    monkeypatch.setattr(hardware, "cache_bytes", lambda device: 14 * 2**16)
    assert replies() == alone


def test_the_benchmark_runs_on_a_toy():
    command = [sys.executable, ROOT / "bench" / "gpu.py", "--tiny", "--json"]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert result["logits_agree"] and 0 < result["logits_error"]["runner"] < 0.05
    assert [row["samples"] for row in result["tokens_per_second"]] == [1, 5]
