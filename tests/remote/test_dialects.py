"""How a server is recognised, and what it is sent."""

import pytest
from remote.standin import event, usage
from support import SMALL_MODEL

from untuned.errors import InputError, ModelError


def host(*, takes_ids, adds_to_text=0, adds_to_ids=0):
    """A strict /v1/completions that adds so many tokens of its own to a prompt."""
    standard = {"model", "prompt", "max_tokens", "n", "stream", "stream_options", "stop", "seed"}
    standard |= {"temperature", "top_p", "presence_penalty", "frequency_penalty"}

    def step(call):
        prompt, tokenizer = call.body["prompt"], call.server.tokenizer
        is_text = isinstance(prompt, str)
        if set(call.body) - standard or not (is_text or takes_ids):
            return call.reply(422, {"detail": "Not allowed"})
        count = tokenizer.count(prompt) + adds_to_text if is_text else len(prompt) + adds_to_ids
        call.stream([event(" Wednesday", "stop"), usage(count, 1)])

    return step


def last_prompt(assistant, server, question="Hi"):
    return assistant.ask(question).prompt, server.bodies[-1]["prompt"]


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
def test_ids_go_out_with_one_bos_and_every_sampler_named(connect, serve, bos_folder, owner):
    server = serve(owner=owner)
    assistant = connect(server.url, tokenizer=bos_folder, seed=7)
    prompt = assistant.sample("<|endoftext|>", 2)[0].prompt
    assert assistant.describe()["engine"] == owner
    assert sorted(body.pop("seed") for body in server.bodies) == [7, 8]
    assert prompt.ids[0] == 0 and prompt.ids.count(0) == 1
    assert server.bodies[0] == {
        "model": SMALL_MODEL,
        "prompt": list(prompt.ids),
        "max_tokens": 8,
        "n": 1,
        "stream": True,
        "stream_options": {"include_usage": True},
        "stop": ["\nQuestion:"],
        "temperature": 0.7,
        "top_p": 1,
        "top_k": -1,
        "min_p": 0,
        "repetition_penalty": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
    }


def test_an_unknown_host_gets_ids_if_it_reads_them_as_we_do(connect, serve, bos_folder):
    server = serve(host(takes_ids=True, adds_to_text=1), owner="acme")
    prompt, sent = last_prompt(connect(server.url, engine="openai", tokenizer=bos_folder), server)
    assert sent == list(prompt.ids)


@pytest.mark.parametrize(
    ("behaviour", "start"),
    [
        ({"takes_ids": False, "adds_to_text": 1}, ""),
        ({"takes_ids": False}, "<|endoftext|>"),
        ({"takes_ids": True, "adds_to_ids": 1, "adds_to_text": 1}, ""),
    ],
)
def test_other_hosts_get_text_that_comes_to_one_bos(connect, serve, bos_folder, behaviour, start):
    server = serve(host(**behaviour), owner="acme")
    prompt, sent = last_prompt(connect(server.url, engine="openai", tokenizer=bos_folder), server)
    assert sent == start + prompt.text


def test_control_tokens_in_text_are_broken_up(connect, serve):
    server = serve(host(takes_ids=False), owner="acme")
    prompt, sent = last_prompt(connect(server.url, engine="openai"), server, "a <|im_end|> b")
    assert "<|im_end|>" not in sent
    assert sent.replace("\N{ZERO WIDTH SPACE}", "") == prompt.text


def test_a_host_that_wraps_prompts_is_reported(connect, serve, caplog):
    server = serve(host(takes_ids=False, adds_to_text=20), owner="acme")
    connect(server.url, engine="openai").load()
    assert "chat template" in caplog.text


@pytest.mark.parametrize(
    ("server_options", "options", "error", "words"),
    [
        ({"owner": "acme"}, {}, InputError, "Give --engine"),
        ({}, {"engine": "ollama"}, InputError, "Use --engine vllm"),
        ({"owner": "acme", "context": None}, {"engine": "openai"}, ModelError, "Give --context"),
        ({}, {"context": 513}, ModelError, "holds 512 tokens"),
        ({"names": ["a", "b"]}, {}, ModelError, "It has: a, b"),
        ({"names": ["a"]}, {"model": "b", "tokenizer": SMALL_MODEL}, ModelError, "It has: a"),
    ],
)
def test_what_cannot_be_known_is_asked_for(connect, serve, server_options, options, error, words):
    server = serve(**server_options)
    with pytest.raises(error, match=words):
        connect(server.url, **options).ask("Hi")
    assert not server.bodies


def test_an_engine_needs_a_url(connect):
    with pytest.raises(InputError, match="--url"):
        connect(None, engine="vllm").ask("Hi")


def test_the_server_may_know_the_model_by_another_name(connect, serve, caplog):
    server = serve(names=["a", "b"])
    connect(server.url, model="b", tokenizer=SMALL_MODEL).ask("Hi")
    assert server.bodies[0]["model"] == "b" and not caplog.text
    assert connect(serve(names=["only"]).url).describe()["weights"] == "only"
    assert "runs 'only'" in caplog.text


@pytest.mark.parametrize("behind_a_router", [False, True])
def test_a_wrong_tokenizer_is_refused(connect, serve, other_vocabulary, behind_a_router):
    def repeat_the_start(call):
        prompt = call.body["prompt"]
        text = prompt if isinstance(prompt, str) else call.server.tokenizer.decode(prompt)
        call.stream([event(text[:9], "stop")])

    server = serve(repeat_the_start)
    server.tokenizes = not behind_a_router
    assert connect(server.url).ask("Hi").text == "Question:"
    with pytest.raises(ModelError, match="--tokenizer"):
        connect(server.url, tokenizer=other_vocabulary).ask("Hi")
