"""A policy or a reference holds for the quantization that it was fitted on."""

import contextlib
import dataclasses
import itertools
import json
from types import SimpleNamespace

import pytest
import transformers as tf

from tests.support import FIXTURES, tiny
from ulens_fast import Policy, Reference, Trace, attach
from ulens_fast.cli import main
from ulens_fast.core import policy as policies
from ulens_fast.core.identity import Identity, quantization_of, why_differ, with_cache
from ulens_fast.core.reporter import Reporter, ServedModel
from ulens_fast.core.settings import Settings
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
        ({"quant_method": "gpt_oss_mxfp4"}, "gpt_oss_mxfp4", "mxfp4"),
        ({"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"}, None, "modelopt+nvfp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, None, "modelopt+nvfp4"),
        ({"quant_method": "awq", "bits": 4}, "awq_marlin", "awq-4bit"),
        (
            {"quant_method": "compressed-tensors", "config_groups": GROUPS},
            None,
            "compressed-tensors-4bit-8bit+wint4+wint8",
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


def test_schemes_of_one_width_and_a_quantized_cache_are_told_apart():
    from compressed_tensors.quantization import preset_name_to_scheme

    def name(scheme):
        group = preset_name_to_scheme(scheme, ["Linear"]).model_dump()
        saved = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
        from_a_file = SimpleNamespace(
            quantization_config=json.loads(json.dumps(saved, default=str))
        )
        loaded = SimpleNamespace(quantization_config=tf.CompressedTensorsConfig.from_dict(saved))
        assert quantization_of(loaded) == quantization_of(from_a_file)
        return quantization_of(loaded)

    names = [*map(name, ("FP8", "W8A8", "W8A16", "NVFP4", "W4A16", "W4A8")), "none"]
    names += [with_cache(one, "fp8") for one in names]
    for ours, theirs in itertools.permutations(names, 2):
        assert "its quantization is" in why_differ(Identity("w", ours), Identity("w", theirs))
    assert with_cache("none", "fp8_e4m3") == "none+kv-fp8"
    assert with_cache("none", "auto") == with_cache("none", "bfloat16") == "none"


@pytest.mark.parametrize(
    ("saved", "now"),
    [
        ("compressed-tensors-8bit", "compressed-tensors-8bit+wint8-aint8"),
        ("gpt_oss_mxfp4", "mxfp4"),
        ("modelopt_fp4", "modelopt+nvfp4+kv-fp8"),
    ],
)
def test_a_name_that_was_saved_in_less_detail_still_serves(saved, now):
    assert why_differ(Identity(None, saved), Identity("w", now)) is None
    assert why_differ(Identity(None, saved), Identity("w", "none"))


def test_mistrals_own_format_names_no_architecture():
    space = tiny.space()
    space.provenance["architecture"] = "mistral"
    sizes = {"hidden_size": tiny.WIDTH, "num_hidden_layers": tiny.DEPTH}
    Settings(space).require_match(SimpleNamespace(model_type="transformer", **sizes))
    with pytest.raises(ValueError, match="architecture mistral"):
        Settings(space).require_match(SimpleNamespace(model_type="llama", **sizes))


def test_a_quantized_cache_of_transformers_is_named(model, lens):
    class CoarseQuantizedLayer(tf.DynamicLayer):
        nbits = 4

    cache = tf.QuantizedCache.__new__(tf.QuantizedCache)  # whose own back ends are further packages
    tf.Cache.__init__(cache, layers=[CoarseQuantizedLayer() for _ in range(tiny.DEPTH)])
    model.generate(**tiny.batch("Hi"), past_key_values=cache, max_new_tokens=2)
    assert lens.last[0].quantization == "none+kv-coarse4"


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
    policies._require_model.cache_clear()
    ours, theirs = trace_of(model, fitted), trace_of(model, met)
    Policy.fit([ours], defer=0.1).save(tmp_path / "p")
    policy = Policy.load(tmp_path / "p")

    def start(settings):
        reporter = Reporter(settings, ServedModel(tokenizer=None, vocabulary=9))
        reporter.start(Identity.of(theirs), lambda *_: ())
        return reporter

    varied = (dataclasses.replace(ours, alignment=ours.alignment * n) for n in range(10))
    usual = Reference.fit(varied)
    for attempt in (
        lambda: policy.decide(theirs),
        lambda: Policy.fit([theirs], defer=0.1).decide(ours),
        lambda: Policy.fit([ours, theirs], defer=0.1),
        lambda: start(Settings(tiny.space(), policy=policy, think_end=None)),
        lambda: usual.kinds(theirs),
        lambda: start(Settings(tiny.space(), think_end=None, references=[usual])),
    ):
        with (
            contextlib.nullcontext() if passes else pytest.raises(ValueError, match="quantization")
        ):
            assert attempt()
    assert ("names no quantization" in caplog.text) == ((fitted, met) == (None, "awq-4bit"))


def test_a_policy_on_plain_numbers_does_not_pass_in_silence(model, caplog):
    policies._require_model.cache_clear()
    policy = Policy.fit([1.0, 1e6], defer=0.1, signal="score")
    assert policy.decide(trace_of(model)) and policy.decide(2.0) and not caplog.text
    with pytest.raises(ValueError, match="its quantization is gguf-Q8_0"):
        policy.decide(trace_of(model, "gguf-Q8_0"))
    assert all(policy.decide(trace_of(model, "awq-4bit")) for _ in range(2))
    assert caplog.text.count("The policy names no quantization") == 1


def test_a_policy_from_a_table_with_no_space_holds_to_its_quantization(model):
    policy = Policy.fit([Summary(score=1.0, has_nan=False, quantization="fp8")], defer=0.1)
    with pytest.raises(ValueError, match="its quantization is none, and not fp8"):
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
