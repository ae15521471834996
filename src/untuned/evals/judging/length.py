"""The win rate to expect if both answers were equally long."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray

from untuned.evals.stats import Estimate, by_question, rate, t_quantile

METHOD = (
    "Length-controlled: a logistic regression of each pair's result on tanh(d / s), where d is the "
    "candidate's length minus the baseline's, in characters, and s is the standard deviation of d; "
    "the rate is its prediction at d = 0. This is AlpacaEval 2's length term without its term for "
    "each question's difficulty, so it differs from that leaderboard's figure."
)
# Too weak to move a real fit; it keeps one finite where length alone decides every pair.
_RIDGE = 0.01
_MOST_STEPS = 100


def length_controlled(
    questions: Sequence[Hashable], credits: Sequence[float], gaps: Sequence[int]
) -> Estimate | None:
    """One entry for each pair. None where length cannot be told apart from quality."""
    won, gap = np.array(credits, float), np.array(gaps, float)
    if not len(gap):
        return None
    if np.ptp(gap) == 0 or np.ptp(won) == 0:
        spans_zero = gap.min() <= 0 <= gap.max()
        return rate(by_question(zip(questions, credits, strict=True))) if spans_zero else None

    terms = np.column_stack([np.ones_like(gap), np.tanh(gap / gap.std(ddof=1))])
    weights = np.zeros(2)
    for _ in range(_MOST_STEPS):
        chance = _sigmoid(terms @ weights)
        inverse = np.linalg.inv((terms.T * chance * (1 - chance)) @ terms + _RIDGE * np.eye(2))
        step = inverse @ (terms.T @ (won - chance) - _RIDGE * weights)
        weights += step
        if np.abs(step).max() < 1e-9:
            break

    pulls = by_question(zip(questions, (won - chance) * (terms @ inverse[0]), strict=True))
    count, value = len(pulls), float(_sigmoid(weights[0]))
    if count == 1:
        return Estimate(value, None, None, count)
    clustered = count / (count - 1) * sum(sum(pull) ** 2 for pull in pulls.values())
    # A perfect fit leaves no residuals to cluster, so the model's own variance is the floor.
    margin = t_quantile(count - 1) * np.sqrt(max(clustered, inverse[0, 0]))
    low, high = _sigmoid(weights[0] + np.array([-margin, margin]))
    return Estimate(value, float(low), float(high), count)


def _sigmoid(logits: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray((1 + np.tanh(logits / 2)) / 2)
