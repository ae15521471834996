"""Times the torch engine on random weights and checks its logits. Downloads nothing.

python bench/gpu.py           # Llama-2-13B and Llama-3-8B shapes; needs a GPU with 48 GB
python bench/gpu.py --tiny    # the same steps on a toy, on a CPU if there is no GPU
"""

import argparse
import gc
import json
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass

import numpy as np
import tokenizers
import torch
from transformers import AutoModelForCausalLM, GenerationConfig, LlamaConfig

from untuned.engines.local.engine import LocalEngine
from untuned.engines.local.torch import hardware
from untuned.engines.local.torch.llama import Llama
from untuned.engines.local.torch.tuned import TunedRunner
from untuned.engines.stream import Stream
from untuned.errors import UntunedError
from untuned.hub import Checkpoint
from untuned.records import Prompt, Sampling
from untuned.tokenizer import Tokenizer

CONTEXT = 4096
SAMPLES = (1, 5)
CHECKED_STEPS = 8
REPEATS = 3


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    vocabulary: int
    h100_targets: tuple[int | None, ...] = (None, None)
    """Tokens a second for each of SAMPLES."""
    prompt_tokens: int = 3000
    new_tokens: int = 64


SHAPES = {
    "llama-2-13b": Shape(40, 5120, 13824, 40, 40, 32000, (80, 350)),
    "llama-3-8b": Shape(32, 4096, 14336, 32, 8, 128256, (145, 650)),
    "tiny": Shape(2, 128, 256, 4, 2, 1000, prompt_tokens=300, new_tokens=16),
}


def random_model(shape, device):
    config = LlamaConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        intermediate_size=shape.mlp,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        vocab_size=shape.vocabulary,
        max_position_embeddings=CONTEXT,
        # Keeps activations near 1, so that attention is uneven and a mistake in it shows.
        initializer_range=shape.hidden**-0.5,
    )
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.generation_config = GenerationConfig()
    return model.eval().requires_grad_(False)


def numbers_tokenizer(size):
    words = tokenizers.models.WordLevel({str(i): i for i in range(size)}, unk_token="0")
    with tempfile.TemporaryDirectory() as folder:
        tokenizers.Tokenizer(words).save(f"{folder}/tokenizer.json")
        return Tokenizer(Checkpoint.open(folder))


def plain_logits(model, texts):
    """For each text's last prompt token and the steps after it."""
    outputs = (
        model(text[None].to(model.device), use_cache=False, logits_to_keep=CHECKED_STEPS + 1)
        for text in texts
    )
    return np.stack([output.logits[0].float().cpu().numpy() for output in outputs])


def exact_logits(model, texts):
    """In float32, widening one layer at a time, as the whole model would not fit."""

    def widen(part, *_):
        part.float()

    def narrow(part, *_):
        part.bfloat16()

    parts = [model.model.embed_tokens, *model.model.layers, model.model.norm, model.lm_head]
    hooks = [part.register_forward_pre_hook(widen) for part in parts]
    hooks += [part.register_forward_hook(narrow) for part in parts]
    logits = plain_logits(model, texts)
    for hook in hooks:
        hook.remove()
    return logits


def prefill(runner, prompt, samples):
    for start in range(0, len(prompt), runner.chunk):
        logits = runner.prefill(0, prompt[start : start + runner.chunk], start, 1)
    for row in range(1, samples):
        runner.copy(0, row, 0, len(prompt))
    return logits.repeat(samples, axis=0)


def runner_logits(runner, texts):
    start = texts.shape[1] - CHECKED_STEPS
    steps = [prefill(runner, texts[0, :start].tolist(), len(texts))]
    for position in range(start, texts.shape[1]):
        steps.append(runner.decode(texts[:, position].tolist(), [position] * len(texts)))
    return np.stack(steps, axis=1)


def median_of(measure, *arguments):
    """Leaves out a first run, which captures graphs and warms caches."""
    return statistics.median([measure(*arguments) for _ in range(1 + REPEATS)][1:])


def generate_speed(model, prompt, samples, tokens):
    times = []

    def note_time(ids, scores, **_):
        ids.cpu()  # Waits for the GPU.
        times.append(time.perf_counter())
        return torch.zeros(len(ids), dtype=torch.bool, device=ids.device)

    ids = torch.tensor([prompt] * samples, device=model.device)
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 0, "max_new_tokens": tokens}
    model.generate(
        ids, attention_mask=torch.ones_like(ids), stopping_criteria=[note_time], **sampling
    )
    return samples * (len(times) - 1) / (times[-1] - times[0])


def prefill_seconds(runner, prompt):
    started = time.perf_counter()
    prefill(runner, prompt, 1)
    return time.perf_counter() - started


def runner_speed(runner, prompt, samples, tokens):
    prefill(runner, prompt, samples)
    started = time.perf_counter()
    for step in range(tokens):
        runner.decode([step] * samples, [len(prompt) + step] * samples)
    return samples * tokens / (time.perf_counter() - started)


def engine_speed(engine, prompt, samples, tokens):
    stream = Stream(engine, Prompt("", tuple(prompt), tokens), Sampling(0.7, seed=0, n=samples), 0)
    replies = stream.collect()
    seconds = replies[0].seconds
    return sum(reply.tokens - 1 for reply in replies) / (seconds.total - seconds.first_token)


@torch.no_grad()
def measure(shape, device):
    torch.manual_seed(0)
    texts = torch.randint(shape.vocabulary, (max(SAMPLES), shape.prompt_tokens + CHECKED_STEPS))
    texts[1:, : shape.prompt_tokens] = texts[0, : shape.prompt_tokens]
    prompt = texts[0, : shape.prompt_tokens].tolist()
    speeds = {
        samples: {"samples": samples, "h100_target": target}
        for samples, target in zip(SAMPLES, shape.h100_targets, strict=True)
    }

    def time_as(name, speed, subject):
        for samples, row in speeds.items():
            row[name] = median_of(speed, subject, prompt, samples, shape.new_tokens)

    model = random_model(shape, device)
    exact, plain = exact_logits(model, texts), plain_logits(model, texts)
    time_as("generate", generate_speed, model)
    weight_bytes = 2 * model.num_parameters(exclude_embeddings=True)
    runner = TunedRunner(Llama(model, [device] * shape.layers, torch.bfloat16), "", None, CONTEXT)
    del model

    def error(logits):
        """Of the worst position, relative to the size of its logits."""
        wanted = exact[: len(logits)]
        distances = np.linalg.norm(logits - wanted, axis=2) / np.linalg.norm(wanted, axis=2)
        return float(distances.max())

    ours = float(np.max([error(runner_logits(runner, texts[:samples])) for samples in SAMPLES]))
    seconds = median_of(prefill_seconds, runner, prompt)
    time_as("runner", runner_speed, runner)
    engine = LocalEngine(runner, numbers_tokenizer(shape.vocabulary), frozenset(), CONTEXT, None)
    try:
        time_as("engine", engine_speed, engine)
    finally:
        engine.close()
    return {
        "attention": runner.model.attention[device].__name__,
        "graphs": runner.graphs.enabled,
        "prefill_seconds": seconds,
        "weights_gb_per_second": weight_bytes * speeds[1]["runner"] / 1e9,
        "tokens_per_second": list(speeds.values()),
        "logits_error": {"runner": ours, "transformers": error(plain)},
        # Two bfloat16 programs never agree exactly, so each is compared with float32.
        "logits_agree": ours <= 2 * error(plain),
    }


def show(result):
    print(
        "{shape} on {device}: {attention} attention, CUDA graphs {graphs}\n"
        "  prefill {prefill_seconds:.3f} s; weights read at {weights_gb_per_second:.1f} GB/s\n"
        "  logits' error from float32: {logits_error[runner]:.4f}, transformers' "
        "{logits_error[transformers]:.4f}; agree: {logits_agree}".format_map(result)
    )
    print("  tokens/s:  samples  generate    runner    engine  H100 target")
    for row in result["tokens_per_second"]:
        figures = "".join(
            f"{row[name]:10.0f}" for name in ("samples", "generate", "runner", "engine")
        )
        print(f"{'':10}{figures}{row['h100_target'] or '-':>13}", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shape", choices=SHAPES, action="append", help="only this shape")
    parser.add_argument("--tiny", dest="shape", action="append_const", const="tiny")
    parser.add_argument("--device", help="cpu, cuda, cuda:N or mps")
    parser.add_argument("--json", action="store_true", help="print one object for each shape")
    options = parser.parse_args()
    names = options.shape or [name for name in SHAPES if name != "tiny"]
    device = hardware.find_devices(options.device)[0]
    if device.type == "cpu" and names != ["tiny"]:
        sys.exit("These shapes need a GPU, and none is in use. Add --tiny to run on the CPU.")
    label = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    agreed = True
    for name in names:
        result = {"shape": name, "device": label, **measure(SHAPES[name], device)}
        print(json.dumps(result), flush=True) if options.json else show(result)
        agreed &= result["logits_agree"]
        gc.collect()
    sys.exit(0 if agreed else "The logits do not match transformers'.")


if __name__ == "__main__":
    try:
        main()
    except (UntunedError, torch.OutOfMemoryError) as error:
        sys.exit(str(error))
