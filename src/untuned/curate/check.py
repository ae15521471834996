"""Finds demos that waste room, can never be used, confuse the model, or leak a test set."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

from untuned import progress
from untuned.errors import InputError
from untuned.prompt.methods import Method
from untuned.prompt.templates import Template
from untuned.records import Demo

if TYPE_CHECKING:
    from untuned.tokenizer import Tokenizer

DEFAULT_SIMILARITY = 0.7
_STRAIGHT_QUOTES = str.maketrans("‘’“”", "''\"\"")
_BATCH = 512


@dataclass(frozen=True, slots=True)
class Finding:
    """One demo, and what is the matter with it."""

    id: str
    question: str
    detail: str | int
    """The other demo's id, the number of tokens, the marker, or the evaluation question."""
    similarity: float | None = None


@dataclass(slots=True)
class Report:
    """Findings in the pool's order."""

    demos: int = 0
    near_duplicates: list[Finding] = field(default_factory=list)
    too_long: list[Finding] = field(default_factory=list)
    markers: list[Finding] = field(default_factory=list)
    overlap: list[Finding] = field(default_factory=list)
    """Demos whose question is in the evaluation set."""
    near_overlap: list[Finding] = field(default_factory=list)
    overlapping_questions: int = 0
    """How many of the evaluation set's questions are in the pool."""


def same_question_key(text: str) -> str:
    """Equal for questions that differ only in case, spacing, quote style or closing punctuation."""
    plain = unicodedata.normalize("NFKC", text).casefold().translate(_STRAIGHT_QUOTES)
    spaced = " ".join(plain.split())
    return spaced.rstrip(" .?!。") or spaced


def longest_usable(method: Method, pinned: bool = False) -> int:
    """The most tokens that a demo can have and still be packed."""
    limit = min(method.demo_tokens, max(method.head_tokens, method.tail_tokens))
    return max(limit, method.head_tokens) if pinned else limit


def check(
    demos: Iterable[Demo],
    method: Method,
    tokenizer: "Tokenizer",
    against: Sequence[str] = (),
    similarity: float = DEFAULT_SIMILARITY,
) -> Report:
    """Read the demos once, keeping only their questions. `against` holds evaluation questions."""
    if not 0.5 <= similarity <= 1:
        raise InputError(f"similarity must be a number from 0.5 to 1, not {similarity}.")
    report = Report()
    ids: list[str] = []
    questions: list[str] = []
    markers = _marker_pattern(method.template)
    remaining = iter(demos)
    with progress.task("Checking demos"):
        while batch := list(islice(remaining, _BATCH)):
            ids += [demo.id for demo in batch]
            questions += [demo.question for demo in batch]
            report.too_long += _too_long(batch, method, tokenizer)
            for demo in batch:
                if found := markers.search(demo.question) or markers.search(demo.answer):
                    report.markers.append(Finding(demo.id, demo.question, found[0]))
        report.demos = len(ids)
        _compare(report, ids, questions, against, similarity)
    return report


def _too_long(demos: list[Demo], method: Method, tokenizer: "Tokenizer") -> Iterator[Finding]:
    written = ((demo, method.template.demo(demo)) for demo in demos)
    # A token is at least a byte, so short demos need no counting.
    long = [(demo, text) for demo, text in written if len(text.encode()) >= longest_usable(method)]
    texts = [text for _, text in long]
    encodings = tokenizer.backend.encode_batch_fast(texts, add_special_tokens=False)
    for (demo, _), encoding in zip(long, encodings, strict=True):
        if len(encoding) > longest_usable(method, demo.pinned):
            yield Finding(demo.id, demo.question, len(encoding))


def _marker_pattern(template: Template) -> re.Pattern[str]:
    parts = (template.opening, template.before_question, template.before_answer, *template.stops)
    patterns = []
    for marker in dict.fromkeys(filter(None, map(str.strip, parts))):
        # "A:" is not in "USA:". Looking back afterwards keeps the search for a literal fast.
        whole_word = rf"(?<!\w.{{{len(marker)}}})" if marker[0].isalnum() else ""
        patterns.append(re.sub("[’']", "[’']", re.escape(marker)) + whole_word)
    return re.compile("|".join(patterns), re.DOTALL)


def _compare(
    report: Report, ids: list[str], questions: list[str], against: Sequence[str], threshold: float
) -> None:
    # Imported here, since callers of `same_question_key` should not wait for NumPy.
    from untuned.curate.similar import earlier_likes

    keys = [same_question_key(question) for question in questions]
    for position, other, score in earlier_likes(keys, threshold):
        finding = Finding(ids[position], questions[position], ids[other], score)
        report.near_duplicates.append(finding)
    if not against:
        return
    tested = {same_question_key(question): question for question in against}
    present = set(keys)
    report.overlapping_questions = sum(same_question_key(one) in present for one in against)
    for id, question, key in zip(ids, questions, keys, strict=True):
        if key in tested:
            report.overlap.append(Finding(id, question, tested[key], 1.0))
    # The evaluation questions go first, and only they count as a demo's like.
    texts = [*tested, *keys]
    for position, other, score in earlier_likes(texts, threshold, among=len(tested)):
        if texts[position] not in tested:
            demo = position - len(tested)
            finding = Finding(ids[demo], questions[demo], tested[texts[other]], score)
            report.near_overlap.append(finding)
