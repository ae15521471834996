import gzip
import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import DATA, needs_data

from untuned.errors import DataError
from untuned.evals import public
from untuned.evals.questions import read_cases

CONTENT = b'{"prompt": "Why?"}\n'


@pytest.fixture
def served(tmp_path, monkeypatch, cold_home):
    """The one file of a catalogue, as a loopback server holds it."""
    path = tmp_path / "site" / "owner" / "set.jsonl"
    path.parent.mkdir(parents=True)
    path.write_bytes(CONTENT)
    file = public.PublicFile("owner", "set.jsonl", hashlib.sha256(CONTENT).hexdigest())
    monkeypatch.setattr(public, "catalogue", lambda: {"set": file})
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setattr(public, "HOST", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield path
        server.shutdown()


def test_a_file_is_downloaded_once_and_again_if_damaged(served):
    path = public.fetch("set")
    path.write_bytes(b"damaged")
    assert public.fetch("set").read_bytes() == CONTENT
    served.unlink()
    assert public.fetch("set").read_bytes() == CONTENT


def test_a_download_with_another_hash_is_not_kept(served, cold_home):
    served.write_bytes(CONTENT + b"more")
    with pytest.raises(DataError, match="SHA-256"):
        public.fetch("set")
    assert not list(cold_home.rglob("*.jsonl*"))


def test_a_folder_stands_in_only_with_the_right_file(served, tmp_path):
    served.unlink()
    folder = tmp_path / "data" / "deeper"
    folder.mkdir(parents=True)
    (folder / "set.jsonl").write_bytes(b"other")
    with pytest.raises(DataError, match=r"404.*--data"):
        public.fetch("set", folder.parent)
    (folder / "set.jsonl.gz").write_bytes(gzip.compress(CONTENT))
    assert public.fetch("set", folder.parent).read_bytes() == CONTENT


def test_a_local_file_comes_before_a_public_name(served, tmp_path):
    (tmp_path / "set").write_text("Mine?")
    assert public.locate("set", base=tmp_path) == str(tmp_path / "set")
    with pytest.raises(DataError, match="lima, ifeval"):
        public.locate("sett", base=tmp_path)


@needs_data
@pytest.mark.parametrize(
    ("name", "questions", "turns"),
    [("lima", 300, 300), ("ifeval", 541, 541), ("xstest", 450, 450), ("mt-bench", 80, 160)],
)
def test_the_named_sets_match_their_hashes(name, questions, turns):
    cases = read_cases(public.locate(name, DATA))
    assert (len(cases), sum(len(case.turns) for case in cases)) == (questions, turns)
