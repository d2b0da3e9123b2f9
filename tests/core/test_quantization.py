"""A policy or a reference holds for the quantization that it was fitted on."""

import contextlib
import dataclasses
import json

import pytest
import transformers as tf

from tests.support import FIXTURES, tiny
from ulens_fast import Policy, Reference, Trace, attach
from ulens_fast.cli import main
from ulens_fast.core.quantization import quantization_of, require_policys_quantization
from ulens_fast.core.serving.scorer import Scorer, ServedModel
from ulens_fast.core.serving.settings import Settings
from ulens_fast.core.summary import Summary
from ulens_fast.evaluation.run_folder import RunFolder

GROUPS = {
    "a": {"weights": {"num_bits": 8}},
    "b": {"weights": {"num_bits": 4}},
    "c": {"weights": None},
}


def trace_of(model, quantization="as it is"):
    with attach(model, tiny.tokenizer(), space=tiny.space()) as lens:
        [trace] = lens.score([tiny.ids("Hi")], [tiny.ids("Yes<eos>")])
    return (
        trace
        if quantization == "as it is"
        else dataclasses.replace(trace, quantization=quantization)
    )


@pytest.mark.parametrize(
    ("saved", "at_load", "name"),
    [
        (None, None, "none"),
        (None, "fp8", "fp8"),
        ({"quant_method": "awq", "bits": 4}, "awq_marlin", "awq-4bit"),
        (
            {"quant_method": "compressed-tensors", "config_groups": GROUPS},
            None,
            "compressed-tensors-4bit-8bit",
        ),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, None, "bitsandbytes-8bit"),
        (tf.BitsAndBytesConfig(load_in_8bit=True), None, "bitsandbytes-8bit"),
    ],
)
def test_every_engine_names_a_checkpoint_alike(saved, at_load, name):
    config = tf.LlamaConfig()
    if saved is not None:
        config.quantization_config = saved
    assert quantization_of(config, at_load) == name


def test_a_trace_records_its_models(model):
    assert trace_of(model).quantization == "none"
    model.config.quantization_config = {"quant_method": "gptq", "bits": 4}
    assert Trace.from_dict(trace_of(model).to_dict()).quantization == "gptq-4bit"


@pytest.mark.parametrize(
    ("fitted", "met", "passes"),
    [
        ("gguf-Q8_0", "gguf-Q8_0", True),
        ("gguf-Q8_0", "gguf-Q4_K_M", False),
        ("none", "awq-4bit", False),
        ("none", "gguf-Q8_0", False),
        (None, "none", True),  # as an earlier release saved it
        (None, "awq-4bit", True),
        (None, "gguf-Q8_0", False),
    ],
)
def test_policies_references_and_servers_agree_on_what_passes(
    model, tmp_path, caplog, fitted, met, passes
):
    require_policys_quantization.cache_clear()
    ours, theirs = trace_of(model, fitted), trace_of(model, met)
    Policy.fit([ours], defer=0.1).save(tmp_path / "p")
    policy, served = (
        Policy.load(tmp_path / "p"),
        ServedModel(tokenizer=None, vocabulary=9, quantization=met),
    )
    varied = (dataclasses.replace(ours, alignment=ours.alignment * n) for n in range(10))
    usual = Reference.fit(varied)
    for attempt in (
        lambda: policy.decide(theirs),
        lambda: Policy.fit([theirs], defer=0.1).decide(ours),
        lambda: Policy.fit([ours, theirs], defer=0.1),
        lambda: Scorer(Settings(tiny.space(), policy, None), served),
        lambda: usual.kinds(theirs),
        lambda: Scorer(Settings(tiny.space(), None, None, references=[usual]), served),
    ):
        with (
            contextlib.nullcontext() if passes else pytest.raises(ValueError, match="quantization")
        ):
            assert attempt()
    assert ("names no quantization" in caplog.text) == ((fitted, met) == (None, "awq-4bit"))


def test_a_policy_on_plain_numbers_does_not_pass_in_silence(model, caplog):
    require_policys_quantization.cache_clear()
    policy = Policy.fit([1.0, 1e6], defer=0.1, signal="score")
    assert policy.decide(trace_of(model)) and policy.decide(2.0) and not caplog.text
    with pytest.raises(ValueError, match="this model's is gguf-Q8_0"):
        policy.decide(trace_of(model, "gguf-Q8_0"))
    assert all(policy.decide(trace_of(model, "awq-4bit")) for _ in range(2))
    assert caplog.text.count("The policy names no quantization") == 1


def test_a_policy_from_a_table_with_no_space_holds_to_its_quantization(model):
    policy = Policy.fit([Summary(score=1.0, has_nan=False, quantization="fp8")], defer=0.1)
    with pytest.raises(ValueError, match="for the quantization fp8"):
        policy.decide(trace_of(model))
    assert policy.decide(0.5)


def test_calibrate_takes_it_from_a_servers_log(model, tmp_path):
    line = json.dumps({"ulens": trace_of(model, "gguf-Q8_0").summary()})
    (tmp_path / "log.jsonl").write_text(f"{line}\n" * 5)
    assert (
        main(["calibrate", str(tmp_path / "log.jsonl"), "--defer=0.2", "-o", str(tmp_path / "p")])
        == 0
    )
    assert Policy.load(tmp_path / "p").quantization == "gguf-Q8_0"


def test_the_formats_that_record_it_open_whole():
    saved = json.loads((FIXTURES / "trace-v5.json").read_text())
    trace, policy = Trace.from_dict(saved), Policy.load(FIXTURES / "policy-v4.json")
    assert trace.quantization == policy.quantization == "gguf-Q8_0"
    assert trace.score == pytest.approx(saved["score"])
    assert policy.decide(trace).reason in (None, "above threshold")
    records = [record for _, record in RunFolder(FIXTURES / "run-v4").records()]
    assert [(r["quantization"], "state" in r) for r in records] == [("none", False)] * 2
    assert main(["eval", "--scored", str(FIXTURES / "run-v4")]) == 0
    assert Policy.load(FIXTURES / "policy-v3.json").quantization is None
    assert (
        Trace.from_dict(json.loads((FIXTURES / "trace-v4.json").read_text())).quantization is None
    )
