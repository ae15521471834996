import json
import re

import pytest
from support import DATA, needs_data, run_cli

from untuned.errors import DataError
from untuned.evals.answers import read_answers
from untuned.evals.judging import Judge, Judging, build_report, read_verdicts
from untuned.evals.render import render
from untuned.records import Demo

COUNTS = ("wins", "draws", "losses", "unscored")
HOSTILE = '<script>alert(1)</script><img src="x"> {{ 7 * 7 }} \ud800'


def figures(path):
    return json.loads(render(build_report([read_verdicts(path)]), "json"))


@pytest.fixture
def verdicts(server, generated, tmp_path):
    demos = (Demo("A demo", f"The demo's answer {HOSTILE}"), Demo("Another", "Its answer"))
    questions = [(f"q{n} {HOSTILE}",) for n in range(3)]
    ours = generated("a|[b](c).jsonl", {q: [[HOSTILE], ["no"]] for q in questions}, demos)
    theirs = generated("base.jsonl", {q: [["base"]] for q in questions})
    output = tmp_path / "verdicts.jsonl"
    Judging(read_answers(ours), read_answers(theirs), Judge(server.url, "m"), output).run()
    # The verdicts alone must be enough.
    ours.unlink()
    theirs.unlink()
    return output


@needs_data
def test_every_row_of_the_papers_tables():
    expected = json.loads((DATA / "paper" / "expected.json").read_text())["judgments"]
    result = run_cli("report", *(DATA / "paper" / row["file"] for row in expected), "--json")
    assert len(expected) == 14
    for row, report in zip(expected, json.loads(result.stdout)["reports"], strict=True):
        assert [report[name] for name in COUNTS] == [row.get(name, 0) for name in COUNTS]
        assert report["win_rate"] == pytest.approx(100 * row["wins"] / row["n"])
        assert report["questions"] == 300
        assert report["length_controlled_win_rate"] is not None


@needs_data
def test_alpaca_evals_leaderboard():
    folder = DATA / "eval"
    board = json.loads((folder / "expected.json").read_text())["alpaca_eval"]["leaderboard"]
    report = figures(folder / "alpaca_eval" / "gpt-3.5-turbo-1106" / "annotations.json.gz")
    assert [report[name] for name in COUNTS] == [64, 4, 737, 0]
    assert report["win_rate"] == pytest.approx(board["win_rate"])
    assert report["standard_error"] == pytest.approx(board["standard_error"])
    assert int(report["mean_characters"]) == board["avg_length"]


def test_the_papers_verdicts_without_their_answers(jsonl):
    rows = [{"autoeval_text_list": ["9 3\nx", "0 0"]}, {"autoeval_text_list": ["1 2", "?", None]}]
    report = figures(jsonl("a_vs_b_autoeval.jsonl", rows))
    assert [report[name] for name in COUNTS] == [1, 1, 1, 2]
    assert report["mean_characters"] is report["length_controlled_win_rate"] is None


def test_annotations_that_failed_are_unscored(jsonl):
    row = {"instruction": "q", "output_1": "a", "output_2": "b"}
    rows = [row | {"preference": value} for value in (2, 1.25, 0, None, float("nan"), -1)]
    report = figures(jsonl("annotations.json", rows))
    assert [report[name] for name in COUNTS] == [1, 1, 1, 3]
    assert report["win_rate"] == pytest.approx(100 * 1.75 / 3)


def test_our_verdicts_give_demos_and_lengths(verdicts):
    report = figures(verdicts)
    assert (report["mean_demos"], report["baseline_mean_demos"]) == (2, 0)
    assert report["mean_characters"] == (len(HOSTILE) + 2) / 2
    assert report["win_rate_interval"][0] < report["win_rate"] == 50


def test_the_page_stands_alone_and_text_stays_text(verdicts, tmp_path):
    assert run_cli("report", verdicts, "-o", tmp_path / "report.html").returncode == 0
    page = (tmp_path / "report.html").read_text("utf-8")
    assert not re.search(r"<(script|img|link)|https?:|url\(", page)
    assert "&lt;script&gt;" in page and "{{ 7 * 7 }}" in page and "<circle" in page
    assert page.count("The demo&#39;s answer") == 1
    assert set(re.findall(r'href="#(.*?)"', page)) == set(re.findall(r' id="(.*?)"', page))


def test_names_stay_text_in_markdown_and_the_terminal(verdicts):
    document = build_report([read_verdicts(verdicts)])
    assert r"| a\|\[b\](c) | 3 | 0 | 3 | 0 | 50.0 [" in render(document, "markdown")
    assert "a|[b](c) " in render(document, "table")


def test_a_narrow_terminal_splits_the_table_between_columns(verdicts, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    text = render(build_report([read_verdicts(verdicts)]))
    assert max(map(len, text.splitlines())) <= 60
    assert len(re.findall(r"\d \[[\d.]+, [\d.]+\]", text)) == 4


def test_a_report_never_overwrites_its_input(verdicts):
    before = verdicts.read_bytes()
    assert run_cli("report", verdicts, "-o", verdicts, "--format", "json").returncode == 2
    assert verdicts.read_bytes() == before


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"prompt": "q", "response": "a"}], "holds no verdicts"),
        ([{"autoeval_text_list": ["1 2"]}, {"autoeval_text_list": 3}], "Line 2"),
        ([{"autoeval_text_list": ["no"]}], "All 1 pairs"),
        ([{"autoeval_text_list": []}], "holds no pairs"),
    ],
)
def test_files_with_nothing_to_report(jsonl, records, message):
    with pytest.raises(DataError, match=message):
        figures(jsonl("file.jsonl", records))
