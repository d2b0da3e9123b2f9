"""The guarantee of a threshold: against a plain oracle, in simulations, and on real answers."""

import csv
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from ulens_fast import Policy

TRIVIA = Path(__file__).parents[2] / "benchmarks" / "quality" / "results" / "triviaqa.csv"
GRID = (np.arange(10_000) + 0.5) / 10_000


def one_at_a_time(wrong, max_error):
    """How many of these answers, in order of their scores, the documented steps accept."""

    def passes(errors, count, level):
        return count > 0 and binomtest(errors, count, max_error, "less").pvalue <= level

    starts = [(len(wrong) - 1) // part for part in (32, 16, 8, 4, 2, 1)]
    parts = [0.1 / 6] * 6
    while len(starts) > 1 and not passes(int(len(starts) > 2), starts[0], parts[0]):
        starts, parts = starts[1:], [parts[0] + parts[1], *parts[2:]]
    accepted = level = 0
    for count in range(1, len(wrong) + 1):
        errors = int(wrong[:count].sum())
        if level and passes(errors, count, level):
            accepted = count
        else:
            level = 0
        if count in starts and (level or passes(errors, count, parts[starts.index(count)])):
            level += parts[starts.index(count)]
    return accepted


@given(st.integers(0, 2**32), st.integers(70, 200), st.floats(0.05, 0.5))
def test_the_threshold_is_the_highest_that_a_run_of_exact_tests_reaches(seed, count, max_error):
    random = np.random.default_rng(seed)
    scores = np.sort(random.random(count))
    wrong = random.random(count) < scores**2
    policy = Policy.fit(scores, wrong, max_error=max_error)
    assert sum(map(policy.accepts, scores)) == one_at_a_time(wrong, max_error)


@given(st.integers(0, 2**32), st.sampled_from([1, 9]), st.floats(0.05, 0.5))
def test_the_order_of_the_answers_does_not_matter_even_among_ties(seed, digits, max_error):
    random = np.random.default_rng(seed)
    scores = random.random(201).round(digits)
    wrong = random.random(201) < scores**2
    right_first = np.argsort(wrong)
    policy = Policy.fit(scores, wrong, max_error=max_error)
    assert policy == Policy.fit(scores[right_first], wrong[right_first], max_error=max_error)


@pytest.mark.parametrize(("max_error", "fewest"), [(0.1, 23), (0.01, 231)])
def test_the_fewest_answers_that_certify_a_rate(max_error, fewest):
    """All are right. One more than the exact test needs, since the last marks where it starts."""
    assert (1 - max_error) ** (fewest - 1) <= 0.1 < (1 - max_error) ** (fewest - 2)
    for count, accepted in ((fewest, fewest), (fewest - 1, 0)):
        policy = Policy.fit(range(count), [False] * count, max_error=max_error)
        assert policy.calibration["accepted"] == accepted


@pytest.mark.parametrize(("max_error", "count"), [(0.1, 50), (0.01, 500)])
def test_a_few_labels_are_enough_for_a_signal_that_parts_them_cleanly(max_error, count):
    right = count * 4 // 5
    policy = Policy.fit(range(count), np.arange(count) >= right, max_error=max_error)
    assert policy.calibration["accepted"] >= right


def simulate(chance, digits, fit, sets=1000):
    """The share of calibration sets that break a bound of 10%, and the share that is accepted."""
    random, outcomes = np.random.default_rng(0), []
    for _ in range(sets):
        places = random.random(600)
        threshold = fit(places.round(digits), random.random(600) < chance(places))
        kept = chance(GRID)[GRID.round(digits) <= threshold]
        outcomes.append((len(kept) > 0 and kept.mean() > 0.1, len(kept) / len(GRID)))
    broken, accepted = np.mean(outcomes, 0)
    print(f"broken {broken:.1%}, accepted {accepted:.1%}")
    return broken, accepted


def certified(scores, wrong):
    return Policy.fit(scores, wrong, max_error=0.1, confidence=0.9).threshold


def useless(scores):
    return np.full_like(scores, 0.101)


@pytest.mark.parametrize(
    ("chance", "digits", "useful"),
    [
        # The best threshold accepts 55% here,
        (lambda s: s**2, 15, 0.45),
        # 55% here too, where the scores take only eleven values,
        (lambda s: s**2, 1, 0.38),
        # 50% here, where every higher one is barely over the bound,
        (lambda s: np.select([s < 0.4, s < 0.5], [0.02, 0.42], 0.12), 15, 0.4),
        # and here the rate of the accepted answers crosses the bound twenty times.
        (lambda s: 0.1 + 0.09 * np.cos(20 * np.pi * s), 15, 0),
        # No threshold meets the bound, so each acceptance breaks it.
        (useless, 15, 0),
    ],
    ids=["rising", "ties", "plateau", "waves", "useless"],
)
@pytest.mark.large
def test_the_bound_holds_over_1000_calibration_sets(chance, digits, useful):
    broken, accepted = simulate(chance, digits, certified)
    assert broken <= 0.1
    assert accepted >= useful


@pytest.mark.large
def test_a_rate_that_is_picked_afterwards_needs_a_higher_confidence():
    """Each of five rates may break its bound, so the risk is shared among them."""
    rates, random = (0.05, 0.1, 0.15, 0.2, 0.3), np.random.default_rng(0)
    broken = {0.9: 0, 1 - 0.1 / len(rates): 0}
    for _ in range(300):
        scores = random.random(600)
        wrong = random.random(600) < scores**2  # so that t² / 3 of those up to t are wrong
        for confidence in broken:
            fits = (Policy.fit(scores, wrong, max_error=r, confidence=confidence) for r in rates)
            broken[confidence] += any(max(p.threshold, 0) ** 2 / 3 > p.max_error for p in fits)
    unshared, shared = (count / 300 for count in broken.values())
    print(f"broken {unshared:.1%}, and {shared:.1%} with the risk shared")
    assert shared <= 0.1 < unshared


@pytest.mark.large
def test_300_labels_of_real_answers_accept_a_sixth_of_them():
    with TRIVIA.open() as file:
        rows = [row for row in csv.DictReader(file) if row["finish_reason"] == "stop"]
    scores = np.array([float(row["max_entropy"]) for row in rows])
    wrong = np.array([row["wrong"] != "0" for row in rows])
    random, outcomes = np.random.default_rng(0), []
    for _ in range(1000):
        drawn = random.integers(len(rows), size=300)
        kept = wrong[scores <= Policy.fit(scores[drawn], wrong[drawn], max_error=0.3).threshold]
        outcomes.append((kept.sum() > 0.3 * len(kept), len(kept) / len(rows)))
    broken, accepted = np.mean(outcomes, 0)
    print(f"broken {broken:.1%}, accepted {accepted:.1%}")
    assert broken <= 0.1
    assert accepted >= 0.15
