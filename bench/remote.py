"""How many streams one process holds, and what it adds to a request.

The server is a stand-in with a fixed latency, in another process on this machine. Retrieval,
packing and reading every token are all counted.

    python bench/remote.py --pool POOL
"""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from untuned import Assistant


@contextmanager
def cluster(model: str, tokens: int, first_token: float, token: float) -> Iterator[str]:
    script = Path(__file__).with_name("cluster_standin.py")
    command = [sys.executable, script, model, *map(str, (tokens, first_token, token))]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def questions_for(assistant: Assistant, count: int) -> list[str]:
    """The pool's own questions, numbered so that no cache has seen one before."""
    demos = assistant.library.sample(count, random.Random(0))
    return [f"{i}. {demos[i % len(demos)].question}" for i in range(count)]


def overhead(options: dict, count: int) -> dict:
    """One request at a time against a server that answers at once: all the time is ours."""
    with cluster(options["model"], 1, 0, 0) as url, Assistant(url=url, **options) as assistant:
        assistant.ask("Warm up")
        times = []
        for question in questions_for(assistant, count):
            began = time.perf_counter()
            assistant.ask(question)
            times.append(1000 * (time.perf_counter() - began))
    return {"median_ms": statistics.median(times), "p95_ms": statistics.quantiles(times, n=20)[-1]}


def load(options: dict, count: int, tokens: int, seconds: float) -> dict:
    """Every question at once, each answered by a stream that lasts `seconds`."""

    async def ask_all(questions: list[str]) -> list:
        return await asyncio.gather(*map(assistant.aask, questions))

    with (
        cluster(options["model"], tokens, seconds / tokens, seconds / tokens) as url,
        Assistant(url=url, **options).load() as assistant,
    ):
        questions = questions_for(assistant, count)
        began, cpu = time.perf_counter(), time.process_time()
        replies = asyncio.run(ask_all(questions))
        elapsed, cpu = time.perf_counter() - began, time.process_time() - cpu
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
            most = json.load(page)["most"]
        demos = len(assistant.library)
    if any(reply.text.split() != ["word"] * tokens for reply in replies):
        sys.exit("A reply was not whole.")
    return {
        "demos": demos,
        "prompt_tokens": statistics.mean(reply.usage.prompt_tokens for reply in replies),
        "most_streams": most,
        "questions_a_second": count / elapsed,
        "cpu_ms_a_question": 1000 * cpu / count,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pool", default="starter")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="for its tokenizer")
    parser.add_argument("--method", default="fast")
    parser.add_argument("--questions", type=int, default=2000)
    parser.add_argument("--tokens", type=int, default=128, help="in each reply")
    parser.add_argument("--seconds", type=float, default=4.0, help="that each reply takes")
    given = parser.parse_args()
    chosen = {"model": given.model, "pool": given.pool, "method": given.method}
    figures = overhead(chosen, 200) | load(chosen, given.questions, given.tokens, given.seconds)
    print(json.dumps({name: round(value, 1) for name, value in figures.items()}))
