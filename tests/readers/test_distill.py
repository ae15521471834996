import json
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import run_cli

from untuned.curate.distill import CUT_OFF, Teacher, distill
from untuned.errors import EngineError, InputError
from untuned.pool import Pool

pytestmark = pytest.mark.usefixtures("home")
QUESTIONS = [f"Question {number}?" for number in range(24)]


def answer(text, finish_reason="stop"):
    return 200, {}, {"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]}


def refusal(status, headers=None):
    return status, headers or {}, {"error": {"message": "No."}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        question = body["messages"][-1]["content"]
        self.server.asked.append(question)
        self.server.last = body, self.headers["Authorization"]
        status, headers, reply = self.server.script(question) or answer(question.upper())
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    """A teacher for faults: it shouts the question back, unless `script` gives another reply."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as fake:
        fake.asked, fake.script = [], lambda question: None
        fake.url = f"http://127.0.0.1:{fake.server_port}"
        fake.handle_error = lambda *_: None
        threading.Thread(target=fake.serve_forever, args=[0.01]).start()
        yield fake
        fake.shutdown()


def run(server, questions=QUESTIONS, concurrency=4, **settings):
    teacher = Teacher(server.url, "teacher", **settings)
    return distill(Pool("mine"), questions, teacher, concurrency=concurrency)


def test_a_real_teacher_makes_a_pool(instruct_server):
    questions = "What is the capital of France? Answer in one word.\nWrite a long story.\n"
    command = ["pool", "distill", "real", "-", "--teacher-url", instruct_server, "--json"]
    command += ["--teacher-model", "smol", "--temperature", 0, "--max-tokens", 40]
    first, second = (json.loads(run_cli(*command, stdin=questions).stdout) for _ in range(2))
    assert (first["added"], first["cut_off"], first["asked"]) == (1, 1, 2)
    assert (second["added"], second["cut_off"], second["asked"]) == (0, 1, 0)
    (demo,) = Pool("real")
    assert "Paris" in demo.answer
    assert demo.source == "distilled from smol"


def test_requests_run_together_and_the_pool_keeps_the_order(server):
    together = threading.Barrier(4, timeout=30)
    server.script = lambda question: together.wait() and None
    result = run(server, QUESTIONS + QUESTIONS[:2])
    assert (result.added, result.duplicates, result.asked) == (24, 2, 24)
    assert [(d.question, d.answer) for d in Pool("mine")] == [(q, q.upper()) for q in QUESTIONS]


def test_settings_and_the_key_reach_the_teacher_but_not_the_journal(server, monkeypatch):
    monkeypatch.setenv("TEACHER_KEY", "secret-key")
    settings = {"temperature": 0.2, "max_tokens": 9, "seed": 3}
    result = run(server, ["Hi"], system="Be brief.", key_variable="TEACHER_KEY", **settings)
    body, authorization = server.last
    assert settings.items() <= body.items()
    assert body["messages"][0] == {"role": "system", "content": "Be brief."}
    assert authorization == "Bearer secret-key"
    assert "secret-key" not in result.journal.read_text()


def test_unfit_answers_are_counted_and_only_a_higher_limit_asks_again(server):
    replies = {"a": answer("Cut", "length"), "b": answer(" "), "c": answer("x", "content_filter")}
    server.script = replies.get
    for max_tokens in (50, 50, 20):
        result = run(server, "abcd", max_tokens=max_tokens)
        assert result.left_out == {CUT_OFF: 1, "empty": 1, "ended with 'content_filter'": 1}
    assert [demo.question for demo in Pool("mine")] == ["d"]
    del replies["a"]
    assert run(server, "abcd", max_tokens=99).added == 1
    assert sorted(server.asked) == list("aabcd")


def test_retry_after_is_honoured(server):
    opens = time.monotonic() + 0.5
    server.script = lambda _: time.monotonic() < opens and refusal(429, {"Retry-After": "1"})
    assert run(server, ["Hi"]).added == 1
    assert len(server.asked) <= 2


def test_a_failed_run_keeps_its_answers_and_resumes(server):
    server.script = lambda question: question == QUESTIONS[10] and refusal(401)
    with pytest.raises(EngineError, match=r"401.*run the same command"):
        run(server)
    assert len(Pool("mine")) == len(server.asked) - 1
    server.script = lambda question: None
    run(server)
    assert len(Pool("mine")) == 24
    assert sorted(server.asked) == sorted([*QUESTIONS, QUESTIONS[10]])


def test_questions_that_always_fail_do_not_hold_up_the_rest(server):
    server.script = lambda question: question in QUESTIONS[:12] and refusal(400)
    for answered in (0, 12):
        with pytest.raises(EngineError, match="400"):
            run(server, concurrency=1)
        assert sum(question in QUESTIONS[12:] for question in server.asked) == answered
    assert len(Pool("mine")) == 12


def test_a_kill_loses_only_the_request_in_flight(server, tmp_path):
    path = tmp_path / "questions.txt"
    path.write_text("\n".join(QUESTIONS))
    command = ["pool", "distill", "mine", path, "--url", server.url, "--model", "teacher"]
    with subprocess.Popen([sys.executable, "-m", "untuned", *command, "--concurrency=1"]) as first:
        server.script = lambda question: question == QUESTIONS[10] and first.kill()
    server.script = lambda question: question == QUESTIONS[20] and refusal(400)
    result = run_cli(*command)
    assert result.returncode == 1
    assert "Added 23" in result.stdout
    assert QUESTIONS[20] in result.stderr
    assert sorted(server.asked) == sorted([*QUESTIONS, QUESTIONS[10]])


def test_nothing_is_asked_for_a_pool_that_cannot_be_written(server):
    with pytest.raises(InputError, match="cannot name a pool"):
        distill(Pool("../mine"), QUESTIONS, Teacher(server.url, "teacher"))
    assert not server.asked
