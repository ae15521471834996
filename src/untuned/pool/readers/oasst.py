"""OpenAssistant's trees and flat messages: each opening prompt with its best-ranked reply."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from untuned.pool.readers.shapes import Exchange, text_of, truth

Message = dict[str, Any]


def is_flat_message(value: Any) -> bool:
    return isinstance(value, dict) and {"message_id", "role", "text"} <= value.keys()


def tree_root(value: Any) -> Message | None:
    """The opening message, if `value` is a whole tree."""
    root = value.get("prompt", value) if isinstance(value, dict) else None
    if not isinstance(root, dict) or "text" not in root:
        return None
    is_tree = isinstance(root.get("replies"), list) or (
        root is not value and "message_tree_id" in value
    )
    return root if is_tree else None


def of_tree(root: Message) -> Exchange:
    if not _is_kept(root):
        return Exchange(problem="deleted or rejected in review")
    listed = root.get("replies")
    replies = [reply for reply in listed if _is_answer(reply)] if isinstance(listed, list) else []
    return Exchange(text_of(root), text_of(min(replies, key=_rank, default=None)))


class Forest:
    """Gathers flat messages, in any order. It holds only opening prompts and their best replies."""

    def __init__(self, skipped: Counter[str]) -> None:
        self._skipped = skipped
        self._roots: list[Message] = []
        self._best: dict[str, Message] = {}
        self._replies = 0

    def add(self, message: Message) -> None:
        parent = text_of(message.get("parent_id"))
        if not parent:
            self._roots.append(message)
            return
        self._replies += 1
        if _is_answer(message) and text_of(message.get("message_tree_id")) in ("", parent):
            self._best[parent] = min(self._best.get(parent, message), message, key=_rank)

    def trees(self) -> Iterator[Message]:
        used = set()
        for root in self._roots:
            best = self._best.get(name := text_of(root["message_id"]))
            if best:
                used.add(name)
            yield root | {"replies": [best]}
        if others := self._replies - len(used):
            self._skipped["a later turn, or not the best reply"] += others


def _is_kept(message: Message) -> bool:
    return not truth(message.get("deleted")) and truth(message.get("review_result")) is not False


def _is_answer(message: Any) -> bool:
    return (
        isinstance(message, dict)
        and text_of(message.get("role", "assistant")).lower() == "assistant"
        and _is_kept(message)
        and bool(text_of(message))
    )


def _rank(message: Message) -> float:
    try:
        return float(text_of(message.get("rank")))
    except ValueError:
        return math.inf
