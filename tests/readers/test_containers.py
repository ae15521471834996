import contextlib
import csv
import datetime
import gzip
import io
import json
import subprocess
import sys
import tracemalloc

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from untuned.errors import DataError, MissingExtra
from untuned.pool.readers import json_stream, read_demos, read_questions, read_records
from untuned.pool.readers.record import MAX_NESTING, MAX_RECORD_CHARACTERS

PAIRS = [
    ("What is a café?", "Coffee, tea; and “cake” – £3."),
    ("How do I loop?", 'Use:\n\n# a comment,]\nfor x in y:\n\tprint("x")'),
    ("007", "=1+1"),
]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
PRETTY = json.dumps(ROWS, indent=2)
GOOD = '{"q": "x", "a": "y"}\n'


def table(delimiter=",", ending="\n", header=("question", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=ending).writerows([header, *PAIRS])
    return text.getvalue()


def workbook(**sheets):
    book, data = openpyxl.Workbook(), io.BytesIO()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet for cell in row if cell.data_type == "f"):
            cell.data_type = "s"
    book.save(data)
    return data.getvalue()


def parquet(rows):
    data = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), data)
    return data.getvalue()


SAVED = {
    "lines": LINES,
    "lines-joined": "\ufeff" + LINES.replace("}\n", "}\ufeff").strip(),
    "lines-typed": "// Ours\n```json\n" + LINES.replace("}\n", ",},\r\n\r\n") + "```",
    "lines-utf-16": LINES.encode("utf-16"),
    "pretty-objects": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "array": json.dumps(ROWS),
    "array-last-comma": PRETTY[:-2] + ",\n]",
    "wrapped": json.dumps({"version": 1, "tags": ["a"], "questions": ROWS}),
    "wrapped-in-groups": json.dumps({"faq": [{"items": ROWS[:1]}, {"topic": "x", "qa": ROWS[1:]}]}),
    "keyed-by-id": json.dumps(dict(enumerate(ROWS))),
    "columns": json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}),
    "pandas": json.dumps({key: {i: row[key] for i, row in enumerate(ROWS)} for key in ROWS[0]}),
    "csv": table(),
    "csv-excel": table(ending="\r\n").encode("utf-8-sig"),
    "csv-windows": table(";", "\r\n").encode("cp1252"),
    "csv-notepad": table().replace("\n", "\r\n"),
    "csv-old-mac": table().replace("\n", "\r"),
    "csv-titled": "sep=;\nOur questions, 2024;\n;\n" + table(";") + ";\n",
    "csv-fenced": f"```csv\n{table()}```\n",
    "csv-worded": "Our FAQ\n" + table(";", header=("Customer question", "Our answer")),
    "tsv-unicode-text": table("\t", "\r\n").encode("utf-16"),
    "xlsx": workbook(
        notes=[["Read me"]],
        first=[["Our FAQ"], [], [None, "Q", "A"], [None, *PAIRS[0], "a note"]],
        second=[["Answer", "Question"], *(pair[::-1] for pair in PAIRS[1:])],
    ),
    "parquet": parquet(ROWS),
}


@pytest.fixture
def saved(tmp_path):
    def write(content, name="data"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


def pairs(path, **options):
    return [(demo.question, demo.answer) for demo in read_demos(path, **options)]


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_content_decides_the_container(content, saved):
    path = saved(content)
    assert pairs(path) == PAIRS
    assert pairs(saved(gzip.compress(path.read_bytes()), "wrong.csv")) == PAIRS


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_a_pipe_is_read(kind, saved):
    code = "from untuned.pool.readers import *; print([d.question for d in read_demos('-')][1])"
    data = gzip.compress(saved(SAVED[kind]).read_bytes())
    output = subprocess.check_output([sys.executable, "-c", code], input=data)
    assert output.decode().strip() == PAIRS[1][0]


@pytest.mark.parametrize(
    ("encoding", "question"),
    [
        ("cp1252", "Is it £5?"),
        ("cp1251", "Почему небо голубое а трава зелёная?"),
        ("gbk", "天空为什么是蓝色的，草为什么是绿色的？"),
        ("cp932", "空はなぜ青いのですか。教えてください。"),
        ("utf-8", "Ã© \x1b[1m ½"),
    ],
)
def test_the_encoding_is_found_after_much_ascii(encoding, question, saved):
    text = "question,answer\n" + "a plain question,its answer\n" * 4000 + f"{question},yes\n"
    assert pairs(saved(text.encode(encoding)))[-1] == (question, "yes")


def test_tables_keep_text_as_written(saved):
    assert pairs(saved('q,a\n\'=1,"one\r\ntwo"\nNULL,N/A\n')) == [
        ("'=1", "one\r\ntwo"),
        ("NULL", "N/A"),
    ]
    assert pairs(saved('q\ta\n"Hi" means?\t5" of rain\n')) == [('"Hi" means?', '5" of rain')]


def test_a_markdown_rule_is_not_a_row(saved):
    assert pairs(saved("| Q | A |\n|:---| --- |\n| Why? | --- |\n")) == [("Why?", "---")]


def test_a_sheet_gives_values_as_shown(saved):
    values = [42, 0.1 + 0.2, True, datetime.datetime(2024, 1, 2)]
    path = saved(workbook(sums=[["q", "a"], *(["x", value] for value in values)]))
    assert [answer for _, answer in pairs(path)] == ["42", "0.3", "TRUE", "2024-01-02"]


def test_data_is_not_mistaken_for_a_header(saved):
    path = saved("foo;bar\nQuestion 1;Answer 1\nQuestion, 2;Answer, 2\n")
    with pytest.raises(DataError, match="Columns found: 'foo', 'bar'"):
        pairs(path)
    assert len(pairs(path, question_column="foo", answer_column="bar")) == 2


@pytest.mark.parametrize("header", ["", "Question\n", "Customer question\n"])
def test_plain_lines_are_questions(header, saved):
    lines = [
        "Question, is it raining?",
        "Answer this question",
        "Hi, what is this; a test?",
        "[1] why?",
        "Well, why?",
        "How?",
    ]
    path = saved(header + "\n\n".join(lines), "list.csv" if header else "list.txt")
    assert [question.text for question in read_questions(path)] == lines


def test_records_know_their_line(saved):
    assert [record.line for record in read_records(saved(PRETTY))] == [2, 6, 10]
    assert [record.line for record in read_records(saved(table()))] == [2, 3, 8]


def nested(depth):
    return '{"q": "x", "a": "y", "z": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}\n"


LONG = "x" * MAX_RECORD_CHARACTERS
BROKEN = {
    "lacks-its-end": (GOOD * 2 + GOOD[:-2] + "\n" + GOOD, "line 3: this is not valid JSON"),
    "cut-in-a-string": (GOOD * 9000 + GOOD[:-3], "line 9001: this is not valid JSON"),
    "stray-text": (GOOD + "oops\n" + GOOD, "line 2: this is not valid JSON"),
    "array-cut": (PRETTY[:-2], "line 13: this is not valid JSON"),
    "commas": ("[{}" + "," * 200_000 + "]", "line 1: this is not valid JSON"),
    "digits": (GOOD + '{"a": ' + "9" * 5000 + "}", "line 2: .*too many digits"),
    "deep": (GOOD + nested(MAX_NESTING + 1), "line 2: .*100 levels"),
    "very-deep": (f"[{GOOD},{nested(100_000)}]", "line 2: .*100 levels"),
    "long": (GOOD + json.dumps({"q": "x", "a": LONG}), "line 2: .*4,000,000 characters"),
    "long-in-parts": (json.dumps({"conversations": [LONG[:999]] * 5000}), "line 1: .*4,000,000"),
    "long-cell": (f'q,a\nx,y\nx,"{LONG}"\n', "line 3: .*4,000,000 characters"),
    "long-parquet": (parquet([ROWS[0], {"question": "x", "answer": LONG}]), "line 2: .*4,000,000"),
    "open-quote": ('q,a\nx,"y\ny"\nx,"y\nx,y\n', "line 4: a quoted cell is not closed"),
    "wide": (",".join(map(str, range(1001))), "line 1: .*1,001 columns"),
    "bare-comma": ("q,a\nx,y\nx,yes, it is\n", "line 3: the row has 3 cells"),
    "bad-byte": ("q,a\nété,à\nx,".encode() + b"\xff\n", "line 3: the byte 0xFF"),
    "bad-byte-in-json": (LINES.encode() + b'{"q": "\xff"}', "line 4: the byte 0xFF"),
    "cut-gzip": (gzip.compress(LINES.encode())[:-9], "incomplete gzip"),
    "cut-parquet": (SAVED["parquet"][:-9], "damaged Parquet"),
    "cut-xlsx": (SAVED["xlsx"][:-99], "not a readable xlsx"),
    "xls": (b"\xd0\xcf\x11\xe0" + bytes(99), "Save it as xlsx or CSV"),
    "image": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not JSON, a table or Parquet"),
    "empty": ("", "it is empty"),
}


@pytest.mark.parametrize(("content", "message"), BROKEN.values(), ids=BROKEN)
def test_a_broken_file_says_where_and_why(content, message, saved):
    with pytest.raises(DataError, match=message):
        pairs(saved(content))


def test_the_limits_are_on_a_record_not_on_the_file(saved):
    rows = [{"q": "x", "a": LONG[:-100]}] * 2
    assert len(pairs(saved(json.dumps({"info": {}, "set": rows})))) == 2
    assert pairs(saved(nested(MAX_NESTING))) == [("x", "y")]


def test_a_source_that_is_no_file(tmp_path):
    for source, message in [(tmp_path, "is a folder"), (tmp_path / "none", "There is no file")]:
        with pytest.raises(DataError, match=message):
            pairs(source)


def test_parquet_names_its_extra(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(MissingExtra, match="'parquet' extra"):
        pairs(saved(SAVED["parquet"]))


@pytest.mark.parametrize(("head", "row"), [("", '{"q": "x", "a": "%s"}\n'), ("q,a\n", "x,%s\n")])
def test_line_based_files_stream(head, row, saved):
    path = saved(gzip.compress((head + row % ("y" * 10_000) * 3000).encode(), 1))
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_demos(path)) == 3000
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_importing_the_readers_loads_no_format_library():
    code = "import sys, untuned.pool.readers; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pyarrow", "openpyxl", "chardet", "huggingface_hub"} & set(loaded)


TEXT = st.text(st.sampled_from("a,;\t\n\"'\\#/ ]}é") | st.characters(codec="utf-8"), max_size=30)
TEXT_PAIRS = st.lists(st.tuples(*[TEXT.map(str.strip).filter(bool)] * 2), min_size=1, max_size=6)


@given(TEXT_PAIRS, st.sampled_from([None, 1]), st.integers(1, 40))
def test_json_text_survives_any_window(tmp_path_factory, written, indent, chunk):
    path = tmp_path_factory.getbasetemp() / "any.json"
    rows = [{"q": question, "a": answer, "n": -12.5e30} for question, answer in written]
    text = json.dumps({"size": 12345.678e-30, "data": rows}, indent=indent, ensure_ascii=False)
    path.write_bytes(text.encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_stream, "_CHUNK", chunk)
        assert pairs(path) == written


@given(TEXT_PAIRS, st.sampled_from(",;\t"))
def test_table_text_survives(tmp_path_factory, written, delimiter):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, lineterminator="\n", quoting=csv.QUOTE_ALL)
        writer.writerows([("question", "answer"), *written])
    assert pairs(path) == written


KEYS = st.sampled_from(
    [
        "question",
        "answer",
        "prompt",
        "chosen",
        "messages",
        "conversations",
        "turns",
        "text",
        "role",
        "content",
        "replies",
        "rank",
        "message_id",
        "parent_id",
        "label",
        "lang",
        "data",
        "history",
        "source",
        "id",
        "pinned",
        "0",
    ]
)
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1.5, "", "user", "assistant", "[INST]", "[1]"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=5),
    max_leaves=12,
)


@settings(max_examples=300)
@given(st.lists(VALUES, max_size=3))
def test_any_json_gives_whole_pairs_or_a_data_error(tmp_path_factory, values):
    path = tmp_path_factory.getbasetemp() / "odd.jsonl"
    path.write_text("\n".join(map(json.dumps, values)))
    with contextlib.suppress(DataError):
        assert all(question and answer for question, answer in pairs(path))
    with contextlib.suppress(DataError):
        assert all(question.text for question in read_questions(path))
