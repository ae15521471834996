"""Checks that the server's memory stays flat over many short requests.

    python bench/soak.py [--requests 1000] [--clients 8] [flags for `untuned serve`]

Every question differs. A third are whole, a third streamed, and a third hung up on mid-answer.
"""

import argparse
import asyncio
import json
import os
import secrets
import subprocess
import sys
import time

import openai
import psutil

DEFAULTS = ["--model", "HuggingFaceTB/SmolLM2-135M", "--head-tokens", "300", "--tail-tokens", "0"]
STAGES = 10


async def ask(client: openai.AsyncOpenAI, number: int) -> None:
    messages = [{"role": "user", "content": f"Tell me about the number {number}."}]
    request = {"model": "any", "messages": messages}
    if number % 3 == 0:
        await client.chat.completions.create(**request, max_tokens=4)
        return
    leaves = number % 3 == 2
    limit = 200 if leaves else 4
    async with await client.chat.completions.create(
        **request, max_tokens=limit, stream=True
    ) as chunks:
        async for chunk in chunks:
            if leaves and chunk.choices[0].delta.content:
                break


async def soak(client: openai.AsyncOpenAI, server: psutil.Process, requests: int, clients: int):
    """The server's resident megabytes, less mapped files, after each tenth of the requests."""

    async def work(numbers):
        for number in numbers:
            await ask(client, number)

    sizes, began = [], time.perf_counter()
    print("requests  seconds  RSS MB  less files  threads  handles")
    for stage in range(STAGES):
        end = requests * (stage + 1) // STAGES
        numbers = iter(range(requests * stage // STAGES, end))
        await asyncio.gather(*(work(numbers) for _ in range(clients)))
        memory = server.memory_info()
        # The embedding table is a mapped file, read in as new tokens turn up. That is no leak.
        sizes.append((memory.rss - getattr(memory, "shared", 0)) / 1e6)
        print(
            f"{end:8}  {time.perf_counter() - began:7.1f}  {memory.rss / 1e6:6.1f}  "
            f"{sizes[-1]:10.1f}  {server.num_threads():7}  {server.num_fds():7}",
            flush=True,
        )
    await client.close()
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--limit", type=float, default=10, help="Fail past this many MB of growth.")
    options, flags = parser.parse_known_args()
    key = secrets.token_hex()
    command = [sys.executable, "-m", "untuned", "serve", "--json", "--port", "0", *DEFAULTS, *flags]
    environment = os.environ | {"UNTUNED_API_KEY": key}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as server:
        try:
            base_url = json.loads(server.stdout.readline() or sys.exit(1))["base_url"]
            client = openai.AsyncOpenAI(base_url=base_url, api_key=key, max_retries=0)
            process = psutil.Process(server.pid)
            sizes = asyncio.run(soak(client, process, options.requests, options.clients))
        finally:
            server.terminate()
    # The first tenth fills the engine's rows.
    growth = sizes[-1] - sizes[0]
    print(f"Growth after the first tenth, less files: {growth:+.1f} MB")
    sys.exit(growth > options.limit)


if __name__ == "__main__":
    main()
