"""hf:// addresses, through the real hub client against a stand-in on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, hf_api

from untuned.errors import DataError
from untuned.pool.readers import read_demos

DATA_SETS = {
    "single": ["README.md", "dataset_infos.json", "faq.csv"],
    "split": [
        "data/test-00000.csv",
        "data/train-00000-of-00002.csv",
        "data/train-00001-of-00002.csv",
    ],
    "subsets": ["de/train.csv", "en/train.csv"],
}


class Hub(BaseHTTPRequestHandler):
    """Each file holds one pair, whose question is the file's name."""

    def do_GET(self):
        path = urlsplit(self.path).path.removeprefix("/api")
        _, _, _, name, _, revision, *rest = path.split("/")
        file = "/".join(rest)
        if name == "gated":
            self.reply(403, error="GatedRepo")
        elif name not in DATA_SETS:
            self.reply(404, error="RepoNotFound")
        elif revision not in ("main", "v2"):
            self.reply(404, error="RevisionNotFound")
        elif self.path.startswith("/api"):
            files = [{"type": "file", "path": f, "size": 1, "oid": "0"} for f in DATA_SETS[name]]
            self.reply(200, json.dumps(files).encode())
        elif file in DATA_SETS[name]:
            self.reply(200, f"question,answer\n{file},{revision}\n".encode(), revision=revision)
        else:
            self.reply(404, error="EntryNotFound")

    do_HEAD = do_GET

    def reply(self, status, body=b"", error="", revision="main"):
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", hashlib.sha1(revision.encode()).hexdigest())
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield
        server.shutdown()


def demos(address):
    return list(read_demos(f"hf://datasets/owner/{address}"))


@pytest.mark.parametrize(
    ("address", "files"),
    [
        ("single", ["faq.csv"]),
        ("split", DATA_SETS["split"][1:]),
        ("split/data/test-00000.csv", ["data/test-00000.csv"]),
        ("subsets/en/", ["en/train.csv"]),
        ("subsets/*/train.csv", DATA_SETS["subsets"]),
    ],
)
def test_an_address_finds_its_files(address, files):
    assert [demo.question for demo in demos(address)] == files


def test_a_revision_is_fetched_and_then_works_offline(monkeypatch):
    (demo,) = demos("single@v2/faq.csv")
    assert (demo.answer, demo.source) == ("v2", "hf://datasets/owner/single@v2/faq.csv")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert demos("single@v2/faq.csv") == [demo]
    with pytest.raises(DataError, match="cannot be reached"):
        demos("single/faq.csv")


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("subsets", "several tables.*de/train.csv, en/train.csv"),
        ("single/other.csv", "no such file"),
        ("single/folder", "holds no JSON"),
        ("single@v9", "no such revision"),
        ("missing", "no such data set"),
        ("gated/faq.csv", "it is gated"),
        ("", "names no data set"),
    ],
)
def test_a_wrong_address_says_why(address, message):
    with pytest.raises(DataError, match=message):
        demos(address)
