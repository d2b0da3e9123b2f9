"""`ungrounded` in traces and spans, and groundings in files, policies, references and servers."""

import dataclasses
import json
import math
import pickle

import numpy as np
import pytest
import torch

from tests.support import FIXTURES, oracle, released, tiny
from tests.support.groundings import expected, random_grounding
from ulens_fast import Grounding, Policy, Reference, Trace, attach
from ulens_fast.core.reporter import Reporter, ServedModel
from ulens_fast.core.scorer import Answer
from ulens_fast.core.settings import Settings, checked_entry
from ulens_fast.fitting.checkpoint import served_checkpoint
from ulens_fast.fitting.stored import cache_grounding, groundings_of
from ulens_fast.ops import kernels

PROMPT = tiny.ids("Who?")


@pytest.fixture
def grounding(model):
    return random_grounding(model)


def attached(model, grounding, **options):
    return attach(model, tiny.tokenizer(), space=tiny.space(), grounding=grounding, **options)


def scored(model, grounding, text, prompt=PROMPT):
    with attached(model, grounding) as lens:
        return lens.score([prompt], [tiny.ids(text)])[0]


def many(model, grounding, count=60, **options):
    with attached(model, grounding, **options) as lens:
        return released.answers(lens, count)


def retrain(model):
    model.model.layers[1].self_attn.v_proj.weight.data += 0.01
    return model


@pytest.mark.parametrize("block", [tiny.BLOCK, 0])
def test_generated_answers_equal_a_teacher_forced_pass(model, block):
    grounding, inputs = random_grounding(model, block), tiny.batch("Who?", "Where was it?")
    plain = model.generate(**inputs, max_new_tokens=9)
    with attached(model, grounding, extra={"more": tiny.space(block=1, seed=9)}) as lens:
        assert model.generate(**inputs, max_new_tokens=9).equal(plain)
    for trace, prompt in zip(lens.last, oracle.unpadded(inputs), strict=True):
        want = expected(grounding, model, prompt, trace.token_ids.tolist())
        assert trace.ungrounded == trace.signals["ungrounded"] == pytest.approx(want, abs=1e-3)
        assert (trace.grounding_id, list(trace.extra)) == (grounding.id, ["more"])
        oracle.assert_teacher_forced(trace, model, tiny.space(), prompt)


def test_it_is_read_in_the_launch_that_reads_the_rest(model, grounding, monkeypatch):
    launches, launch = [], kernels.native.read
    with attached(model, grounding) as lens:
        monkeypatch.setattr(kernels.native, "read", lambda *a: launches.append(launch(*a)))
        [trace] = lens.score([PROMPT], [tiny.ids("Ann<eos>")])
    assert len(launches) == 1
    assert math.isfinite(trace.ungrounded)


def test_without_a_grounding_there_is_none(model):
    trace = scored(model, False, "It is Ann.<eos>")
    assert trace.ungrounded is trace.grounding_id is trace.spans()[0].ungrounded is None
    assert "ungrounded" not in {*trace.signals, *repr(trace).split("=")}


def test_an_answer_after_a_thinking_has_a_probe_of_its_own(model, grounding):
    text = "<think>Hm.</think>Ann<eos>"
    want = expected(grounding, model, PROMPT, tiny.ids(text), "think_end")
    assert scored(model, grounding, text).ungrounded == pytest.approx(want, abs=1e-3)
    assert scored(model, random_grounding(model, rules=["prompt_end"]), text).ungrounded is None


def test_what_cannot_be_judged_slips_under_no_limit(model, grounding):
    assert math.isnan(scored(model, grounding, "<think>Hm, well").ungrounded)
    with attached(model, grounding) as lens:
        ids = torch.tensor([[tiny.PAD, tiny.PAD, 5]])
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=4)
    [padded] = lens.last
    assert (padded.flags[-1], padded.summary()["ungrounded"]) == ("padded", None)
    assert padded.spans([(0, 1)])[0].ungrounded == math.inf


@pytest.mark.parametrize(
    ("text", "rule", "declines"),
    [
        ("The text does not say.<eos>", "prompt_end", True),
        ("<think>Hm.</think>Not stated.<eos>", "think_end", True),
        ("Not stated, but Ann.<eos>", "prompt_end", False),
        ("None.<eos>", "prompt_end", False),
        ("<think>Not stated.</think>Ann<eos>", "think_end", False),
    ],
)
def test_a_decline_makes_no_claim(model, grounding, text, rule, declines):
    want = -3 if declines else expected(grounding, model, PROMPT, tiny.ids(text), rule)
    trace = scored(model, grounding, text)
    assert trace.ungrounded == pytest.approx(want, abs=1e-3)
    assert [span.ungrounded == -3 for span in trace.spans("sentence")] == [declines]


@pytest.mark.parametrize(
    ("decline", "rest", "rule", "is_skipped"),
    [
        ("The text does not say. ", "It is in Rome.", "prompt_end", True),
        ("\nI do not know.\n\n", "Rome is a city.", "prompt_end", True),
        ("<think></think>I do not know. ", "Rome is big.", "prompt_end", True),
        ("<think>Hm</think>I do not know. ", "Rome is big.", "think_end", False),
        ("I do not know, but Rome. ", "It is big.", "prompt_end", False),
        ("Rome. ", "The text does not say.", "prompt_end", False),
    ],
)
def test_an_answer_that_goes_on_after_a_decline_is_judged_by_the_rest(
    model, grounding, decline, rest, rule, is_skipped
):
    ids = tiny.ids(f"{decline}{rest}<eos>")
    steps = len(tiny.ids(decline)) if is_skipped else 0, len(ids) - 1
    want = expected(grounding, model, PROMPT, ids, rule, steps=steps)
    trace = scored(model, grounding, f"{decline}{rest}<eos>")
    assert trace.ungrounded == pytest.approx(want, abs=1e-3)
    assert Trace.from_dict(trace.to_dict()).ungrounded == trace.ungrounded


@pytest.mark.parametrize(
    "decline", ["I do not know.", "Unknown", "The text does not say who it was."]
)
def test_a_stop_string_after_a_decline_is_no_claim(model, grounding, decline):
    ids = tiny.ids(f"{decline}\nQuestion")
    with attached(model, grounding) as lens:
        record = np.ones((len(ids), lens._scorer.columns.width), np.float32)
        trace = lens._scorer.trace(Answer(PROMPT, ids, "stop", stop_strings=["\nQuestion"]), record)
    assert trace.ungrounded == -3


def test_each_value_is_read_over_its_own_steps(model, grounding):
    text = '{"a": "Ann", "b": null, "c": "n/a", "d": 12}<eos>'
    spans = scored(model, grounding, text).spans("json")
    for span, is_null in zip(spans, [False, True, True, False], strict=True):
        steps = span.start, span.end - 1  # a token is a character here
        want = expected(grounding, model, PROMPT, tiny.ids(text), steps=steps, is_null=is_null)
        assert span.ungrounded == pytest.approx(want, abs=1e-3)


def test_a_saved_trace_keeps_it_for_every_span(model, grounding):
    trace = scored(model, grounding, '{"a": "Ann", "b": null}<eos>')
    opened = Trace.from_dict(json.loads(json.dumps(trace.to_dict(), allow_nan=False)))
    for copy in (opened, pickle.loads(pickle.dumps(trace))):
        assert (copy.ungrounded, copy.grounding_id) == (trace.ungrounded, grounding.id)
        assert copy.spans("json") == trace.spans("json")
    for damage in ({"alignment": [[0.0] * 6]}, {"probe": {}}, {"probe": {"weights": [[1]]}}):
        with pytest.raises(ValueError, match="damaged"):
            Trace.from_dict(trace.to_dict() | {"grounded": trace.to_dict()["grounded"] | damage})


def test_a_file_gives_the_same_readings(model, grounding, tmp_path):
    grounding.save(path := tmp_path / "grounding")
    assert Grounding.load(path).id == grounding.id != random_grounding(model, seed=4).id
    assert scored(model, path, "Ann").ungrounded == scored(model, grounding, "Ann").ungrounded
    tiny.space().save(tmp_path / "space")
    with pytest.raises(ValueError, match="not a ulens_fast grounding"):
        Grounding.load(tmp_path / "space")
    path.write_bytes(path.read_bytes()[:-1] + b"x")
    with pytest.raises(ValueError, match="damaged"):
        attached(model, path)
    with pytest.raises(TypeError, match="True, a Grounding or its file"):
        attached(model, 1)


def test_the_released_files_open_whole():
    model, grounding = released.model(), Grounding.load(FIXTURES / "grounding-v1.safetensors")
    policy = Policy.load(FIXTURES / "policy-v5-grounded.json")
    saved = Trace.from_dict(json.loads((FIXTURES / "trace-v6-grounded.json").read_text()))
    reference = FIXTURES / "reference-v2-grounded.json"
    [trace] = many(model, policy.grounding, 1, reference=reference)
    assert policy.grounding.id == grounding.id == saved.grounding_id == trace.grounding_id
    want = expected(grounding, model, [1], tiny.ids("ok<eos>"))
    assert [saved.ungrounded, trace.ungrounded] == pytest.approx([want] * 2, abs=1e-3)
    assert saved.ungrounded_percentile == pytest.approx(trace.ungrounded_percentile, abs=0.05)
    assert policy.decide(trace).accept == (want <= policy.threshold)


def test_it_serves_only_its_own_weights(model, grounding, tmp_path):
    with attached(model, grounding) as lens:
        retrain(model)
        [later] = released.answers(lens, 1)
    assert later.ungrounded is None
    with pytest.raises(ValueError, match=r"another model.*its weights are"):
        attached(model, grounding)
    grounding.save(tmp_path / "grounding")
    allowed = Grounding.load(tmp_path / "grounding", allow_weights=later.weights)
    assert math.isfinite(scored(model, allowed, "Ann").ungrounded)
    with pytest.raises(ValueError, match="width 32, but the model has 16"):
        attached(narrow := tiny.model(hidden_size=16), grounding.for_weights(_weights(narrow)))


def _weights(model):
    return random_grounding(model).weights


@pytest.mark.parametrize("aim", ["defer", "labels", "combined"])
def test_a_policy_carries_it(model, grounding, tmp_path, aim):
    traces = many(model, grounding, 200)
    values = np.array([trace.ungrounded for trace in traces])
    wrong = values > np.median(values)
    aims = {
        "defer": {"defer": 0.5, "signal": "ungrounded"},
        "labels": {"wrong": wrong, "max_error": 0.2, "signal": "ungrounded"},
        "combined": {"wrong": wrong, "max_error": 0.3, "signal": "combined"},
    }
    Policy.fit(traces, **aims[aim]).save(tmp_path / "policy")
    policy = Policy.load(tmp_path / "policy")
    accepted = np.array([policy.accepts(trace) for trace in many(model, policy.grounding, 200)])
    assert accepted.sum() >= 60
    assert wrong[accepted].mean() <= 0.3
    for other in (False, random_grounding(model, seed=4)):
        with pytest.raises(ValueError, match=r"attach with grounding=policy\.grounding"):
            policy.decide(many(model, other, 1)[0])


def test_a_policy_on_another_signal_needs_none(model, grounding):
    policy = Policy.fit(many(model, grounding), defer=0.5)
    assert policy.grounding is policy.grounding_id is None
    assert sum(map(policy.accepts, many(model, False))) == 30


def test_a_fit_names_a_grounding_that_is_missing_or_mixed(model, grounding):
    with pytest.raises(ValueError, match="score it again with a grounding"):
        Policy.fit(many(model, False), defer=0.5, signal="ungrounded")
    mixed = many(model, grounding) + many(model, random_grounding(model, seed=4))
    for fit in (Reference.fit, lambda given: Policy.fit(given, defer=0.5, signal="ungrounded")):
        with pytest.raises(ValueError, match="serves one grounding"):
            fit(mixed)


def test_a_reference_ranks_it_under_the_same_grounding_alone(model, grounding, tmp_path):
    Reference.fit(usual := many(model, grounding)).save(path := tmp_path / "reference")
    values = np.array([trace.ungrounded for trace in usual])
    for trace in many(model, grounding, reference=path):
        assert trace.ungrounded_percentile == ((values < trace.ungrounded).sum() + 0.5) / 60
        assert Trace.from_dict(trace.to_dict()).ungrounded_percentile == trace.ungrounded_percentile
    for other in (False, random_grounding(model, seed=4)):
        [trace] = many(model, other, 1, reference=path)
        assert trace.percentile is not None
        assert trace.ungrounded_percentile is None


@pytest.fixture
def server(model, grounding, tmp_path, monkeypatch):
    """Starts a reporter with some settings, in a folder that has the model and its files."""
    monkeypatch.chdir(tmp_path)
    model.save_pretrained("model")
    space = tiny.space()
    space.provenance["weights"] = grounding.weights
    space.save("space")
    grounding.save("grounding")
    random_grounding(model, seed=4).save("other")
    policy = Policy.fit(many(model, grounding), defer=0.5, signal="ungrounded")
    policy.save("policy")
    dataclasses.replace(policy, grounding=None).save("bare")

    def start(folder="model", **entry):
        settings = Settings.of(checked_entry(entry, "the settings"), groundings_of)
        reporter = Reporter(settings, ServedModel(tokenizer=tiny.tokenizer(), vocabulary=272))
        reporter.start(*served_checkpoint(folder, None, None, tiny.DEPTH, "none"))
        return reporter

    return start


def served(reporter, adapted=False):
    record = np.full((3, reporter.scorer.columns.width), 0.5, np.float32)
    record[:, -1] = 0
    answer = Answer([1], tiny.ids("ok<eos>"), "stop", True)
    return reporter.result(answer, record, {"spans": "sentence"}, adapted, None)


def test_a_server_takes_it_from_a_file_a_policy_or_the_cache(server, grounding):
    assert served(server(space="space"))["ungrounded"] is None
    with pytest.raises(ValueError, match="fit --grounding"):
        server(space="space", grounding=True)
    entries = [{"space": "space", "grounding": "grounding"}, {"policy": "policy"}]
    results = [served(server(**entry)) for entry in entries]
    cache_grounding(grounding)
    results.append(served(reporter := server(space="space", grounding=True)))
    assert f"and grounding {grounding.id}" in reporter.description()
    [(value, name)] = {(result["ungrounded"], result["grounding_id"]) for result in results}
    assert (math.isfinite(value), name) == (True, grounding.id)
    assert results[1]["decision"] in ("accept", "defer")


def test_a_worker_takes_the_policys_grounding(server, grounding):
    entry = {"space": "space", "policy": "policy", "grounding": True}
    assert Settings.of(entry, lambda weights: [], judges=False).grounding.id == grounding.id


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"policy": "policy", "grounding": False}, "reads ungrounded"),
        ({"policy": "bare"}, "reads ungrounded"),
        ({"policy": "policy", "grounding": "other"}, "was fitted with grounding"),
        ({"space": "space", "grounding": 1}, "true, false or a file"),
        ({"space": "space", "grounding": False, "allow_weights": "x"}, "goes with"),
    ],
)
def test_a_server_refuses_settings_that_would_misjudge(server, entry, message):
    with pytest.raises(ValueError, match=message):
        server(**entry)


def test_a_server_gives_none_for_other_weights_or_an_adapter(server, model):
    entry = {"space": "space", "grounding": "grounding"}
    reporter = server(**entry)
    assert served(reporter, adapted=True)["ungrounded"] is None
    reporter.lose_weights()
    assert served(reporter)["ungrounded"] is None
    retrain(model).save_pretrained("retrained")
    with pytest.raises(ValueError, match="grounding is for another model"):
        server("retrained", **entry)
    cache_grounding(Grounding.load("grounding"))
    for named in ("grounding", True):
        reporter = server(
            "retrained", space="space", grounding=named, allow_weights=_weights(model)
        )
        assert served(reporter)["ungrounded"]
