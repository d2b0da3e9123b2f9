"""What a policy never accepts, and its file."""

import dataclasses
import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import FIXTURES, tiny
from tests.support.fits import uncached
from tests.support.released import as_today
from ulens_fast import Decision, Policy, Space, Trace, attach

SAVED = Trace.from_dict(json.loads((FIXTURES / "trace-v1.json").read_text()))


def trace(score, ids=(1, 2, 3), **changes):
    fields = {"entropy": np.ones(len(ids), np.float32), "token_ids": np.array(ids)}
    fields |= {"readout_cone": score, "thinking_steps": 0, "finish_reason": "stop"}
    return dataclasses.replace(SAVED, **fields | changes)


def draw(count, seed=0):
    """An answer with score s is wrong with probability s^2."""
    random = np.random.default_rng(seed)
    scores = random.random(count)
    return scores, random.random(count) < scores**2


@pytest.fixture
def policy():
    scores, wrong = draw(500)
    return Policy.fit(map(trace, scores), wrong, max_error=0.15)


def test_when_nothing_can_be_certified_everything_is_deferred(tmp_path):
    scores, wrong = draw(60)
    policy = Policy.fit(scores, wrong, max_error=0.01)
    policy.save(tmp_path / "policy.json")
    assert Policy.load(tmp_path / "policy.json").threshold == policy.threshold == -math.inf
    assert not policy.accepts(-1e300)
    assert not policy.accepts(-math.inf)
    reachable = policy.calibration["lowest_max_error"]
    assert Policy.fit(scores, wrong, max_error=reachable).threshold > 0
    assert Policy.fit(scores, wrong, max_error=reachable - 0.001).threshold == -math.inf


def test_probabilities_follow_the_true_chance_of_error():
    policy = Policy.fit(*draw(20000), max_error=0.1)
    grid = np.linspace(0, 1, 41)
    np.testing.assert_allclose(policy.probability(grid), grid**2, atol=0.05)
    assert 0 < policy.probability(-5) <= policy.probability(5) < 1
    assert math.isnan(policy.probability(math.nan))


SENTENCE = tiny.ids("The answer is Paris. ")
VARIED = np.random.default_rng(0).integers(0, 50000, 2000).tolist()


@pytest.mark.parametrize(
    "changes",
    [
        {"finish_reason": "length"},
        {"finish_reason": "aborted"},
        {"finish_reason": "unknown"},
        {"finish_reason": "length", "thinking_steps": 2},
        {"readout_cone": math.nan},
        {"ids": [*SENTENCE * 15, tiny.EOS]},
        {"ids": [7] * 15},
        {"ids": [*VARIED, *SENTENCE * 4, 1]},
        {"ids": [token for n in range(15) for token in (1000 + n, *SENTENCE)]},
        {"ids": VARIED[:400] * 5},
    ],
)
def test_a_cut_off_nan_or_looping_answer_is_never_accepted(policy, changes):
    assert policy.accepts(trace(0.01))
    assert not policy.accepts(trace(0.01, **changes))


@given(st.integers(1, 256), st.integers(0, 500))
def test_four_copies_of_any_passage_over_32_tokens_are_a_loop(period, start):
    length = max(4 * period, 32)
    loop = (list(range(60000, 60000 + period)) * 32)[:length]
    assert trace(1, VARIED[:start] + loop + VARIED[start:]).looping
    assert not trace(1, VARIED[:start] + loop[:-1] + VARIED[start:]).looping


def test_restating_is_no_loop_but_a_looping_thought_is_one_however_long_the_answer():
    assert not trace(1, [*VARIED[:100], *VARIED[:30], *VARIED[100:200], *VARIED[:30]]).looping
    assert not trace(1, tiny.ids("1,000,000,000,000 | --- | --- | --- |")).looping
    thought = [token for n in range(15) for token in (1000 + n, *SENTENCE)]
    assert trace(1, thought + VARIED, thinking_steps=len(thought)).looping


def test_answers_that_are_never_accepted_do_not_count_towards_the_bound(policy):
    scores, wrong = draw(500)
    extra = [trace(0.0, finish_reason="length", thinking_steps=1), trace(0.0, [7] * 40)] * 100
    padded = Policy.fit([*map(trace, scores), *extra], [*wrong, *[False] * 200], max_error=0.15)
    assert (padded.threshold, padded.curve) == (policy.threshold, policy.curve)


def test_another_space_or_rule_is_refused(policy):
    assert (policy.space_id, policy.readout_at) == (SAVED.space_id, "prompt_end")
    for name, other in (("space_id", {"space_id": "x"}), ("readout_at", {"thinking_steps": 2})):
        with pytest.raises(ValueError, match=f"serves one {name}"):
            Policy.fit([trace(1), trace(2, **other)], [0, 1], max_error=0.1)
    with pytest.raises(ValueError, match="space_id"):
        policy.accepts(trace(0.01, space_id="x"))
    assert policy.accepts(trace(0.01)) and not policy.accepts(trace(0.01, thinking_steps=2))
    with pytest.raises(TypeError, match="takes a Trace"):
        policy.accepts(0.01)


@pytest.mark.parametrize(
    ("answers", "wrong", "options", "message"),
    [
        ([1, 2], [0, 1], {"max_error": 10}, "max_error must lie between 0 and 1"),
        ([1, 2], [0, 1], {"confidence": math.nan}, "confidence must lie"),
        ([1, 2], [0], {}, "each of 2 answers"),
        ([math.nan], [0], {}, "no score"),
        ([], [], {}, "None of the 0"),
        (["1"], [0], {}, "Trace or a score"),
    ],
)
def test_bad_arguments_are_named(answers, wrong, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Policy.fit(answers, wrong, **{"max_error": 0.1} | options)


def test_a_saved_policy_opens_whole(policy, tmp_path):
    policy.save(tmp_path / "policy.json")
    assert Policy.load(tmp_path / "policy.json") == policy
    released = Policy.load(FIXTURES / "policy-v1.json")
    assert (released.threshold, released.max_error, released.confidence) == (0.5, 0.1, 0.9)
    assert (released.space_id, released.readout_at) == ("0123456789abcdef", "think_end")
    assert released.probability(0.75) == pytest.approx(0.3)
    assert released.calibration["accepted"] == 200


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 6}, "upgrade"),
        ({"threshold": 10**400}, "threshold must be a number"),
        ({"max_error": 10**400}, "max_error must lie"),
        ({"curve": {"score": [10**400], "probability": [0.1]}}, "not hold a valid policy"),
        ({"format": "ulens_fast.run"}, "not a ulens_fast policy"),
        ({"threshold": "0.5"}, "threshold must be a number"),
        ({"threshold": math.nan}, "threshold must be a number"),
        ({"curve": {"score": [2, 1], "probability": [0.1, 0.2]}}, "rising scores"),
        ({"curve": None}, "not hold a valid policy"),
    ],
)
def test_a_damaged_policy_is_named(tmp_path, changes, message):
    saved = json.loads((FIXTURES / "policy-v1.json").read_text())
    (tmp_path / "policy.json").write_text(json.dumps(saved | changes))
    with pytest.raises(ValueError, match=message):
        Policy.load(tmp_path / "policy.json")


FLAGS = (
    "empty",
    "forced",
    "looping",
    "padded",
    "prefilled_thinking",
    "steered",
    "unclosed_thinking",
)


def test_a_decision_says_why(policy):
    low, high = trace(0.01), trace(0.99)
    assert policy.decide(low) == Decision(True, None, policy.probability(0.01))
    assert policy.decide(high) == Decision(False, "above threshold", policy.probability(0.99))
    assert not policy.decide(high)
    assert policy.decide(trace(0.01, finish_reason="length")) == (False, "unfinished", None)
    assert policy.decide(trace(0.01, thinking_steps=2)) == (False, "other rule", None)


@pytest.mark.parametrize("flag", [*FLAGS, "of a later release"])
def test_a_flagged_answer_is_deferred_and_left_out_of_a_fit(policy, flag):
    flagged = Trace.from_dict(trace(0.01, flags=(flag,), entropy=SAVED.cone).to_dict())
    assert policy.decide(flagged) == (False, flag, None)
    assert not policy.accepts(flagged)
    scores, wrong = draw(500)
    mixed = Policy.fit([*map(trace, scores), *[flagged] * 55], [*wrong, *[0] * 55], max_error=0.15)
    assert (mixed.threshold, mixed.curve) == (policy.threshold, policy.curve)
    assert mixed.calibration["left_out"] == {flag: 55}


@pytest.mark.parametrize(("forced", "allowed"), [(49, False), (50, True), (500, True)])
def test_a_service_that_forces_a_tenth_of_its_answers_has_them_judged(
    policy, tmp_path, forced, allowed
):
    scores, wrong = draw(500)
    answers = [trace(s, flags=("forced",) * (n < forced)) for n, s in enumerate(scores)]
    Policy.fit(answers, wrong, max_error=0.15).save(tmp_path / "policy.json")
    fitted = Policy.load(tmp_path / "policy.json")
    assert fitted.allows_forced == (fitted.threshold == policy.threshold) == allowed
    assert fitted.accepts(trace(0.01, flags=("forced",))) == allowed
    assert fitted.decide(trace(0.01, flags=("forced", "steered"))).reason == "steered"


def answers_through(space, model, count=1):
    with attach(model, tiny.tokenizer(), space=space) as lens:
        return lens.score([[n + 1] for n in range(count)], [tiny.ids("ok<eos>")] * count)


@pytest.mark.parametrize("saved", [False, True], ids=["traces", "saved traces"])
def test_a_policy_outlives_the_cache_and_knows_a_refit_from_another_space(model, tmp_path, saved):
    space = uncached(model)
    answers = answers_through(space, model, 60)
    answers = [Trace.from_dict(a.to_dict()) for a in answers] if saved else answers
    Policy.fit(answers, [False] * 60, max_error=0.3).save(tmp_path / "policy.json")
    policy = Policy.load(tmp_path / "policy.json")
    assert policy.space is None if saved else policy.space.basis.equal(space.basis)

    nudged = Space(space.basis + 1e-7, space.names, space.block, space.provenance)
    for refit in (nudged, uncached(tiny.model().bfloat16()), uncached(tiny.model().half())):
        assert refit.id != space.id
        [again] = answers_through(refit, model)
        for answer in (again, Trace.from_dict(again.to_dict())):
            assert policy.decide(answer).accept == policy.decide(answers[0]).accept
        assert Policy.fit([*answers, again], [False] * 61, max_error=0.3).space_id

    model.model.layers[0].mlp.up_proj.weight.data *= 1.001  # as light training would
    with pytest.raises(ValueError, match="its weights are"):
        policy.decide(*answers_through(uncached(model), model))
    others = [
        uncached(tiny.model(seed=1).bfloat16()),
        Space(space.basis, space.names, 1),
        Space(space.basis * torch.tensor([1, 1, -1]), space.names, space.block),
    ]
    for other in others:
        with pytest.raises(ValueError, match="space_id"):
            policy.decide(*answers_through(other, model))


def test_version_2_policies_open_whole(tmp_path):
    saved = json.loads((FIXTURES / "policy-v2.json").read_text())
    policy = Policy.load(FIXTURES / "policy-v2.json")
    assert (policy.allows_forced, policy.space.id) == (True, saved["space_id"])
    torch.testing.assert_close(policy.space.basis, tiny.space().basis)
    policy.save(tmp_path / "again.json")
    added = {
        "version": 5,
        "quantization": None,
        "signal": "score",
        "combination": None,
        "defer": None,
        "grounding": None,
        "grounding_id": None,
    }
    assert json.loads((tmp_path / "again.json").read_text()) == as_today(saved) | added
    saved["space"]["block"] += 1
    (tmp_path / "again.json").write_text(json.dumps(saved))
    with pytest.raises(ValueError, match="its space is"):
        Policy.load(tmp_path / "again.json")
