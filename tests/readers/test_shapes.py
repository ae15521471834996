import json
from collections import Counter

import pytest
from support import DATA, needs_data

from untuned.errors import DataError
from untuned.pool.readers import read_demos, read_questions

Q, A = "Why?", "Because."


def user(content=Q):
    return {"role": "user", "content": content}


def assistant(content=A):
    return {"role": "assistant", "content": content}


def message(id, parent, text, **others):
    role = "assistant" if parent else "prompter"
    return {"message_id": id, "parent_id": parent, "role": role, "text": text} | others


SYSTEM = {"role": "system", "content": "Be brief."}
LATER = [user("And?"), assistant("No more.")]
SHAPES = {
    "paper": {"prompt": Q, "final_return": A},
    "alpaca": {"instruction": Q, "input": "", "output": A, "text": "### Instruction: other"},
    "orca": {"system_prompt": "Be brief.", "question": Q, "response": A},
    "input-output": {"input": Q, "output": A, "user": "ada"},
    "faq": {"Q": Q, "A": A},
    "faq-plural": {" Questions: ": Q, "ANSWERS": A},
    "faq-worded": {"Customer question": Q, "Question ID": 7, "Our answer": A},
    "faq-german": {"Frage": Q, "Antwort": A},
    "faq-with-class": {"question": Q, "answer": A, "label": 0},
    "history": {"instruction": "And?", "output": "No more.", "history": [[Q, A]]},
    "lima": {"conversations": [Q, A, "And?"]},
    "ultrachat": {"id": "1", "data": [Q, A, "And?"]},
    "xtuner": {"conversation": [{"human": Q, "assistant": A}, {"human": "x", "assistant": "y"}]},
    "messages": {"messages": [SYSTEM, assistant("Hello!"), user(), assistant(), *LATER]},
    "bare-messages": [user(), assistant()],
    "messages-in-a-cell": {"messages": json.dumps([user(), assistant()])},
    "messages-elsewhere": {"log": [user(), assistant()]},
    "any-case": {"Conversations": [{"From": "Human", "Value": Q}, {"From": "GPT", "Value": A}]},
    "parts": {"messages": [user([{"type": "text", "text": Q}]), assistant([{"text": A}])]},
    "gemini": {"contents": [{"role": "user", "parts": [Q]}, {"role": "model", "parts": [A]}]},
    "trl-completion": {"prompt": [SYSTEM, user()], "completion": [assistant()]},
    "trl-preference": {"prompt": [user()], "chosen": [assistant()], "rejected": [assistant("x")]},
    "trl-implicit": {"rejected": [user(), assistant("x")], "chosen": [user(), assistant()]},
    "trl-kto": {"prompt": Q, "completion": A, "label": True},
    "ultrafeedback": {"prompt": Q, "chosen": [user(), assistant()], "rejected": []},
    "chosen-is-for-the-last-turn": {"prompt": [user(), assistant(), user("And?")], "chosen": "No."},
    "openai-preference": {"input": {"messages": [user()]}, "preferred_output": [assistant()]},
    "hh": {"chosen": f"\n\nHuman: {Q}\n\nAssistant: {A}\n\nHuman: x", "rejected": "\n\nHuman: y"},
    "hh-split": {"prompt": f"\n\nHuman: {Q}\n\nAssistant:", "chosen": f" {A}", "rejected": "x"},
    "guanaco": {"text": f"### Human: {Q}### Assistant: {A}### Human: And?"},
    "inst": {"text": f"<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\n{Q} [/INST] {A} </s><s>[INST] x"},
    "inst-unclosed": {"text": f"[INST]{Q}[/INST]{A}[INST]x[/INST]y"},
    "alpaca-text": {"text": f"Below is a task.\n\n### Instruction:\n{Q}\n\n### Response:\n{A}"},
    "chatml": {"text": f"<|im_start|>user\n{Q}<|im_end|>\n<|im_start|>assistant\n{A}<|im_end|>"},
    "vicuna": {"text": f"A chat. USER: {Q} ASSISTANT: {A} USER: And?"},
    "typed-dialogue": {"text": f"Human: {Q}\nAssistant: {A}\nHuman: And?"},
    "row-of-a-viewer": {"row_idx": 0, "row": {"question": Q, "answer": A}},
}  # fmt: skip


@pytest.fixture
def lines(tmp_path):
    def write(*records):
        path = tmp_path / "data.jsonl"
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return path

    return write


def pairs(path, **options):
    return [(demo.question, demo.answer) for demo in read_demos(path, **options)]


@pytest.mark.parametrize("record", SHAPES.values(), ids=SHAPES)
def test_each_shape_gives_its_opening_pair(record, lines, tmp_path):
    assert pairs(lines(record, record)) == [(Q, A)] * 2
    array = tmp_path / "array.json"
    array.write_text(json.dumps([record, record], indent=1))
    assert pairs(array) == [(Q, A)] * 2
    assert [question.text for question in read_questions(array)] == [Q] * 2


@pytest.mark.parametrize("extra", ["input", "context"])
def test_an_instruction_is_followed_by_its_input(extra, lines):
    record = {"instruction": "Sum up.", extra: "A text.", "response": A}
    assert pairs(lines(record)) == [("Sum up.\n\nA text.", A)]


def test_markers_in_an_ordinary_pair_stay_text(lines):
    question, answer = "What is [INST] x [/INST]?", "### Human: marks a turn.\n\nHuman: too"
    assert pairs(lines({"prompt": question, "completion": answer})) == [(question, answer)]


def test_numbers_keep_their_spelling(tmp_path):
    path = tmp_path / "sums.jsonl"
    path.write_text(
        "".join(f'{{"q": "x", "a": {a}}}\n' for a in ("0", "2.50", "1e3", "false", "NaN"))
    )
    assert [answer for _, answer in pairs(path)] == ["0", "2.50", "1e3", "false"]


def test_every_record_is_given_or_counted(lines):
    skipped = Counter()
    path = lines(
        {"question": Q, "answer": A},
        {"question": Q, "answer": " "},
        {"question": None, "answer": A},
        {"prompt": Q, "completion": A, "label": 0},
        {"messages": [user(), assistant("One moment.") | {"tool_calls": [{"id": "1"}]}]},
        {"messages": [user([{"type": "image_url"}, {"text": Q}]), assistant()]},
        {"messages": [{"role": "narrator", "content": Q}]},
        {"question": Q, "answer": "\ud83d"},
        None,
    )
    assert pairs(path, skipped=skipped) == [(Q, A)]
    assert skipped == {
        "no answer": 1,
        "no question": 2,
        "labelled as a bad answer": 1,
        "the first reply is a tool call or not an answer": 1,
        "not plain text": 1,
        "no turn has the role 'user' or 'human'": 1,
        "half of a Unicode character (a lone surrogate)": 1,
    }


REPLIES = [
    message("b", "a", "Unranked."),
    message("c", "a", "Deleted.", rank=0, deleted=True),
    message("d", "a", "Rejected.", rank=0, review_result=False),
    message("e", "a", "Worse.", rank=10),
    message("f", "a", A, rank=2),
]


def test_oasst_gives_the_best_sound_reply_in_any_order(lines):
    root = message("a", None, Q)
    assert pairs(lines({"prompt": root | {"replies": REPLIES}})) == [(Q, A)]
    skipped = Counter()
    assert pairs(lines(*REPLIES, root), skipped=skipped) == [(Q, A)]
    assert skipped.total() == 4


def test_named_columns_replace_the_usual_ones(lines):
    path = lines({"question": "x", "answer": "y", "Source": Q, "Target Text": A})
    (demo,) = read_demos(path, question_column="source", answer_column="Target Text")
    assert (demo.question, demo.answer, demo.source) == (Q, A, "data.jsonl")
    with pytest.raises(DataError, match=r"'Target Text'.*no column 'reply'"):
        pairs(path, answer_column="reply")


def test_a_file_without_pairs_shows_its_columns(lines):
    with pytest.raises(DataError, match=r"Columns found: 'foo', 'bar'.*--question-column"):
        pairs(lines({"foo": Q, "bar": A}))


def test_language_filter(lines):
    path = lines(*({"q": code, "a": A, "lang": code} for code in ("en", "pt-BR", "eo", "")))
    skipped = Counter()
    assert pairs(path, language="EN,pt", skipped=skipped) == [("en", A), ("pt-BR", A)]
    assert skipped == {"another language": 1, "no language stated": 1}
    with pytest.raises(DataError, match="Choose --language from: en, eo, pt-br"):
        pairs(path, language="e")
    with pytest.raises(DataError, match="Leave out --language"):
        pairs(lines({"q": Q, "a": A}), language="en")


def test_questions_keep_their_follow_ups_and_fields(lines):
    first, second = read_questions(lines({"turns": [Q, "And?"], "id": 8}, {"q": Q, "a": A}))
    assert (first.turns, first.answer, first.fields["id"]) == ((Q, "And?"), None, 8)
    assert (second.turns, second.answer) == ((Q,), A)


@needs_data
def test_published_samples_give_their_expected_pairs():
    samples = json.loads((DATA / "formats" / "expected.json").read_text())["files"]
    assert samples
    for sample in samples:
        path = DATA / "formats" / sample["file"]
        if not sample["pairs"]:
            with pytest.raises(DataError, match="'conversations'"):
                pairs(path)
            assert len(list(read_questions(path))) == sample["records"]
            continue
        found = pairs(path)
        counts = len(found), len(set(found)), len(dict(found))
        assert counts == (sample["pairs"], sample["distinct_pairs"], sample["distinct_prompts"])
