"""Two answers to one question, what a judge said of them, and who won."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from untuned.errors import DataError
from untuned.evals.answers import Answer, Answers, QuestionKey, question_key
from untuned.evals.stats import by_question
from untuned.records import Demo

Outcome = Literal["win", "draw", "loss", "unscored"]
Source = Literal["untuned", "paper", "alpaca_eval"]

log = logging.getLogger("untuned")


@dataclass(frozen=True, slots=True)
class Verdict:
    """One call to the judge."""

    candidate_first: bool = True
    text: str | None = None
    """None if the judge gave no reply."""
    scores: tuple[float, float] | None = None
    """The candidate's, then the baseline's, whichever was shown first."""
    problem: str = ""
    """Why there are no scores."""

    @property
    def outcome(self) -> Outcome:
        if self.scores is None:
            return "unscored"
        ours, theirs = self.scores
        return "win" if ours > theirs else "loss" if ours < theirs else "draw"


@dataclass(frozen=True, slots=True)
class Pair:
    """The answers to the last of `turns`. Each side also holds its answers to the earlier ones."""

    turns: tuple[str, ...]
    sample: int
    candidate: tuple[Answer, ...]
    baseline: tuple[Answer, ...]
    """Both sides are empty where only the verdicts were found."""
    verdicts: tuple[Verdict, ...] = ()

    @property
    def question(self) -> QuestionKey:
        """All samples and turns of one conversation count as one question."""
        return question_key(self.turns[:1])

    @property
    def outcome(self) -> Outcome:
        outcomes = {verdict.outcome for verdict in self.verdicts}
        if not outcomes or "unscored" in outcomes:
            return "unscored"
        return "draw" if len(outcomes) > 1 else outcomes.pop()

    @property
    def flipped(self) -> bool:
        """Whether the outcome depended on the order."""
        return len({verdict.outcome for verdict in self.verdicts}) > 1

    @property
    def problem(self) -> str:
        return next((verdict.problem for verdict in self.verdicts if verdict.problem), "")


@dataclass(frozen=True, slots=True)
class Comparison:
    """One file of verdicts."""

    file: str
    source: Source
    candidate: str
    baseline: str
    judge: str | None
    pairs: Sequence[Pair]
    demos: Mapping[str, Demo] = field(default_factory=dict)

    def values(self, measure: Callable[[Pair], float]) -> dict[QuestionKey, list[float]]:
        """`measure` of each scored pair, in the shape that `stats` takes."""
        scored = (pair for pair in self.pairs if pair.outcome != "unscored")
        return by_question((pair.question, measure(pair)) for pair in scored)

    def credit(self, pair: Pair) -> float:
        """What a scored pair adds to the win rate, from 0 to 1."""
        if self.source == "alpaca_eval" and (shares := pair.verdicts[0].scores):
            return shares[0]
        return float(pair.outcome == "win")


def join(
    candidate: Answers, baseline: Answers, samples: int | None = None, limit: int | None = None
) -> list[Pair]:
    """Pair the answers by question: the first `samples` each, of the first `limit` questions.

    Sample i meets the baseline's sample i, starting over where the baseline has fewer.
    """
    ours, theirs = _by_turn(candidate), _by_turn(baseline)
    shared = [key for key in ours if len(key) == 1 and key in theirs]
    if not shared:
        raise DataError(
            f"{candidate.name} and {baseline.name} have no question in common. "
            "Generate both from the same file of questions."
        )
    for name, own, other in ((candidate.name, ours, theirs), (baseline.name, theirs, ours)):
        if alone := [key for key in own if key not in other]:
            log.warning(
                f"Left out {len(alone):,} of the {len(own):,} questions in {name}, which the "
                f"other file lacks. The first is {alone[0][-1][:60]!r}."
            )
    chosen = set(shared[:limit])
    return [
        Pair(turns, number, answers, theirs[key][1][number % len(theirs[key][1])])
        for key, (turns, own_samples) in ours.items()
        if key in theirs and key[:1] in chosen
        for number, answers in enumerate(own_samples[:samples])
    ]


_Turn = tuple[tuple[str, ...], list[tuple[Answer, ...]]]


def _by_turn(answers: Answers) -> dict[QuestionKey, _Turn]:
    """Each conversation up to each of its turns. A repeated question adds more samples."""
    found: dict[QuestionKey, _Turn] = {}
    for question in answers.questions:
        for end in range(1, len(question.turns) + 1):
            _, samples = found.setdefault(question.key[:end], (question.turns[:end], []))
            samples.extend(sample[:end] for sample in question.samples)
    return found
