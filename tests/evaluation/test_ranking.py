"""Metrics and their intervals, against counting by hand."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import bootstrap
from sklearn.metrics import average_precision_score, roc_auc_score

import ulens_fast
from ulens_fast.evaluation import metrics
from ulens_fast.evaluation.ranking import compare, weighted_metrics

ANSWERS = st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=2, max_size=6).filter(
    lambda rows: len({wrong for _, wrong in rows}) == 2
)


def plain_aurc(scores, wrong):
    ordered = np.array(wrong)[np.argsort(scores, kind="stable")]
    return np.mean([ordered[:k].mean() for k in range(1, len(ordered) + 1)])


def sample(count, seed=0):
    random = np.random.default_rng(seed)
    wrong = random.random(count) < 0.4
    return wrong + random.normal(size=count), wrong


def test_a_case_worked_by_hand():
    found = ulens_fast.evaluation.metrics([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1])
    assert found == pytest.approx(
        {"auroc": 3 / 4, "auprc": (1 + 2 / 3) / 2, "aurc": (0 + 1 / 2 + 1 / 3 + 2 / 4) / 4}
    )


@given(ANSWERS)
def test_ties_count_as_the_mean_over_every_order_of_the_rows(rows):
    orders = [list(zip(*order, strict=True)) for order in itertools.permutations(rows)]
    found = metrics(*orders[0])
    assert found == pytest.approx(metrics(*orders[-1]), abs=1e-12)
    assert found["aurc"] == pytest.approx(np.mean([plain_aurc(*order) for order in orders]))
    pairs = [(a > b) + (a == b) / 2 for a, bad in rows for b, also in rows if bad and not also]
    assert found["auroc"] == pytest.approx(np.mean(pairs))


def test_a_weighted_sample_equals_its_rows_written_out():
    scores, wrong = sample(60)
    scores = np.where(scores > 2, np.inf, scores.round(1))
    copies = np.random.default_rng(1).poisson(1, (5, 60))
    for row, found in zip(copies, weighted_metrics(scores, wrong, copies), strict=True):
        s, w = np.minimum(scores, 99).repeat(row), wrong.repeat(row)
        want = [roc_auc_score(w, s), average_precision_score(w, s), metrics(s, w)["aurc"]]
        assert found == pytest.approx(want)


def test_length_control_averages_bins_by_size_and_skips_small_or_undefined_ones():
    scores, wrong = sample(300)
    # The deciles of these lengths fall so that each length has a bin to itself.
    lengths = np.repeat([1, 2, 3, 4, 5], [80, 60, 15, 45, 100])
    wrong[lengths == 4] = False
    wrong[lengths == 5] = True

    def mean(metric, counted):
        rows = [lengths == length for length in counted]
        return np.average([metric(wrong[r], scores[r]) for r in rows], weights=np.sum(rows, 1))

    assert metrics(scores, wrong, lengths) == pytest.approx(
        {
            "auroc": mean(roc_auc_score, [1, 2]),
            "auprc": mean(average_precision_score, [1, 2, 5]),
            "aurc": mean(lambda w, s: plain_aurc(s, w), [1, 2, 4, 5]),
        }
    )


def test_length_control_removes_what_length_alone_explains():
    random = np.random.default_rng(0)
    lengths = random.uniform(0, 1000, 4000)
    wrong = random.uniform(0, 1000, 4000) < lengths
    assert metrics(lengths, wrong)["auroc"] > 0.8
    assert metrics(lengths, wrong, lengths)["auroc"] == pytest.approx(0.55, abs=0.04)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1, 2], [1, 1]), "All 2 answers are wrong"),
        (([1, 2], [0, 0]), "All 2 answers are right"),
        (([], []), "no answers"),
        (([1, np.nan], [0, 1]), r"scores\[1\] is NaN"),
        (([1, 2], [0, 2]), "True or False, not 2"),
        (([1, 2], [None, True]), "True or False, not None"),
        (([1, 2], [0, 1, 1]), "each of 2 answers"),
        (([1, 2], [0, 1], [5]), "lengths needs one number"),
        (([1, 2], [0, 1], [5, 6]), "No length bin holds 20"),
    ],
)
def test_what_cannot_be_measured_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        metrics(*arguments)


def test_intervals_agree_with_scipys_paired_bootstrap():
    scores, wrong = sample(150)
    other = scores + np.random.default_rng(5).normal(size=150) / 2
    found = compare({"a": scores, "b": other}, wrong, list(map(str, range(150))))["b"]["auroc"]

    def both(a, b, wrong):
        auroc = [(s[wrong == 1][:, None] > s[wrong == 0]).mean() for s in (a, b)]
        return auroc[1], auroc[0] - auroc[1]

    options = {"paired": True, "method": "percentile", "n_resamples": 2000, "random_state": 0}
    want = np.transpose(bootstrap((scores, other, wrong), both, **options).confidence_interval)
    assert found["interval"] == pytest.approx(want[0], abs=0.012)
    assert found["lead_interval"] == pytest.approx(want[1], abs=0.006)
    assert found["lead"] == pytest.approx(both(scores, other, wrong)[1])


def test_repeated_answers_to_a_question_do_not_narrow_its_interval():
    scores, wrong = sample(80)
    questions = np.arange(80).astype(str)
    once = compare({"a": scores}, wrong, questions)["a"]["auroc"]["interval"]
    thrice = compare({"a": scores.repeat(3)}, wrong.repeat(3), questions.repeat(3))
    assert thrice["a"]["auroc"]["interval"] == pytest.approx(once)
