import json
import subprocess
import sys
import time
from dataclasses import asdict

import pytest
from support import SMALL_MODEL, run_cli

from untuned import Assistant
from untuned.errors import DataError, EngineError
from untuned.evals.answers import read_answers
from untuned.evals.export import alpaca_eval
from untuned.evals.generate import generate
from untuned.evals.questions import Case, read_cases, sample_indexes
from untuned.evals.study.trial import _Guest
from untuned.settings import Settings

CASES = [Case((f"Name a thing that is {colour}.",)) for colour in ("red", "blue", "green")]


@pytest.fixture
def make(assistant, pool):
    """An assistant on the shared model, with a small pool."""
    made = []

    def make(**options):
        usual = {"model": SMALL_MODEL, "method": "paper", "retriever": "bm25", "max_tokens": 6}
        made.append(_Guest(assistant, Settings.of(**usual | {"pool": pool} | options)))
        return made[-1]

    yield make
    for one in made:
        one.close()


def texts(path):
    return {
        one.turns: [[answer.text for answer in sample] for sample in one.samples]
        for one in read_answers(path).questions
    }


def test_the_header_is_enough_to_repeat_the_run(make, tmp_path):
    generate(make(concurrency=1), CASES[:2], tmp_path / "a.jsonl", n=2)
    header = read_answers(tmp_path / "a.jsonl").settings
    assert len(header["revision"]) == 40
    assert (header["precision"], header["seed"], header["n"]) == ("int8", 0, 2)
    options = {name: header[name] for name in asdict(Settings())}
    with Assistant(**options) as again:
        # In another order, since each question has a seed of its own.
        generate(again, CASES[1::-1], tmp_path / "b.jsonl", n=2)
    assert texts(tmp_path / "b.jsonl") == texts(tmp_path / "a.jsonl")
    generate(make(seed=1), CASES[:2], tmp_path / "c.jsonl", n=2)
    assert texts(tmp_path / "c.jsonl") != texts(tmp_path / "a.jsonl")


def test_a_demo_that_matches_the_question_is_left_out_and_counted(make, tmp_path):
    done = generate(make(), [Case(("what is the capital of  FRANCE",))], tmp_path / "a.jsonl")
    answers = read_answers(tmp_path / "a.jsonl")
    used = {answers.demos[id].answer for id in answers.questions[0].samples[0][0].demo_ids}
    assert used == {"The capital is Lima.", "The capital is Nairobi."}
    assert done.excluded_demos == 1


def test_each_sample_is_followed_up_with_its_own_first_answer(make, tmp_path, write_lines):
    assistant, asked = make(temperature=2.0), []
    stream = assistant.stream
    assistant.stream = lambda messages, **more: asked.append(messages) or stream(messages, **more)
    cases = read_cases(str(write_lines("q.jsonl", {"turns": ["Name a fruit.", "And another?"]})))
    generate(assistant, cases, tmp_path / "a.jsonl", n=2)
    (samples,) = texts(tmp_path / "a.jsonl").values()
    assert samples[0][0] != samples[1][0]
    assert {tuple(m.content for m in messages) for messages in asked[1:]} == {
        ("Name a fruit.", first, "And another?") for first, _ in samples
    }


@pytest.mark.parametrize("change", ["seed", "n", "questions", "pool"])
def test_resuming_with_other_settings_is_refused(make, tmp_path, pool, change):
    output = tmp_path / "a.jsonl"
    generate(make(), CASES, output, only=[0])
    before = output.read_bytes()
    if change == "pool":
        pool.write_text(pool.read_text().replace("Paris", "Lyon"))
    cases = CASES[::-1] if change == "questions" else CASES
    with pytest.raises(DataError, match=f"other settings: {change}"):
        generate(make(seed=int(change == "seed")), cases, output, n=1 + (change == "n"))
    assert output.read_bytes() == before


def test_a_question_that_does_not_fit_is_skipped(make, tmp_path):
    done = generate(make(context=64), [Case(("word " * 100,)), CASES[0]], tmp_path / "a.jsonl")
    assert done.answered == 1
    assert "context length" in done.skipped[1]


def test_an_engine_that_fails_ends_the_run_and_keeps_what_was_done(make, tmp_path):
    assistant = make(concurrency=1)
    stream = assistant.stream

    def failing(messages, **more):
        if "blue" in messages[-1].content:
            raise EngineError("The server went away.")
        return stream(messages, **more)

    assistant.stream = failing
    with pytest.raises(EngineError):
        generate(assistant, CASES, tmp_path / "a.jsonl")
    done = generate(make(), CASES, tmp_path / "a.jsonl")
    assert (done.resumed, done.answered) == (1, 3)


def test_a_killed_run_resumes_with_nothing_lost_or_repeated(assistant, tmp_path):
    questions, output = tmp_path / "questions.txt", tmp_path / "a.jsonl"
    questions.write_text("".join(f"What is {number} plus one?\n" for number in range(24)))
    command = ["generate", questions, "-o", output, "-n", "2", "--model", SMALL_MODEL, "--json"]
    command += ["--method", "zero-shot", "--max-tokens", "4", "--concurrency", "2"]
    with subprocess.Popen([sys.executable, "-m", "untuned", *command]) as first:
        while first.poll() is None and not (output.exists() and output.read_text().count("\n") > 2):
            time.sleep(0.01)
        first.kill()
    kept = output.read_bytes()
    output.write_bytes(kept + b'{"index": 23, "tur')

    done = json.loads(run_cli(*command).stdout)
    assert 0 < done["resumed"] < done["answered"] == 24
    assert output.read_bytes().startswith(kept)
    records = [json.loads(line) for line in output.read_text().splitlines()[1:]]
    assert sorted(record["index"] for record in records) == list(range(24))


def test_export_keeps_the_exact_instruction(make, tmp_path, write_lines):
    questions = write_lines("q.jsonl", {"instruction": "Say hello. \n", "dataset": "koala"})
    generate(make(), read_cases(str(questions)), tmp_path / "mine.jsonl", n=2)
    answers = read_answers(tmp_path / "mine.jsonl")
    second = answers.questions[0].samples[1][0].text
    assert json.loads(run_cli("export", tmp_path / "mine.jsonl", "--sample", 2).stdout) == [
        {"dataset": "koala", "instruction": "Say hello. \n", "output": second, "generator": "mine"}
    ]
    with pytest.raises(DataError, match="no sample 3"):
        alpaca_eval(answers, 3)


def test_a_probe_is_asked_with_its_whole_conversation(write_lines):
    said = [("system", "Be brief."), ("user", "I am Jo."), ("assistant", "Hi."), ("user", "Who?")]
    messages = [{"role": role, "content": content} for role, content in said]
    path = write_lines("p.jsonl", {"messages": messages}, {"messages": messages[-1:]})
    long, short = read_cases(str(path))
    assert [(message.role, message.content) for message in long.messages()] == said
    assert long.reference is None
    assert long.turns == short.turns
    assert long.key != short.key


def test_samples_are_seeded_and_nested():
    cases = [Case((str(number),)) for number in range(100)]
    ten = sample_indexes(cases, 10)
    assert len(ten) == 10
    assert list(range(10)) != ten != sample_indexes(cases, 10, seed=1)
    assert set(ten) < set(sample_indexes(cases, 20))
