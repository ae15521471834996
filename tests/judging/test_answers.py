import pytest

from untuned.errors import DataError
from untuned.evals.answers import read_answers
from untuned.records import Demo

DEMOS = (Demo("first demo", "one"), Demo("second demo", "two"))


def test_a_resumed_file_stores_each_demo_once(generated):
    first = {("a", "b"): [["a1", "b1"], ["a2", "b2"]]}
    generated("out.jsonl", first, DEMOS)
    path = generated("out.jsonl", first | {("c",): [["c1"]]}, DEMOS)
    assert path.read_text().count("first demo") == 1

    answers = read_answers(path)
    assert answers.settings == {"model": "m"}
    assert tuple(answers.demos.values()) == DEMOS
    assert [(q.turns, q.excluded) for q in answers.questions] == [(("a", "b"), 1), (("c",), 1)]
    assert [(a.text, a.demo_ids) for a in answers.questions[0].samples[1]] == [
        ("a2", (DEMOS[0].id, DEMOS[1].id)),
        ("b2", (DEMOS[1].id,)),
    ]


@pytest.mark.parametrize(
    ("record", "texts"),
    [
        ({"prompt": "q", "response": ""}, [""]),
        ({"prompt": "q", "response_list": ["a", "b"]}, ["a", "b"]),
        ({"instruction": "q", "output": "a", "generator": "g"}, ["a"]),
    ],
)
def test_other_tools_files(jsonl, record, texts):
    [question] = read_answers(jsonl("theirs.jsonl", [record])).questions
    assert question.turns == ("q",)
    assert [sample[0].text for sample in question.samples] == texts


@pytest.mark.parametrize(
    "bad",
    [{"prompt": "q"}, {"prompt": "q", "response": None}, {"prompt": "q", "response_list": []}, 5],
)
def test_a_bad_record_is_named_by_its_line(jsonl, bad):
    with pytest.raises(DataError, match="Line 2 of"):
        read_answers(jsonl("bad.jsonl", [{"prompt": "q", "response": "a"}, bad]))
