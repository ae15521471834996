"""`ask`, `chat`, `prompt` and `cache`, each in a process of its own."""

import json
import os
import resource
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pexpect
import pytest
from servers import free_port
from support import SMALL_MODEL, run_cli

from untuned.hub import Checkpoint

QUICK = ["--model", SMALL_MODEL, "--head-tokens", "150", "--tail-tokens", "130"]


def test_ask_json_and_text_agree_and_need_no_network(assistant):
    assistant.load()
    offline = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"}
    flags = [*QUICK, "--seed", 3, "--max-tokens", 8, "-n", 2]
    found = json.loads(
        run_cli("ask", "Why is the sea salty?", *flags, "--json", env=offline).stdout
    )
    assert [(r["finish_reason"], r["tokens"]) for r in found["replies"]] == [("length", 8)] * 2
    assert found["usage"].keys() == {"prompt_tokens", "cached_tokens"}
    assert 0 < found["seconds"]["first_token"] <= found["seconds"]["total"]

    shown = run_cli("ask", *flags, "--demos", stdin="Why is the sea salty?\n", env=offline)
    assert all(reply["text"] in shown.stdout for reply in found["replies"])
    best = found["demos"][-1]
    assert f"{best['score']:.3f}  {best['id']}" in shown.stdout
    assert "cut at the limit of 8 tokens" in shown.stderr


def test_prompt_needs_no_weights_and_no_torch(tmp_path):
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / name).symlink_to(Checkpoint.open(SMALL_MODEL).folder / name)
    result = run_cli(
        "prompt", "Hi?", "--model", tmp_path, "--json", env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    found = json.loads(result.stdout)
    places = [found["text"].index(demo["answer"]) for demo in found["demos"]]
    assert len(places) > 5 and places == sorted(places)
    assert " torch\n" not in result.stderr


def test_help_imports_nothing_heavy():
    imports = run_cli("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr.split()
    assert "typer" in imports
    assert not {"numpy", "rich", "fastapi", "huggingface_hub"} & set(imports)


def test_a_flag_beats_the_environment_which_beats_the_config_file(home):
    (home / "config").mkdir()
    config = home / "config/config.toml"
    config.write_text(f'model = "{SMALL_MODEL}"\nmethod = "zero-shot"\nmax-tokens = 5')

    def limit(*flags, **env):
        return json.loads(run_cli("prompt", "Hi", "--json", *flags, env=env).stdout)["max_tokens"]

    assert limit() == 5
    assert limit(UNTUNED_MAX_TOKENS="6") == 6
    assert limit("--max-tokens", 7, UNTUNED_MAX_TOKENS="6") == 7
    config.write_text("modle = 'x'")
    assert f"In {config}: 'modle' is not an option" in run_cli("prompt", "Hi").stderr


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ([" "], 2, "The question is empty"),
        (["word " * 100, "--context", 64, "--method", "zero-shot"], 1, "is 64 tokens"),
        (["Hi", "--context", 9000], 1, "holds 8192 tokens, not 9000"),
        (["Hi", "--model", "./nowhere"], 1, "is not a folder"),
        (["Hi", "--model", "gpt2-like", "--engine", "onnx"], 1, "architecture gpt2"),
        (["Hi", "--pool", "broken.jsonl"], 1, "line 2"),
    ],
)
def test_bad_input_gets_a_message(tmp_path, arguments, code, cause):
    (tmp_path / "broken.jsonl").write_text('{"question": "a", "answer": "b"}\n{"question": "c\n')
    (tmp_path / "gpt2-like").mkdir()
    (tmp_path / "gpt2-like/config.json").write_text('{"model_type": "gpt2", "n_positions": 1024}')
    flags = ["--model", SMALL_MODEL, "--tokenizer", SMALL_MODEL]
    result = run_cli("ask", *flags, *arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (code, "")
    assert cause in result.stderr


@pytest.mark.parametrize(
    ("status", "error", "cause"),
    [
        (404, "RepoNotFound", "no such model"),
        (403, "GatedRepo", "is gated. Accept its terms"),
        (None, None, "cannot be reached"),
    ],
)
def test_a_model_that_cannot_be_fetched_gets_a_message(status, error, cause):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", error)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port if status else free_port()}"}
        result = run_cli("ask", "Hi", "--model", "someone/something", env=env)
        hub.shutdown()
    assert result.returncode == 1
    assert cause in result.stderr


def test_a_full_disk_is_named_and_two_first_runs_then_agree(cold_home):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    command = ["ask", "Hi", *QUICK, "--tail-tokens", "0", "--seed", "1", "--max-tokens", "6"]
    failed = run_cli(*command, preexec_fn=limit_files)
    assert (failed.returncode, "Free some disk space" in failed.stderr) == (1, True)

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    runs = [subprocess.Popen([sys.executable, "-m", "untuned", *command], **pipes) for _ in "ab"]
    answers, notes = zip(*(run.communicate() for run in runs), strict=True)
    assert [run.returncode for run in runs] == [0, 0]
    assert answers[0] == answers[1] != ""
    assert "".join(notes).count("Converting the model") == 1

    sizes = json.loads(run_cli("cache", "--json").stdout)["bytes"]
    assert sizes["models"] > 10**8 > sizes["heads"] > 10**6
    (kv,) = cold_home.glob("cache/heads/*/kv")
    kv.write_bytes(bytes(kv.stat().st_size))
    again = run_cli(*command)
    assert (again.stdout, "damaged" in again.stderr) == (answers[0], True)

    run_cli("cache", "clear", "models")
    sizes = json.loads(run_cli("cache", "--json").stdout)["bytes"]
    assert ("models" in sizes, "heads" in sizes) == (False, True)


def test_chat_in_a_terminal():
    flags = [*QUICK, "--temperature", "0", "--template", "Ask: {question}\\nReply: {answer}"]
    env = os.environ | {"PROMPT_TOOLKIT_NO_CPR": "1"}
    chat = pexpect.spawn(
        sys.executable, ["-m", "untuned", "chat", *flags], env=env, encoding="utf-8", timeout=200
    )

    def say(line, then):
        chat.expect_exact("\x1b[?2004h")  # The prompt is ready for keys.
        chat.send(line + "\r")
        chat.expect(then)

    say("Continue this count up to 500: one, two, three, four, five, six,", r"\x1b\[\?2004l")
    chat.expect("[A-Za-z]{3}")
    chat.sendintr()
    chat.expect("Stopped")
    say("/demos", "Demos in prompt order")
    say("\x1b[A", "Demos in prompt order")  # The up arrow brings back the last line.
    say("/reset", "New conversation")
    say("/retry", "Nothing has been asked")
    chat.expect_exact("\x1b[?2004h")
    chat.sendeof()
    chat.expect(pexpect.EOF)
    chat.close()
    assert chat.exitstatus == 0


def test_chat_retries_and_tells_of_dropped_turns():
    lines = ["Name a fruit.", "/retry", "word " * 300, "Name a tree. " * 12, "Name a fish. " * 12]
    flags = ["--model", SMALL_MODEL, "--method", "zero-shot", "--max-tokens", 12, "--seed", 2]
    result = run_cli("chat", *flags, "--context", 128, stdin="\n".join(lines))
    first, retried = result.stdout.split("\n\n")[:2]
    assert (result.returncode, first != retried) == (0, True)
    assert "maximum context length is 128" in result.stderr
    assert "Oldest turns dropped" in result.stderr
