"""The real `openai` package against the real small model."""

import asyncio

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support import SMALL_MODEL

FRANCE = "What is the capital of France?"


def ask(real, question=FRANCE, **fields):
    return real.client.chat.completions.create(**real.body(question, **fields))


def texts(completion):
    return [choice.message.content for choice in completion.choices]


def test_an_answer_is_the_librarys_in_openais_shape(real):
    completion = ChatCompletion.model_validate(real.post(question=FRANCE, temperature=0).json())
    expected = real.assistant.ask(FRANCE, temperature=0)
    assert texts(completion) == [expected.text]
    assert "Paris" in expected.text
    assert (completion.model, completion.choices[0].finish_reason) == (SMALL_MODEL, "stop")
    assert [demo["id"] for demo in completion.demos] == [demo.id for demo in expected.demos]
    usage = completion.usage
    assert usage.prompt_tokens == expected.prompt.tokens
    assert usage.completion_tokens == expected.tokens
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens


def test_streamed_samples_equal_whole_ones(real):
    fields = {"question": "Tell me a story.", "n": 3, "seed": 5, "temperature": 1}
    whole = ask(real, **fields)
    *raw, done = real.events(**fields, stream_options={"include_usage": True})
    chunks = [ChatCompletionChunk.model_validate(chunk) for chunk in raw]
    streamed, reasons = ["", "", ""], {}
    for chunk in chunks[:-1]:
        (choice,) = chunk.choices
        streamed[choice.index] += choice.delta.content or ""
        reasons[choice.index] = choice.finish_reason
    assert streamed == texts(whole)
    assert len(set(streamed)) > 1
    assert list(reasons.values()) == [choice.finish_reason for choice in whole.choices]
    assert chunks[0].demos == whole.demos
    assert all(chunk["usage"] is None for chunk in raw[:-1])
    assert (chunks[-1].choices, done) == ([], "[DONE]")
    assert chunks[-1].usage.completion_tokens == whole.usage.completion_tokens


def test_the_packages_stream_helper_gathers_the_answer(real):
    with real.client.chat.completions.stream(**real.body(FRANCE, temperature=0)) as stream:
        final = stream.get_final_completion()
    assert texts(final) == texts(ask(real, temperature=0))
    assert final.usage is None


def test_async_clients_at_once_get_their_own_answers(real):
    async def streamed(client, question):
        body = real.body(question, temperature=0, stream=True)
        chunks = await client.chat.completions.create(**body)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{real.url}/v1", api_key="unused") as client:
            return await asyncio.gather(
                streamed(client, "How many legs has a spider?"),
                streamed(client, "What is the capital of Freedonia?"),
                client.chat.completions.create(**real.body(FRANCE, temperature=0)),
            )

    spider, freedonia, france = asyncio.run(run())
    assert "eight" in spider
    assert "Marxburg" in freedonia
    assert "Paris" in texts(france)[0]


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_either_limit_cuts_the_answer(real, field):
    completion = ask(real, temperature=0, **{field: 3})
    assert (completion.usage.completion_tokens, completion.choices[0].finish_reason) == (
        3,
        "length",
    )


@pytest.mark.parametrize("stop", [" of", ["never", " of"]])
def test_a_stop_ends_the_answer(real, stop):
    assert texts(ask(real, temperature=0, stop=stop)) == ["The capital"]


def test_a_tiny_top_p_is_greedy(real):
    assert texts(ask(real, temperature=2, top_p=0.0001)) == texts(ask(real, temperature=0))


def test_a_chats_cache_outlasts_a_side_request(real):
    messages = [{"role": "user", "content": "Here is a list: " + "apple, pear, " * 20 + FRANCE}]
    fields = {"temperature": 0, "max_tokens": 4, "extra_body": {"method": "static"}}
    first = ask(real, messages=messages, **fields)
    ask(real, "### Task:\nGenerate a short title for the chat.", max_tokens=2)
    messages += [first.choices[0].message.model_dump(), {"role": "user", "content": "Go on."}]
    second = ask(real, messages=messages, **fields)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_a_remote_engine_is_served_too(remote):
    fields = {"temperature": 0, "max_tokens": 10}
    (whole,) = texts(ask(remote, **fields))
    chunks = ask(remote, stream=True, **fields)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole
    assert "Paris" in whole


def test_the_model_is_listed(real):
    assert [model.id for model in real.client.models.list()] == [SMALL_MODEL]
    assert real.client.models.retrieve(SMALL_MODEL).owned_by == "untuned"


@pytest.mark.parametrize("stream", [False, True])
def test_overflow_is_a_400_in_the_words_clients_look_for(real, stream):
    with pytest.raises(openai.BadRequestError, match="maximum context length is") as caught:
        ask(real, "word " * 9000, stream=stream)
    assert caught.value.code == "context_length_exceeded"
