"""Policies on any signal, the combined one and its guarantee, and policies with no labels."""

import dataclasses
import json
import math
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from tests.support import FIXTURES
from tests.support.made_up import reading
from tests.support.released import as_today
from ulens_fast import Policy, Trace
from ulens_fast.core import policy, signals
from ulens_fast.core.signals import Combination, columns_of, features_of
from ulens_fast.core.summary import Summary

SINGLES = ("score", "cone", "entropy", "max_entropy", "length", "self_certainty")


def population(count, seed, weights=(1.5, 1.5), offset=-2.0, width=10):
    """Readings [N, width], and the chance of an error, which only the first few of them move."""
    readings = np.random.default_rng(seed).normal(size=(count, width))
    return readings, expit(readings[:, : len(weights)] @ np.array(weights) + offset)


def columns(readings):
    names = [*SINGLES, *(f"peak_alignment.{n}" for n in range(readings.shape[1] - len(SINGLES)))]
    return dict(zip(names, readings.T, strict=True))


def summaries(readings):
    return [
        Summary(
            score=row[0],
            has_nan=False,
            signals=dict(zip(SINGLES, row, strict=False)),
            peak_alignment={str(n): value for n, value in enumerate(row[len(SINGLES) :])},
        )
        for row in readings.tolist()
    ]


def draw(count, seed=0, **shape):
    readings, chances = population(count, seed, **shape)
    return summaries(readings), np.random.default_rng([seed, 1]).random(count) < chances


def simulate(sets, signals, **shape):
    """The share of calibration sets that break a 10% bound, and the share of answers accepted."""
    readings, chances = population(20_000, 10**6, **shape)
    broken, accepted, confidence = [], [], 1 - 0.1 / len(signals)
    for seed in range(sets):
        answers, wrong = draw(600, seed, **shape)
        fits = [
            Policy.fit(answers, wrong, max_error=0.1, signal=name, confidence=confidence)
            for name in signals
        ]
        policy = max(fits, key=lambda fit: fit.calibration["accepted"])
        values = columns(readings)
        values = policy.combination(values) if policy.combination else values[policy.signal]
        kept = chances[values <= policy.threshold]
        broken.append(len(kept) > 0 and kept.mean() > 0.1)
        accepted.append(len(kept) / len(chances))
    print(f"broken {np.mean(broken):.1%}, accepted {np.mean(accepted):.1%}")
    return np.mean(broken), np.mean(accepted)


USELESS = {"weights": (0.0,), "offset": math.log(0.101 / 0.899)}


@pytest.mark.parametrize(
    ("signals", "shape", "useful"),
    [
        (["combined"], {}, 0.15),
        (["score"], {}, 0),
        (["combined"], USELESS, 0),
        (SINGLES, USELESS, 0),
    ],
    ids=["two readings", "one of those alone", "useless", "the luckiest single signal"],
)
@pytest.mark.large
def test_the_bound_holds_over_200_calibration_sets(signals, shape, useful):
    broken, accepted = simulate(200, signals, **shape)
    assert broken <= 0.1
    assert accepted >= useful


@pytest.mark.large
def test_the_simulation_sees_a_policy_that_is_certified_on_what_it_learned(monkeypatch):
    shape = {**USELESS, "width": 60}
    assert simulate(20, ["combined"], **shape)[0] <= 0.1

    def leaking(answers, wrong, usable, is_first):
        learned = columns_of([*map(features_of, answers)])
        return Combination.fit(learned, wrong), usable

    monkeypatch.setattr(policy, "learn_from_half", leaking)
    assert simulate(20, ["combined"], **shape)[0] > 0.5


def test_a_question_that_certifies_was_not_learned_from_in_another_sample():
    answers, wrong = draw(80, offset=0.0)
    aim = {"max_error": 0.5, "signal": "combined", "questions": [*range(80)] * 2}
    fitted = Policy.fit(answers * 2, [*wrong, *wrong], **aim)
    assert Policy.fit(answers * 2, [*wrong, *~wrong], **aim).combination == fitted.combination


def test_no_label_both_teaches_and_certifies():
    answers, wrong = draw(80, offset=0.0)
    fitted = Policy.fit(answers, wrong, max_error=0.5, signal="combined")
    taught = []
    for flipped in np.eye(80, dtype=bool):
        other = Policy.fit(answers, wrong ^ flipped, max_error=0.5, signal="combined")
        taught.append(other.combination != fitted.combination)
        assert taught[-1] == (
            other.calibration["usable_wrong"] == fitted.calibration["usable_wrong"]
        )
    assert sum(taught) == fitted.calibration["trained"] == fitted.calibration["usable"] == 40


@pytest.mark.parametrize(("weights", "gain"), [((1.5, 1.5), 0.04), ((2.0,), -0.01)])
def test_combining_gains_where_two_readings_count_and_loses_little_where_one_does(weights, gain):
    readings, chances = population(5300, 0, weights, 0.0)
    wrong = np.random.default_rng(1).random(5300) < chances
    readings[:, 0] = np.exp(5 * readings[:, 0])  # a heavy tail changes no rank
    combination = Combination.fit(columns(readings[:300]), wrong[:300])
    best = max(roc_auc_score(wrong[300:], column) for column in readings[300:].T)
    assert roc_auc_score(wrong[300:], combination(columns(readings[300:]))) > best + gain


def traces(count=300):
    """Only the largest entropy tells right from wrong."""
    random = np.random.default_rng(0)
    peaks = random.uniform(1, 2, count).astype(np.float32)
    answers = [
        reading(random.random(), random.normal(size=4), entropy=np.array([peak, 0.1, 0.5], "f"))
        for peak in peaks
    ]
    return answers, peaks, random.random(count) < (peaks - 1) ** 2


def test_a_policy_computes_its_own_signal_from_a_trace(tmp_path):
    answers, peaks, wrong = traces()
    Policy.fit(answers, wrong, max_error=0.2, signal="max_entropy").save(tmp_path / "p.json")
    policy, bare = Policy.load(tmp_path / "p.json"), Policy.fit(peaks, wrong, max_error=0.2)
    assert (policy.signal, policy.threshold) == ("max_entropy", bare.threshold)
    assert [*map(policy.accepts, answers)] == (peaks.astype(float) <= bare.threshold).tolist()
    assert [*map(policy.probability, answers)] == bare.probability(peaks).tolist()
    assert math.isnan(policy.probability(reading(flags=("empty",))))


def test_plain_numbers_give_a_policy_for_traces_only_if_they_were_named(tmp_path):
    answers, peaks, wrong = traces()
    Policy.fit(peaks, wrong, max_error=0.2).save(tmp_path / "p.json")
    unnamed = Policy.load(tmp_path / "p.json")
    for method in (unnamed.decide, unnamed.accepts, unnamed.probability):
        with pytest.raises(TypeError, match="fitted on plain numbers"):
            method(answers[0])
    named = Policy.fit(peaks, wrong, max_error=0.2, signal="max_entropy")
    assert (
        [*map(named.decide, answers)]
        == [*map(named.decide, peaks)]
        == [*map(unnamed.decide, peaks)]
    )

    saved = json.loads((FIXTURES / "policy-v1.json").read_text())
    (tmp_path / "old.json").write_text(json.dumps(saved | {"space_id": None, "readout_at": None}))
    assert [Policy.load(tmp_path / "old.json").accepts(reading(s)) for s in (0.4, 0.6)] == [1, 0]


def test_a_signal_that_a_trace_lacks_is_named_and_one_that_is_nan_defers():
    answers, peaks, wrong = traces()
    with pytest.raises(ValueError, match="deepconf=True"):
        Policy.fit(answers, wrong, max_error=0.2, signal="deepconf")
    with pytest.raises(ValueError, match="deepconf=True"):
        Policy.fit(peaks, wrong, max_error=0.2, signal="deepconf").decide(answers[0])
    unknown = dataclasses.replace(answers[0], logprob=np.full(3, np.nan))
    policy = Policy.fit(peaks, wrong, max_error=0.2, signal="mean_nll")
    assert policy.decide(unknown) == (False, "no score", None)


@pytest.mark.launches
@pytest.mark.parametrize("count", [12, 300, 20_000])
def test_the_regression_is_scikit_learns(count):
    random = np.random.default_rng(count)
    table = random.normal(size=(count, 9)) * [3, *[1] * 8]
    wrong = table[:, :3].sum(1) + random.normal(size=count) > 1
    want = LogisticRegression(C=0.01, tol=1e-10).fit(table, wrong).coef_[0]
    assert signals.logistic_weights(table, wrong) == pytest.approx(want, abs=2e-4)


def test_a_combined_policy_is_served_without_scikit_learn_or_log_probabilities(tmp_path):
    answers, _, wrong = traces()
    policy = Policy.fit(answers, wrong, max_error=0.3, signal="combined")
    assert policy.decide(answers[0]) == policy.decide(
        dataclasses.replace(answers[0], logprob=np.full(3, np.nan))
    )
    policy.save(tmp_path / "policy.json")
    (tmp_path / "traces.json").write_text(json.dumps([trace.to_dict() for trace in answers[:20]]))
    script = (
        "import json, sys; sys.modules.update(sklearn=None, scipy=None);"
        "from ulens_fast import Policy, Trace; policy = Policy.load('policy.json');"
        "traces = [Trace.from_dict(t) for t in json.load(open('traces.json'))];"
        "Policy.fit(traces, defer=0.5); print(json.dumps([*map(policy.decide, traces)]))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    want = [list(policy.decide(Trace.from_dict(trace.to_dict()))) for trace in answers[:20]]
    assert json.loads(printed) == want
    assert {accept for accept, *_ in want} == {True, False}


@given(st.integers(0, 2**32), st.integers(20, 200), st.floats(0.15, 0.9), st.integers(0, 2))
def test_with_no_labels_the_given_share_is_deferred_flagged_answers_included(
    seed, count, share, odd
):
    answers = [*map(reading, np.random.default_rng(seed).random(count))]
    answers += [reading(0, flags=("empty",))] * odd
    policy = Policy.fit(answers, defer=share)
    decisions = [*map(policy.decide, answers)]
    assert abs(sum(not made for made in decisions) - share * len(answers)) <= 0.5 + 1e-9
    assert {made.error_probability for made in decisions} == {None}


def test_a_policy_with_no_labels_claims_no_error_rate_and_holds_on_fresh_answers(tmp_path):
    random = np.random.default_rng(0)
    Policy.fit(random.normal(size=2000), defer=0.2).save(tmp_path / "p.json")
    policy = Policy.load(tmp_path / "p.json")
    assert (policy.defer, policy.max_error, policy.confidence) == (0.2, None, None)
    assert policy.threshold == pytest.approx(0.8416, abs=0.08)  # the normal's 80th percentile
    with pytest.raises(ValueError, match="without labels"):
        policy.probability(0.5)
    assert Policy.fit([1] * 7 + [2] * 3, defer=0.2).calibration["accepted"] == 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give wrong and max_error"),
        ({"max_error": 0.1}, "Give wrong and max_error"),
        ({"wrong": [0, 1], "defer": 0.1}, "defer alone"),
        ({"max_error": 0.1, "defer": 0.1}, "defer alone"),
        ({"defer": 20}, "defer must lie between"),
        ({"defer": 0.2, "signal": "combined"}, "learns from labels"),
        ({"defer": 0.2, "signal": "max entropy"}, "must be one of score"),
        ({"wrong": [0, 1], "max_error": 0.1, "signal": "combined"}, "5 right ones"),
    ],
)
def test_an_aim_that_cannot_be_met_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        Policy.fit([reading(1), reading(2)], **options)


def test_version_3_policies_open_whole(tmp_path):
    saved = json.loads((FIXTURES / "policy-v3.json").read_text())
    policy = Policy.load(FIXTURES / "policy-v3.json")
    policy.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == as_today(saved) | {
        "version": 5,
        "quantization": None,
        "grounding": None,
        "grounding_id": None,
    }
    trace = json.loads((FIXTURES / "trace-v3.json").read_text())
    found = {"cone": trace["readout_cone"], "entropy": trace["mean_entropy"], **trace["baselines"]}
    found["score"] = trace["score"]
    found |= {
        f"{k}.{n}": x for k in ("peak_alignment", "readout_shares") for n, x in trace[k].items()
    }
    value = sum(np.interp(found[name], *curve) for name, curve in saved["combination"].items())
    want = np.interp(value, saved["curve"]["score"], saved["curve"]["probability"])
    assert policy.probability(Trace.from_dict(trace)) == pytest.approx(want)
    for damage in (None, {}, {"score": [[2, 1], [0, 0]]}, {"score": [[1, 2], [0, None]]}, [1]):
        (tmp_path / "again.json").write_text(json.dumps(saved | {"combination": damage}))
        with pytest.raises(ValueError, match="not hold a valid policy"):
            Policy.load(tmp_path / "again.json")
