"""The programs that speed.py times. Each writes a fixed number of tokens, whatever they say."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import httpx2
import psutil

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from servers import VLLM_ENV, free_port, running  # noqa: E402

from untuned import Assistant  # noqa: E402
from untuned.hub import DESCRIPTION_FILES, SAFETENSORS_FILES, Checkpoint, locate  # noqa: E402

CORES = len(psutil.Process().cpu_affinity())


@dataclass(frozen=True)
class Question:
    text: str
    method: str
    ids: tuple[int, ...]
    """The prompt that untuned builds for it. Peers get this for nothing."""


@dataclass(frozen=True)
class Timing:
    first_token: float
    total: float


def stream(url, body):
    started, first, written = time.perf_counter(), None, 0
    body = body | {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0.7}
    with httpx2.stream("POST", url, json=body, timeout=900, trust_env=False, verify=False) as reply:
        reply.raise_for_status()
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line[6:])
                for choice in event["choices"]:
                    if choice.get("text") or choice.get("delta", {}).get("content"):
                        first = first or time.perf_counter() - started
                written = (event.get("usage") or {}).get("completion_tokens", written)
    if written < body["max_tokens"]:
        raise RuntimeError(f"{url} wrote {written} tokens, not {body['max_tokens']}.")
    total = time.perf_counter() - started
    return Timing(first or total, total)


def peer_asker(url, **neutral):
    def ask(question, tokens, n):
        body = {"prompt": question.ids, "max_tokens": tokens, "n": n, "ignore_eos": True}
        return stream(f"{url}/v1/completions", body | {"top_p": 1, "min_p": 0} | neutral)

    return ask


@contextmanager
def untuned(args, folder):
    port = free_port()
    command = [sys.executable, __file__, "serve", "--port", port, "--engine", "onnx"]
    command += ["--model", args.model, "--pool", args.pool, "--precision", args.precision]
    with running(command, port, folder) as url:

        def ask(question, tokens, n):
            body = {"messages": [{"role": "user", "content": question.text}], "n": n}
            body |= {"method": question.method, "max_tokens": tokens}
            return stream(f"{url}/v1/chat/completions", body)

        yield ask


@contextmanager
def llama_cpp(args, folder, flash, slots):
    file = ROOT / ".tools/models" / f"{Path(args.model).name}.gguf"
    if not file.exists():
        subprocess.run(
            [sys.executable, ROOT / "scripts/make_gguf.py", args.model, file], check=True
        )
    port = free_port()
    command = [args.llama_server, "--model", file, "--host", "127.0.0.1", "--port", port]
    command += ["--threads", CORES, "--flash-attn", flash, "--parallel", slots, "--offline"]
    command += ["--ctx-size", 3840 if slots == 1 else 2560 * slots]
    with running(command, port, folder) as url:
        # Its default top-k spares it a pass over the vocabulary, so it keeps that advantage.
        yield peer_asker(url, top_k=40)


@contextmanager
def vllm(args, folder):
    port = free_port()
    command = [ROOT / ".tools/vllm/bin/python", "-m", "vllm.entrypoints.openai.api_server"]
    command += ["--model", locate(args.model, DESCRIPTION_FILES + SAFETENSORS_FILES)]
    command += ["--host", "127.0.0.1", "--port", port, "--max-model-len", 4096]
    command += ["--dtype", args.peer_dtype, *args.vllm_flags.split()]
    env = VLLM_ENV | {"VLLM_CPU_KVCACHE_SPACE": "4", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0"}
    with running(command, port, folder, env=env) as url:
        yield peer_asker(url)


@contextmanager
def transformers_loop(args, folder):
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    from untuned.prompt.packing import shared_length

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.peer_dtype))
    cache, cached = DynamicCache(), ()

    @torch.inference_mode()
    def ask(question, tokens, n):
        nonlocal cached
        started, ids = time.perf_counter(), torch.tensor([question.ids])
        if surplus := cache.get_seq_length() - shared_length(cached, question.ids[:-2]):
            cache.crop(-surplus)
        model.base_model(ids[:, cache.get_seq_length() : -1], cache=cache)
        first, cached = time.perf_counter() - started, question.ids
        cache.batch_repeat_interleave(n)
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        sampling = {"do_sample": True, "temperature": 0.7, "top_k": 0, "pad_token_id": 0}
        ids = ids.repeat(n, 1)
        model.generate(ids, attention_mask=torch.ones_like(ids), cache=cache, **lengths, **sampling)
        cache.batch_select_indices(torch.tensor([0]))
        return Timing(first, time.perf_counter() - started)

    yield ask


def peak_megabytes():
    """Of the running server with its workers, or else of this process. Linux only."""
    processes = psutil.Process().children(recursive=True) or [psutil.Process()]
    lines = [Path(f"/proc/{one.pid}/status").read_text().splitlines() for one in processes]
    return sum(int(line.split()[1]) for own in lines for line in own if "VmHWM" in line) // 1024


def serve_without_stopping():
    """`untuned serve`, with the same effect as the peers' `ignore_eos`."""
    from untuned.cli.main import main
    from untuned.tokenizer import Tokenizer

    build = Assistant._prompt
    Assistant._prompt = lambda *arguments: replace(build(*arguments), stops=())
    Checkpoint.end_ids = lambda self: frozenset()
    Tokenizer.special_ids = lambda self, name: ()
    main()


if __name__ == "__main__":
    serve_without_stopping()
