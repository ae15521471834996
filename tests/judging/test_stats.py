import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from untuned.evals import stats
from untuned.evals.judging.length import length_controlled

TRIALS = 400
RATES = st.dictionaries(st.integers(0, 9), st.lists(st.sampled_from([0, 0.5, 1]), min_size=1))


def covered(estimates, truth):
    return np.mean([estimate.low <= truth <= estimate.high for estimate in estimates])


def table(rows):
    return dict(enumerate(np.asarray(rows, float).tolist()))


@pytest.mark.parametrize(("freedom", "known"), [(1, 12.706), (5, 2.571), (30, 2.042), (299, 1.968)])
def test_t_quantile(freedom, known):
    assert stats.t_quantile(freedom) == pytest.approx(known, abs=0.001)


def test_copies_of_an_answer_do_not_narrow_the_interval():
    once = {n: [float(n % 3 == 0)] for n in range(60)}
    copied = stats.rate({n: values * 5 for n, values in once.items()})
    assert (copied.low, copied.high) == pytest.approx((stats.rate(once).low, stats.rate(once).high))


@pytest.mark.parametrize("truth", [0.01, 0.5, 0.98])
def test_rate_intervals_cover_the_truth_when_samples_are_alike(truth):
    draw = np.random.default_rng(0)
    chances = draw.beta(truth, 1 - truth, (TRIALS, 100, 1))
    runs = draw.random((TRIALS, 100, 5)) < chances
    assert 0.92 <= covered([stats.rate(table(run)) for run in runs], truth) <= 0.995


def test_paired_intervals_cover_the_truth_and_ignore_what_the_arms_share():
    draw = np.random.default_rng(0)
    differences, ratios = [], []
    for _ in range(TRIALS):
        hardness = draw.normal(0, 10, (30, 1))
        arm, reference, base = (table(hardness + draw.normal(m, 1, (30, 1))) for m in (1, 2, 0))
        differences.append(stats.difference(arm, base))
        ratios.append(stats.ratio_of_differences(arm, reference, base))
    assert 0.92 <= covered(differences, 1) <= 0.98
    assert 0.92 <= covered(ratios, 0.5) <= 0.98
    assert max(one.high - one.low for one in differences) < 2


def test_a_ratio_has_no_bounds_if_its_denominator_may_be_zero():
    arm, reference, base = table([[1]] * 3), table([[1], [-1], [0.5]]), table([[0]] * 3)
    assert stats.ratio_of_differences(arm, reference, base).low is None
    assert stats.ratio_of_differences(arm, base, base) is None


@given(RATES, RATES)
def test_intervals_of_rates_are_never_empty_or_out_of_range(a, b):
    for estimate, floor in ((stats.rate(a), 0), (stats.difference(a, b, rates=True), -1)):
        if estimate:
            assert floor <= estimate.low <= estimate.value <= estimate.high <= 1
            assert estimate.low < estimate.high


def test_length_control_removes_a_judges_taste_for_length():
    draw = np.random.default_rng(0)
    estimates, raw = [], []
    for _ in range(TRIALS // 2):
        gaps = draw.normal(300, 400, 300).astype(int)
        wins = draw.random(300) < 1 / (1 + np.exp(-3 * np.tanh(gaps / 400)))
        estimates.append(length_controlled(range(300), wins.tolist(), gaps.tolist()))
        raw.append(wins.mean())
    assert np.mean(raw) > 0.7
    assert np.mean([estimate.value for estimate in estimates]) == pytest.approx(0.5, abs=0.01)
    assert covered(estimates, 0.5) >= 0.92


@given(st.lists(st.tuples(st.integers(0, 5), st.sampled_from([0, 1]), st.integers(-900, 900))))
def test_length_control_is_a_rate_or_nothing(rows):
    estimate = length_controlled(*([row[n] for row in rows] for n in range(3)))
    if estimate and estimate.low is not None:
        assert 0 <= estimate.low <= estimate.value <= estimate.high <= 1


def test_length_control_at_its_edges():
    assert length_controlled([1, 2, 3], [1, 1, 1], [5, 9, 70]) is None
    assert length_controlled([1, 2], [1, 0], [0, 0]).value == 0.5
    gaps = [-50, 50, -400, 400, 500, 600, 700, 800]
    decided_by_length = length_controlled(range(8), [gap > 0 for gap in gaps], gaps)
    assert decided_by_length.value == pytest.approx(0.5, abs=0.05)
