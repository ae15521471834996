import csv
import io
import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from untuned.errors import InputError
from untuned.pool.export import FORMATS, write_demos
from untuned.pool.readers import read_demos
from untuned.records import Demo

ANY_TEXT = st.text(st.sampled_from("'=+-@ \t\r\n\",;a") | st.characters(codec="utf-8"), max_size=12)
TEXT = ANY_TEXT.map(str.strip).filter(bool)
IDS = st.sampled_from(["", "0123456789abcdef"])
DEMOS = st.lists(st.builds(Demo, TEXT, TEXT, ANY_TEXT, IDS, st.booleans()), min_size=1, max_size=4)


def exported(demos, format):
    file = io.BytesIO()
    assert write_demos(demos, file, format) == len(demos)
    return file.getvalue()


@given(DEMOS, st.sampled_from(FORMATS))
@example([Demo("'=1", "a\r\nb", "''@x"), Demo("'Tis", "- one")], "csv")
def test_an_export_comes_back_unchanged(tmp_path_factory, demos, format):
    path = tmp_path_factory.getbasetemp() / "export"
    path.write_bytes(exported(demos, format))
    assert list(read_demos(path)) == demos


def test_no_cell_is_a_formula():
    demos = [Demo("=1+1", "@SUM(A1)", " +1"), Demo("-2", "'Tis so", "\t=1")]
    rows = csv.DictReader(io.StringIO(exported(demos, "csv").decode("utf-8-sig")))
    assert [(row["question"], row["answer"], row["source"]) for row in rows] == [
        ("'=1+1", "'@SUM(A1)", "' +1"),
        ("'-2", "'Tis so", "'\t=1"),
    ]


def test_json_lines_hold_plain_text():
    demo = Demo("=1", "é", "mine", pinned=True)
    expected = {"id": demo.id, "question": "=1", "answer": "é", "source": "mine", "pinned": True}
    assert json.loads(exported([demo], "jsonl")) == expected


def test_rows_changed_in_a_spreadsheet(tmp_path):
    path = tmp_path / "edited.csv"
    path.write_text("id;question;answer;source;pinned\n1,2E+15;a;'=b;mine;TRUE\n;c;d;;\n")
    assert list(read_demos(path)) == [
        Demo("a", "=b", "mine", pinned=True),
        Demo("c", "d", path.name),
    ]


def test_an_unknown_format_is_refused():
    with pytest.raises(InputError, match="jsonl, csv"):
        exported([], "xml")
