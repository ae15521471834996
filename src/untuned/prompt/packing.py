"""Chooses demos within their budgets, and fits the whole prompt to the context."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Protocol

from untuned.errors import ContextOverflow
from untuned.prompt.conversation import Conversation
from untuned.prompt.methods import Method
from untuned.records import Demo, Prompt

REPLY_FLOOR = 256
"""The reply's limit is clamped no lower than this while there are demos or turns to drop."""


class Tokens(Protocol):
    """The part of a tokenizer that packing needs."""

    def encode(self, text: str) -> tuple[int, ...]: ...

    @property
    def count(self) -> Callable[[str], int]: ...


def pack(
    ranked: Iterable[Demo],
    budget: int,
    cost: Callable[[Demo], int],
    longest: int,
    *,
    fill: bool,
    used: Iterable[Demo] = (),
) -> list[Demo]:
    """The demos that fit in `budget` tokens, best first."""
    seen = {(demo.question, demo.answer) for demo in used}
    kept = []
    for demo in ranked:
        # Skip rather than trim: a cut demo teaches the model to stop mid-answer.
        if (demo.question, demo.answer) in seen or (tokens := cost(demo)) > longest:
            continue
        if tokens <= budget:
            kept.append(demo)
            seen.add((demo.question, demo.answer))
            budget -= tokens
        elif not fill:
            break
    return kept


def build_prompt(
    chat: Conversation,
    method: Method,
    head_order: Iterable[Demo],
    ranked: Sequence[Demo],
    tokenizer: Tokens,
    context: int,
    max_tokens: int,
) -> Prompt:
    """Pack the head and tail, then shrink until the reply has room."""
    template = method.template

    def cost(demo: Demo) -> int:
        return tokenizer.count(template.demo(demo))

    head = _pack_head(head_order, method, cost)
    tail = pack(
        ranked, method.tail_tokens, cost, method.demo_tokens, fill=method.fills_tail, used=head
    )
    turn_costs = [tokenizer.count(template.turn(*turn)) for turn in chat.turns]
    dropped = 0
    limit = context - min(max_tokens, REPLY_FLOOR)
    while True:
        # The best match goes last, so it sits next to the user's question.
        text = template.render(head, tail[::-1], replace(chat, turns=chat.turns[dropped:]))
        ids = tokenizer.encode(text)
        excess = len(ids) - limit
        if excess <= 0 or not (head or tail or turn_costs[dropped:]):
            break
        if turn_costs and not dropped:
            # Cut in steps, so that the prompt's start, and its cache, last for several turns.
            excess += -excess % max(1, context // 8)
        while excess > 0 and (head or tail):
            excess -= cost(_least_relevant(head, tail, ranked))
        while excess > 0 and dropped < len(turn_costs):
            excess -= turn_costs[dropped]
            dropped += 1

    scores = {demo.id: demo.score for demo in ranked}
    demos = [replace(demo, score=scores.get(demo.id)) for demo in head] + tail[::-1]
    shared = shared_length(tokenizer.encode(template.head(head)), ids) if head else 0
    room = reply_room(len(ids), context, max_tokens)
    return Prompt(text, ids, room, template.stops, tuple(demos), shared, dropped)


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


def _pack_head(order: Iterable[Demo], method: Method, cost: Callable[[Demo], int]) -> list[Demo]:
    if not method.head_tokens:
        return []
    candidates = list(order)
    pinned = [demo for demo in candidates if demo.pinned]
    # A pin is a promise, so the limit on one demo's length does not apply to it.
    head = pack(pinned, method.head_tokens, cost, method.head_tokens, fill=True)
    if len(head) < len({(demo.question, demo.answer) for demo in pinned}):
        logging.getLogger("untuned").warning(
            f"Only {len(head)} pinned demos fit in the head's {method.head_tokens} tokens. "
            "Unpin some, or raise --head-tokens."
        )
    room = method.head_tokens - sum(map(cost, head))
    # Filling the last gap would let a short demo that is added later change the head.
    longest = min(method.demo_tokens, method.head_tokens)
    others = (demo for demo in candidates if not demo.pinned)
    return head + pack(others, room, cost, longest, fill=False, used=head)


def _least_relevant(head: list[Demo], tail: list[Demo], ranked: Sequence[Demo]) -> Demo:
    """Remove and return the demo that will be missed least."""
    places = {demo.id: place for place, demo in enumerate(ranked)}

    def worth(demo: Demo) -> tuple[bool, int]:
        return demo.pinned, -places.get(demo.id, len(ranked))

    # Among equals the later one goes, which keeps the head a prefix of the cached one.
    demo = min(head[::-1] + tail[::-1], key=worth)
    (head if demo in head else tail).remove(demo)
    return demo
