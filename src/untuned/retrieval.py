"""Decides what to search the pools for, given a method and a conversation."""

import random
from collections.abc import Callable, Iterable
from itertools import accumulate, chain, zip_longest

from untuned.pool import Library
from untuned.prompt.conversation import Conversation
from untuned.prompt.methods import Method
from untuned.prompt.packing import Candidates
from untuned.records import Demo

Exclude = Callable[[Demo], bool]
_HEAD_CANDIDATES = 64
_CLOSE = 0.5
"""A close match scores this share of the way from the last candidate to an exact match."""


class Retrieval:
    """Finds the candidates for one prompt."""

    def __init__(self, library: Library, method: Method, exclude: Exclude | None = None) -> None:
        self._library = library
        self._method = method
        self._exclude = exclude
        # Spares keep excluded demos from shortening the list.
        self._count = method.candidates * (2 if exclude else 1)
        self.excluded: set[str] = set()

    def candidates(
        self, chat: Conversation, count: Callable[[str], int], context: int, seed: int | None
    ) -> Candidates:
        method = self._method
        order = self._library.head_order(_HEAD_CANDIDATES) if method.head_tokens else []
        head = self._allowed(order)
        if not method.tail_tokens:
            return Candidates(head)
        if method.tail == "random":
            # The question joins the seed, or every question of a run would get the same demos.
            draw = random.Random(None if seed is None else f"{seed}:{chat.question}")
            drawn = self._allowed(self._library.sample(self._count, draw))
            return Candidates(head, drawn[: method.candidates])
        if not method.follows_chat:
            return Candidates(head, self._search(chat.question))

        # A new tail means computing the whole chat after it again. So once the chat is no longer
        # short the tail stays, and a later turn only adds a close match, just before itself.
        sizes = [count(question) + count(answer) for question, answer in chat.turns]
        anchor = sum(size <= method.tail_tokens // 2 for size in accumulate(sizes))
        fitting = sum(size <= context for size in accumulate(reversed(sizes)))
        later = range(max(anchor + 1, len(sizes) - fitting), len(sizes) + 1)
        notes = {turn: demo for turn in later if (demo := self._close_match(chat, turn))}
        rankings = map(self._search, _queries(chat, anchor))
        ranked = {demo.id: demo for demo in chain(*zip_longest(*rankings)) if demo}
        return Candidates(head, list(ranked.values()), notes)

    def _close_match(self, chat: Conversation, turn: int) -> Demo | None:
        for query in _queries(chat, turn):
            if found := self._search(query):
                # Retrievers score on different scales, so the demo's own question sets the top.
                best, exact = found[0], self._library.search(found[0].question, 1)
                top, bottom = _score(exact[0] if exact else best), _score(found[-1])
                if _score(best) - bottom >= _CLOSE * (top - bottom):
                    return best
        return None

    def _search(self, query: str) -> list[Demo]:
        found = self._allowed(self._library.search(query, self._count))
        return found[: self._method.candidates]

    def _allowed(self, demos: Iterable[Demo]) -> list[Demo]:
        demos = list(demos)
        if self._exclude:
            self.excluded.update(demo.id for demo in demos if self._exclude(demo))
        return [demo for demo in demos if demo.id not in self.excluded]


def _queries(chat: Conversation, turn: int) -> list[str]:
    """A turn's question alone, then with the one before, which a follow-up may depend on."""
    questions = [*(question for question, _ in chat.turns), chat.question]
    # The newer one goes first, since a retriever reads only the start of a long text.
    return [questions[turn], *([f"{questions[turn]}\n{questions[turn - 1]}"] if turn else [])]


def _score(demo: Demo) -> float:
    return demo.score or 0.0
