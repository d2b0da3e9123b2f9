"""What is learned from examples, against scikit-learn and against directions that were planted."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from ulens_fast.fitting import grounding
from ulens_fast.fitting.grounding import Example, finding, is_a_clear_gain

WIDTH = 24


def examples(count, seed, signal=1.0, kind="answer"):
    """Wrong ones lie along axis 0 in the mean state, and stated ones along 1 or 2 in the first."""
    random = np.random.default_rng(seed)
    made = []
    for number in range(count):
        stated = random.uniform() < 0.6
        wrong = not stated or random.uniform() < 0.2
        states = random.normal(size=(3, WIDTH))
        states[0, 0] += 2 * signal * wrong
        states[2, 1 + (kind == "value")] += 3 * signal * stated
        entropy = random.normal() + 0.5 * wrong
        made.append(Example(f"text {number % 30}", kind, stated, wrong, entropy, states))
    return made


def test_held_out_readings_are_those_of_fits_without_each_text():
    random = np.random.default_rng(0)
    features, texts = random.normal(3, 2, (40, 12)), random.integers(6, size=40)
    labels = random.uniform(size=40) < 0.5
    importance = random.choice([0.5, 1], 40)
    fitted = grounding._ridge(features, labels, texts, importance)
    scaled = np.c_[(features - features.mean(0)) / features.std(0), np.full(40, 12**0.5)]

    def predicted(taught):
        ridge = Ridge(grounding._PENALTY * 12, fit_intercept=False)
        targets = (labels - labels.mean())[taught]
        return ridge.fit(scaled[taught], targets, importance[taught]).predict(scaled)

    np.testing.assert_allclose(features @ fitted.weights + fitted.offset, predicted(...), 0, 1e-6)
    for text in range(6):
        want = predicted(texts != text)[texts == text]
        np.testing.assert_allclose(fitted.held_out[texts == text], want, 0, 1e-6)


def test_the_aurocs_are_scikit_learns():
    random = np.random.default_rng(0)
    wrong = random.uniform(size=200) < 0.4
    ours, theirs = np.round(random.normal(size=(2, 200)) + [[1.5], [0.5]] * wrong[None])
    found = grounding._lead(ours, theirs, wrong, random.integers(40, size=200))
    want = [roc_auc_score(wrong, signal) for signal in (ours, theirs)]
    assert [found["auroc"], found["entropy_auroc"]] == pytest.approx(want)
    low, high = found["lead_interval"]
    assert 0 < low < want[0] - want[1] < high < 0.4


def test_the_probe_finds_what_was_planted_as_well_as_its_report_says():
    lesson, report = grounding.learn(examples(600, 0) + examples(200, 1, kind="value"))
    other, _ = grounding.learn(examples(200, 2))
    space, probes = grounding.space_and_probes({"think_end": other, "prompt_end": lesson}, 1, {})
    probe, basis, fresh = probes["prompt_end"], space.basis.numpy(), examples(2000, 3)
    np.testing.assert_allclose(basis @ probe.weights, lesson.weights, 0, 1e-5)

    def ungrounded(example):
        mean, last, first = example.states @ basis
        entropy = np.array([np.exp(example.entropy + 9)])  # far above the floor
        return (
            probe.of_claim(np.array([first, 3 * mean - first - last, last]), entropy)
            - 9 * probe.entropy
        )

    values, wrong = np.array([*map(ungrounded, fresh)]), np.array([e.wrong for e in fresh])
    assert roc_auc_score(wrong, values) == pytest.approx(report["auroc"], abs=0.04)
    assert abs(values.mean()) < 0.2
    assert is_a_clear_gain(report)
    # The fit that had no values learned its reading of a null from whole answers.
    for rule, kind in (("think_end", "answer"), ("prompt_end", "value")):
        nulls = examples(500, 4, kind=kind)
        read = np.array([probes[rule].of_null(e.states[2] @ basis) for e in nulls])
        stated = np.array([example.stated for example in nulls])
        assert read[~stated].mean() < values[~wrong].mean() + 0.5 < read[stated].mean() - 0.5


def test_borrowed_examples_sharpen_a_small_fit_and_are_not_counted():
    few = examples(80, 0, signal=0.4)
    (_, alone), (_, helped) = (grounding.learn(few, b) for b in ([], examples(900, 1, signal=0.4)))
    assert (helped["right"], helped["wrong"]) == (alone["right"], alone["wrong"])
    assert helped["auroc"] > alone["auroc"] + 0.03


def test_states_that_show_nothing_are_reported_as_no_gain():
    _, report = grounding.learn(examples(600, 0, signal=0))
    assert "no clear gain" in finding("prompt_end", report | {"forward_tokens": 1})


@pytest.mark.parametrize("count", [0, 30])
def test_too_few_examples_teach_nothing(count):
    lesson, report = grounding.learn(examples(count, 0))
    assert lesson is None
    assert "too little to learn from" in finding("think_end", report | {"forward_tokens": 1})
