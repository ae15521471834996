import json
import shlex
import sys
from pathlib import Path

import pytest
from support import SMALL_MODEL, run_cli

from untuned import Pool

pytestmark = pytest.mark.usefixtures("home")


def pool_json(*arguments, **options):
    result = run_cli("pool", *arguments, "--json", **options)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def editor(old, new, status=0):
    script = (
        "import pathlib, sys; path = pathlib.Path(sys.argv[1]); "
        f"path.write_bytes(path.read_bytes().replace({old!r}, {new!r})); sys.exit({status})"
    )
    return {"VISUAL": "", "EDITOR": shlex.join([sys.executable, "-c", script])}


def test_an_import_says_what_became_of_every_row():
    table = "question,answer\nA?,a\nA?,a\nB?,\nC?,c\n"
    first, reason = run_cli("pool", "add", "faq", stdin=table).stdout.splitlines()
    assert first == "Added 2 to 'faq'; 1 duplicate, 1 skipped."
    assert reason.startswith("  1 skipped: ") and "answer" in reason
    again = pool_json("add", "faq", "-", stdin=table)
    assert (again["added"], again["duplicates"], again["skipped"], again["demos"]) == (0, 3, 1, 2)


def test_a_demo_from_adding_to_removal_shows_in_the_next_prompt():
    id = pool_json("add", "mine", "--question", "Who runs Zorbia?", "--answer", "Ann.")["id"]
    assert pool_json("search", "mine", "Zorbia", "--retriever", "bm25")["demos"][0]["id"] == id
    assert pool_json("edit", "mine", id, "--answer", "Bob.", "--pin")["pinned"]
    assert "Answer:\nBob." in run_cli("pool", "show", "mine", id).stdout
    assert run_cli("pool", "list", "mine").stdout == f"{id}  [pinned] Who runs Zorbia?\n"
    assert {"name": "mine", "demos": 1} in pool_json("list")["pools"]
    options = ["--model", SMALL_MODEL, "--pool", "starter", "--pool", "mine", "--method", "static"]
    prompt = json.loads(run_cli("prompt", "Hello?", *options, "--json").stdout)
    assert (prompt["demos"][0]["answer"], prompt["demos"][1]["pool"]) == ("Bob.", "starter")
    assert pool_json("remove", "mine", id)["removed"] == 1
    assert pool_json("list", "mine")["demos"] == []


def test_the_editor_changes_only_what_the_user_changed():
    demo = Pool("mine").add("Keep\r\n=== answer ===\nthis \n", "Old text.")
    saved = pool_json("edit", "mine", demo.id, env=editor(b"Old", b"New\n\n  indented"))
    assert (saved["question"], saved["answer"]) == (demo.question, "New\n\n  indented text.")


@pytest.mark.parametrize(
    "env", [editor(b"=== answer ===", b"typed"), editor(b"Old", b"typed", 1), editor(b"Old", b"")]
)
def test_a_failed_edit_changes_nothing_and_keeps_the_text(env, tmp_path):
    demo = Pool("mine").add("Why?", "Old")
    result = run_cli("pool", "edit", "mine", demo.id, env=env | {"TMPDIR": str(tmp_path)})
    assert (result.returncode, list(Pool("mine"))) == (1, [demo])
    assert "Why?" in Path(result.stderr.split()[-1]).read_text()


def test_an_export_comes_back_unchanged(tmp_path):
    pool = Pool("mine")
    pool.edit(pool.add("=1+1", "first").id, answer='Two,\r\n"really" 🙂', pinned=True)
    assert pool_json("export", "mine", "-o", tmp_path / "out.csv")["exported"] == 1
    assert "'=1+1" in (tmp_path / "out.csv").read_text()
    Pool("from-csv").add_files(tmp_path / "out.csv")
    run_cli("pool", "add", "from-lines", stdin=run_cli("pool", "export", "mine").stdout)
    assert list(Pool("from-csv")) == list(Pool("from-lines")) == list(pool)


def test_check_lists_its_findings(tmp_path):
    Pool("mine").add("Why is the sky blue?", "Air.")
    twin = Pool("mine").add("why is the sky blue", "Air.\nQuestion: why?")
    (against := tmp_path / "test.txt").write_text("Why is the sky blue?\nWhat is rain?\n")
    arguments = ["check", "mine", "--model", SMALL_MODEL, "--against", against]
    report = pool_json(*arguments, "--method", "paper")
    assert [one["id"] for one in report["near_duplicates"] + report["markers"]] == [twin.id] * 2
    assert "Evaluation questions in the pool: 1 of 2." in run_cli("pool", *arguments).stdout


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["show", "nope", "1"], 1, "The pools are: starter"),
        (["remove", "starter", "1"], 1, "no demo '1'"),
        (["remove", "starter"], 2, "--all"),
        (["add", "mine", "--question", "Why?"], 2, "--answer"),
        (["add", "mine", "absent.csv"], 1, "absent.csv"),
        (["export", "starter", "-o", "out.xlsx"], 2, ".csv"),
    ],
)
def test_mistakes_are_explained(arguments, status, message, tmp_path):
    result = run_cli("pool", *arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr
