import asyncio

from untuned.engines.remote.chat import ChatClient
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
