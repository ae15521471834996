"""What the contract suite cannot see from our side: each real server's own account."""

import re
import time

import httpx2
import pytest
from servers import CONTEXT
from support import SMALL_MODEL

from untuned.engines.stream import Stream
from untuned.errors import EngineError, InputError, ModelError
from untuned.records import Prompt, Sampling

VLLM = pytest.param("vllm", marks=pytest.mark.slow)
FIXTURES = {"llama-server": "llama_server", "ollama": "ollama_server", "vllm": "vllm_server"}
OLLAMA = {"model": "smol", "tokenizer": SMALL_MODEL, "context": 512}


@pytest.fixture
def url(request, kind):
    return request.getfixturevalue(FIXTURES[kind])


def counting(assistant, max_tokens, n=1):
    text = "1, 2, 3, 4, 5, 6,"
    prompt = Prompt(text, assistant.tokenizer.encode(text), max_tokens)
    return Stream(assistant.engine, prompt, Sampling(0, n=n))


@pytest.mark.parametrize("kind", ["llama-server", "ollama", VLLM])
def test_the_kind_and_context_are_found_from_the_url(connect, url, kind):
    found = connect(url).describe()
    assert (found["engine"], found["context"]) == (kind, 8192 if kind == "ollama" else CONTEXT)


@pytest.mark.parametrize("kind", ["llama-server", VLLM])
def test_a_wrong_tokenizer_is_refused(connect, url, other_vocabulary):
    with pytest.raises(ModelError, match="--tokenizer"):
        connect(url, tokenizer=other_vocabulary).load()


@pytest.mark.parametrize("kind", ["llama-server", "ollama"])
def test_a_wrong_tokenizer_spoils_no_text(connect, url, kind, other_vocabulary, caplog):
    options = OLLAMA if kind == "ollama" else {"engine": "openai"}
    assistant = connect(url, **options | {"tokenizer": other_vocabulary})
    assert counting(assistant, 3).collect()[0].text == "7,"
    assert "does not share the tokenizer" in caplog.text


@pytest.mark.parametrize("kind", ["llama-server", VLLM])
def test_closing_a_stream_stops_the_server(connect, url):
    def metric(name):
        page = httpx2.get(f"{url}/metrics", trust_env=False).text
        return float(re.search(rf"^\w+:(?:{name})\b\S* (\S+)$", page, re.MULTILINE)[1])

    steps = "n_decode_total|generation_tokens_total"
    before = metric(steps)
    with counting(connect(url), 1500, n=2) as stream:
        next(iter(stream))
    while metric("requests_processing|num_requests_running"):
        time.sleep(0.1)
    assert 0 < metric(steps) - before < 500


def test_closing_a_stream_stops_ollama(connect, ollama_server, ollama_log):
    assistant = connect(ollama_server, **OLLAMA)
    with counting(assistant, 450) as stream:
        next(iter(stream))
    # It has one slot, so the next request logs how much the last one left in it.
    counting(assistant, 1).collect()
    assert int(re.findall(r"loading cache slot.* cache=(\d+)", ollama_log.read_text())[-1]) < 300


def test_ollama_gets_the_bos_that_its_file_would_leave_out(
    connect, ollama_server, ollama_log, bos_folder
):
    reply = connect(ollama_server, **OLLAMA | {"tokenizer": bos_folder}).ask("Hi", max_tokens=1)
    read = re.findall(r"loading cache slot.* prompt=(\d+)", ollama_log.read_text())[-1]
    assert reply.prompt.ids[0] == 0 and int(read) == reply.prompt.tokens


def test_ollama_refuses_a_long_prompt_instead_of_cutting_it(connect, ollama_server):
    assistant = connect(ollama_server, **OLLAMA)
    undercounted = Prompt("one two " * 400, (1, 2, 3), 1)
    with pytest.raises(EngineError, match="exceeds the context"):
        Stream(assistant.engine, undercounted, Sampling()).collect()


def test_ollamas_templated_endpoint_is_not_used(connect, ollama_server):
    with pytest.raises(InputError, match="--engine ollama"):
        connect(ollama_server, engine="openai", **OLLAMA).load()
