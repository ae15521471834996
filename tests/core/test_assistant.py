"""The library, on the real small model."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import SMALL_MODEL

from untuned import Assistant, Message, Pool
from untuned.errors import InputError
from untuned.prompt.packing import shared_length

SHORT = {"head_tokens": 260, "tail_tokens": 140}
FRANCE = "What is the capital of France?"


def test_a_real_answer_ends_by_itself_and_streams_the_same(assistant):
    stream = assistant.stream(FRANCE, temperature=0)
    streamed = "".join(stream)
    reply = assistant.ask(FRANCE, temperature=0)
    assert "Paris" in reply.text
    assert (streamed, reply.finish_reason) == (reply.text, "stop")
    assert reply.tokens < 200
    assert reply.usage.cached_tokens == reply.usage.prompt_tokens - 2


def test_a_seed_gives_the_same_answers_cold_from_disk_and_warm(assistant):
    def answers(one):
        replies = one.sample("Tell me about owls.", 2, seed=5, max_tokens=24, **SHORT, **own)
        return [reply.text for reply in replies], replies[0].usage.cached_tokens

    own = {"template": "Ask: {question}\nReply: {answer}"}
    cold, cold_cached = answers(assistant)
    with Assistant(SMALL_MODEL, engine="onnx") as fresh:
        from_disk, disk_cached = answers(fresh)
        fresh.sample("Something else, with more rows.", 3, max_tokens=600, stop=[" "], **SHORT)
        warm, warm_cached = answers(fresh)
    assert cold == from_disk == warm
    assert cold[0] != cold[1]
    assert cold_cached == 0 < disk_cached < warm_cached


def test_batched_answers_equal_lone_ones(assistant):
    def ask(topic):
        return assistant.ask(f"Describe {topic}.", seed=1, max_tokens=4 * len(topic), **SHORT).text

    topics = ["rain", "a violin", "Mars"]
    with ThreadPoolExecutor() as threads:
        together = list(threads.map(ask, topics))
    assert together == [ask(topic) for topic in topics]


def test_max_tokens_is_clamped_to_the_room_left():
    with Assistant(SMALL_MODEL, method="zero-shot", context=30, engine="onnx") as assistant:
        reply = assistant.ask("Tell a long story about a dragon.", temperature=0)
    assert (reply.finish_reason, reply.tokens + reply.usage.prompt_tokens) == ("length", 30)


@pytest.mark.parametrize("method", ["fast", "paper", "static", "random"])
@pytest.mark.parametrize("size", [0, 2])
def test_tiny_pools_work(tmp_path, method, size):
    rows = [{"prompt": f"Question {i}?", "final_return": "<|endoftext|>"} for i in range(size)]
    (tmp_path / "pool.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with Assistant(SMALL_MODEL, pool=tmp_path / "pool.jsonl") as assistant:
        prompt = assistant.prompt("Question 1?", method=method)
    assert len(prompt.demos) == size
    assert 0 not in prompt.ids


def test_the_head_is_shared_and_the_tail_fits_the_question(assistant):
    code, food = map(assistant.prompt, ["Reverse a list in Python.", "My soup is too salty."])
    assert 1000 < code.head_tokens == food.head_tokens <= 1200
    assert code.ids[: code.head_tokens] == food.ids[: code.head_tokens]
    assert "python" in code.demos[-1].answer.lower()
    assert code.demos[-1].score > code.demos[-2].score


def test_random_demos_follow_the_seed_and_the_question(assistant):
    def drawn(question, seed):
        return assistant.prompt(question, method="random", seed=seed).demos

    assert drawn("a", 1) == drawn("a", 1) != drawn("a", 2)
    assert drawn("a", 1) != drawn("b", 1)


def test_a_follow_up_retrieves_from_the_conversation(assistant):
    chat = [Message("user", "How do I undo a git commit?"), Message("assistant", "Reset it.")]
    prompt = assistant.prompt([*chat, Message("user", "Why?")])
    assert any("git" in demo.answer for demo in prompt.demos[-2:])


def test_a_long_chat_stays_cached_and_still_finds_a_close_match(home):
    shop = Pool("shop")
    shop.add("When does the bakery open on Sundays?", "At 9:15.")
    chat, uncached = [], []
    with Assistant(SMALL_MODEL, pool=["starter", shop]) as assistant:
        previous = ()
        for question in [
            *(f"Tell me more about part {i}." for i in range(20)),
            "Sunday bakery hours?",
        ]:
            chat.append(Message("user", question))
            prompt = assistant.prompt(chat)
            uncached.append(prompt.tokens - shared_length(previous, prompt.ids))
            previous = prompt.ids
            chat.append(Message("assistant", "It is a part like any other. " * 10))
    assert max(uncached[5:]) < 200
    assert prompt.demos[-1].answer == "At 9:15."
    assert prompt.text.index("At 9:15.") > prompt.text.index("part 19")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"temprature": 1}, "'temprature' is not an option"),
        ({"temperature": float("nan")}, "temperature must be a number"),
        ({"max_tokens": 0}, "max_tokens must be a whole number of at least 1"),
        ({"method": "best"}, "Unknown method 'best'. Use fast, paper"),
        ({"model": "other"}, "not an option that one request can change"),
        ({"n": 0}, "n must be"),
    ],
)
def test_bad_options_are_named(assistant, options, cause):
    with pytest.raises(InputError, match=cause):
        assistant.stream("Hello?", **options)
