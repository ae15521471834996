"""Finds the opening question of one record, and its answer, in any of the known shapes."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from untuned.pool.readers.columns import (
    ASSISTANTS,
    SYSTEMS,
    USERS,
    Columns,
    Named,
    find_columns,
    member,
    plain_name,
    speaker,
)
from untuned.pool.readers.record import Broken, check_limits
from untuned.pool.readers.transcripts import first_exchange

NO_QUESTION = "no question"
NO_ANSWER = "no answer"


@dataclass(frozen=True, slots=True)
class Exchange:
    """What one record holds. Either side is empty where it is missing."""

    question: str = ""
    answer: str = ""
    problem: str = ""
    """Why a side is missing, where there is more to say than that it is."""
    follow_ups: tuple[str, ...] = ()


def exchange_of(value: Any, named: Named) -> Exchange:
    if isinstance(value, list):
        return _of_conversation(value, named)
    if isinstance(value, str):
        return Exchange(value.strip())
    if not isinstance(value, dict):
        return Exchange()
    columns = find_columns(value, named)
    exchange = _of_row(value, columns, named)
    if exchange.answer and _is_undesirable(value, columns):
        return replace(exchange, answer="", problem="labelled as a bad answer")
    return exchange


def _of_row(row: dict[str, Any], columns: Columns, named: Named) -> Exchange:
    def cell(name: str | None) -> Any:
        return None if name is None else row[name]

    question, answer = cell(columns.question), cell(columns.answer)
    answer_name = plain_name(columns.answer or "")
    if isinstance(question, dict) and not speaker(question):
        question = member(question, "messages", "text")
    if answer_name == "chosen":
        answer = _unpacked(answer)
        # With an implicit prompt, the chosen side is the whole conversation.
        if any(speaker(turn) in USERS for turn in _turns(answer)):
            return _of_conversation(answer, named)

    conversation = _unpacked(cell(columns.conversation)) or cell(columns.turns) or _turns(question)
    if columns.turns and (asked := _strings(conversation)):
        return Exchange(asked[0], text_of(answer), follow_ups=tuple(asked[1:]))
    if conversation and isinstance(conversation, list):
        if speaker(conversation[0]) and answer is not None:
            conversation = conversation + (_turns(answer) or [{"role": "gpt", "content": answer}])
        exchange = _of_conversation(conversation, named)
        if exchange.question or not text_of(question):
            return exchange

    if columns.question is None and named.question is None:
        for text in (cell(columns.text), answer, cell(columns.conversation)):
            if isinstance(text, str) and (sides := first_exchange(text)):
                return Exchange(text_of(sides[0]), text_of(sides[1]))
        if columns.text:
            return Exchange(text_of(cell(columns.text)), text_of(answer))
        return _of_nested(row, named)

    history = row.get("history")
    if named == Named() and isinstance(history, list) and history and _strings(history[0]):
        return _of_conversation(history[0], named)
    if answer_name in ("chosen", "completion") and isinstance(question, str):
        # The prompt may be a transcript that stops where the assistant is to go on.
        is_open = question.rstrip().endswith(("Assistant:", "Response:", "[/INST]", "assistant"))
        if is_open and (sides := first_exchange(question)) and sides[1] is not None:
            return Exchange(text_of(sides[0]), text_of(sides[1]) or text_of(answer))
    parts = (text_of(question), text_of(cell(columns.context)))
    return _pair("\n\n".join(filter(None, parts)), answer)


def _of_nested(row: dict[str, Any], named: Named) -> Exchange:
    """Looks one level down, as in {"row": {...}} or UltraChat's {"data": [...]}."""
    for name, value in row.items():
        is_row = isinstance(value, dict) and find_columns(value, named).asks
        if is_row or _turns(value) or (name == "data" and _strings(value)):
            return exchange_of(value, named)
    return Exchange()


def _of_conversation(turns: list[Any], named: Named) -> Exchange:
    """The first user turn, and the turn after it if that is the assistant's."""
    if not turns:
        return Exchange()
    if not speaker(turns[0]):
        if isinstance(turns[0], dict):
            return exchange_of(turns[0], named)
        return _pair(turns[0], turns[1] if len(turns) > 1 else None)
    spoken = (turn for turn in turns if speaker(turn) not in SYSTEMS)
    question = next((turn for turn in spoken if speaker(turn) in USERS), None)
    if question is None:
        return Exchange(problem="no turn has the role 'user' or 'human'")
    reply = next(spoken, None)
    if reply is None or (speaker(reply) in ASSISTANTS and not _calls_tool(reply)):
        return _pair(question, reply)
    return Exchange(text_of(question), problem="the first reply is a tool call or not an answer")


def _calls_tool(turn: dict[str, Any]) -> bool:
    return bool(member(turn, "tool_calls") or member(turn, "function_call"))


def _pair(question: Any, answer: Any) -> Exchange:
    asked, answered = text_of(question), text_of(answer)
    unread = answer if asked else question
    content = _content(unread) if isinstance(unread, dict) else unread
    is_other = not (asked and answered) and isinstance(content, list | bytes) and len(content) > 0
    return Exchange(asked, answered, "not plain text" if is_other else "")


def text_of(value: Any) -> str:
    """A cell, turn or list of content parts as text; empty if any of it is not text."""
    return (_written(value) or "").strip()


def _written(value: Any) -> str | None:
    if isinstance(value, str):
        return value
    if isinstance(value, dict):
        return _written(_content(value))
    if isinstance(value, list):
        # Several strings are alternatives; several parts make up one text.
        parts = [_written(part) for part in (value[:1] if _strings(value) else value)]
        return None if None in parts else "\n".join(filter(None, parts))
    if isinstance(value, bool):
        return str(value).lower()
    # Only NaN, which is how pandas writes an empty cell, differs from itself.
    return None if value is None or value != value or isinstance(value, bytes) else str(value)


def _content(turn: dict[str, Any]) -> Any:
    return member(turn, "content", "value", "text", "parts")


def _turns(value: Any) -> list[Any]:
    """`value` as a list of turns; empty if it is something else."""
    listed = value if isinstance(value, list) else [value]
    return listed if listed and speaker(listed[0]) else []


def _strings(value: Any) -> list[str]:
    is_strings = isinstance(value, list) and all(isinstance(item, str) for item in value)
    return [item.strip() for item in value] if is_strings else []


def _unpacked(value: Any) -> Any:
    """A table holds a conversation as JSON in one cell."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(ValueError, RecursionError, Broken):
            unpacked = json.loads(value)
            check_limits(unpacked, line=0)
            if _turns(unpacked):
                return unpacked
    return value


def truth(value: Any) -> bool | None:
    """A flag as JSON or a spreadsheet writes it; None if it is neither true nor false."""
    word = str(value).strip().lower()
    if word in ("true", "yes", "1", "1.0"):
        return True
    return False if word in ("false", "no", "0", "0.0") else None


def _is_undesirable(row: dict[str, Any], columns: Columns) -> bool:
    """KTO's label. Beside other columns, a label is more likely a class than a verdict."""
    if columns.label is None or truth(row[columns.label]) is not False:
        return False
    return (
        str(row[columns.label]).lower() == "false"
        or columns.label == "kto_tag"
        or columns.conversation is not None
        or plain_name(columns.answer or "") == "completion"
    )
