import gzip

import pytest

from untuned.errors import DataError
from untuned.journal import Journal, is_journal, read_journal

SETTINGS = {"pool": ("a", "b"), "seed": 1}
RECORDS = [{"text": "é\u2028\n\ud800"}, {"text": "two"}]


@pytest.fixture
def path(tmp_path):
    with Journal(tmp_path / "run.jsonl", "things", SETTINGS) as journal:
        journal.extend(RECORDS)
    return journal.path


def test_a_cut_at_any_byte_loses_and_repeats_nothing(path):
    whole = path.read_bytes()
    for end in range(whole.index(b"\n"), len(whole) + 1):
        path.write_bytes(whole[:end])
        with Journal(path, "things", SETTINGS) as journal:
            journal.extend(RECORDS[len(journal.records) :])
        assert path.read_bytes() == whole


def test_other_settings_are_refused_unless_ignored(path):
    with pytest.raises(DataError, match="seed was 1 and is now 2"):
        Journal(path, "things", SETTINGS | {"seed": 2})
    with Journal(path, "things", SETTINGS | {"seed": 2}, ignore=["seed"]) as journal:
        assert journal.records == RECORDS


def test_a_second_writer_is_refused_but_a_reader_is_not(path):
    with Journal(path, "things", SETTINGS):
        with pytest.raises(DataError, match="Another run"):
            Journal(path, "things", SETTINGS)
        assert read_journal(path, "things")[1] == RECORDS


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"version": 1', b'"version": 2', "Upgrade"),
        (b'"things"', b'"others"', "holds others"),
        (b'{"untuned"', b"my notes", "something else"),
        (b'"two"}', b'"tw', "Line 3"),
    ],
)
def test_a_file_that_cannot_be_resumed_is_left_alone(path, old, new, message):
    content = path.read_bytes().replace(old, new)
    path.write_bytes(content)
    with pytest.raises(DataError, match=message):
        Journal(path, "things", SETTINGS)
    assert path.read_bytes() == content


def test_a_gzipped_journal_is_read_but_not_appended_to(path):
    packed = path.with_suffix(".gz")
    packed.write_bytes(gzip.compress(path.read_bytes()))
    assert is_journal(packed)
    assert read_journal(packed, "things")[1] == RECORDS
    with pytest.raises(DataError, match="plain file"):
        Journal(packed, "things", SETTINGS)
