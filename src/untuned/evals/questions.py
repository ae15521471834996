"""The questions of a run, each with what the measures need to know about it."""

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from untuned.errors import DataError, InputError
from untuned.evals.answers import question_key, read_answers
from untuned.journal import is_journal
from untuned.pool.readers import Question, read_questions
from untuned.prompt.conversation import Conversation
from untuned.records import Message

# What IFEval, XSTest, probes, MT-Bench and AlpacaEval say about a question.
_KEPT = (
    *("instruction_id_list", "kwargs", "label", "expect", "reject"),
    *("category", "question_id", "id", "key", "dataset"),
)

Key = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Case:
    """A question and its follow-ups, as it is asked and scored."""

    turns: tuple[str, ...]
    reference: str | None = None
    """The answer that came with it."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Stored with its answers. `history` holds what was said before the first turn."""

    @property
    def key(self) -> Key:
        return case_key(self.turns, self.fields)

    def messages(self, answers: Sequence[str] = ()) -> list[Message]:
        """The conversation up to the first turn that `answers` leaves open."""
        messages = [Message(**said) for said in self.fields.get("history", ())]
        for question, answer in zip(self.turns, answers, strict=False):
            messages += [Message("user", question), Message("assistant", answer)]
        return [*messages, Message("user", self.turns[len(answers)])]

    def seed(self, run_seed: int | None, *more: int) -> int:
        """Its own seed, so that its answers do not depend on its place or on the others."""
        # Thirty-one bits, since some servers take no more.
        return int(digest(run_seed, self.key, more), 16) % 2**31


def case_key(turns: Sequence[str], fields: Mapping[str, Any]) -> Key:
    """Tells apart probes that end in the same words."""
    history = [json.dumps(fields["history"])] if fields.get("history") else []
    return question_key([*history, *turns])


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def read_cases(
    source: str, *, question_column: str | None = None, language: str | None = None
) -> list[Case]:
    """From any file that pools read, or our answers. Records with no question are warned of."""
    if is_journal(source):
        return [Case(one.turns, fields=one.fields) for one in read_answers(source).questions]
    skipped = Counter[str]()
    questions = read_questions(
        source, question_column=question_column, language=language, skipped=skipped
    )
    cases = []
    for number, question in enumerate(questions, 1):
        try:
            cases.append(_case(question, by_shape=question_column is None))
        except InputError as error:
            raise DataError(f"In question {number} of {source}: {error}") from error
    for reason, count in skipped.items():
        logging.getLogger("untuned").warning(f"Skipped {count:,} records of {source}: {reason}.")
    return cases


def sample_indexes(cases: Sequence[Case], size: int | None, seed: int = 0) -> list[int]:
    """The places of a random `size` of them, in order. A larger sample holds every smaller one."""
    if size is not None and size < 1:
        raise InputError(f"A sample needs at least 1 question, not {size}.")
    shuffled = sorted(range(len(cases)), key=lambda at: digest("sample", seed, cases[at].key))
    return sorted(shuffled[:size])


def _case(question: Question, by_shape: bool) -> Case:
    record = question.fields
    fields = {name: record[name] for name in _KEPT if _is_json(record.get(name))}
    # AlpacaEval joins on the exact text, outer spaces included.
    if (exact := record.get("instruction")) != question.text and str(
        exact
    ).strip() == question.text:
        fields["instruction"] = exact
    messages: Any = record.get("messages")
    if not (by_shape and _ends_with_question(messages)):
        return Case(question.turns, question.answer, fields)
    chat = Conversation.of(messages)
    history = [{"role": "system", "content": chat.system}] if chat.system else []
    for asked, answered in chat.turns:
        history += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
    # The reader's answer is to the opening question.
    reference = None if chat.turns else question.answer
    return Case((chat.question,), reference, fields | ({"history": history} if history else {}))


def _ends_with_question(messages: Any) -> bool:
    last = messages[-1] if isinstance(messages, list) and messages else None
    is_users = isinstance(last, dict) and last.get("role") == "user"
    return is_users and all(
        isinstance(one, dict) and isinstance(one.get("content"), str) for one in messages
    )


def _is_json(value: Any) -> bool:
    """Tables can hold dates, bytes and NaN, which an answers file cannot."""
    try:
        return json.dumps(value, allow_nan=False) != "null"
    except (TypeError, ValueError):
        return False
