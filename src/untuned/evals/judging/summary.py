"""The figures of one comparison."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from untuned.errors import DataError
from untuned.evals.answers import Answer
from untuned.evals.judging.length import length_controlled
from untuned.evals.judging.pairs import Comparison, Pair
from untuned.evals.stats import Estimate, rate


@dataclass(frozen=True, slots=True)
class Side:
    """Means over one side's scored answers. None where the file does not say."""

    characters: float | None
    words: float | None
    demos: float | None
    score: float | None


@dataclass(frozen=True, slots=True)
class Summary:
    """Counts are of answer pairs. Rates are percentages of the scored ones."""

    comparison: Comparison
    wins: int
    draws: int
    losses: int
    unscored: int
    unscored_reasons: dict[str, int]
    win_rate: Estimate
    win_or_draw_rate: Estimate
    order_flip_rate: Estimate | None
    length_controlled_win_rate: Estimate | None
    length_extrapolated: bool
    """Whether one side is longer in every pair, so that equal lengths were never seen."""
    candidate: Side
    baseline: Side


def summarize(comparison: Comparison) -> Summary:
    """Raises `DataError` if no pair was scored."""
    outcomes = Counter(pair.outcome for pair in comparison.pairs)
    reasons = Counter(pair.problem for pair in comparison.pairs if pair.outcome == "unscored")
    scored = [pair for pair in comparison.pairs if pair.outcome != "unscored"]

    def percent(measure: Callable[[Pair], float]) -> Estimate:
        estimate = rate(comparison.values(measure))
        if estimate is None:
            raise DataError(_nothing_scored(comparison, reasons))
        return estimate.scaled(100)

    win_rate = percent(comparison.credit)
    seen = [pair for pair in scored if pair.candidate and pair.baseline]
    gaps = [len(pair.candidate[-1].text) - len(pair.baseline[-1].text) for pair in seen]
    credits = [comparison.credit(pair) for pair in seen]
    controlled = length_controlled([pair.question for pair in seen], credits, gaps)
    # AlpacaEval's judge gives a preference, which is no score from 1 to 10.
    rated = () if comparison.source == "alpaca_eval" else scored
    scores = [verdict.scores for pair in rated for verdict in pair.verdicts if verdict.scores]
    return Summary(
        comparison,
        wins=outcomes["win"],
        draws=outcomes["draw"],
        losses=outcomes["loss"],
        unscored=outcomes["unscored"],
        unscored_reasons=dict(reasons.most_common()),
        win_rate=win_rate,
        win_or_draw_rate=percent(lambda pair: pair.outcome != "loss"),
        order_flip_rate=percent(lambda p: p.flipped) if len(scored[0].verdicts) > 1 else None,
        length_controlled_win_rate=controlled.scaled(100) if controlled else None,
        length_extrapolated=controlled is not None and not min(gaps) <= 0 <= max(gaps),
        candidate=_side([pair.candidate[-1] for pair in seen], [ours for ours, _ in scores]),
        baseline=_side([pair.baseline[-1] for pair in seen], [theirs for _, theirs in scores]),
    )


def _side(answers: Sequence[Answer], scores: Sequence[float]) -> Side:
    return Side(
        characters=_mean(len(answer.text) for answer in answers),
        words=_mean(len(answer.text.split()) for answer in answers),
        demos=_mean(len(answer.demo_ids) for answer in answers if answer.demo_ids is not None),
        score=_mean(scores),
    )


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None


def _nothing_scored(comparison: Comparison, reasons: Counter[str]) -> str:
    if not reasons:
        return f"{comparison.file} holds no pairs. Run `untuned judge` to fill it."
    [(reason, count)] = reasons.most_common(1)
    cause = (
        f"All {len(comparison.pairs):,} pairs in {comparison.file} are unscored. "
        f"For {count:,} of them: {reason}"
    )
    for pair in comparison.pairs:
        for verdict in pair.verdicts:
            if verdict.problem == reason and verdict.text is not None:
                return (
                    f"{cause} One reply begins {verdict.text[:80]!r}. "
                    "Use a stronger judge, another template or a higher token limit."
                )
    return f"{cause} Run `untuned judge` again to make the missing calls."
