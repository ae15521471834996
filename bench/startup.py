"""Times new processes, and finds the peak memory of a first answer.

python bench/startup.py [--pool FILE] [--memory]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

UNTUNED = Path(sys.executable).with_name("untuned")


def run(*arguments, **env):
    """Seconds, peak gigabytes and output of one command."""
    started = time.perf_counter()
    with subprocess.Popen(
        [UNTUNED, *arguments], env=os.environ | env, stdout=subprocess.PIPE
    ) as one:
        output = one.stdout.read()
        _, status, usage = os.wait4(one.pid, 0)
    if status:
        sys.exit(f"untuned {arguments[0]} failed.")
    return time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9, output


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--pool", default="starter")
    parser.add_argument("--memory", action="store_true", help="also convert the default model anew")
    args = parser.parse_args()

    print(f"--help: {statistics.median(run('--help')[0] for _ in range(5)):.2f} s")
    ask = ["ask", "How do tides work?", "--json", "--seed", "1"]
    small = [
        *ask,
        "--model",
        "HuggingFaceTB/SmolLM2-135M",
        "--pool",
        args.pool,
        "--max-tokens",
        "1",
    ]
    _, *warm = (run(*small) for _ in range(6))
    added = [seconds - json.loads(output)["seconds"]["total"] for seconds, _, output in warm]
    print(f"a new ask process, start and exit, adds: {statistics.median(added):.2f} s")
    if args.memory:
        with tempfile.TemporaryDirectory() as home:
            for name in ("first", "second"):
                seconds, peak, output = run(*ask, UNTUNED_HOME=home)
                found = json.loads(output)
                timing = f"{found['replies'][0]['tokens']} tokens, {found['seconds']}"
                print(f"defaults, {name} run: {seconds:.0f} s, peak {peak:.2f} GB; {timing}")


if __name__ == "__main__":
    main()
