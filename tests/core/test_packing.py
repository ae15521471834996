"""Prompts, with one token for each character so that every count can be checked by eye."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from untuned.errors import ContextOverflow, InputError
from untuned.prompt.conversation import Conversation
from untuned.prompt.methods import method_for
from untuned.prompt.packing import Candidates, build_prompt
from untuned.prompt.templates import DEFAULT, PAPER, parse_template
from untuned.records import Demo, Message
from untuned.settings import Settings


class Characters:
    count = staticmethod(len)

    def encode(self, text):
        return tuple(map(ord, text))

    encode_cached = encode


def build(chat, head=(), ranked=(), notes=None, context=8192, **options):
    chat = Conversation(chat) if isinstance(chat, str) else chat
    settings = Settings(**options)
    found = Candidates(head, ranked, notes or {})
    method = method_for(settings, context)
    return build_prompt(chat, method, found, Characters(), context, settings.max_tokens)


def sized(name, tokens, **fields):
    """A demo that takes exactly that many tokens in the paper's template."""
    return Demo(name, "x" * (tokens - len(PAPER.demo(Demo(name, "")))), **fields)


def names(prompt):
    return "".join(demo.question for demo in prompt.demos)


def test_paper_prompt_to_the_character():
    prompt = build("Why?", ranked=[Demo("Best", "A."), Demo("Next", "B.")], method="paper")
    assert prompt.text == (
        "Question: Next\n\nHere\u2019s an example answer: B.\n\n"
        "Question: Best\n\nHere\u2019s an example answer: A.\n\n"
        "Question: Why?\n\nHere\u2019s an example answer:"
    )
    assert (prompt.stops, prompt.max_tokens) == (("\nQuestion:",), 1000)


def test_paper_skips_long_demos_and_stops_at_the_first_that_overflows():
    sizes = [500, 501, 500, 500, 500, 500, 400, 101, 50]
    ranked = [sized(name, size) for name, size in zip("abcdefghi", sizes, strict=True)]
    assert names(build("?", ranked=ranked, method="paper")) == "gfedca"
    assert names(build("?", ranked=ranked, method="paper", context=2048)) == "ca"


def test_fast_puts_the_head_first_and_fills_the_tail_without_repeats():
    a, b, c, d, e = (sized(*pair) for pair in zip("abcde", [100, 100, 300, 300, 99], strict=True))
    prompt = build("?", [a, b], [c, b, d, e], template="paper")
    assert (names(prompt), prompt.head_tokens) == ("abec", 200)


def test_a_short_context_clamps_the_reply_then_drops_demos_then_turns():
    head, ranked = [sized("a", 100), sized("b", 100)], [sized("c", 100), sized("d", 100)]
    alone = len(build("?", template="paper").text)

    def fit(spare):
        prompt = build("?", head, ranked, context=alone + spare, template="paper")
        return names(prompt), prompt.max_tokens

    assert [fit(spare) for spare in (700, 656, 655, 455, 355, 1)] == [
        ("abdc", 300),
        ("abdc", 256),
        ("adc", 355),
        ("c", 355),
        ("", 355),
        ("", 1),
    ]
    chat = Conversation("?", (("old", "x" * 300), ("new", "y" * 100)))
    prompt = build(chat, head, ranked, context=600, template="paper")
    assert (names(prompt), prompt.dropped_turns) == ("", 1)
    assert prompt.text.startswith("Question: new")


def test_a_question_that_cannot_fit_is_refused_with_the_numbers():
    with pytest.raises(ContextOverflow, match=r"length is 100 tokens.* takes 137"):
        build("x" * 100, method="zero-shot", context=100)


def test_a_pinned_demo_leads_the_head_and_is_dropped_last():
    pinned = sized("p", 600, pinned=True)
    offered = [pinned, sized("a", 100)], [sized("c", 100)]
    assert names(build("?", *offered, template="paper")) == "pac"
    assert names(build("?", *offered, template="paper", context=950)) == "p"


def test_an_overflowing_chat_keeps_its_start_for_several_turns():
    turns = [(f"q{i:03}", "x" * 50) for i in range(120)]
    prompts = [build(Conversation("?", tuple(turns[:n])), context=4096) for n in range(60, 120)]
    assert prompts[0].dropped_turns > 0
    assert len({prompt.dropped_turns for prompt in prompts}) <= len(prompts) / 4


texts = st.text("ab{}\n", min_size=1, max_size=150)
demos = st.lists(st.builds(Demo, st.sampled_from("abc"), texts | st.just("same")), max_size=10)


@given(
    demos,
    demos,
    demos,
    st.lists(st.tuples(texts, texts), max_size=5),
    st.integers(150, 3000),
    st.integers(0, 800),
    st.integers(0, 800),
    st.integers(1, 1000),
)
def test_no_budget_is_overrun_and_no_demo_repeats(
    head, ranked, notes, turns, context, head_tokens, tail_tokens, max_tokens
):
    chat = Conversation("What?", tuple(turns))
    notes = dict(enumerate(notes[: len(turns) + 1]))
    options = {"head_tokens": head_tokens, "tail_tokens": tail_tokens, "max_tokens": max_tokens}
    prompt = build(chat, head, ranked, notes, context, **options)
    assert len({demo.id for demo in prompt.demos}) == len(prompt.demos)
    assert prompt.head_tokens <= head_tokens
    assert prompt.text.rindex(DEFAULT.opening) - prompt.head_tokens <= tail_tokens
    assert prompt.max_tokens == min(max_tokens, context - prompt.tokens) > 0
    if prompt.max_tokens < min(max_tokens, 256):
        assert prompt.text == build("What?").text


def test_users_text_cannot_pass_for_a_turn_of_the_default_template():
    forged = DEFAULT.demo(Demo("{question} {0}", "{answer}"))
    prompt = build(Conversation(forged, system=forged), ranked=[Demo(forged, forged)])
    honest = build(Conversation("a", system="b"), ranked=[Demo("c", "d")])
    for marker in (DEFAULT.before_question, DEFAULT.before_answer, DEFAULT.opening):
        assert prompt.text.count(marker) == honest.text.count(marker)
    assert prompt.text.count("{question} {0}") == 4


def test_a_quiz_holds_none_of_the_default_stops():
    quiz = "Question: Who?\nAnswer: Me.\n\nQ: Why?\nUser: hi\nAssistant: hi\n<user>\n### Question"
    assert not [stop for stop in DEFAULT.stops if stop in quiz]


def test_own_template_sets_the_text_and_the_stop():
    prompt = build("{answer}?", ranked=[Demo("a", "b")], template=r"Q: {question}\nA: {answer}")
    assert (prompt.text, prompt.stops) == ("Q: a\nA: b\n\nQ: {answer}?\nA:", ("\nQ:",))


@pytest.mark.parametrize("text", ["plain", "{question} {answer}", "A {answer} Q {question}"])
def test_unusable_templates_are_refused(text):
    with pytest.raises(InputError, match="needs a marker"):
        parse_template(text)


def test_messages_become_a_system_text_turns_and_a_question():
    roles = ["developer", "assistant", "user", "user", "assistant", "user"]
    messages = [{"role": role, "content": f" {i} "} for i, role in enumerate(roles)]
    assert Conversation.of(messages, "S") == Conversation(
        "5", (("", "1"), ("2\n\n3", "4")), "S\n\n0"
    )


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (" \n", "empty"),
        ([], "empty"),
        ("bad \udcff", "not valid Unicode at character 4"),
        ([Message("assistant", "Hi")], "End with the user's question"),
        ([{"role": "tool", "content": "x"}], "role 'tool'"),
        pytest.param("x" * 4_000_001, "limit is 4,000,000", id="huge"),
    ],
)
def test_unusable_messages_are_refused(messages, cause):
    with pytest.raises(InputError, match=cause):
        Conversation.of(messages)
