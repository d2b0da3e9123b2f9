"""`Trace`: its derived values and its saved form."""

import json
import math
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import FIXTURES, oracle, tiny
from tests.support.released import as_today
from ulens_fast import Trace, attach
from ulens_fast.core.thinking import token_texts

SAVED = json.loads((FIXTURES / "trace-v1.json").read_text())


def test_version_1_traces_open_whole():
    trace = Trace.from_dict(SAVED)
    assert trace.tokens == ["hm", "</think>", "é"]
    assert trace.score == pytest.approx(2.442372 * (1.5 + 0.5) / 2)
    assert (trace.readout_at, trace.finish_reason) == ("think_end", "length")
    assert max(trace.readout_shares, key=trace.readout_shares.get) == "a"
    assert (trace.percentile, trace.kinds, trace.dominant) == (None, None, None)
    assert math.isnan(trace.entropy[2])
    assert trace.logprob[2] == -math.inf
    again = trace.to_dict()
    assert (again.pop("version"), trace.flags) == (6, ())
    for name, value in SAVED.items():
        if name in ("alignment", "readout_alignment", "cone", "readout_cone"):
            np.testing.assert_allclose(again[name], value, rtol=1e-7)
        elif name not in ("version", "dominant"):
            assert again[name] == value


@pytest.mark.parametrize(
    ("alignment", "shares"),
    [
        ((1, 1, 1, 1), [0.25] * 4),
        ((1, 0, 0, 0), [0.5056, 0.1648, 0.1648, 0.1648]),
        ((3, -4, 0, 0), [0.4824, 0.0606, 0.2285, 0.2285]),
        ((0, 0, 0, 0), [0.25] * 4),
    ],
)
def test_worked_shares(alignment, shares):
    trace = Trace.from_dict({**SAVED, "readout_alignment": alignment})
    assert list(trace.readout_shares.values()) == pytest.approx(shares, abs=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "other"}, "not a ulens_fast trace"),
        ({"version": 7}, "version 7.*upgrade"),
        ({"entropy": [1.0]}, "entropy has shape"),
        ({"token_ids": ["a", "b", "c"]}, "token_ids"),
        ({"thinking_steps": 4}, "thinking_steps"),
        ({"finish_reason": "done"}, "finish_reason"),
        ({"tokens": [1, 2, 3]}, "tokens"),
    ],
)
def test_a_damaged_trace_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        Trace.from_dict({**SAVED, **change})


@pytest.mark.parametrize("live", [True, False])
def test_baselines_and_token_shares(model, live):
    prompt, response = tiny.ids("Why?"), tiny.ids("ab</think>cd")
    with attach(model, tiny.tokenizer(), space=tiny.space(), deepconf=True) as lens:
        script = tiny.forced("ab</think>cd", prompt_length=4)
        model.generate(**tiny.batch("Why?"), **script, max_new_tokens=5)
        [trace] = lens.last if live else lens.score([prompt], [response])
    want = oracle.steps(model, lens.space, prompt, response)
    log_p, entropy = want["log_p"][:5], want["entropy"][:5]
    assert trace.baselines == pytest.approx(
        {
            "length": 5,
            "thinking_length": 3,
            "msp": -math.exp(want["logprob"][0]),
            "predictive_entropy": entropy.mean(),
            "max_entropy": entropy.max(),
            "mean_nll": -want["logprob"].mean(),
            "self_certainty": log_p.mean() + math.log(tiny.VOCABULARY),
            "deepconf": np.sort(log_p)[:, -20:].mean(),
        },
        rel=1e-4,
    )
    np.testing.assert_allclose(trace.token_shares[:4], want["shares"][1:5], atol=1e-4)
    assert np.isnan(trace.token_shares[4]).all()


def test_a_trace_survives_json_and_pickle(model, lens):
    model.generate(**tiny.batch("Why?"), max_new_tokens=6)
    [trace] = lens.last
    assert "deepconf" not in trace.baselines
    assert trace.space_id == lens.space.id
    through_json = Trace.from_dict(json.loads(json.dumps(trace.to_dict(), allow_nan=False)))
    for other in (through_json, pickle.loads(pickle.dumps(trace))):
        assert other.to_dict() == trace.to_dict()
        assert np.array_equal(other.alignment, trace.alignment)


def test_a_nan_logit_gives_a_nan_score_for_that_row_only(model, lens):
    def spoil(_module, _args, logits):
        logits[0, :, 7] = math.nan

    model.lm_head.register_forward_hook(spoil)
    model.generate(**tiny.batch("a", "b"), max_new_tokens=2)
    assert [math.isnan(trace.score) for trace in lens.last] == [True, False]
    assert json.loads(json.dumps(lens.last[0].to_dict(), allow_nan=False))["score"] is None


@given(st.text())
def test_token_texts_join_up_to_the_text(text):
    assert "".join(token_texts(tiny.tokenizer(), tiny.ids(text))) == text


def test_a_split_character_goes_to_its_last_token():
    assert token_texts(tiny.tokenizer(), tiny.ids("a中🙂")) == [
        "a",
        "",
        "",
        "中",
        "",
        "",
        "",
        "🙂",
    ]


def test_a_further_space_of_version_1_gets_its_readout_if_that_was_saved():
    extra = {"x": {"names": ["a"], "space_id": "s", "alignment": [[0.25], [0.5], [0.75]]}}
    traces = [Trace.from_dict({**SAVED, "extra": extra, "thinking_steps": n}) for n in (2, 3)]
    np.testing.assert_equal([t.extra["x"].readout_alignment for t in traces], [[0.75], [math.nan]])


def test_version_2_traces_open_whole():
    saved = json.loads((FIXTURES / "trace-v2.json").read_text())
    trace = Trace.from_dict(saved)
    assert (trace.flags, trace.tokens) == (("empty", "forced"), ["h", "m", "</think>"])
    assert trace.space_sketch.matches(tiny.space().sketch)
    want = oracle.steps(tiny.model(), tiny.space(block=0), tiny.ids("?"), tiny.ids("hm</think>"))
    assert trace.extra["low"].readout_alignment == pytest.approx(want["alignment"][3], abs=1e-4)
    assert saved["dominant"] == max(trace.readout_shares, key=trace.readout_shares.get)
    assert {n: trace.to_dict()[n] for n in saved} == as_today(saved) | {
        "version": 6,
        "dominant": None,
    }


def test_version_3_traces_open_whole():
    saved = json.loads((FIXTURES / "trace-v3.json").read_text())
    trace = Trace.from_dict(saved)
    assert 0 < trace.percentile == saved["percentile"]
    assert trace.dominant == max(saved["kinds"], key=saved["kinds"].get)
    again = trace.to_dict()
    assert again.pop("peak_alignment") == pytest.approx(saved.pop("peak_alignment"))
    assert {name: again[name] for name in saved} == as_today(saved) | {"version": 6}
    for damage in ({"percentile": 7}, {"percentile": "1"}, {"kinds": None}, {"dominant": "up"}):
        with pytest.raises(ValueError, match="damaged"):
            Trace.from_dict(saved | damage)
