import json
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from untuned import Demo, Pool
from untuned.errors import DataError, InputError
from untuned.pool import Library, shipped

pytestmark = pytest.mark.usefixtures("home")


def numbered(count, tag="n"):
    return [Demo(f"Question {tag} {number}?", f"Answer {number}.") for number in range(count)]


def write(path, pairs):
    lines = (json.dumps({"question": q, "answer": a}) + "\n" for q, a in pairs)
    path.write_text("".join(lines))
    return path


def test_a_demo_keeps_its_id_and_source_through_edits():
    pool = Pool("mine")
    demo = pool.add("Who?", "Me.", source="notes")
    pool.edit(demo.id, question="Who is it?")
    pool.pin(demo.id)
    assert list(Pool("mine")) == [Demo("Who is it?", "Me.", "notes", demo.id, pinned=True)]
    assert pool.add("Who?", "Me.").id != demo.id
    assert len(pool) == 2


def test_duplicates_are_counted_and_cannot_be_made_by_an_edit():
    pool = Pool("mine")
    added = pool.extend(numbered(3) + numbered(2))
    assert (added.added, added.duplicates) == (3, 2)
    first, second, _ = pool
    with pytest.raises(InputError, match=first.id):
        pool.edit(second.id, first.question, first.answer)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text().filter(str.strip), st.text().filter(str.strip))
def test_any_text_comes_back_exactly(question, answer):
    demo = Pool("mine").get(Pool("mine").add(question, answer).id)
    assert (demo.question, demo.answer) == (question, answer)


@pytest.mark.parametrize("answer", ["", " \n", "\ud83d", None, 5])
def test_an_answer_that_is_not_text_is_refused(answer):
    with pytest.raises(InputError, match="answer"):
        Pool("mine").add("Why?", answer)
    assert Pool.names() == ["starter"]


def test_removal_is_all_or_nothing():
    pool = Pool("mine")
    pool.extend(demos := numbered(3))
    with pytest.raises(DataError, match="no demo 'nope'"):
        pool.remove(demos[0].id, "nope")
    pool.remove(demos[1].id)
    assert list(pool) == [demos[0], demos[2]]
    assert pool.delete() == 2
    assert Pool.names() == ["starter"]


@pytest.mark.parametrize(
    "name", ["../up", "a/b", "a\\b", "..", "", "a\n", "a\0", "x" * 300, "a.csv"]
)
def test_a_name_cannot_leave_the_data_folder(name, home):
    with pytest.raises(InputError, match="cannot name a pool"):
        Pool(name).add("Why?", "Because.")
    with pytest.raises(DataError, match="no pool or file"):
        len(Pool(name))
    assert not list(home.parent.rglob("*.db"))


def test_a_broken_second_file_changes_nothing(tmp_path):
    good = write(tmp_path / "good.jsonl", [("A?", "a"), ("B?", "b")])
    bad = tmp_path / "bad.jsonl"
    bad.write_text(good.read_text() + "{oops\n")
    with pytest.raises(DataError, match="line 3"):
        Pool("mine").add_files(good, bad)
    assert Pool.names() == ["starter"]


def test_a_kill_in_mid_import_changes_nothing_and_readers_are_not_held_up(home):
    pool = Pool("mine")
    pool.extend(before := numbered(2))
    script = """if True:
        import time
        from untuned import Demo, Pool
        def demos():
            yield from (Demo(f"Q{n}", "x" * 100_000) for n in range(800))
            print("written", flush=True)
            time.sleep(600)
        Pool("mine").extend(demos())
    """
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            assert (home / "data/pools/mine.db-wal").stat().st_size > 1e6
            assert list(pool) == before
        finally:
            writer.send_signal(signal.SIGKILL)
    assert list(pool) == before
    assert pool.extend(numbered(3)).added == 1


def test_two_writers_and_a_reader_lose_nothing():
    script = """if True:
        import sys
        from untuned import Demo, Pool
        for batch in range(20):
            Pool("mine").extend(Demo(f"{sys.argv[1]} {batch} {n}", "x") for n in range(10))
    """
    writers = [subprocess.Popen([sys.executable, "-c", script, tag]) for tag in "ab"]
    while any(writer.poll() is None for writer in writers):
        if "mine" in Pool.names():
            assert len(list(Pool("mine"))) % 10 == 0
    assert [writer.returncode for writer in writers] == [0, 0]
    assert len(Pool("mine")) == 400


def test_threads_can_make_the_starter_at_once():
    with ThreadPoolExecutor(4) as threads:
        (size,) = set(threads.map(lambda _: len(Pool("starter")), range(8)))
    assert size >= 300


def test_a_newer_format_is_refused(home):
    Pool("mine").add("Why?", "Because.")
    with closing(sqlite3.connect(home / "data/pools/mine.db")) as database:
        database.execute("PRAGMA user_version = 99")
    for use in (len, lambda pool: pool.add("How?", "So.")):
        with pytest.raises(DataError, match=r"version 99.*Upgrade"):
            use(Pool("mine"))


@pytest.mark.parametrize("start", [0, 60_000])
def test_a_damaged_pool_is_named_and_left_alone(home, start):
    Pool("mine").extend(numbered(2000))
    path = home / "data/pools/mine.db"
    damaged = path.read_bytes()[:start].ljust(path.stat().st_size, b"?")
    path.write_bytes(damaged)
    with pytest.raises(DataError, match=r"mine\.db.*restore"):
        Library(["mine", "starter"]).page(0, 2000)
    assert path.read_bytes() == damaged


def test_later_additions_leave_the_head_alone():
    pool, library = Pool("mine"), Library(["mine"])
    pool.extend(demos := numbered(50))
    head = library.head_order(10)
    assert head != demos[:10]
    pool.extend(numbered(500, "later"))
    assert library.head_order(10) == head
    pinned = pool.add("Name?", "Zed.", pinned=True)
    assert library.head_order(10) == [pinned, *head]


def test_combined_pools_take_their_head_from_the_starter():
    Pool("mine").extend(numbered(3))
    library = Library(["mine", "starter"])
    assert library.head_order(20) == Library(["starter"]).head_order(20)
    assert [demo.pool for demo in library.page(2, 2)] == ["mine", "starter"]
    assert library.page(10**30, 5) == []
    before = library.fingerprint()
    added = library.add("Name?", "Zed.")
    assert (added.pool, library.fingerprint() != before) == ("mine", True)
    library.remove(added.id)
    assert library.fingerprint() == before


def test_changes_to_the_starter_survive_an_upgrade(tmp_path, monkeypatch):
    def release(name, **files):
        (folder := tmp_path / name).mkdir()
        for stem, pairs in files.items():
            write(folder / f"{stem}.jsonl", pairs)
        monkeypatch.setattr(shipped, "FOLDER", folder)

    kept = ["edited", "removed", "pinned", "improved"]
    release("old", facts=[(question, "old") for question in [*kept, "withdrawn"]])
    pool = Pool("starter")
    ids = {demo.question: demo.id for demo in pool}
    pool.edit(ids["edited"], answer="mine")
    pool.remove(ids["removed"])
    pool.pin(ids["pinned"])
    pool.add("added", "mine")

    head = [("zebra", "new"), ("apple", "new"), ("mango", "new")]
    release("new", facts=[(question, "new") for question in kept], head=head)
    assert {demo.question: demo.answer for demo in pool} == dict(
        head, edited="mine", added="mine", pinned="new", improved="new"
    )
    assert pool.get(ids["improved"]).source == "model-written"
    order = [demo.question for demo in Library(["starter"]).head_order(10)]
    assert (order[:4], order[-1]) == (["pinned", "zebra", "apple", "mango"], "added")
    pool.delete()
    assert {demo.answer for demo in pool} == {"new"}


def test_a_file_is_a_read_only_pool_that_follows_its_content(tmp_path):
    path = write(tmp_path / "faq.jsonl", [("A?", "one")])
    library = Library([path])
    (demo,) = library.head_order(5)
    write(path, [("A?", "two")])
    (demo,) = library.head_order(5)
    assert demo.answer == "two"
    for change in (lambda: library.remove(demo.id), lambda: library.add("B?", "b")):
        with pytest.raises(DataError, match="pool add"):
            change()
    path.write_text("")
    assert library.search("A?", 5) == library.head_order(5) == []
    path.unlink()
    with pytest.raises(DataError, match="no pool or file"):
        len(library)


def test_appending_to_a_large_file_leaves_the_head_alone(tmp_path):
    pairs = [(demo.question, demo.answer) for demo in numbered(1000)]
    library = Library([write(tmp_path / "big.jsonl", pairs)])
    head = library.head_order(8)
    write(tmp_path / "big.jsonl", [*pairs, ("New?", "Yes.")])
    assert (len(library), library.head_order(8)) == (1001, head)
