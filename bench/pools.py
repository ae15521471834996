"""Times pools: indexing beside sentence-transformers, searching, importing and checking.

    python bench/pools.py --pool POOL_FILE --questions QUESTIONS_FILE [PART...]

The parts run in the order given, and print one JSON object each. `index` compares itself with
what `peer` left in the --work folder, and `search` uses the cache that `index` filled.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from untuned.pool import Library, Pool
from untuned.pool.readers import read_demos, read_questions
from untuned.pool.retrievers.embedder import Embedder
from untuned.pool.retrievers.vectors import VectorCache
from untuned.pool.store import text_hash
from untuned.records import Demo
from untuned.settings import DEFAULT_RETRIEVER

TOP = 20
START_UP = """
import sys, time
import huggingface_hub._snapshot_download, numpy, onnxruntime, tokenizers  # The model needs these.
start = time.perf_counter()
from untuned.pool import Library
library = Library([sys.argv[1]])
library.search("Why is the sky blue?", 20)
library.head_order(256)
print(time.perf_counter() - start)
"""


def timed(call, *arguments, **keywords):
    start = time.perf_counter()
    result = call(*arguments, **keywords)
    return result, round(time.perf_counter() - start, 4)


def queries(options):
    return [question.text for question in read_questions(options.questions)]


def latency(library, texts):
    times = sorted(1000 * timed(library.search, text, TOP)[1] for text in texts)
    return {
        "median_ms": round(statistics.median(times), 1),
        "mean_ms": round(statistics.mean(times), 1),
        "p90_ms": round(times[len(times) * 9 // 10], 1),
        "max_ms": round(times[-1], 1),
    }


def start_up(pool):
    command = [sys.executable, "-c", START_UP, pool]
    return round(statistics.median(float(subprocess.check_output(command)) for _ in range(3)), 3)


def peer(options):
    """sentence-transformers with its defaults. Only its encoding of the pool is timed."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(DEFAULT_RETRIEVER, device="cpu")
    # It sorts by length and runs 32 at a time, so a slice is a share of those very batches.
    demos = sorted(read_demos(options.pool), key=lambda demo: -len(demo.question))
    number, slices = options.slice
    demos = [demo for place, demo in enumerate(demos) if place // 32 % slices == number - 1]
    vectors, seconds = timed(model.encode, [demo.question for demo in demos])
    if number == 1:
        for old in options.work.glob("peer-*.npz"):
            old.unlink()
        np.save(options.work / "queries.npy", model.encode(queries(options)))
    ids = [demo.id for demo in demos]
    np.savez(options.work / f"peer-{number}.npz", ids=ids, vectors=vectors, seconds=[seconds])
    return {"demos": len(demos), "seconds": seconds}


def index(options):
    """From an empty cache: reading the file, converting the model and embedding are all timed."""
    Embedder(DEFAULT_RETRIEVER)  # Downloads it.
    shutil.rmtree(options.work / "cache")
    library = Library([options.pool])
    _, seconds = timed(library.load)
    result = {"demos": len(library), "seconds": seconds}
    if slices := [np.load(path) for path in options.work.glob("peer-*.npz")]:
        theirs = {key: np.concatenate([one[key] for one in slices]) for key in slices[0]}
        if len(theirs["ids"]) < len(library):
            sys.exit("Some slices of `peer` have not been run.")
        scores = np.load(options.work / "queries.npy") @ theirs["vectors"].T
        best = theirs["ids"][np.argsort(-scores)[:, :TOP]]
        shared = [
            len({demo.id for demo in library.search(text, TOP)} & set(ids)) / TOP
            for text, ids in zip(queries(options), best, strict=True)
        ]
        result["speedup"] = round(theirs["seconds"].sum() / seconds, 2)
        result["same_top_20"] = round(statistics.mean(shared), 4)
    return result


def search(options):
    library = Library([options.pool])
    library.load()
    return latency(library, queries(options)) | {"start_up_seconds": start_up(options.pool)}


def million(options):
    """A real pool and a real query, with random vectors planted in a cache of their own."""
    count = 1_000_000
    with tempfile.TemporaryDirectory(dir=options.work) as home:
        os.environ["UNTUNED_HOME"] = home
        pool = Pool("million")
        pool.extend(Demo(f"Question {number}?", "An answer.") for number in range(count))
        embedder = Embedder(DEFAULT_RETRIEVER)
        draw = np.random.default_rng(0)

        def noise(places):
            vectors = draw.random((len(places), embedder.dimensions), np.float32) - 0.5
            return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

        for start in range(0, count, 100_000):
            hashes = [text_hash(f"Question {number}?") for number in range(start, start + 100_000)]
            VectorCache(embedder.folder, embedder.dimensions).obtain(np.array(hashes), noise)
        library = Library([pool])
        result = {"load_seconds": timed(library.load)[1]} | latency(library, queries(options)[:100])
        pool.add("Why is the sky blue?", "Air scatters blue light most.")
        return result | {"after_adding_one_seconds": timed(library.search, "Sky?", TOP)[1]}


def scale(options):
    """Import and check at two sizes. Beyond the pool's own rows, questions are word shuffles."""
    demos = list(read_demos(options.pool))
    draw = random.Random(0)
    result = {}
    for count in (10_000, 100_000):
        path = options.work / "scale.jsonl"
        with path.open("w") as file:
            for number in range(count):
                demo = demos[number % len(demos)]
                words = demo.question.split()
                question = " ".join(draw.sample(words, len(words))) + f" {number}"
                question = demo.question if number < len(demos) else question
                print(json.dumps({"question": question, "answer": demo.answer}), file=file)
        for step in (["add", "scale", path], ["check", "scale", "--against", options.questions]):
            command = [sys.executable, "-m", "untuned", "pool", *step]
            _, seconds = timed(subprocess.run, command, check=True, capture_output=True)
            result[f"{step[0]}_{count}_seconds"] = round(seconds, 1)
        Pool("scale").delete()
        path.unlink()
    return result


def main():
    parts = {part.__name__: part for part in (peer, index, search, million, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--pool", required=True, help="A data file of about 10,000 demos.")
    parser.add_argument("--questions", required=True, help="Queries that are not in the pool.")
    parser.add_argument("--work", type=Path, help="Keeps results between runs. Needs 2 GB.")
    parser.add_argument(
        "--slice", nargs=2, type=int, default=(1, 1), metavar=("I", "N"), help="Of `peer`'s work."
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"There is no part '{unknown.pop()}'.")
    with tempfile.TemporaryDirectory() as scratch:
        options.work = options.work or Path(scratch)
        options.work.mkdir(parents=True, exist_ok=True)
        for name in options.parts or parts:
            os.environ["UNTUNED_HOME"] = str(options.work)
            print(json.dumps({"part": name} | parts[name](options)), flush=True)


if __name__ == "__main__":
    main()
