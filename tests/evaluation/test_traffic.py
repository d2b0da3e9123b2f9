"""A certificate holds for the traffic that it was fitted on, however its questions repeat."""

import json

import numpy as np
import pytest

from tests.support.made_up import reading, write
from ulens_fast import Policy

QUESTIONS, MAX_ERROR = 3000, 0.1
ZIPF = 1 / np.arange(1, QUESTIONS + 1)


def service(random, weights, sure_mistake=0.0):
    """Each question's share of the traffic, its answer's score, and whether that is wrong."""
    scores = random.random(QUESTIONS)
    wrong, shares = random.random(QUESTIONS) < scores**3, weights / weights.sum()
    if sure_mistake:
        shares *= (1 - sure_mistake) / shares[:-1].sum()
        shares[-1], scores[-1], wrong[-1] = sure_mistake, 0.01, True
    return shares, scores, wrong


def outcome(threshold, shares, scores, wrong):
    """Whether the bound is broken in the whole of the traffic, and the share that is accepted."""
    accepted = shares[scores <= threshold].sum()
    return shares[(scores <= threshold) & wrong].sum() > MAX_ERROR * accepted, accepted


def simulate(draw, fit, trials=500):
    random, outcomes = np.random.default_rng(0), []
    for _ in range(trials):
        (shares, scores, wrong), asked = draw(random)
        outcomes.append(outcome(fit(scores[asked], wrong[asked], asked), shares, scores, wrong))
    broken, accepted = np.mean(outcomes, 0)
    print(f"{fit.__name__}: broken {broken:.1%}, accepted {accepted:.1%}")
    return broken, accepted


def both_ways(scores, wrong, asked):
    return Policy.fit(scores, wrong, max_error=MAX_ERROR, questions=asked).threshold


def each_question_once(scores, wrong, asked):
    firsts = np.unique(asked, return_index=True)[1]
    return Policy.fit(scores[firsts], wrong[firsts], max_error=MAX_ERROR).threshold


def each_row(scores, wrong, asked):
    return Policy.fit(scores, wrong, max_error=MAX_ERROR).threshold


def traffic(weights, sure_mistake=0.0):
    def draw(random):
        whole = service(random, weights, sure_mistake)
        return whole, random.choice(QUESTIONS, 600, p=whole[0])

    return draw


def samples(questions):
    def draw(random):
        whole = service(random, np.ones(QUESTIONS))
        return whole, random.choice(QUESTIONS, questions, replace=False).repeat(16)

    return draw


@pytest.mark.large
@pytest.mark.parametrize(
    ("draw", "useful", "naive"),
    [
        (traffic(np.ones(QUESTIONS)), 0.5, None),
        (traffic(ZIPF), 0.4, None),
        (traffic(np.ones(QUESTIONS), 0.25), 0, each_question_once),
        (traffic(ZIPF, 0.25), 0, each_question_once),
        (samples(60), 0, each_row),
        (samples(300), 0.4, None),
    ],
    ids=["even", "Zipf", "a sure mistake", "Zipf and a sure mistake", "16 of 60", "16 of 300"],
)
def test_the_bound_holds_over_500_logs(draw, useful, naive):
    broken, accepted = simulate(draw, both_ways)
    assert broken <= 0.1
    assert accepted >= useful
    if naive is not None:  # so the simulation can fail
        assert simulate(draw, naive, 100)[0] > 0.1


def log_with_a_popular_mistake():
    whole = service(random := np.random.default_rng(0), np.ones(QUESTIONS), 0.25)
    asked = random.choice(QUESTIONS, 1200, p=whole[0])
    return [{"prompt": f"q{n}", "score": whole[1][n], "wrong": bool(whole[2][n])} for n in asked]


@pytest.mark.parametrize(
    "shaped",
    [
        lambda rows: rows,
        lambda rows: [row | {"id": n} for n, row in enumerate(rows)],
        lambda rows: [row | {"seed": n} for n, row in enumerate(rows)],
        lambda rows: [row | {"id": row["prompt"], "seed": n} for n, row in enumerate(rows)],
        lambda rows: [row | {"seed": seed} for row in rows for seed in range(3)],
        lambda rows: [
            row | {"id": n, "question_id": row["prompt"], "seed": seed}
            for n, row in enumerate(rows)
            for seed in range(3)
        ],
    ],
    ids=[
        "plain",
        "ids",
        "a seed for each request",
        "the same, with the question's id",
        "three seeds",
        "as a run has them",
    ],
)
def test_calibrate_counts_a_popular_question_as_often_as_it_was_asked(cli, tmp_path, shaped):
    write(log := tmp_path / "log.jsonl", shaped(log_with_a_popular_mistake()))
    found = json.loads(cli("calibrate", log, "--max-error", 0.05, "--json"))
    assert (found["certified"], found["calibration"]["answers"]) == (False, 1200)
    assert found["calibration"]["lowest_max_error"] > 0.3
    assert "Some questions repeat" in cli("calibrate", log, "--max-error", 0.05)


def test_a_share_to_defer_is_one_of_the_traffic(cli, tmp_path):
    write(log := tmp_path / "log.jsonl", rows := log_with_a_popular_mistake())
    threshold = json.loads(cli("calibrate", log, "--defer", 0.3, "--json"))["threshold"]
    assert np.mean([row["score"] > threshold for row in rows]) == pytest.approx(0.3, abs=0.005)


def test_a_share_to_defer_that_cut_off_answers_use_up_is_pointed_out(caplog):
    traces = [reading(n, finish_reason="length" if n < 3 else "stop") for n in range(1, 11)]
    Policy.fit(traces, defer=0.3)
    assert not caplog.text
    assert all(map(Policy.fit(traces, defer=0.2).accepts, traces[2:]))
    assert "always deferred (unfinished 2) use up defer=0.2" in caplog.text


def test_a_policy_that_can_accept_nothing_says_so(caplog):
    Policy.fit(range(600), [False] * 600, max_error=0.1)
    assert not caplog.text
    Policy.fit(range(20), [False] * 20, max_error=0.1)
    assert (1 - 0.115) ** 19 <= 0.1 < (1 - 0.114) ** 19  # the twentieth marks where tests start
    assert "defers every answer. These answers support a max_error of 0.115" in caplog.text
