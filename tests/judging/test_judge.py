import gzip
import json
import subprocess
import sys
import threading
from collections import defaultdict
from dataclasses import replace

import pytest
from support import DATA, needs_data, run_cli

from untuned.errors import DataError, EngineError
from untuned.evals.answers import read_answers
from untuned.evals.judging import Judge, Judging, read_verdicts, summarize


@pytest.fixture
def files(jsonl):
    """Twenty questions. The first sample is longer than the baseline, the second shorter."""
    ours = [{"prompt": f"q {n}", "response_list": [f"long answer {n}", "no"]} for n in range(20)]
    theirs = [{"instruction": f" q  {n}\n", "output": f"base {n}"} for n in reversed(range(20))]
    return jsonl("ours.jsonl", ours), jsonl("theirs.jsonl", theirs)


@pytest.fixture
def run(server, files, tmp_path):
    def judged(paths=files, limit=None, **changes):
        judge = replace(Judge(server.url, "scripted"), **changes)
        judging = Judging(*map(read_answers, paths), judge, tmp_path / "out.jsonl", limit=limit)
        return summarize(judging.run())

    return judged


def counts(summary):
    return summary.wins, summary.draws, summary.losses, summary.unscored


def command(url, files, output):
    return ["judge", *map(str, files), "--judge-url", url, "--judge-model", "m", "-o", str(output)]


def test_files_are_joined_by_question_and_judged_in_both_orders(server, run):
    summary = run()
    assert counts(summary) == (20, 0, 20, 0)
    assert summary.order_flip_rate.value == 0
    assert len(server.requests) == 80
    assert {(r["temperature"], r["max_tokens"]) for r in server.requests} == {(0.2, 500)}
    assert all(p.baseline[0].text == f"base {p.turns[0][2:]}" for p in summary.comparison.pairs)


@pytest.mark.parametrize(("both", "expected"), [(True, (0, 40, 0, 0)), (False, (40, 0, 0, 0))])
def test_a_judge_that_prefers_the_first_answer_decides_nothing(server, run, both, expected):
    server.reply = lambda *_: "9 2"
    summary = run(both_orders=both)
    assert counts(summary) == expected
    assert summary.order_flip_rate.value == 100 if both else summary.order_flip_rate is None


def test_failures_are_unscored_and_only_failed_calls_are_made_again(server, run):
    sound = server.reply
    faults = {("q 1", "no"): 500, ("q 2", "no"): 400, ("q 3", "no"): "Both are fine."}
    server.reply = lambda q, first, second: faults.get((q, first)) or sound(q, first, second)
    summary = run()
    assert counts(summary) == (20, 0, 17, 3)
    assert summary.win_rate.value == pytest.approx(100 * 20 / 37)

    server.reply, server.requests = sound, []
    assert counts(run()) == (20, 0, 19, 1)
    assert len(server.requests) == 2


def test_a_judge_set_up_wrongly_stops_early_and_does_not_block_the_fix(server, run):
    sound, server.reply = server.reply, lambda *_: 404
    with pytest.raises(EngineError, match="keeps failing"):
        run(model="mistyped")
    assert len(server.requests) < 16
    server.reply = sound
    assert counts(run()) == (20, 0, 20, 0)


def test_a_run_can_grow_but_not_change(server, run, files):
    assert counts(run(limit=5)) == (5, 0, 5, 0)
    with pytest.raises(DataError, match="judge_model was 'scripted'"):
        run(model="other")
    with pytest.raises(DataError, match="not among these answers"):
        run(files[::-1])
    assert counts(run()) == (20, 0, 20, 0)
    assert len(server.requests) == 80


def test_calls_overlap_up_to_the_limit(server, run):
    together = threading.Barrier(4, timeout=60)
    server.reply = lambda *_: f"{together.wait() * 0} 0"
    assert counts(run(limit=2, concurrency=4)) == (0, 4, 0, 0)


def test_unshared_questions_are_left_out_and_named(run, files, jsonl, caplog):
    few = jsonl("few.jsonl", [{"prompt": "q 7", "response": "base"}])
    assert counts(run((files[0], few))) == (1, 0, 1, 0)
    assert "Left out 19 of the 20 questions in ours" in caplog.text
    with pytest.raises(DataError, match="no question in common"):
        run((files[0], jsonl("none.jsonl", [{"prompt": "other", "response": "a"}])))


def test_each_turn_is_judged_with_its_own_history(server, run, generated):
    ours = generated("a.jsonl", {("q1", "q2"): [["ours one", "ours two"]]})
    theirs = generated("b.jsonl", {("q1", "q2"): [["b1", "b2"]]})
    summary = run((ours, theirs), both_orders=False, concurrency=1)
    assert (summary.wins, summary.win_rate.questions) == (2, 1)
    first, second = (request["messages"][-1]["content"] for request in server.requests)
    assert "ours two" not in first
    places = [second.index(text) for text in ("q1", "q2", "ours one", "ours two", "b1", "b2")]
    assert places == sorted(places)


def test_a_killed_run_resumes_and_states_its_calls(server, files, tmp_path):
    arguments = [*command(server.url, files, tmp_path / "out.jsonl"), "--concurrency", "1"]
    assert json.loads(run_cli(*arguments, "--dry-run", "--json").stdout)["calls"] == 80
    assert not server.requests and not (tmp_path / "out.jsonl").exists()

    def kill_at_the_eleventh(*parts):
        if len(server.requests) == 11:
            process.kill()
            process.wait()
        return sound(*parts)

    sound, server.reply = server.reply, kill_at_the_eleventh
    process = subprocess.Popen([sys.executable, "-m", "untuned", *arguments])
    assert process.wait(120) != 0
    assert counts(summarize(read_verdicts(tmp_path / "out.jsonl"))) == (3, 0, 2, 35)

    result = run_cli(*arguments, "--json")
    assert result.stderr.startswith("70 calls to m, for 40 pairs in both orders; 10 more")
    report = json.loads(result.stdout)
    assert (report["wins"], report["losses"], report["calls"]) == (20, 20, 70)


def test_it_is_an_error_if_every_pair_is_unscored(server, files, tmp_path):
    server.reply = lambda *_: "I like both."
    result = run_cli(*command(server.url, files, tmp_path / "out.jsonl"), "--json")
    assert (result.returncode, result.stdout) == (1, "")
    assert "All 40 pairs" in result.stderr and "I like both." in result.stderr


def test_a_real_small_judge(instruct_server, jsonl, tmp_path):
    facts = {"What is 2 + 2?": "4", "What colour is grass?": "Green."}
    ours = jsonl("a.jsonl", [{"prompt": q, "response": a} for q, a in facts.items()])
    theirs = jsonl("b.jsonl", [{"prompt": q, "response": "Fish."} for q in facts])
    output = tmp_path / "out.jsonl"
    result = run_cli(*command(instruct_server, (ours, theirs), output), "--max-tokens", 12)
    pairs = read_verdicts(output).pairs
    assert [bool(verdict.text) for pair in pairs for verdict in pair.verdicts] == [True] * 4
    # A model this small seldom keeps to the format, and that must not count as a loss.
    assert result.returncode == all(pair.outcome == "unscored" for pair in pairs)


@needs_data
def test_replaying_the_papers_verdicts_gives_its_headline(server, tmp_path):
    names = ["llama2-13B_icl-oasstgpt_outputs_temp0.7", "davinci003_results"]
    names.append("llama2-13B_icl-oasstgpt_vs_davinci003_autoeval")
    paths = [DATA / "paper" / f"{name}.jsonl.gz" for name in names]
    released = defaultdict(list)
    for lines in zip(*(gzip.decompress(p.read_bytes()).splitlines() for p in paths), strict=True):
        ours, theirs, verdicts = map(json.loads, lines)
        for answer, text in zip(ours["response_list"], verdicts["autoeval_text_list"], strict=True):
            released[ours["prompt"], answer, theirs["response"]].append(text)
    server.reply = lambda *parts: released[parts].pop()

    output = tmp_path / "out.jsonl"
    assert run_cli(*command(server.url, paths[:2], output), "--single-order").returncode == 0
    report = json.loads(run_cli("report", output, "--json").stdout)
    assert [report[name] for name in ("wins", "draws", "losses", "unscored")] == [1176, 73, 251, 0]
    assert report["win_rate"] == pytest.approx(78.4)
