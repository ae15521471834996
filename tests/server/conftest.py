import json
import threading
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import httpx2
import openai
import pytest
from support import SMALL_MODEL

from untuned import Assistant, Pool
from untuned.engines.base import Engine
from untuned.server.access import Access
from untuned.server.run import Server, listen, url_of

SHORT = {"head_tokens": 150, "tail_tokens": 100}
DEMOS = [
    ("What is the capital of France?", "The capital of France is Paris."),
    ("What is the capital of Freedonia?", "The capital of Freedonia is Marxburg."),
    ("How many legs has a spider?", "A spider has eight legs."),
    ("Why is grass green?", "Its chlorophyll reflects green light."),
]


class ScriptedEngine(Engine):
    """Writes `text`, then finishes, fails with `error`, or waits if it `holds`."""

    context = 2048

    def __init__(self):
        self.text, self.error, self.holds = "Scripted.", None, False
        self.jobs = []

    def submit(self, job):
        for word in self.text.splitlines(keepends=True):
            job.write(0, word)
        if self.error:
            job.fail(self.error)
        elif not self.holds:
            self.finish(job)
        self.jobs.append(job)

    def finish(self, job):
        for sample in range(job.sampling.n):
            job.finish(sample, "stop")
        job.done()

    def logprobs(self, ids, start):
        raise NotImplementedError

    def describe(self):
        return {}

    def close(self):
        pass


@dataclass
class Site:
    """A server on a free loopback port, and clients for it."""

    url: str
    assistant: Assistant
    server: Server
    thread: threading.Thread
    http: httpx2.Client
    client: openai.OpenAI

    @property
    def engine(self):
        return self.assistant.engine

    def body(self, question="Hello?", **fields):
        return {"model": "any", "messages": [{"role": "user", "content": question}], **fields}

    def post(self, headers=None, **fields):
        return self.http.post("/v1/chat/completions", json=self.body(**fields), headers=headers)

    def open(self, **fields):
        body = self.body(stream=True, **fields)
        return self.http.stream("POST", "/v1/chat/completions", json=body)

    def events(self, **fields):
        lines = self.post(stream=True, **fields).text.split("\n\n")
        data = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
        return [item if item == "[DONE]" else json.loads(item) for item in data]

    def in_progress(self):
        return self.http.get("/health").json()["requests"]

    def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "the condition never came true"
            time.sleep(0.01)


@contextmanager
def serving(assistant, **access):
    ready = threading.Event()
    server = Server(assistant, Access(**access), ready.set)
    # Always on loopback, whatever host the rules under test are told.
    with listen(Access(port=0)) as listener:
        url = url_of(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        assert ready.wait(60)
        key = access.get("api_key", "unused")
        try:
            with (
                httpx2.Client(base_url=url, timeout=120, trust_env=False) as http,
                openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0) as client,
            ):
                yield Site(url, assistant, server, thread, http, client)
        finally:
            server.should_exit = True
            thread.join(60)


@pytest.fixture(scope="package")
def real(shared_home):
    """The real small model, on a small pool of its own."""
    pool = Pool("server-tests")
    for demo in DEMOS:
        pool.add(*demo)
    options = {"engine": "onnx", "pool": pool.name, "retriever": "bm25", "max_tokens": 16}
    with Assistant(SMALL_MODEL, **options, **SHORT) as assistant, serving(assistant.load()) as site:
        yield site
    pool.delete()


@pytest.fixture
def remote(llama_server):
    """Our server in front of a real llama-server."""
    options = {"engine": "llama-server", "url": llama_server, "retriever": "bm25"}
    with Assistant(SMALL_MODEL, **options, **SHORT) as assistant, serving(assistant.load()) as site:
        yield site


@pytest.fixture
def scripted(home, monkeypatch):
    """Starts a server with real prompts and pools over a `ScriptedEngine`."""

    def start(pool="own", **access):
        for demo in DEMOS:
            Pool("own").add(*demo)
        with monkeypatch.context() as patch:
            patch.setattr("untuned.assistant.start_engine", lambda *_: ScriptedEngine())
            assistant = Assistant(SMALL_MODEL, pool=pool, retriever="bm25", **SHORT).load()
        return stack.enter_context(serving(stack.enter_context(assistant), **access))

    with ExitStack() as stack:
        yield start


@pytest.fixture
def site(scripted):
    return scripted()
