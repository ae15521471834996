"""A method is data: where demos come from, their budgets, the template and the temperature."""

from dataclasses import dataclass, replace
from typing import Literal

from untuned.prompt.templates import DEFAULT, PAPER, Template, parse_template
from untuned.settings import Settings

SHORT_CONTEXT = 2048


@dataclass(frozen=True, slots=True)
class Method:
    """A fixed head of demos, then a tail chosen for the question. Either may be empty."""

    template: Template
    head_tokens: int = 0
    tail_tokens: int = 0
    tail: Literal["retrieved", "random"] = "retrieved"
    temperature: float = 0.7
    candidates: int = 20
    demo_tokens: int = 500
    fills_tail: bool = False
    """Whether to pass over a demo that does not fit, while a third of the budget is unused."""
    follows_chat: bool = False
    """Whether retrieval uses earlier turns, and keeps a long chat's start the same."""
    short_tail_tokens: int | None = None
    """The tail's budget in a context of at most 2,048 tokens, where that differs."""


_PAPER = Method(PAPER, tail_tokens=3000, short_tail_tokens=1000)
_STATIC = Method(DEFAULT, head_tokens=1200, temperature=0.5)
METHODS = {
    "fast": replace(_STATIC, tail_tokens=512, fills_tail=True, follows_chat=True),
    "paper": _PAPER,
    "static": _STATIC,
    "random": replace(_PAPER, tail="random"),
    "zero-shot": Method(PAPER),
}


def temperature_for(settings: Settings) -> float:
    if settings.temperature is not None:
        return settings.temperature
    # chat-template is a baseline for the paper's method, and is sampled like it.
    return METHODS.get(settings.method, _PAPER).temperature


def method_for(settings: Settings, context: int) -> Method:
    """The named method, with the budgets and template that the settings change."""
    method = METHODS[settings.method]
    if context <= SHORT_CONTEXT and method.short_tail_tokens:
        method = replace(method, tail_tokens=method.short_tail_tokens)
    if settings.template is not None:
        method = replace(method, template=parse_template(settings.template))
    for budget in ("head_tokens", "tail_tokens", "demo_tokens"):
        # A budget resizes a part and never adds one: zero-shot must stay without demos.
        if (tokens := getattr(settings, budget)) is not None and getattr(method, budget):
            method = replace(method, **{budget: tokens})
    return method
