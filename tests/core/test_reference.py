"""What is usual for a model, and where an answer stands against it."""

import json
import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import percentileofscore, zmap

from tests.support import FIXTURES, oracle, tiny
from tests.support.fits import uncached
from tests.support.made_up import KINDS, reading
from tests.support.policies import served
from ulens_fast import Reference, Trace, attach

RANDOM = np.random.default_rng(0)
SCORES = RANDOM.lognormal(size=50)
ALIGNMENTS = RANDOM.normal([0.05, -0.02, 0, 0.01], [0.02, 0.001, 0.005, 0.005], (50, 4))


def usual(thinking=0):
    return [reading(*pair, thinking) for pair in zip(SCORES, ALIGNMENTS, strict=True)]


@given(st.integers(0, 2**32), st.integers(10, 60), st.sampled_from([0, 9]))
def test_the_percentile_and_kinds_are_those_of_scipy(seed, count, digits):
    random = np.random.default_rng(seed)
    scores = random.lognormal(size=count + 1).round(digits)
    alignments = random.normal(0.02, 0.01, (count + 1, 4))
    new, *old = map(reading, scores, alignments)
    reference = Reference.fit(old)
    want = percentileofscore(scores[1:], scores[0], "mean") / 100
    assert reference.percentile(new) == pytest.approx(want)
    [kinds] = zmap(alignments[:1], alignments[1:], ddof=1)
    assert reference.kinds(new) == pytest.approx(dict(zip(KINDS, kinds, strict=True)), abs=1e-4)


def test_many_answers_make_a_small_reference_with_the_same_percentiles():
    scores = RANDOM.lognormal(size=3000)
    reference = Reference.fit(map(reading, scores, RANDOM.normal(size=(3000, 4))))
    assert (reference.answers, len(reference.scores)) == (3000, 1000)
    for score in (0.001, 0.3, 1, 4, 1000):
        want = (scores < score).mean()
        assert reference.percentile(reading(score)) == pytest.approx(want, abs=0.001)


@pytest.mark.parametrize("changes", [{"flags": ("steered",)}, {"readout_cone": math.nan}])
def test_an_answer_that_the_score_does_not_describe_has_no_standing_and_is_left_out(changes):
    odd, reference = reading(0.01, **changes), Reference.fit(usual())
    assert reference.percentile(odd) is reference.kinds(odd) is None
    assert Reference.fit([*usual(), odd]) == reference


def test_forced_answers_count_only_where_they_are_usual():
    forced = reading(1, flags=("forced",))
    assert Reference.fit([*usual(), forced]).percentile(forced) is None
    assert Reference.fit([*usual(), *[forced] * 10]).percentile(forced) > 0


@pytest.mark.parametrize(
    ("traces", "message"),
    [
        (usual()[:9], "10 answers or more, and there are 9"),
        ([], "None of the 0"),
        ([reading(n) for n in range(20)], "all read alike"),
        ([*usual(), *usual(2)], "serves one readout_at"),
        ([*usual(), reading(space_id="other")], "serves one space_id"),
        (SCORES, "fitted on traces"),
    ],
)
def test_answers_that_make_no_reference_are_named(traces, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Reference.fit(traces)


def test_another_space_or_rule_is_refused():
    reference = Reference.fit(usual())
    for name, other in (("space_id", reading(space_id="x")), ("readout_at", reading(thinking=2))):
        with pytest.raises(ValueError, match=name):
            reference.percentile(other)


def scored(lens, response, count=30):
    prompts = [tiny.ids(f"{n * 7919 % 1000}?") for n in range(count)]
    return lens.score(prompts, [tiny.ids(response)] * count)


@pytest.fixture
def references(lens):
    """For answers that think, and for those that do not. The model is left unattached."""
    with lens:
        return [Reference.fit(scored(lens, text)) for text in ("hm</think>ok<eos>", "ok<eos>")]


def test_attach_gives_each_trace_its_standing_under_its_own_rule(model, references, tmp_path):
    references[1].save(tmp_path / "plain.json")
    given = [references[0], tmp_path / "plain.json"]
    with attach(model, tiny.tokenizer(), space=tiny.space(), reference=given) as lens:
        traces = [scored(lens, text, 1)[0] for text in ("no, hm</think>ok<eos>", "no<eos>")]
    for trace, reference, steps in zip(traces, references, (7, 3), strict=True):
        read = oracle.steps(model, tiny.space(), tiny.ids("0?"), trace.token_ids.tolist())
        means, deviations = ([*x.values()] for x in (reference.means, reference.deviations))
        want = (np.sort(read["alignment"][:steps], 0)[-3:].mean(0) - means) / deviations
        assert [*trace.kinds.values()] == pytest.approx(want.tolist(), abs=1e-2)
        assert trace.percentile == np.mean(np.array(reference.scores) < trace.score)
        for copy in (Trace.from_dict(trace.to_dict()), pickle.loads(pickle.dumps(trace))):
            for name in ("percentile", "kinds", "dominant"):
                assert getattr(copy, name) == getattr(trace, name)
        assert next(iter(served(trace).items())) == ("percentile", trace.percentile)
        assert served(trace, adapted=True)["percentile"] is None


def test_without_a_reference_for_its_rule_a_trace_has_no_standing(model, references):
    for option in (None, "none", "auto", references[1]):
        with attach(model, tiny.tokenizer(), space=tiny.space(), reference=option) as lens:
            [trace] = scored(lens, "hm</think>ok<eos>", 1)
        assert (trace.percentile, trace.kinds, trace.dominant) == (None, None, None)


def test_attach_refuses_a_reference_that_does_not_suit(model, references):
    for options, message in [
        ({"space": tiny.space(seed=2), "reference": references[0]}, "space_id"),
        ({"reference": references[:1] * 2}, "same readout rule"),
        ({"reference": 3}, "Expected a Reference"),
        ({"reference": "missing.json"}, "missing.json"),
    ]:
        with pytest.raises((ValueError, TypeError, OSError), match=message):
            attach(model, tiny.tokenizer(), **{"space": tiny.space()} | options)


def test_a_reference_takes_a_refit_of_its_space(model):
    with attach(model, tiny.tokenizer(), space=uncached(model)) as lens:
        reference = Reference.fit(scored(lens, "ok<eos>"))
    refit = uncached(tiny.model().bfloat16())
    assert refit.id != reference.space_id
    with attach(model, tiny.tokenizer(), space=refit, reference=reference) as lens:
        assert 0.4 < np.mean([trace.percentile for trace in scored(lens, "ok<eos>")]) < 0.6


def test_only_a_kind_that_stands_out_in_a_thinking_is_named():
    means, deviations = ALIGNMENTS.mean(0), ALIGNMENTS.std(0, ddof=1)

    def dominant(above, thinking=2):
        answer = reading(1, means + deviations * above, thinking)
        return Reference.fit(usual(thinking)).standing(answer).dominant

    assert dominant([1, 6, 0, 0]) == "east"  # though north's alignment is by far the largest
    assert dominant([0, 3, 5, 0]) == "south"
    assert dominant([1, 2.4, -9, 0]) is None
    assert dominant([1, 6, 0, 0], thinking=0) is None


def test_a_saved_reference_opens_whole(tmp_path):
    (reference := Reference.fit(usual())).save(tmp_path / "reference.json")
    assert Reference.load(tmp_path / "reference.json") == reference
    saved = json.loads((FIXTURES / "reference-v1.json").read_text())
    released = Reference.load(FIXTURES / "reference-v1.json")
    assert released.serves(tiny.space())
    assert (released.readout_at, released.scores) == ("think_end", saved["scores"])
    assert (released.means, released.deviations) == (saved["means"], saved["deviations"])


@pytest.mark.parametrize(
    "damage",
    [
        *({"version": 3}, {"format": "ulens_fast.policy"}, {"readout_at": None}),
        *({"scores": bad} for bad in ([], [1], [2, 1], [1, None], [1, 10**400], "12", None)),
        *({"deviations": bad} for bad in ({}, dict.fromkeys(KINDS, 0), [1], None)),
        *({"means": {"north": 0}}, {"provenance": None}, {"space_sketch": 1}),
    ],
    ids=lambda damage: str(damage)[:30],
)
def test_a_damaged_reference_is_named(tmp_path, damage):
    saved = json.loads((FIXTURES / "reference-v1.json").read_text())
    (tmp_path / "bad.json").write_text(json.dumps(saved | damage))
    with pytest.raises(ValueError, match=r"bad\.json"):
        Reference.load(tmp_path / "bad.json")
