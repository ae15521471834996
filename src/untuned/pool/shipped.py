"""Keeps the `starter` pool in step with the package's files, without undoing a user's changes."""

import hashlib
import json
from functools import cache
from pathlib import Path

from untuned.pool.store import Store, text_hash
from untuned.records import Demo

STARTER = "starter"
FOLDER = Path(__file__).parent / "starter"
_SOURCE = "model-written"
_HEAD_FILE = "head.jsonl"
# Below every batch that a user adds, so that theirs never move the head.
_HEAD_BATCH, _OTHERS_BATCH = -1, 0


def is_current(store: Store) -> bool:
    (release,) = store.database.execute("SELECT release FROM state").fetchone()
    return bool(release == _release(FOLDER))


def upgrade(store: Store) -> None:
    """A three-way merge. The table `shipped` holds what the package supplied the last time.

    A demo is followed from release to release by its question, so a better answer arrives unless
    the user has edited or removed that demo.
    """
    if is_current(store):
        return
    execute = store.database.execute
    before = {key: (id, content) for key, id, content in execute("SELECT * FROM shipped")}
    for key, (demo, batch, place) in _shipped_demos().items():
        content = text_hash(demo.question, demo.answer)
        twin = store.with_text(demo.question, demo.answer)
        if key in before:
            id, old_content = before.pop(key)
            if not twin and (unedited := _unedited(store, id, old_content)):
                store.update(unedited, answer=demo.answer)
        else:
            id = twin.id if twin else store.insert(demo, batch)
        execute("INSERT OR REPLACE INTO shipped VALUES (?, ?, ?)", (key, id, content))
        place = content if place is None else place
        execute("UPDATE demos SET batch = ?, place = ? WHERE id = ?", (batch, place, id))
    for key, (id, old_content) in before.items():
        if (withdrawn := _unedited(store, id, old_content)) and not withdrawn.pinned:
            store.delete(id)
            execute("DELETE FROM shipped WHERE question_hash = ?", [key])
        else:
            execute("UPDATE demos SET batch = ? WHERE id = ?", (_OTHERS_BATCH, id))
    execute("UPDATE state SET release = ?", [_release(FOLDER)])


def _unedited(store: Store, id: str, content: int) -> Demo | None:
    demo = store.get(id)
    if demo and demo.source == _SOURCE and text_hash(demo.question, demo.answer) == content:
        return demo
    return None


def _shipped_demos() -> dict[int, tuple[Demo, int, int | None]]:
    """Each demo with its batch, and its place if that is fixed, by the hash of its question."""
    demos: dict[int, tuple[Demo, int, int | None]] = {}
    for path in _files(FOLDER):
        for line, text in enumerate(filter(bytes.strip, path.read_bytes().splitlines())):
            record = json.loads(text)
            demo = Demo(record["question"], record["answer"], _SOURCE)
            batch, place = (_HEAD_BATCH, line) if path.name == _HEAD_FILE else (_OTHERS_BATCH, None)
            demos.setdefault(text_hash(demo.question), (demo, batch, place))
    return demos


def _files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.jsonl"), key=lambda path: (path.name != _HEAD_FILE, path.name))


@cache
def _release(folder: Path) -> str:
    contents = (path.name.encode() + path.read_bytes() for path in _files(folder))
    return hashlib.sha256(b"".join(contents)).hexdigest()
