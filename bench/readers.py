"""Times reading a file at two sizes, ten times apart, and reports the process's peak memory.

python bench/readers.py [ROWS]
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from untuned.pool.export import write_demos
from untuned.pool.readers import read_demos
from untuned.records import Demo

ANSWER = 'A sentence with a comma, a "quote" and a café.\n' * 20


def write(path: Path, rows: int) -> None:
    demos = (Demo(f"Question {number}?", ANSWER) for number in range(rows))
    with path.open("wb") as file:
        if path.suffix != ".json":
            write_demos(demos, file, path.suffix[1:])
            return
        for number, demo in enumerate(demos):
            turns = [{"from": "human", "value": demo.question}, {"from": "gpt", "value": ANSWER}]
            file.write((b"," if number else b"[") + json.dumps({"conversations": turns}).encode())
        file.write(b"]")


def measure(path: Path) -> None:
    start = time.perf_counter()
    rows = sum(1 for _ in read_demos(path))
    seconds = time.perf_counter() - start
    # Linux counts it in KiB.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    size = path.stat().st_size / 1e6
    print(f"{path.suffix:6} {rows:9,} rows {size:5.0f} MB {seconds:6.2f} s {peak:4.0f} MiB peak")


def main(rows: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for suffix in ("jsonl", "csv", "json"):
            for count in (rows // 10, rows):
                write(path := Path(folder, f"data.{suffix}"), count)
                # A new process for each, so that the peak is the reading's own.
                subprocess.run([sys.executable, __file__, "--measure", path], check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(Path(sys.argv[2]))
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
