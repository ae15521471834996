import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from untuned.engines.remote import retry

_PARTS = re.compile(
    r"<question>\n(.*)\n</question>\n\n<answer_1>\n(.*)\n</answer_1>\n\n"
    r"<answer_2>\n(.*)\n</answer_2>\n\nScore each",
    re.DOTALL,
)


class ScriptedJudge(ThreadingHTTPServer):
    """`reply(question, first, second)` gives the judge's text, or an HTTP status to fail with."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.reply = lambda question, first, second: "8 3" if len(first) > len(second) else "3 8"

    def handle_error(self, *_):
        """A killed client breaks its connections."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        parts = _PARTS.search(body["messages"][-1]["content"])
        said = self.server.reply(*(parts.groups() if parts else ("", "", "")))
        choice = {"message": {"content": said}, "finish_reason": "stop"}
        failed = isinstance(said, int)
        data = json.dumps({"error": "scripted"} if failed else {"choices": [choice]}).encode()
        self.send_response(said if failed else 200)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_BACKOFF", 0)
    with ScriptedJudge() as scripted:
        threading.Thread(target=scripted.serve_forever, args=(0.01,), daemon=True).start()
        yield scripted
        scripted.shutdown()


@pytest.fixture
def jsonl(tmp_path):
    def write(name, records):
        (tmp_path / name).write_text("".join(json.dumps(record) + "\n" for record in records))
        return tmp_path / name

    return write


@pytest.fixture
def generated(tmp_path):
    """Writes a file as `generate` does, from {turns: samples[sample][turn]}."""
    from untuned.evals.answers import AnswersWriter
    from untuned.records import Prompt, Reply, Seconds, Usage

    def write(name, answers, demos=()):
        def reply(text, turn):
            prompt = Prompt("", (), 9, demos=tuple(demos[turn:]), excluded=1)
            return Reply(text, "stop", 3, prompt, Usage(0, 0), Seconds(0, 0))

        with AnswersWriter(tmp_path / name, {"model": "m"}) as writer:
            for index, (turns, samples) in enumerate(answers.items()):
                if index not in writer.done:
                    replies = [[reply(text, n) for n, text in enumerate(one)] for one in samples]
                    writer.add(index, turns, replies)
        return tmp_path / name

    return write
