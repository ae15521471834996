"""Rules for the project as a whole."""

import ast
import json
import os
import subprocess
import sys
from collections import Counter

from support import ROOT, SMALL_MODEL

from untuned.hub import Checkpoint
from untuned.tokenizer import Tokenizer

PACKAGE = ROOT / "src/untuned"
LAYERS = [
    {"errors", "records", "settings", "paths", "progress", "hub", "tokenizer"},
    {"disk", "journal", "onnx_graph"},
    {"pool"},
    {"prompt"},
    {"engines"},
    {"retrieval", "assistant"},
    {"curate"},
    {"evals"},
    {"server"},
    {"cli", "__init__", "__main__"},
]


def test_each_layer_imports_only_from_those_before_it():
    level = {name: number for number, names in enumerate(LAYERS) for name in names}
    upward = []
    for file in PACKAGE.rglob("*.py"):
        own = level[file.relative_to(PACKAGE).parts[0].removesuffix(".py")]
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                paths = [(prefix + alias.name).split(".") for alias in node.names]
                upward += [(file, p) for p in paths if p[0] == "untuned" and level[p[1]] > own]
    assert upward == []


def test_onnx_runtime_is_told_to_send_no_telemetry():
    env = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    code = (
        "import os, untuned.engines.local.onnx.session; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == "1\n"


def test_the_starter_pool_is_large_distinct_and_mostly_of_middling_length():
    files = (PACKAGE / "pool/starter").glob("*.jsonl")
    demos = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert len(demos) >= 300
    assert max(Counter(demo["question"].lower() for demo in demos).values()) == 1
    count = Tokenizer(Checkpoint.open(SMALL_MODEL)).count
    sizes = [count(demo["question"]) + count(demo["answer"]) for demo in demos]
    assert sum(80 <= size <= 300 for size in sizes) > 0.7 * len(sizes)
    assert max(sizes) < 450
