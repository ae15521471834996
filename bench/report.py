"""Times `untuned report` on the paper's released files, and on ten times as many questions.

python bench/report.py FOLDER, where FOLDER holds the paper's outputs.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from untuned.evals.answers import short_name
from untuned.pool.readers import read_records

HEADLINE = "llama2-13B_icl-oasstgpt_vs_davinci003_autoeval.jsonl"


def enlarge(source: Path, folder: Path, times: int) -> None:
    """Copy each file with its rows repeated, and each copy of a question made distinct."""
    for path in source.glob("*.jsonl*"):
        rows = [record.value for record in read_records(path)]
        with (folder / f"{short_name(path)}.jsonl").open("w") as file:
            for copy in range(times):
                for row in rows:
                    changed = {"prompt": f"{copy} {row['prompt']}"} if "prompt" in row else {}
                    file.write(json.dumps(row | changed) + "\n")


def main() -> None:
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            enlarge(Path(sys.argv[1]), folder, times)
            runs = {
                "one file, table": [folder / HEADLINE],
                "one file, HTML": [folder / HEADLINE, "--examples=9999", "-o", folder / "r.html"],
                "all files, table": sorted(folder.glob("*_autoeval*")),
            }
            for label, arguments in runs.items():
                command = [sys.executable, "-m", "untuned", "report", *map(str, arguments)]
                start = time.perf_counter()
                subprocess.run(command, check=True, capture_output=True)
                print(f"{times:>2}x, {label}: {time.perf_counter() - start:.1f} s")
            peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
            print(f"{times:>2}x, peak memory: {peak / 1024:.0f} MiB")


if __name__ == "__main__":
    main()
