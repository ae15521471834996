"""Times untuned beside llama.cpp, vLLM and transformers, and prints the ratios.

    python bench/speed.py --llama-server PATH --pool FILE [--model NAME]

Every program has its prefix cache on and warm. untuned is timed over HTTP from the question, with
retrieval; the peers are handed its finished prompts. Each row takes its fastest peer.
"""

import argparse
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import contenders
import numpy as np
from contenders import Question, Timing

from untuned import Assistant
from untuned.engines.local.onnx.architecture import Architecture
from untuned.hub import SAFETENSORS_FILES, Checkpoint

QUESTIONS = [
    "How do noise-cancelling headphones work?",
    "Plan three days in Lisbon for someone who dislikes museums.",
    "Write a bash script that renames every .jpeg file in a folder to .jpg.",
    "My sourdough starter smells like nail polish. Is it ruined?",
    "Explain the difference between a virus and a bacterium to a child.",
    "What should I ask a landlord before signing a lease?",
    "Write a short story about a robot who repairs clocks.",
    "Why did the Bronze Age civilizations collapse?",
    "How can I get better at remembering names?",
    "Compare renting and buying a car for a family of four.",
    "What is a hash table, and when should I avoid one?",
    "Give me ideas for a rainy weekend with two small children.",
    "How do tides work, and why are there two a day?",
    "Draft an email that asks my manager for a week off.",
    "What are good first steps in learning to play the piano?",
    "Why do some metals rust while others don't?",
    "How should I prepare for a ten-kilometre run?",
    "Explain how a bill becomes law in Canada.",
    "What makes a good password, and why?",
    "How do bees decide where to build a hive?",
]
# name: method, new tokens, samples, clients
WORK = {
    "fast": ("fast", 256, 1, 1),
    "fast-short": ("fast", 32, 1, 1),
    "paper": ("paper", 256, 1, 1),
    "five-samples": ("fast", 256, 5, 1),
    "eight-chats": ("fast", 256, 1, 8),
}


def contender(name, samples_or_clients):
    """How to start it."""
    if name.startswith("llama.cpp"):
        flash = "on" if name.endswith("flash") else "off"
        return partial(contenders.llama_cpp, flash=flash, slots=samples_or_clients)
    starts = {"untuned": contenders.untuned, "vllm": contenders.vllm}
    return starts.get(name, contenders.transformers_loop)


def time_work(ask, work, questions, runs):
    method, tokens, n, clients = WORK[work]
    # The first questions warm the cache of every slot, and none is asked twice.
    fresh = questions[method]
    with ThreadPoolExecutor(clients) as threads:
        if method == "fast":
            list(threads.map(lambda question: ask(question, 2, n), [fresh[-1]] * clients))
        timings = []
        for _ in range(runs if clients == 1 else 1):
            batch = [fresh.pop(0) for _ in range(clients)]
            started = time.perf_counter()
            each = list(threads.map(lambda question: ask(question, tokens, n), batch))
            timings.append(Timing(each[0].first_token, time.perf_counter() - started))
    mean = statistics.fmean
    return Timing(mean(one.first_token for one in timings), mean(one.total for one in timings))


def time_contender(name, args, questions):
    questions = {method: list(each) for method, each in questions.items()}
    found = {}
    # llama.cpp is fastest with as many slots as the work needs, so it restarts for each number.
    groups = {}
    for work in args.work:
        groups.setdefault(max(WORK[work][2:]) if "llama" in name else 1, []).append(work)
    for slots, works in groups.items():
        with tempfile.TemporaryDirectory() as logs, contender(name, slots)(args, Path(logs)) as ask:
            for work in works:
                if name != "transformers" or WORK[work][3] == 1:
                    one = found[work] = time_work(ask, work, questions, args.runs)
                    print(
                        f"{name:16} {work:13} first token {one.first_token:6.2f} s, "
                        f"all {one.total:6.2f} s, peak {contenders.peak_megabytes():6} MB",
                        flush=True,
                    )
    return found


def bandwidth():
    """Bytes a second that all cores together read from memory."""
    parts = [np.ones(2**26, np.int64) for _ in range(contenders.CORES)]
    seconds = []
    with ThreadPoolExecutor(len(parts)) as threads:
        for _ in range(5):
            started = time.perf_counter()
            list(threads.map(np.max, parts))
            seconds.append(time.perf_counter() - started)
    return sum(part.nbytes for part in parts) / min(seconds)


def report(args, results, questions):
    ours = results.pop("untuned")

    def against_best(label, own, work, measure="total"):
        times = {
            name: getattr(found[work], measure) for name, found in results.items() if work in found
        }
        if times:
            best, seconds = min(times, key=times.get), getattr(ours[own], measure)
            print(f"{label:42} {times[best] / seconds:5.2f}x {best}")

    print()
    for work in ours:
        against_best(work, work, work)
    if {"fast", "paper"} <= ours.keys():
        against_best("fast, against the paper's prompt", "fast", "paper")
        against_best("  its first token", "fast", "paper", "first_token")
        sooner = ours["paper"].first_token / ours["fast"].first_token
        print(f"{'  its first token, against our own paper':42} {sooner:5.2f}x")
    if {"fast", "eight-chats"} <= ours.keys():
        gain = 8 * ours["fast"].total / ours["eight-chats"].total
        print(f"{'eight chats, against our own single chat':42} {gain:5.2f}x")
    if "fast" in ours:
        checkpoint = Checkpoint.open(args.model)
        # SmolLM2 is stored in 16 bits. The limit assumes 8-bit weights and 16-bit KV.
        files = checkpoint.fetch(SAFETENSORS_FILES).glob("model*.safetensors")
        kv = Architecture.of(args.model, checkpoint.config).kv_bytes // 2
        tokens = len(questions["fast"][0].ids) + 128
        speed = bandwidth()
        limit = speed / (sum(map(os.path.getsize, files)) / 2 + kv * tokens)
        rate = 255 / (ours["fast"].total - ours["fast"].first_token)
        print(
            f"decoding: {rate:.1f} tokens/s, "
            f"{rate / limit:.0%} of the limit at {speed / 1e9:.0f} GB/s"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--pool", default="starter")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--llama-server", help="a natively built llama-server")
    peers = ["llama.cpp", "llama.cpp-flash", "vllm", "transformers"]
    parser.add_argument("--peers", nargs="*", choices=peers, default=peers)
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--runs", type=int, choices=(1, 2, 3), default=3, help="questions a row")
    parser.add_argument("--peer-dtype", default="float32", help="bfloat16 if the CPU has it")
    parser.add_argument("--vllm-flags", default="")
    args = parser.parse_args()
    if not args.llama_server and any("llama" in peer for peer in args.peers):
        parser.error("give --llama-server, or leave llama.cpp out of --peers")
    args.work = [work for work in WORK if work in args.work]

    with Assistant(args.model, pool=args.pool) as assistant:
        questions = {
            method: [Question(q, method, assistant.prompt(q, method=method).ids) for q in QUESTIONS]
            for method in ("fast", "paper")
        }
    for method, each in questions.items():
        print(f"{method}: {statistics.fmean(len(one.ids) for one in each):.0f} prompt tokens")
    results = {name: time_contender(name, args, questions) for name in ["untuned", *args.peers]}
    report(args, results, questions)


if __name__ == "__main__":
    main()
