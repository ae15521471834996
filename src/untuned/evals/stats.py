"""Means with 95% intervals. Answers to one question are alike, so the question is the unit."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import TypeVar

import numpy as np

K = TypeVar("K", bound=Hashable)
ByQuestion = Mapping[K, Sequence[float]]
"""For each question, one value for each of its answers."""

_Z = NormalDist().inv_cdf(0.975)
_T_FOR_FEW = {1: 12.7062, 2: 4.3027, 3: 3.1824, 4: 2.7764}


@dataclass(frozen=True, slots=True)
class Estimate:
    """A value and its 95% interval. The ends are None where the data cannot bound it."""

    value: float
    low: float | None
    high: float | None
    questions: int
    standard_error: float | None = None

    def scaled(self, factor: float) -> "Estimate":
        """The same in another unit: `scaled(100)` gives percent."""
        low, high, error = (
            None if x is None else x * factor for x in (self.low, self.high, self.standard_error)
        )
        return Estimate(self.value * factor, low, high, self.questions, error)


def by_question(values: Iterable[tuple[K, float]]) -> dict[K, list[float]]:
    grouped: dict[K, list[float]] = {}
    for key, value in values:
        grouped.setdefault(key, []).append(float(value))
    return grouped


def mean(values: ByQuestion[K]) -> Estimate | None:
    """The mean of all values, with a cluster-robust t interval. None if there are none."""
    groups = [group for group in values.values() if len(group)]
    if not groups:
        return None
    sums, sizes = np.array([(math.fsum(group), len(group)) for group in groups]).T
    count, value = len(groups), float(sums.sum() / sizes.sum())
    if count == 1:
        return Estimate(value, None, None, count)
    error = math.sqrt(count / (count - 1) * ((sums - value * sizes) ** 2).sum()) / sizes.sum()
    margin = t_quantile(count - 1) * float(error)
    return Estimate(value, value - margin, value + margin, count, float(error))


def rate(values: ByQuestion[K]) -> Estimate | None:
    """`mean` for values from 0 to 1. Its interval stays inside them and is never empty."""
    plain = mean(values)
    if plain is None:
        return None
    return wilson(plain.value, plain.standard_error, plain.questions)


def wilson(share: float, error: float | None, questions: int) -> Estimate:
    """Wilson's interval, at the number of independent trials that would give this error."""
    spread = share * (1 - share)
    # Where nothing varied, assume the worst: each question's answers always agree.
    trials = spread / error**2 if error and error > 1e-12 and spread > 0 else questions
    pull = t_quantile(max(questions - 1, 1)) ** 2 / trials
    centre = (share + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * spread + pull**2 / 4) / (1 + pull)
    low, high = max(centre - margin, 0.0), min(centre + margin, 1.0)
    return Estimate(share, min(low, share), max(high, share), questions, error)


def difference(a: ByQuestion[K], b: ByQuestion[K], *, rates: bool = False) -> Estimate | None:
    """The mean of `a` minus `b`, paired on the questions that both have."""
    gaps = [fmean(a[key]) - fmean(b[key]) for key in _shared(a, b)]
    plain = mean(_singly(gaps))
    if plain is None or not rates:
        return plain
    # Bonett and Price: one imagined gap each way, so that two rates of 0 are not called equal.
    padded = mean(_singly([*gaps, 1.0, -1.0]))
    assert padded and padded.low is not None and padded.high is not None
    low, high = max(padded.low, -1.0), min(padded.high, 1.0)
    value = plain.value
    return Estimate(value, min(low, value), max(high, value), len(gaps), plain.standard_error)


def ratio_of_differences(
    arm: ByQuestion[K], reference: ByQuestion[K], base: ByQuestion[K]
) -> Estimate | None:
    """(arm - base) / (reference - base): the share of the reference's gain that `arm` has.

    The interval is Fieller's, and has no ends if the reference's gain could be zero.
    """
    keys = _shared(arm, reference, base)
    if not keys:
        return None
    gaps = np.array([[fmean(one[k]) - fmean(base[k]) for k in keys] for one in (arm, reference)])
    top, bottom = map(float, gaps.mean(axis=1))
    if bottom == 0:
        return None
    unbounded = Estimate(top / bottom, None, None, len(keys))
    if len(keys) == 1:
        return unbounded
    spread = np.cov(gaps) / len(keys) * t_quantile(len(keys) - 1) ** 2
    a, b, c = bottom**2 - spread[1, 1], top * bottom - spread[0, 1], top**2 - spread[0, 0]
    if a <= 0:
        return unbounded
    root = math.sqrt(max(b**2 - a * c, 0))
    return Estimate(top / bottom, float((b - root) / a), float((b + root) / a), len(keys))


def t_quantile(freedom: int) -> float:
    """The 97.5th percentile of Student's t, within 0.001 (Fisher's expansion)."""
    if freedom in _T_FOR_FEW:
        return _T_FOR_FEW[freedom]
    z = _Z
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return math.fsum(term / freedom**power for power, term in enumerate(terms))


def _shared(first: ByQuestion[K], *others: ByQuestion[K]) -> list[K]:
    return [key for key in first if all(len(one.get(key, ())) for one in (first, *others))]


def _singly(values: Sequence[float]) -> dict[int, list[float]]:
    return {index: [value] for index, value in enumerate(values)}
