"""What an application reads off a trace: its text, its decision, and why it has no percentile."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch

from tests.support import made_up, scripted, tiny
from tests.support.groundings import random_grounding
from ulens_fast import Policy, Reference, Trace, Tracer, attach


def answer(model, lens, script, prompt="Why?", **options):
    forced = tiny.forced(script, prompt_length=len(ids := tiny.ids(prompt)))
    model.generate(torch.tensor([ids]), max_new_tokens=len(tiny.ids(script)), **forced, **options)
    return lens.last[0]


def copies(trace):
    return trace, Trace.from_dict(trace.to_dict()), pickle.loads(pickle.dumps(trace))


@pytest.mark.parametrize(
    ("script", "options", "text"),
    [
        ("One.\n\n  Two <b>.\n<eos>", {}, "One.\n\n  Two <b>.\n"),
        ("  x = 1<eos>", {}, "  x = 1"),
        ("<think>hm</think>\n\nYes<pad>, 中<eos>", {}, "Yes, 中"),
        ("<think>hm", {}, ""),
        ("Cut o", {}, "Cut o"),
        ("No. User: Hi", {"stop_strings": [" User:"], "tokenizer": tiny.tokenizer()}, "No."),
    ],
)
def test_the_text_is_what_a_client_would_get(model, lens, script, options, text):
    assert [trace.text for trace in copies(answer(model, lens, script, **options))] == [text] * 3


def test_there_is_no_text_without_a_tokenizer_and_no_decision_without_a_policy(model):
    with attach(model, space=tiny.space(), think_end=None) as lens:
        trace = answer(model, lens, "a<eos>")
    assert trace.text is trace.decision is None
    assert "decision" not in trace.to_dict()


def sums(lens, count=20):
    prompts = [tiny.ids(f"{n} + {n * n}?") for n in range(count)]
    return lens.score(prompts, [tiny.ids(f"It is {n}.<eos>") for n in range(count)])


@pytest.mark.parametrize("signal", ["score", "ungrounded", "deepconf"])
def test_a_policy_brings_all_that_it_reads(model, signal, tmp_path):
    options = {"space": tiny.space(), "grounding": random_grounding(model), "deepconf": True}
    with attach(model, tiny.tokenizer(), **options) as lens:
        Policy.fit(fitted := sums(lens), defer=0.5, signal=signal).save(tmp_path / "policy")
    middle = np.median([trace.signals[signal] for trace in fitted])
    with attach(model, tiny.tokenizer(), policy=tmp_path / "policy") as lens:
        traces = sums(lens)
    for before, trace in zip(fitted, traces, strict=True):
        want = (True, None, None)
        if before.signals[signal] > middle:
            want = (False, "above threshold", None)
        assert [copy.decision for copy in copies(trace)] == [want] * 3
        assert f"decision={trace.decision}" in repr(trace)


def test_a_policy_that_cannot_judge_these_answers_is_refused_at_once(model):
    options = {"space": tiny.space(), "grounding": random_grounding(model)}
    with attach(model, tiny.tokenizer(), **options) as lens:
        policy = Policy.fit(sums(lens), defer=0.5, signal="ungrounded")
    for subject, changes, message in [
        (tiny.model(seed=1), {}, "policy is for another model"),
        (model, {"space": tiny.space(seed=5)}, "fitted through space"),
        (model, {"grounding": False}, "reads ungrounded"),
        (model, {"grounding": random_grounding(model, seed=4)}, "fitted with grounding"),
    ]:
        with pytest.raises(ValueError, match=message):
            attach(subject, tiny.tokenizer(), policy=policy, **changes)
    with pytest.raises(TypeError, match="Policy or its file"):
        attach(model, tiny.tokenizer(), policy=0.2)


def test_weights_that_change_under_a_policy_have_their_answers_deferred(model, lens):
    policy = Policy.fit(sums(lens), defer=0.01)
    lens.detach()
    with attach(model, tiny.tokenizer(), policy=policy) as judged:
        assert all(trace.decision for trace in sums(judged))
        model.load_state_dict(tiny.model(seed=1).state_dict())
        assert {trace.decision.reason for trace in sums(judged)} == {"other model"}


def test_a_tracer_takes_a_policy_alone(tmp_path):
    (model := scripted.model()).save_pretrained(tmp_path)
    tokenizer, ids = scripted.tokenizer(), scripted.tokenizer().encode
    with attach(model, tokenizer, space=scripted.spaces()[0]) as lens:
        policy = Policy.fit(lens.score([ids("2")], [ids("No, OK<eos>")]), defer=0.1)
    tracer = Tracer(tokenizer=tokenizer, checkpoint=tmp_path, policy=policy)
    tracer.start("a", ids("2"))
    for token in ids("Hi<eos>"):
        states = {tracer.blocks[0]: torch.ones(1, scripted.WIDTH)}
        tracer.step(["a"], torch.zeros(1, len(tokenizer)), states, torch.tensor([token]))
    trace = tracer.finish("a")
    assert (trace.text, trace.decision.reason) == ("Hi", "above threshold")


def test_a_missing_percentile_has_its_reason(model, lens):
    reference = Reference.fit(sums(lens))
    assert "fit --reference" in sums(lens, 1)[0].why_no_percentile
    lens.detach()
    with attach(model, tiny.tokenizer(), space=tiny.space(), reference=reference) as ranked:
        assert sums(ranked, 1)[0].why_no_percentile is None
        [thought] = ranked.score([[1]], [tiny.ids("<think>hm</think>So.<eos>")])
        reasons = {
            "No reference is in use": thought,
            "flagged empty": answer(model, ranked, "<eos>"),
            "the override 'force'": answer(model, ranked, "abc<eos>"),
        }
    for reason, trace in reasons.items():
        for copy in copies(trace):
            assert copy.percentile is None
            assert reason in copy.why_no_percentile
            assert repr(copy.why_no_percentile) in repr(copy)
    assert "NaN" in made_up.reading(np.nan).why_no_percentile


@pytest.mark.parametrize(
    ("text", "is_ranked"),
    [
        ('{"ceo": "John Doe"}', False),
        ('Here it is:\n```json\n{"a": 1}\n```', False),
        ('{"a": "say "hi"", "b', False),
        ('```json\n["a", "b"]\n```', False),
        ("<function=book><parameter=city>Ghent</parameter></function>", False),
        ('book(city="Ghent")', False),
        ("42", True),
        ("It is $\\boxed{12}$, as [1, 2] show.", True),
        ('Sort the list ["b", "a"] first.', True),
        ('Write this:\n```python\nprint("hi")\n```', True),
        ("The set {1, 2} has two items: one (the first) and two.", True),
    ],
)
def test_everyday_answers_do_not_vouch_for_json_or_a_tool_call(model, lens, text, is_ranked):
    own = Reference.fit(sums(lens))
    everyday = dataclasses.replace(own, everyday=True)
    lens.detach()
    with attach(model, tiny.tokenizer(), space=tiny.space(), reference=everyday) as ranked:
        [trace] = ranked.score([[1]], [tiny.ids(f"{text}<eos>")])
    assert (trace.percentile is not None) == is_ranked
    assert is_ranked or "JSON or a tool call" in trace.why_no_percentile
    assert everyday.percentile(Trace.from_dict(trace.to_dict())) == trace.percentile
    assert own.percentile(trace) is not None
