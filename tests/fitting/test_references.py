"""Whose percentiles and policy a model gets, in transformers and in a server."""

import json
import os
import shutil
import time

import pytest
import torch

from tests.support import FIXTURES, released, tiny
from tests.support.fits import fit, uncached
from ulens_fast import Policy, Reference, Space, Trace, attach
from ulens_fast.core.identity import Identity
from ulens_fast.core.reporter import Reporter, ServedModel
from ulens_fast.core.scorer import Answer
from ulens_fast.core.settings import Settings, checked_entry
from ulens_fast.fitting.checkpoint import served_checkpoint
from ulens_fast.fitting.references import stored_references
from ulens_fast.fitting.stored import cache_reference, groundings_of, stamped


def answers(model, space=None, **options):
    with attach(model, tiny.tokenizer(), space=space or tiny.space(), **options) as lens:
        return released.answers(lens)


def cache_for(model, space):
    traces = answers(model, space)
    cache_reference(stamped(Reference.fit(traces), "name", Identity.of(traces[0]), space))
    return traces


def retrain(model):
    model.model.layers[1].self_attn.v_proj.weight.data += 0.01
    return model


def server(folder, **entry):
    entry = checked_entry(entry, "the settings") if entry else None
    settings = Settings.of(entry, groundings_of) if entry else Settings(tiny.space())
    reporter = Reporter(
        settings, ServedModel(tokenizer=tiny.tokenizer(), vocabulary=tiny.VOCABULARY)
    )
    reporter.start(*served_checkpoint(str(folder), None, None, tiny.DEPTH, "none"))
    return reporter


def served(reporter, observe=None, steps=3):
    record = torch.rand(steps, reporter.scorer.columns.width).numpy() + 0.5
    record[:, -1] = 0
    return reporter.result(
        Answer([1], tiny.ids("ok<eos>"), "stop", True), record, {}, False, observe
    )


def test_a_reference_is_found_by_the_weights_and_not_by_their_folder(model, tmp_path):
    cache_for(model, tiny.space())
    model.save_pretrained(tmp_path / "mounted")
    assert served(server(tmp_path / "mounted"))["percentile"] is not None
    assert "prompt_end get a percentile" in server(tmp_path / "mounted").description()
    retrain(model).save_pretrained(tmp_path / "mounted")
    assert served(server(tmp_path / "mounted"))["percentile"] is None
    assert answers(model)[0].percentile is None


def test_a_policy_refuses_retrained_weights_unless_they_are_named(model, tmp_path):
    Policy.fit(answers(model), defer=0.2).save(file := str(tmp_path / "policy.json"))
    policy = Policy.load(file)
    tiny.model().bfloat16().save_pretrained(tmp_path / "same")
    assert served(server(tmp_path / "same", policy=file))["defer_reason"] != "other model"

    retrain(model).save_pretrained(tmp_path / "other")
    [trace, *_] = answers(model, policy.space)
    for attempt in (
        lambda: policy.decide(trace),
        lambda: Policy.load(file, allow_weights="yes").decide(trace),
        lambda: server(tmp_path / "other", policy=file),
    ):
        with pytest.raises(ValueError, match=f"its weights are {trace.weights}.* allow_weights"):
            attempt()
    assert Policy.load(file, allow_weights=trace.weights).decide(trace).error_probability is None
    assert served(server(tmp_path / "other", policy=file, allow_weights=trace.weights))["decision"]
    with pytest.raises(ValueError, match="allow_weights"):
        server(tmp_path / "other", policy=file, allow_weights=True)


@pytest.mark.parametrize("given", [False, True], ids=["cached", "given"])
def test_training_under_a_lens_ends_its_percentiles_and_its_policy(model, given):
    traces = cache_for(model, tiny.space())
    policy, reference = Policy.fit(traces, defer=0.2), Reference.fit(traces) if given else "auto"
    with attach(model, tiny.tokenizer(), space=policy.space, reference=reference) as lens:
        assert released.answers(lens)[0].percentile is not None
        retrain(model).generate(**tiny.batch("Hi"), max_new_tokens=2)
    assert lens.last[0].percentile is None
    with pytest.raises(ValueError, match="another model"):
        policy.decide(lens.last[0])
    with pytest.raises(ValueError, match="reference is for another model"):
        answers(model, reference=Reference.fit(traces))


def test_weights_that_a_running_server_is_sent_get_no_percentile_and_no_accept(model, tmp_path):
    Policy.fit(cache_for(model, tiny.space()), defer=0.2).save(file := str(tmp_path / "policy"))
    model.save_pretrained(tmp_path / "model")
    reporter = server(tmp_path / "model", policy=file)
    reporter.lose_weights()
    assert [served(reporter)[name] for name in ("percentile", "defer_reason")] == [
        None,
        "other model",
    ]
    reporter.reload(*served_checkpoint(str(tmp_path / "model"), None, None, tiny.DEPTH, "none"))
    assert served(reporter)["percentile"] is not None


def test_a_failure_to_score_is_shown_to_the_metrics(model, tmp_path):
    seen = []
    assert served(server(tmp_path), seen.append, steps=1) is None
    assert served(server(tmp_path), seen.append) is seen[1]
    assert seen[0] is None


def test_a_full_fit_takes_no_percentile_and_no_policy_away(model):
    space = fit(model)
    policy = Policy.fit(cache_for(model, space), defer=0.2)
    assert fit(model, full=True).id != space.id
    [trace, *_] = answers(model, fit(model))
    assert trace.percentile is not None
    assert policy.decide(trace).reason in (None, "above threshold")


@pytest.mark.parametrize(("recipe", "taken"), [("same", 100), ("other", 0), (None, 0)])
def test_no_luck_decides_on_a_space_at_a_cosine_of_0_995(recipe, taken):
    random = torch.Generator().manual_seed(0)
    axes = (torch.linalg.qr(torch.randn(576, 8, generator=random)).Q for _ in range(100))
    names, matched = list("abcd"), 0
    for first, second in (both.split(4, 1) for both in axes):
        turned = 0.995 * first + (1 - 0.995**2) ** 0.5 * second
        ours = Space(first, names, 0, {"recipe": recipe and "same"})
        matched += ours.sketch.matches(Space(turned, names, 0, {"recipe": recipe}).sketch)
    assert matched == taken


def test_a_cached_reference_serves_a_refit_of_its_space_unless_that_has_its_own(model):
    space = fit(model)
    refit = uncached(tiny.model().half())
    assert refit.id != space.id
    traces = cache_for(model, space)
    assert answers(model, refit)[0].percentile is not None
    assert answers(model, tiny.space())[0].percentile is None

    identity = Identity.of(traces[0])
    own = stamped(Reference.fit(traces[:10]), "name", identity, refit)
    os.utime(cache_reference(own), (0, 0))  # it is now the older of the two
    for read, count in ((refit, 10), (space, 12)):
        [found] = stored_references(read, identity, is_its_own=None)
        assert found.answers == count


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_reference_that_release_0_7_cached_serves_the_space_that_is_fitted_again(
    cache, tmp_path, monkeypatch, dtype
):
    shutil.copytree(FIXTURES / "cache-0.7", cache)
    [entry], [file] = cache.glob("*.safetensors"), cache.glob("*.json")
    model, space = released.model(), fit(released.model().to(dtype))
    assert space.provenance["key"] != entry.stem
    assert answers(model, Space.load(entry))[0].percentile is not None
    percentiles = sorted(trace.percentile for trace in answers(model, space))
    assert percentiles == pytest.approx([(n + 0.5) / 12 for n in range(12)], abs=0.05)

    def in_a_server():
        identity, stored = served_checkpoint(released.NAME, None, None, tiny.DEPTH, "none")
        return stored(space, identity)

    monkeypatch.chdir(tmp_path)
    model.save_pretrained(released.NAME)
    os.utime(file, (time.time() + 60,) * 2)
    assert in_a_server() == [Reference.load(file)]
    retrain(model).save_pretrained(released.NAME)
    os.utime(file, (time.time() - 60,) * 2)
    assert in_a_server() == []
    assert answers(model, space)[0].percentile is None


def test_the_formats_that_name_the_weights_open_whole(tmp_path):
    saved = json.loads((FIXTURES / "trace-v6.json").read_text())
    trace, weights = Trace.from_dict(saved), answers(released.model())[0].weights
    assert (trace.weights, trace.overrides) == (weights, ("grammar", "penalty"))
    added = {"ungrounded", "ungrounded_percentile", "grounding_id", "text", "why_no_percentile"}
    assert trace.to_dict().keys() == saved.keys() | added
    assert [span.text for span in trace.spans("word")] == ["o"]
    for kind, name, optional in (
        (Policy, "policy-v5.json", ("grounding_id", "grounding")),
        (Reference, "reference-v2.json", ("grounding_id", "ungrounded", "everyday")),
    ):
        (opened := kind.load(FIXTURES / name)).save(tmp_path / name)
        assert (opened.weights, opened.overrides) == (weights, ("grammar", "penalty"))
        want = json.loads((FIXTURES / name).read_text()) | dict.fromkeys(optional)
        assert json.loads((tmp_path / name).read_text()) == want
    assert Policy.load(FIXTURES / "policy-v5.json").decide(trace).reason in (
        None,
        "above threshold",
    )
