import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import DATA, SMALL_MODEL, needs_data, run_cli

import untuned.assistant
from untuned.errors import EngineError, InputError, UntunedError
from untuned.evals.render import render
from untuned.evals.study import read_study, run_study, study_report

STUDY = f"""
[defaults]
model = "{SMALL_MODEL}"
pool = "pool.jsonl"
retriever = "bm25"
max_tokens = 8
temperature = 0

[arms.none]
method = "zero-shot"

[arms.all]
method = "paper"

[arms.head]
method = "static"
head_tokens = 30
retriever = "sentence-transformers/all-MiniLM-L6-v2"

[arms.theirs]
answers = "theirs.jsonl"

[sets.capitals]
questions = "capitals.jsonl"
"""
CAPITALS = {"Spain": "Madrid", "Italy": "Rome", "Japan": "Tokyo", "Peru": "Lima"}


@pytest.fixture
def study(tmp_path, pool, write_lines):
    asked = {f"What is the capital of {land}?": city for land, city in CAPITALS.items()}
    questions = [
        {"question": text, "answer": f"The capital is {city}.", "expect": city}
        for text, city in asked.items()
    ]
    write_lines("capitals.jsonl", *questions)
    write_lines("theirs.jsonl", *({"prompt": text, "response": "Rome"} for text in sorted(asked)))
    (tmp_path / "study.toml").write_text(STUDY)
    return tmp_path / "study.toml"


@pytest.fixture
def started(monkeypatch):
    """The model of each engine that is started."""
    models, start = [], untuned.assistant.start_engine

    def counted(settings, tokenizer):
        models.append(settings.model)
        return start(settings, tokenizer)

    monkeypatch.setattr(untuned.assistant, "start_engine", counted)
    return models


@pytest.fixture
def judge():
    """A judge that prefers the answer 'Rome'. Gives its URL and the prompts it has seen."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append(request["messages"][-1]["content"])
            answers = re.findall(r"<answer_\d>\n(.*?)\n</", seen[-1], re.DOTALL)
            scores = " ".join("9" if answer == "Rome" else "2" for answer in answers)
            choice = {"message": {"role": "assistant", "content": scores}, "finish_reason": "stop"}
            body = json.dumps({"choices": [choice]}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}", seen
        server.shutdown()


def run(path, **more):
    results = run_study(read_study(str(path)), path.parent / "out", **more)
    return json.loads(render(study_report(results), "json"))


def test_a_study_shares_its_model_and_runs_only_what_is_missing(study, started):
    run(study, sample=2)
    first = run(study)
    assert started == [SMALL_MODEL] * 2
    files = sorted((study.parent / "out").rglob("[!.]*.jsonl"))
    assert [len(file.read_text().splitlines()) for file in files] == [1 + 4] * 6

    arms = first["sets"]["capitals"]["arms"]
    score = {(arm, k): one["value"] for arm in arms for k, one in arms[arm]["scores"].items()}
    assert score["all", "loss"] < score["head", "loss"] < score["none", "loss"]
    gains = [score["none", "loss"] - score[arm, "loss"] for arm in ("head", "all")]
    assert score["head", "share_of_gain"] == pytest.approx(gains[0] / gains[1])
    assert arms["all"]["differences"]["loss"]["value"] == pytest.approx(-gains[1])
    assert arms["all"]["differences"]["loss"]["high"] < 0
    assert score["head", "uncached_demo_tokens"] == 0 < score["all", "uncached_demo_tokens"]
    assert (score["theirs", "contains_rate"], score["all", "contains_rate"]) == (25, 100)
    assert (arms["all"]["excluded_demos"], arms["theirs"]["run_here"]) == (1, False)

    assert run(study) == first
    assert len(started) == 2

    study.write_text(STUDY.replace("head_tokens = 30", "head_tokens = 60"))
    changed = run(study)["sets"]["capitals"]["arms"]
    assert [arm for arm in arms if changed[arm] != arms[arm]] == ["head"]


def test_a_study_is_judged_once(study, judge, write_lines):
    url, seen = judge
    rows = [{"prompt": f"What is the capital of {land}?", "response": "No"} for land in CAPITALS]
    write_lines("base.jsonl", *rows)
    study.write_text(
        '[arms.base]\nanswers = "base.jsonl"\n[arms.theirs]\nanswers = "theirs.jsonl"\n'
        '[sets."capitals.jsonl"]\nsample = 3\nmeasures = ["judge"]\nbaselines = ["base.jsonl"]\n'
    )
    assert "was not judged" in run(study)["notes"][0]
    command = ["compare", study, "--judge-url", url, "--judge-model", "judge", "--json"]
    for _ in range(2):
        report = json.loads(run_cli(*command, cwd=study.parent).stdout)["sets"]["capitals.jsonl"]
        assert len(seen) == 2 * 3 * 2
    assert [(one["wins"], one["draws"]) for one in report["judged"]] == [(0, 3), (3, 0)]
    assert report["arms"]["theirs"]["differences"]["win_rate:base.jsonl"]["value"] == 100
    assert "capital of" in (study.parent / "study-results/report.html").read_text()


def test_unreadable_verdicts_fail_the_command_but_not_the_other_measures(study, judge):
    (study.parent / "rubric.txt").write_text("{question} {answer_1} {answer_2}")
    study.write_text(
        '[arms.theirs]\nanswers = "theirs.jsonl"\n'
        '[sets."capitals.jsonl"]\nbaselines = ["capitals.jsonl"]\n'
        f'[judge]\nurl = "{judge[0]}"\nmodel = "judge"\ntemplate = "rubric.txt"\n'
    )
    result = run_cli("compare", study, "--json", cwd=study.parent)
    report = json.loads(result.stdout)
    assert result.returncode == 1
    assert "unscored" in report["failures"][0]
    assert "contains_rate" in report["sets"]["capitals.jsonl"]["arms"]["theirs"]["scores"]


def test_an_engine_without_log_probabilities_still_answers(study, monkeypatch):
    def refuse(*_, **__):
        raise EngineError("No log-probabilities here.")

    monkeypatch.setattr(untuned.assistant.Assistant, "logprobs", refuse)
    study.write_text(f'{STUDY}arms = ["all"]')
    report = run(study, sample=1)
    assert "has no loss" in report["failures"][0]
    assert report["sets"]["capitals"]["arms"]["all"]["scores"]["contains_rate"]["value"] == 100


def test_an_arm_beats_a_flag_which_beats_the_file_and_the_config():
    flags = {"model": "new", "revision": "r", "url": "http://127.0.0.1:1", "max_tokens": 5}
    study = read_study("small", flags | {"method": "random"}, {"model": "saved", "top_p": 0.5})
    fast, instruct = study.settings("fast", "xstest"), study.settings("instruct", "xstest")
    assert (fast.model, fast.method, fast.max_tokens, fast.top_p) == ("new", "fast", 5, 0.5)
    assert instruct.model.endswith("Instruct")
    assert (instruct.url, instruct.revision) == (None, None)
    assert read_study("small", saved={"model": "saved"}).settings("fast", "lima").model != "saved"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[defaults]", "[defaults", "not a study"),
        ("[defaults]", "version = 2\n[defaults]", "version is 2"),
        ("[defaults]", 'against = "nobody"\n[defaults]', "no arm 'nobody'"),
        ("head_tokens = 30", "head = 30", "'head' is not an option"),
        ('"zero-shot"', '"one-shot"', "Unknown method"),
        ('"theirs.jsonl"', '"theirs.jsonl"\nseed = 1', "both answers and settings"),
        ('"theirs.jsonl"', '"pool.json"', "no file"),
        ('"pool.jsonl"', '"no-such-pool"', "no-such-pool"),
        ("[sets.capitals]", "[sets.capitals]\nsample = 0", "sets.capitals.sample"),
        ("[sets.capitals]", '[sets.capitals]\nmeasures = ["bleu"]', "measures"),
        ("[sets.capitals]", '[sets.capitals]\nmeasures = ["ifeval"]', "instruction_id_list"),
        ("[sets.capitals]", '[sets.capitals]\nmeasures = ["judge"]', "baselines"),
        ("[sets.capitals]", '[sets.capitals]\nmodel = "other"', "cannot hold 'model'"),
    ],
)
def test_a_mistake_is_named_before_any_model_loads(study, started, old, new, message):
    study.write_text(STUDY.replace(old, new))
    with pytest.raises(UntunedError, match=message):
        run(study)
    assert not started


def test_the_shipped_studies_are_found_by_name():
    paper = read_study("paper")
    assert paper.settings("short-context", "lima").tail_tokens == 1000
    assert len(paper.arms_of("lima")) == 6
    with pytest.raises(InputError, match="paper, released, small"):
        read_study("large")


@needs_data
def test_the_released_study_gives_the_papers_tables(tmp_path):
    results = run_study(read_study("released"), tmp_path, data=DATA)
    found = {one["file"].rpartition("/")[2]: one for one in study_report(results).data["released"]}
    for row in json.loads((DATA / "paper/expected.json").read_text())["judgments"]:
        one = found[row["file"].removesuffix(".gz")]
        assert all(one[count] == row[count] for count in ("wins", "draws", "losses"))
        assert one["mean_characters"]
