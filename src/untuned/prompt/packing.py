"""Chooses demos within their budgets, and fits the whole prompt to the context."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from untuned.errors import ContextOverflow
from untuned.prompt.conversation import Conversation
from untuned.prompt.methods import Method
from untuned.records import Demo, Prompt

REPLY_FLOOR = 256
"""The reply's limit is clamped no lower than this while there are demos or turns to drop."""


@dataclass(frozen=True, slots=True)
class Candidates:
    """The demos on offer for one prompt."""

    head: Sequence[Demo] = ()
    ranked: Sequence[Demo] = ()
    notes: Mapping[int, Demo] = field(default_factory=dict)
    """Close matches for the turns of a long chat, by the turn's number."""


class Tokens(Protocol):
    """The part of a tokenizer that packing needs."""

    def encode(self, text: str) -> tuple[int, ...]: ...

    @property
    def encode_cached(self) -> Callable[[str], tuple[int, ...]]: ...

    @property
    def count(self) -> Callable[[str], int]: ...


def pack(
    ranked: Iterable[Demo],
    budget: int,
    cost: Callable[[Demo], int],
    longest: int,
    *,
    slack: int,
    used: Iterable[Demo] = (),
) -> list[Demo]:
    """The demos that fit in `budget` tokens, best first.

    One that does not fit ends the packing, unless more than `slack` tokens are still unused.
    """
    seen = {(demo.question, demo.answer) for demo in used}
    kept = []
    for demo in ranked:
        # A word is at least one token, which rules most long demos out without tokenizing them.
        if len(demo.answer.split()) > (min(budget, longest) if budget > slack else longest):
            continue
        # Skip rather than trim: a cut demo teaches the model to stop mid-answer.
        if (demo.question, demo.answer) in seen or (tokens := cost(demo)) > longest:
            continue
        if tokens <= budget:
            kept.append(demo)
            seen.add((demo.question, demo.answer))
            budget -= tokens
        elif budget <= slack:
            break
    return kept


def build_prompt(
    chat: Conversation,
    method: Method,
    found: Candidates,
    tokenizer: Tokens,
    context: int,
    max_tokens: int,
) -> Prompt:
    """Pack the head and tail, then shrink until the reply has room."""
    template, count = method.template, tokenizer.count
    # A small head is better spent on demos.
    if 2 * count(template.preamble) > method.head_tokens:
        template = replace(template, preamble="")

    def cost(demo: Demo) -> int:
        return count(template.demo(demo))

    head = _pack_head(found.head, method.head_tokens - count(template.preamble), method, cost)
    budget, longest = method.tail_tokens, method.demo_tokens
    slack = budget // 3 if method.fills_tail else budget
    tail = pack(found.ranked, budget, cost, longest, slack=slack, used=head)
    offered = {i: demo for i, demo in found.notes.items() if cost(demo) <= min(budget, longest)}
    limit = context - min(max_tokens, REPLY_FLOOR)
    first = 0
    while True:
        notes = _unseen(offered, first, head + tail)
        # The best match goes last, so it sits next to the user's question.
        demos_text = template.head(head) + "".join(map(template.demo, tail[::-1]))
        text = demos_text + template.conversation(chat, notes, first)
        ids = tokenizer.encode(text)
        excess = len(ids) - limit
        if excess <= 0 or not (head or tail or notes or chat.turns[first:]):
            break
        if chat.turns and not first:
            # Cut in steps, so that the prompt's start, and its cache, last for several turns.
            excess += -excess % max(1, context // 8)
        while excess > 0 and (head or tail):
            had_head = bool(head)
            excess -= cost(_least_relevant(head, tail, found.ranked))
            excess -= count(template.preamble) if had_head and not head else 0
        while excess > 0 and chat.turns[first:]:
            excess -= count(template.turn(*chat.turns[first]))
            excess -= count(template.note(notes[first])) if first in notes else 0
            first += 1
        if excess > 0:
            offered = {}

    scores = {demo.id: demo.score for demo in found.ranked}
    demos = [replace(demo, score=scores.get(demo.id)) for demo in head]
    demos += [*tail[::-1], *notes.values()]
    shared = shared_length(tokenizer.encode_cached(template.head(head)), ids) if head else 0
    room = reply_room(len(ids), context, max_tokens)
    return Prompt(text, ids, room, template.stops, tuple(demos), shared, first)


def reply_room(prompt_tokens: int, context: int, max_tokens: int) -> int:
    """`max_tokens`, clamped to what the context has left."""
    if prompt_tokens >= context:
        raise ContextOverflow(
            f"This model's maximum context length is {context} tokens, but the question takes "
            f"{prompt_tokens} with its template. Shorten it, or use a longer context."
        )
    return min(max_tokens, context - prompt_tokens)


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many leading tokens two texts have in common."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


def _pack_head(
    order: Sequence[Demo], budget: int, method: Method, cost: Callable[[Demo], int]
) -> list[Demo]:
    pinned = [demo for demo in order if demo.pinned]
    # A pin is a promise, so the limit on one demo's length does not apply to it.
    head = pack(pinned, budget, cost, budget, slack=0)
    if len(head) < len(pinned):
        logging.getLogger("untuned").warning(
            f"Only {len(head)} of {len(pinned)} pinned demos fit in the head's "
            f"{method.head_tokens} tokens. Unpin some, or raise --head-tokens."
        )
    others = (demo for demo in order if not demo.pinned)
    room, longest = budget - sum(map(cost, head)), min(method.demo_tokens, budget)
    # Filling the last gap would let a short demo that is added later change the head.
    return head + pack(others, room, cost, longest, slack=room, used=head)


def _unseen(notes: Mapping[int, Demo], first: int, shown: list[Demo]) -> dict[int, Demo]:
    """The notes from turn `first` on whose demo is not in the prompt already."""
    seen = {(demo.question, demo.answer): -1 for demo in shown}
    return {
        number: demo
        for number, demo in sorted(notes.items())
        if number >= first and seen.setdefault((demo.question, demo.answer), number) == number
    }


def _least_relevant(head: list[Demo], tail: list[Demo], ranked: Sequence[Demo]) -> Demo:
    """Remove and return the demo that will be missed least."""
    places = {demo.id: place for place, demo in enumerate(ranked)}

    def worth(demo: Demo) -> tuple[bool, int]:
        return demo.pinned, -places.get(demo.id, len(ranked))

    # Among equals the later one goes, which keeps the head a prefix of the cached one.
    demo = min(head[::-1] + tail[::-1], key=worth)
    (head if demo in head else tail).remove(demo)
    return demo
