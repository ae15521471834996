import asyncio

import pytest
from remote.standin import replies

from untuned.engines.remote.chat import ChatClient
from untuned.errors import EngineError, InputError
from untuned.records import Message


def complete(url, messages=({"role": "user", "content": "Hi"},), max_tokens=24, **options):
    async def run():
        async with ChatClient(url, "teacher", **options) as chat:
            return await chat.complete(messages, temperature=0, max_tokens=max_tokens)

    return asyncio.run(run())


def test_a_real_chat_model_answers(instruct_server):
    question = [Message("user", "What is the capital of France?")]
    reply = complete(instruct_server, question)
    assert "Paris" in reply.text
    assert complete(instruct_server, question, max_tokens=2).finish_reason == "length"


def says(content):
    return replies(200, {"choices": [{"message": {"content": content}, "finish_reason": "stop"}]})


def test_it_retries_and_sends_the_named_key(serve, monkeypatch):
    monkeypatch.setenv("TEACHER_KEY", "secret")
    server = serve(replies(429), replies(502), says("Hello"))
    assert complete(server.url, key_variable="TEACHER_KEY").text == "Hello"
    assert (len(server.bodies), server.keys) == (3, {"Bearer secret"})


def test_a_key_given_in_place_of_its_variable_is_not_shown(serve):
    with pytest.raises(InputError, match="no usable key") as refusal:
        complete(serve().url, key_variable="sk-secret")
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("fault", [replies(200, {"choices": []}), says(5), replies(200, "<html>")])
def test_a_reply_of_another_shape_is_an_error(serve, fault):
    with pytest.raises(EngineError, match="Check its URL"):
        complete(serve(fault).url)
