"""`ask` and `prompt`: one question in, its answer or its prompt out."""

import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated

import typer

from untuned.cli.options import JsonFlag, Options, with_options
from untuned.cli.output import note, one_line, show, show_json
from untuned.errors import InputError
from untuned.records import Demo, Reply, demo_json

Question = Annotated[
    list[str] | None,
    typer.Argument(metavar="QUESTION", help="The question. With none, or '-', stdin is read."),
]


@with_options()
def ask(
    options: Options,
    question: Question = None,
    n: Annotated[int, typer.Option("-n", help="How many answers to sample.")] = 1,
    demos: Annotated[bool, typer.Option("--demos", help="Also list the demos used.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Answer one question."""
    from untuned.assistant import Assistant

    text = _read_question(question)
    with Assistant(**options) as assistant:
        stream = assistant.stream(text, n=n)
        if as_json:
            show_json(_replies_json(stream.collect()))
            return
        # Samples are written together: the first streams, and the others follow it.
        heading = "--- Answer {} ---\n" if n > 1 else ""
        show(heading.format(1), end="")
        for piece in stream:
            if piece.sample == 0:
                show(piece, end="")
        show("")
        for number, reply in enumerate(stream.replies[1:], 2):
            show("\n" + heading.format(number) + reply.text)
        note_cut(stream.replies)
        if demos:
            show("\n" + demo_list(stream.prompt.demos))


@with_options()
def prompt(options: Options, question: Question = None, as_json: JsonFlag = False) -> None:
    """Show the exact prompt for a question, without loading the model."""
    from untuned.assistant import Assistant

    text = _read_question(question)
    with Assistant(**options) as assistant:
        built = assistant.prompt(text)
    if as_json:
        demos = [demo_json(demo) for demo in built.demos]
        show_json(
            {
                "text": built.text,
                "tokens": built.tokens,
                "max_tokens": built.max_tokens,
                "stops": built.stops,
                "demos": demos,
            }
        )
    else:
        show(built.text)


def demo_list(demos: Sequence[Demo]) -> str:
    if not demos:
        return "No demos were used."
    lines = ["Demos in prompt order, with their similarity (none if it was not retrieved):"]
    for demo in demos:
        score = "" if demo.score is None else f"{demo.score:.3f}"
        lines.append(f"{score:>7}  {demo.id}  {one_line(demo.question, 70)}")
    return "\n".join(lines)


def note_cut(replies: Sequence[Reply]) -> None:
    for number, reply in enumerate(replies, 1):
        if reply.finish_reason == "length":
            name = f"Answer {number}" if len(replies) > 1 else "The answer"
            note(f"({name} was cut at the limit of {reply.prompt.max_tokens} tokens.)")


def _read_question(words: list[str] | None) -> str:
    if words and words != ["-"]:
        return " ".join(words)
    if not words and sys.stdin.isatty():
        raise InputError('No question was given. Try: untuned ask "Why is the sky blue?"')
    # Bytes that are not UTF-8 are refused later, with their position.
    return sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")


def _replies_json(replies: Sequence[Reply]) -> dict[str, object]:
    first = replies[0]
    return {
        "replies": [
            {"text": reply.text, "finish_reason": reply.finish_reason, "tokens": reply.tokens}
            for reply in replies
        ],
        "demos": [demo_json(demo) for demo in first.demos],
        "usage": asdict(first.usage),
        "seconds": asdict(first.seconds),
    }
