import gzip
import json
import random
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import run_cli

from untuned import Demo, Pool
from untuned.pool import Library
from untuned.pool.retrievers import dense
from untuned.pool.retrievers.embedder import Embedder
from untuned.settings import DEFAULT_RETRIEVER

PAIRS = [
    ("How do I bake sourdough bread?", "Slowly."),
    ("What is the capital of Peru?", "Lima."),
    ("Why does my Python loop never end?", "Its condition stays true."),
    ("北京有什么好吃的？", "烤鸭。"),
]


@pytest.fixture
def pool(home):
    pool = Pool("mine")
    pool.extend(Demo(*pair) for pair in PAIRS)
    return pool


@pytest.fixture
def embedded(monkeypatch):
    """The questions that the real model is given."""
    seen, documents = [], Embedder.documents
    monkeypatch.setattr(
        Embedder, "documents", lambda self, texts: seen.extend(texts) or documents(self, texts)
    )
    return seen


def ranking(sources, query="bread", retriever=DEFAULT_RETRIEVER):
    return [(demo.id, demo.score) for demo in Library(sources, retriever).search(query, 10)]


def test_search_is_by_meaning_and_follows_edits_from_another_process(pool):
    library = Library(["mine"])
    best, *others = library.search("tips for making a loaf", 10)
    assert (best.answer, best.pool, len(others)) == ("Slowly.", "mine", 3)
    assert 1 > best.score > others[0].score
    run_cli("pool", "edit", "mine", best.id, "--question", "Who won the World Cup?")
    assert library.search("football champions", 1)[0].id == best.id
    pool.remove(best.id)
    assert best.id not in [demo.id for demo in library.search("football champions", 10)]


def test_a_question_is_embedded_once_for_all_pools_and_processes(cold_home, embedded, tmp_path):
    Pool("mine").extend(Demo(*pair) for pair in [*PAIRS, (PAIRS[0][0], "Another answer.")])
    cold = ranking(["mine"])
    assert sorted(embedded) == sorted(question for question, _ in PAIRS)
    embedded.clear()
    path = tmp_path / "same.jsonl.gz"
    lines = [json.dumps({"prompt": question, "final_return": "x"}) for question, _ in PAIRS]
    path.write_bytes(gzip.compress("\n".join(lines).encode()))
    assert len(ranking([path])) == 4
    assert ranking(["mine"]) == cold
    Pool("mine").edit(Pool("mine").add("Is this new?", "Yes.").id, answer="It is.")
    ranking(["mine"])
    assert embedded == ["Is this new?"]


def test_a_score_does_not_depend_on_the_other_demos(cold_home):
    Pool("all").extend(Demo(*pair) for pair in PAIRS)
    together = ranking(["all"])[0]
    shutil.rmtree(cold_home / "cache")
    Pool("one").add(*PAIRS[0])
    assert ranking(["one"]) == [together]


def test_many_blocks_rank_like_one(home, monkeypatch):
    Pool("mine").extend(Demo(f"What is {number} squared?", "x") for number in range(40))
    whole = ranking(["mine"], "seven times seven")
    monkeypatch.setattr(dense, "_BLOCK_ROWS", 7)
    assert ranking(["mine"], "seven times seven") == whole


@pytest.mark.parametrize("count", [10, 5000, 300_000])
def test_the_quick_top_equals_a_full_sort(count):
    from untuned.pool.index import _top

    scores = np.random.default_rng(0).integers(0, 1000, count).astype(np.float32)
    assert _top(scores, 20) == np.argsort(-scores, kind="stable")[:20].tolist()


@pytest.mark.parametrize("retriever", [DEFAULT_RETRIEVER, "bm25"])
def test_a_damaged_cache_is_rebuilt(cold_home, tmp_path, retriever):
    path = tmp_path / "faq.json"
    path.write_text(json.dumps([{"question": q, "answer": a} for q, a in PAIRS]))
    whole = ranking([path], "the bread is", retriever)
    for damage in (
        lambda data: data[: len(data) // 2 + 1],
        lambda data: data[:300] + data[:299:-1],
    ):
        for file in (cold_home / "cache").rglob("*"):
            if file.is_file():
                file.write_bytes(damage(file.read_bytes()))
        assert ranking([path], "the bread is", retriever) == whole


def test_two_first_runs_share_the_work_and_then_run_offline(cold_home, tmp_path):
    Embedder(DEFAULT_RETRIEVER)
    shutil.rmtree(cold_home)
    path = tmp_path / "faq.csv"
    path.write_text("question,answer\n" + "".join(f"Is {n} odd?,Maybe.\n" for n in range(300)))
    arguments = ["pool", "search", path, "seven", "--json"]
    command = [sys.executable, "-m", "untuned", *arguments]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for _ in range(2)]
    first, second = (run.communicate()[0] for run in runs)
    offline = run_cli(*arguments, env={"HF_HUB_OFFLINE": "1"})
    assert first == second == offline.stdout
    assert (json.loads(first)["demos"][0]["question"], offline.stderr) == ("Is 7 odd?", "")
    (vectors,) = cold_home.glob("cache/embeddings/*/vectors")
    assert vectors.stat().st_size == 300 * 384 * 4


def test_pools_combine_without_repeats(pool):
    Pool("other").extend([Demo(*PAIRS[0]), Demo("Where do I buy yeast?", "Here.")])
    Pool("empty").extend([])
    library = Library(["empty", "mine", "other"])
    assert [demo.answer for demo in library.search("baking bread", 2)] == ["Slowly.", "Here."]
    drawn = library.sample(99, random.Random(1))
    assert (len(drawn), drawn) == (5, library.sample(99, random.Random(1)))
    assert Library(["empty"]).search("bread", 5) == Library([]).head_order(5) == []


def test_bm25_finds_shared_words_only(pool):
    def answers(query):
        return [demo.answer for demo in pool.search(query, retriever="bm25")]

    assert answers("PERU") == ["Lima."]
    assert answers("北京") == ["烤鸭。"]
    assert answers("loaf") == answers("?!") == []
    pool.add("A loaf?", "Yes.")
    assert answers("loaf") == ["Yes."]
    Pool("signs").add("???", "!")
    assert Pool("signs").search("what", retriever="bm25") == []
