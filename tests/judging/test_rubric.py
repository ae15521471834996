import pytest
from hypothesis import given
from hypothesis import strategies as st

from untuned.errors import InputError
from untuned.evals.answers import Answer
from untuned.evals.judging import Pair, Template
from untuned.evals.judging.rubric import read_verdict


@pytest.mark.parametrize(
    "reply",
    [
        "8 7.5\nWhy: 1 2",
        "\n 8,  7.5 \r\n",
        "**8/10 7.5/10**",
        "Scores: (8, 7.5).",
        "Assistant 1: 8, Assistant 2: 7.5",
        "<think>\n1 2\n</think>\n8 7.5",
    ],
)
def test_readable_verdicts(reply):
    assert read_verdict(reply).scores == (8, 7.5)
    assert read_verdict(reply, candidate_first=False).scores == (7.5, 8)


@pytest.mark.parametrize(
    "reply",
    ["", "8", "87", "8/10", "8 7 6", "nan nan", "-1 -1", "11 5", "Answer 1 beats 2", "Hm.\n8 7"],
)
def test_unreadable_verdicts(reply):
    verdict = read_verdict(reply)
    assert (verdict.outcome, bool(verdict.problem)) == ("unscored", True)


def test_zeros_draw_and_a_cut_first_line_is_not_trusted():
    assert read_verdict("0 0").outcome == "draw"
    assert read_verdict("8 1", cut=True).outcome == "unscored"
    assert read_verdict("8 1\nBecau", cut=True).outcome == "win"


TRICKY = st.lists(st.sampled_from(["{", "}", "{answer_2}", "{question}", r"\1", "%s"])).map("".join)


@given(TRICKY, TRICKY, TRICKY)
def test_braces_stay_text(question, ours, theirs):
    pair = Pair((question,), 0, (Answer(ours),), (Answer(theirs),))
    template = Template('{question}|{answer_1}|{answer_2}|{"a": {b}}', system="")
    [message] = template.messages(pair, candidate_first=False)
    assert message.content == f"{question}|{theirs}|{ours}|" + '{"a": {b}}'


def test_a_template_in_fastchats_shape(jsonl):
    record = {
        "system_prompt": "Be fair.",
        "prompt_template": "{question} {answer_1} {answer_2} {prompt}",
        "defaults": {"prompt": "Rate them."},
    }
    path = jsonl("prompt.jsonl", [record, record | {"system_prompt": "For code."}])
    assert Template.read(path) == Template(
        "{question} {answer_1} {answer_2} Rate them.", "Be fair."
    )


def test_a_template_must_show_both_answers():
    with pytest.raises(InputError, match=r"lacks \{answer_2}"):
        Template("{question} {answer_1}")
