import random
from dataclasses import replace

import pytest
from support import DATA, SMALL_MODEL, needs_data

from untuned import Demo
from untuned.curate.check import check, same_question_key
from untuned.curate.similar import earlier_likes, similarity
from untuned.hub import Checkpoint
from untuned.pool.readers import read_demos, read_questions
from untuned.prompt.methods import METHODS
from untuned.prompt.packing import pack
from untuned.prompt.templates import parse_template
from untuned.tokenizer import Tokenizer

PAPER = METHODS["paper"]


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(Checkpoint.open(SMALL_MODEL))


def test_the_same_question_may_differ_in_form_but_not_in_content():
    assert same_question_key(" What’s  2+2?\n") == same_question_key("what's 2+2")
    assert same_question_key("What's 2+2?") != same_question_key("What's 2-2?")
    assert same_question_key("?") != same_question_key("!")


def test_near_duplicates_and_overlap_are_found(tokenizer):
    questions = [
        "How do I reset my account password?",
        "What is the capital of France?",
        "How can I reset my account password?",
        "What is the capital of Spain?",
        "WHAT is the capital of France",
    ]
    demos = [Demo(question, "x", id=str(place)) for place, question in enumerate(questions)]
    against = ["what is the capital of spain", "How do I reset my account passwords?", "Why?"]
    report = check(demos, PAPER, tokenizer, against)
    assert [(one.id, one.detail) for one in report.near_duplicates] == [("2", "0"), ("4", "1")]
    assert [one.id for one in report.overlap] == ["3"]
    assert (report.near_overlap[0].id, report.overlapping_questions) == ("0", 1)
    assert check([], PAPER, tokenizer, against).demos == 0


def test_hashing_finds_what_comparing_every_pair_does():
    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghij", k=5)) for _ in range(200)]
    texts = [draw.choices(words, k=draw.randint(1, 15)) for _ in range(150)]
    texts = [" ".join(text) for text in texts + [[*text, "extra"] for text in texts]]
    expected = {
        place
        for place, text in enumerate(texts)
        if any(similarity(text, earlier) >= 0.7 for earlier in texts[:place])
    }
    assert len(expected) > 100
    assert {place for place, _, _ in earlier_likes(texts, 0.7)} == expected


def test_too_long_means_that_packing_would_skip_it(tokenizer):
    demos = [Demo("Say it.", "word " * count) for count in range(480, 495)]

    def cost(demo):
        return tokenizer.count(PAPER.template.demo(demo))

    usable = pack(demos, 10**6, cost, PAPER.demo_tokens, slack=0)
    found = [one.id for one in check(demos, PAPER, tokenizer).too_long]
    assert usable and found == [demo.id for demo in demos if demo not in usable] != []
    pinned = replace(demos[-1], pinned=True)
    assert not check([pinned], METHODS["fast"], tokenizer).too_long


def test_markers_are_those_of_the_template_in_use(tokenizer):
    answers = ["One.\nQuestion: two", "Here's an example answer: no", "USA: a question", "So A: b"]
    demos = [Demo(f"Q{place}", answer, id=str(place)) for place, answer in enumerate(answers)]
    assert [one.id for one in check(demos, PAPER, tokenizer).markers] == ["0", "1"]
    custom = replace(PAPER, template=parse_template("Q: {question}\nA: {answer}"))
    assert [(one.id, one.detail) for one in check(demos, custom, tokenizer).markers] == [
        ("3", "A:")
    ]


@needs_data
def test_the_public_pool_holds_763_of_alpaca_eval_and_none_of_lima(tokenizer):
    demos = [Demo(demo.question, "x") for demo in read_demos(DATA / "pool/pool.jsonl.gz")]
    for name, count in {
        "eval/alpaca_eval/gpt-3.5-turbo-1106/model_outputs.json": 763,
        "paper/lima_test_prompts.jsonl": 0,
    }.items():
        against = [question.text for question in read_questions(DATA / name)]
        assert check(demos, PAPER, tokenizer, against).overlapping_questions == count
