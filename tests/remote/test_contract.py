"""What every engine must do, with SmolLM2-135M behind each.

The servers are real, and are started with defaults that would fail these tests if they applied.
Only SGLang is a stand-in.
"""

import asyncio
import re
from contextlib import ExitStack

import pytest
from remote.standin import SglangStandIn
from support import SMALL_MODEL

from untuned import Assistant
from untuned.engines.stream import Stream
from untuned.errors import ContextOverflow, EngineError
from untuned.records import Prompt, Sampling

ENGINES = ["onnx", "torch", "llama-server", "ollama", "openai", "sglang"]
SERVERS = {
    "llama-server": "llama_server",
    "openai": "llama_server",
    "ollama": "ollama_server",
    "vllm": "vllm_server",
}
CONTEXT = 512
DAYS = "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday, " * 2 + "Monday,"
NUMBERS = "1, 2, 3, 4, 5, 6,"


@pytest.fixture(scope="module", params=[*ENGINES, pytest.param("vllm", marks=pytest.mark.slow)])
def options(request, shared_home):
    engine = request.param
    options = {"model": SMALL_MODEL, "retriever": "bm25", "context": CONTEXT, "engine": engine}
    with ExitStack() as stack:
        if engine in SERVERS:
            options["url"] = request.getfixturevalue(SERVERS[engine])
        if engine == "ollama":
            options |= {"model": "smol", "tokenizer": SMALL_MODEL}
        if engine == "torch":
            options |= {"device": "cpu", "precision": "float32"}
        if engine == "sglang":
            local = stack.enter_context(Assistant(SMALL_MODEL, engine="onnx", context=CONTEXT))
            options["url"] = stack.enter_context(SglangStandIn(local.engine, local.tokenizer)).url
        yield options


@pytest.fixture(scope="module")
def subject(options):
    with Assistant(**options) as assistant:
        yield assistant


def continuing(subject, text, max_tokens, stops=(), temperature=0, **sampling):
    prompt = Prompt(text, subject.tokenizer.encode(text), max_tokens, stops)
    return Stream(subject.engine, prompt, Sampling(temperature, **sampling))


def texts(stream):
    return [reply.text for reply in stream.collect()]


def test_it_names_itself_and_its_context(subject, options):
    assert subject.engine.describe()["engine"] == options["engine"]
    assert subject.context == CONTEXT - (6 if options["engine"] == "sglang" else 0)


def test_it_continues_the_raw_text_to_the_limit(subject):
    (reply,) = continuing(subject, DAYS, 5).collect()
    assert reply.text == "Tuesday, Wednesday, Thursday"
    assert (reply.finish_reason, reply.tokens) == ("length", 5)
    assert 0 < reply.seconds.first_token <= reply.seconds.total


def test_no_penalty_or_stop_of_its_own_applies(subject):
    text = "The capital of France is Paris. " * 3 + "The capital of France is"
    assert texts(continuing(subject, text, 2)) == ["Paris."]


def test_no_top_k_of_its_own_applies(subject):
    drawn = texts(continuing(subject, "The", 1, temperature=2, seed=1, n=56))
    assert len(set(drawn)) > 40


@pytest.mark.parametrize("top_p", [0, 0.01])
def test_top_p_applies(subject, top_p):
    stream = continuing(subject, DAYS, 3, temperature=2, top_p=top_p, seed=1, n=2)
    assert texts(stream) == ["Tuesday, Wednesday"] * 2


def test_a_seed_repeats_samples_that_differ_from_each_other(subject):
    def draw(seed):
        return texts(continuing(subject, "My", 3, temperature=1.5, seed=seed, n=3))

    first = draw(2**64 - 1)
    assert len(set(first)) == 3
    assert draw(2**64 - 1) == first
    assert draw(None) != draw(None)


@pytest.mark.parametrize(
    ("stops", "text"),
    [
        (("day, Thu",), "Tuesday, Wednes"),
        (("a1", "a2", "a3", "a4", "a5", "Wed"), "Tuesday,"),
        ((" ",), "Tuesday,"),
    ],
    ids=["inside tokens", "more than servers take", "blank"],
)
def test_a_stop_ends_the_reply_and_is_left_out(subject, stops, text):
    stream = continuing(subject, DAYS, 40, stops)
    assert "".join(stream) == stream.reply.text == text
    assert stream.reply.finish_reason == "stop"
    assert 2 <= stream.reply.tokens <= 5


def test_the_end_of_text_token_ends_the_reply(subject):
    (reply,) = continuing(subject, "if __name__ == '__main__':\n    main()\n", 20).collect()
    assert (reply.text, reply.finish_reason) == ("", "stop")


def test_control_tokens_that_a_user_spells_stay_text(subject):
    (reply,) = continuing(subject, "a<|endoftext|>" * 5 + "a", 5).collect()
    assert reply.text.startswith("<") and reply.finish_reason == "length"


def test_characters_of_several_tokens_arrive_whole(subject):
    stream = continuing(subject, "🦊 龘 " * 4 + "🦊 龘", 30, ("龘 🦊",))
    assert "".join(stream) == "🦊"


def test_fast_finds_its_head_in_the_cache(subject, options, request):
    budgets = {"head_tokens": 280, "tail_tokens": 60, "demo_tokens": 110, "max_tokens": 1}
    subject.ask("Why is the sky blue?", **budgets)
    reply = subject.ask("How do I reverse a list in Python?", **budgets)
    head, cached = reply.prompt.head_tokens, reply.usage.cached_tokens
    if options["engine"] == "ollama":
        assert cached is None
        log = request.getfixturevalue("ollama_log").read_text()
        cached = int(re.findall(r"loading cache slot.* used=(\d+)", log)[-1])
    block = 128 if options["engine"] == "vllm" else 1
    assert 128 <= head // block * block <= cached < reply.usage.prompt_tokens


def test_a_prompt_can_fill_the_context_but_not_pass_it(subject):
    def question(tokens):
        return "Go" + " on" * (tokens - subject.prompt("Go", method="zero-shot").tokens)

    reply = subject.ask(question(subject.context - 1), method="zero-shot", temperature=0)
    assert (reply.usage.prompt_tokens, reply.tokens) == (subject.context - 1, 1)
    assert reply.finish_reason == "length"
    with pytest.raises(ContextOverflow):
        subject.ask(question(subject.context), method="zero-shot")


def test_requests_at_once_keep_their_own_text(subject):
    async def run():
        streams = [continuing(subject, text, 3) for text in (DAYS, NUMBERS) * 2]
        return await asyncio.gather(*(stream.acollect() for stream in streams))

    assert [reply.text for (reply,) in asyncio.run(run())] == ["Tuesday, Wednesday", "7,"] * 2


def test_it_goes_on_after_a_stream_is_closed(subject):
    with continuing(subject, NUMBERS, 400) as stream:
        assert next(iter(stream)) == "7"
    with pytest.raises(EngineError, match="not finished"):
        _ = stream.reply
    assert texts(continuing(subject, DAYS, 1)) == ["Tuesday"]


def test_logprobs_are_the_models_or_are_refused(subject, options):
    ids = subject.tokenizer.encode("The capital of France is Paris")
    if options["engine"] in ("llama-server", "ollama", "openai"):
        with pytest.raises(EngineError, match="no log-probabilities"):
            subject.engine.logprobs(ids, 3)
    else:
        # From transformers in float32.
        assert subject.engine.logprobs(ids, 3) == pytest.approx([-5.24, -1.13, -2.37], abs=0.3)


def test_closing_fails_the_unfinished_replies(options):
    with Assistant(**options) as assistant:
        pieces = iter(continuing(assistant, NUMBERS, 400))
        next(pieces)
    with pytest.raises(EngineError):
        list(pieces)
