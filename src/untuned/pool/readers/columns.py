"""Works out from its name what each column of a record holds."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

EXPORTED = ("id", "question", "answer", "source", "pinned")
"""The columns of a file that `untuned` wrote."""
USERS = {"user", "human", "prompter", "customer"}
ASSISTANTS = {"assistant", "gpt", "chatgpt", "bot", "chatbot", "model", "ai", "bard", "bing"}
SYSTEMS = {"system", "developer"}

# Where a record has several names of one kind, the earliest here wins.
_NAMES = {
    "question": "instruction question prompt query instructions questions prompts q problem "
    "input inputs user human request frage pregunta pergunta domanda vraag pytanie вопрос "
    "问题 問題 質問 질문",
    "answer": "chosen chosen_response response_chosen preferred_output answer response "
    "final_return completion output answers responses outputs a assistant gpt bot reply solution "
    "target targets antwort réponse reponse respuesta resposta risposta antwoord odpowiedź ответ "
    "答案 回答 답변",
    "context": "input context question",
    "conversation": "messages conversations conversation chat dialog dialogue contents",
    "turns": "turns",
    "text": "text",
    "label": "kto_tag label",
    "language": "lang language language_code locale",
    "source": "source",
    "pinned": "pinned",
}
_USUAL = frozenset(name for names in _NAMES.values() for name in names.split())
_NOT_THE_TEXT = {"id", "no", "number", "type", "date", "count", "score", "category", "author"}


@dataclass(frozen=True, slots=True)
class Named:
    """The columns that the user named. They take the place of the usual names."""

    question: str | None = None
    answer: str | None = None


@dataclass(frozen=True, slots=True)
class Columns:
    """The name, as the file spells it, of each kind of column that a record has."""

    question: str | None
    answer: str | None
    context: str | None
    conversation: str | None
    turns: str | None
    text: str | None
    label: str | None
    language: str | None
    source: str | None
    pinned: str | None

    @property
    def asks(self) -> bool:
        """Whether a question could be in any of them."""
        preference = self.answer and plain_name(self.answer) == "chosen"
        return bool(self.question or self.conversation or self.turns or self.text or preference)


@lru_cache(maxsize=256)
def plain_name(name: str) -> str:
    """A name without its case, spacing and punctuation."""
    return "_".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", name).casefold()))


def is_known(name: str, named: Named) -> bool:
    """Whether this is one of the usual names, or one that the user gave."""
    given = [plain_name(column) for column in (named.question, named.answer) if column]
    return len(name) < 200 and (plain_name(name) in _USUAL or plain_name(name) in given)


def find_columns(names: Iterable[str], named: Named) -> Columns:
    return _find_columns(tuple(names), named)


@lru_cache(maxsize=32)
def _find_columns(names: tuple[str, ...], named: Named) -> Columns:
    spelled = {plain_name(name): name for name in reversed(names)}
    found = {
        kind: next((spelled[name] for name in usual.split() if name in spelled), None)
        for kind, usual in _NAMES.items()
    }
    for kind, given in (("question", named.question), ("answer", named.answer)):
        if given is not None:
            found[kind] = given if given in names else spelled.get(plain_name(given))
        elif found[kind] is None:
            found[kind] = _only_one_about(kind, spelled)
    if named.question is not None:
        found |= {"context": None, "conversation": None, "turns": None, "text": None}
    elif plain_name(found["question"] or "") not in ("instruction", "instructions"):
        found["context"] = None
    if named.answer is not None:
        found["label"] = None
    if found["source"] in (found["question"], found["answer"]):
        found["source"] = None
    return Columns(**found)


def _only_one_about(word: str, spelled: dict[str, str]) -> str | None:
    """Finds headers such as "Customer question" and "Answer (EN)"."""
    matches = [
        name
        for plain, name in spelled.items()
        if (words := set(plain.split("_"))) & {"question", "answer"} == {word}
        and len(words) <= 3
        and not words & _NOT_THE_TEXT
        and not re.search(r"[\d?]", name)
    ]
    return matches[0] if len(matches) == 1 else None


def member(value: dict[str, Any], *names: str) -> Any:
    """The value under the first of these lower-case names, whatever case the file uses."""
    lowered = {key.lower(): item for key, item in value.items()}
    return next((lowered[name] for name in names if lowered.get(name) is not None), None)


def speaker(value: Any) -> str | None:
    """Who speaks, if `value` is one turn of a conversation."""
    if not isinstance(value, dict):
        return None
    role = member(value, "role", "from", "speaker", "author")
    said = {key.lower() for key in value} & {"content", "value", "text", "parts", "tool_calls"}
    return plain_name(role[:40]) if isinstance(role, str) and said else None
