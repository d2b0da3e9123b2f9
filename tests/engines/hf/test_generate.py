"""However a model decodes, its tokens are unchanged and its traces equal teacher forcing."""

import copy
import math

import pytest
import torch
import transformers as tf

from tests.support import oracle, tiny
from tests.support.decoding import INPUTS, ONE, PROMPTS, check
from ulens_fast import UnsupportedModelError, attach
from ulens_fast.ops import kernels


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_sample": True},
        {"do_sample": True, "top_k": 1, "temperature": 0.1},
        {"suppress_tokens": list(range(200)), "repetition_penalty": 5.0},
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 2, "do_sample": True},
        {"guidance_scale": 2.0},
        {"use_cache": False},
        {"prefill_chunk_size": 4},
        {"cache_implementation": "static"},
        {"max_new_tokens": 1},
        {"max_new_tokens": 400, "suppress_tokens": [tiny.EOS, tiny.MARKER]},
    ],
    ids=str,
)
def test_decoding_mode(model, settings):
    traces = check(model, INPUTS, **settings)
    assert {trace.finish_reason for trace in traces} == {"length"}
    assert {len(trace) for trace in traces} == {settings.get("max_new_tokens", 8)}


@pytest.mark.parametrize("mode", [{}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("pad", [tiny.PAD, tiny.EOS])
def test_each_row_ends_at_its_own_first_generated_eos(model, pad, mode):
    inputs = tiny.batch("a<eos>b", "cdefg", "h")
    script = tiny.forced("x<eos>", "xxxxxxx<end>", "x" * 10, prompt_length=5)
    settings = {"eos_token_id": [tiny.EOS, tiny.END], "pad_token_id": pad, "max_new_tokens": 10}
    traces = check(model, inputs, **script, **settings, **mode)
    assert [(len(t), t.finish_reason) for t in traces] == [(2, "stop"), (8, "stop"), (10, "length")]


@pytest.mark.parametrize("mode", [{}, {"num_beams": 2}], ids=str)
def test_a_stop_string(model, mode):
    script = tiny.forced("abSTOPcd", "abcdefgh", prompt_length=9)
    traces = check(model, INPUTS, **script, **mode, stop_strings="STOP", tokenizer=tiny.tokenizer())
    assert [(len(t), t.finish_reason) for t in traces] == [(6, "stop"), (8, "length")]


def test_beams_that_a_constraint_leaves_empty(model, lens):
    settings = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 3}
    model.generate(**ONE, **settings, prefix_allowed_tokens_fn=lambda *_: [tiny.EOS])
    assert len(lens.last) == 3
    assert lens.last[0].token_ids.tolist() == [tiny.EOS]


def test_padding_that_has_no_logit(model, lens):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight[:265])
    script = tiny.forced("<eos>", "abc", prompt_length=9)
    model.generate(**INPUTS, **script, max_new_tokens=3, pad_token_id=270)
    for trace, prompt in zip(lens.last, PROMPTS, strict=True):
        oracle.assert_teacher_forced(trace, model, lens.space, prompt)


def test_a_custom_criterion_and_a_time_limit_are_not_a_stop(model):
    def first_row_after_three(input_ids, scores):
        return torch.tensor([input_ids.shape[1] == 12, False])

    traces = check(model, INPUTS, stopping_criteria=[first_row_after_three])
    assert [(len(t), t.finish_reason) for t in traces] == [(3, "aborted"), (8, "length")]
    assert {t.finish_reason for t in check(model, INPUTS, max_time=0.0)} == {"aborted"}


@pytest.mark.parametrize(
    "mode", [{}, {"num_beams": 2}, {"cache_implementation": "static"}], ids=str
)
@pytest.mark.parametrize(
    ("script", "marker_at"),
    [
        ("<think>ab</think>cd<eos>", 3),
        ("ab</think>c</think>d<eos>", 2),
        ("<think>abcdefg", None),
        ("<think>\n\n</think>cd<eos>", None),
        ("</think>cd<eos>", None),
        ("<think>abcdef</think>", 7),
    ],
)
def test_where_the_marker_falls(model, script, marker_at, mode):
    inputs = tiny.batch("a</think>b", "c")
    check(model, inputs, [marker_at] * 2, **tiny.forced(script, prompt_length=3), **mode)


@pytest.mark.parametrize("mode", [{}, {"use_cache": False}], ids=str)
def test_rows_that_stop_on_the_marker_at_different_steps(model, mode):
    script = tiny.forced("a</think>", "abc</think>", prompt_length=9)
    check(model, INPUTS, [1, 3], **script, **mode, eos_token_id=tiny.MARKER)


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen3.5"])
@pytest.mark.parametrize("passed", [True, False])
def test_reading_a_final_marker_leaves_the_callers_cache_alone(name, passed):
    model = tiny.model(name)

    def next_logits():
        own = {"past_key_values": tf.DynamicCache(config=model.config)} if passed else {}
        script = tiny.forced("ab</think>", prompt_length=13)
        output = model.generate(
            **ONE, **script, **own, max_new_tokens=3, return_dict_in_generate=not passed
        )
        cache = own["past_key_values"] if passed else output.past_key_values
        return model(torch.tensor([[tiny.MARKER]]), past_key_values=cache).logits

    plain = next_logits()
    with attach(model, tiny.tokenizer(), space=tiny.space()) as lens:
        assert torch.equal(next_logits(), plain)
    oracle.assert_teacher_forced(lens.last[0], model, lens.space, oracle.unpadded(ONE)[0], 2)


def test_a_marker_past_the_last_position_gives_nan(caplog):
    model = tiny.model("gpt2")
    with attach(model, tiny.tokenizer(), space=tiny.space()) as lens:
        script = tiny.forced("ab</think>", prompt_length=62)
        model.generate(**tiny.batch("x" * 62), **script, max_new_tokens=3)
    assert math.isnan(lens.last[0].score)
    assert lens.last[0].dominant is None
    assert "no room left" in caplog.text


@pytest.mark.parametrize(
    "speculation",
    [
        lambda: {"prompt_lookup_num_tokens": 4},
        lambda: {"assistant_model": tiny.model(seed=1)},
        lambda: {"assistant_model": tiny.model(), "do_sample": True},
        lambda: {"assistant_early_exit": 2},
    ],
)
def test_speculation(model, speculation):
    assert len(check(model, ONE, arguments=speculation, eos_token_id=tiny.END)[0]) == 8


def test_speculation_on_a_padded_prompt(model):
    check(model, {name: rows[:1] for name, rows in INPUTS.items()}, prompt_lookup_num_tokens=3)


def test_a_marker_and_eos_inside_an_accepted_run(model):
    inputs = tiny.batch("xyab</think>c<eos>def xy")
    script = tiny.forced("ab</think>c<eos>def", prompt_length=inputs["input_ids"].shape[1])
    [trace] = check(model, inputs, [2], **script, prompt_lookup_num_tokens=6)
    assert (len(trace), trace.finish_reason) == (5, "stop")


def test_an_attached_assistant_reports_no_drafts(model):
    assistant, seen = tiny.model(seed=1), []
    with attach(assistant, space=tiny.space(), think_end=None, on_trace=seen.append):
        check(model, ONE, assistant_model=assistant)
    assert not seen


@pytest.mark.parametrize("only_new_tokens", [False, True])
def test_a_cache_reused_for_a_second_turn(model, lens, only_new_tokens):
    first = model.generate(**ONE, max_new_tokens=4, return_dict_in_generate=True)
    chat = torch.cat([first.sequences, torch.tensor([tiny.ids("and?")])], dim=1)
    model.generate(
        chat[:, -5:] if only_new_tokens else chat,
        attention_mask=torch.ones_like(chat),
        past_key_values=first.past_key_values,
        max_new_tokens=3,
        **tiny.forced("ab</think>", prompt_length=5 if only_new_tokens else chat.shape[1]),
    )
    oracle.assert_teacher_forced(lens.last[0], model, lens.space, chat[0].tolist(), 2)


@pytest.mark.parametrize("mode", [{}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("with_ids", [False, True])
def test_inputs_embeds(model, lens, mode, with_ids):
    output = model.generate(
        inputs_embeds=model.get_input_embeddings()(INPUTS["input_ids"]),
        attention_mask=INPUTS["attention_mask"],
        max_new_tokens=5,
        **({"input_ids": INPUTS["input_ids"]} if with_ids else {}),
        **mode,
    )
    for trace, prompt, row in zip(lens.last, PROMPTS, output, strict=True):
        assert trace.token_ids.tolist() == row[-5:].tolist()
        assert trace.finish_reason == "length"
        oracle.assert_teacher_forced(trace, model, lens.space, prompt)


def test_a_mask_that_generate_infers_from_padding(model, lens):
    model.generate(INPUTS["input_ids"], max_new_tokens=4, num_beams=2)
    for trace, prompt in zip(lens.last, PROMPTS, strict=True):
        oracle.assert_teacher_forced(trace, model, lens.space, prompt)


@pytest.fixture
def deferred(monkeypatch):
    """Makes transformers check for the end one step late, as it does on accelerators."""

    class Event:
        record = synchronize = __init__ = lambda *_, **__: None

    monkeypatch.setattr(torch, "Event", Event)
    monkeypatch.setattr(
        tf.generation.utils.DeferredStopCheck, "is_supported", lambda *_, **__: True
    )


def test_the_surplus_step_of_a_deferred_stop_check(model, deferred):
    passes = []
    model.lm_head.register_forward_hook(lambda _m, _a, out: passes.append(out.shape[:2] == (2, 1)))
    script = tiny.forced("a<eos>", "abc</think>", prompt_length=9)
    traces = check(model, INPUTS, [None, 3], **script, eos_token_id=[tiny.EOS, tiny.MARKER])
    assert [len(trace) for trace in traces] == [2, 4]
    assert sum(passes) == 2 * 5  # four steps and the surplus one, with and without the lens


def test_a_stream_drops_the_surplus_step(model, lens, deferred):
    tokens = list(lens.stream(**ONE, **tiny.forced("ab<eos>", prompt_length=13), max_new_tokens=9))
    assert [token.text for token in tokens] == ["a", "b", ""]
    assert len(tokens[-1].trace) == 3


def compile_forward(model):
    model.forward = torch.compile(model.forward, backend="aot_eager", fullgraph=True)
    return {}


def compile_blocks(model):
    for block in model.model.layers:
        block.compile(backend="eager")
    return {}


def compile_in_generate(model):
    config = tf.CompileConfig(backend="eager", fullgraph=True, mode=None)
    config._compile_all_devices = True
    return {"compile_config": config}


@pytest.mark.large
@pytest.mark.builds
def test_under_inductor_the_tap_adds_no_rounding_to_a_bfloat16_model():
    torch.compiler.reset()
    model, config = tiny.model().bfloat16(), tf.CompileConfig(mode=None)
    config._compile_all_devices = True
    settings = {"cache_implementation": "static", "compile_config": config, "max_new_tokens": 3}
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    plain = model.generate(**INPUTS, **settings).logits
    with attach(model, space=tiny.space(), think_end=None) as lens:
        assert torch.equal(*map(torch.stack, (model.generate(**INPUTS, **settings).logits, plain)))
    assert not lens.last[0].has_nan


@pytest.mark.parametrize("compile_it", [compile_forward, compile_blocks, compile_in_generate])
@pytest.mark.parametrize("before_attach", [True, False])
@pytest.mark.large
def test_torch_compile(model, compile_it, before_attach):
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]
    settings = {**INPUTS, "max_new_tokens": 5, "cache_implementation": "static"}
    plain, compiled_before = model.generate(**settings), graphs["unique_graphs"]
    if before_attach:
        settings |= compile_it(model)
        model.generate(**settings)
    with attach(model, tiny.tokenizer(), space=tiny.space()) as lens:
        if not before_attach:
            settings |= compile_it(model)
        assert torch.equal(model.generate(**settings), plain)
        compiled = graphs["unique_graphs"]
        model.generate(**settings)
        assert graphs["unique_graphs"] == compiled > compiled_before
        scored = lens.score(PROMPTS, plain[:, 9:].tolist())
    for trace, prompt in zip(lens.last + scored, PROMPTS * 2, strict=True):
        oracle.assert_teacher_forced(trace, model, lens.space, prompt)
    assert torch.equal(model.generate(**settings), plain)


def test_a_model_wrapped_by_torch_compile(model):
    wrapped = torch.compile(model, backend="eager")
    with attach(wrapped, tiny.tokenizer(), space=tiny.space()) as lens:
        wrapped.generate(**ONE, max_new_tokens=3)
    oracle.assert_teacher_forced(lens.last[0], model, lens.space, oracle.unpadded(ONE)[0])


def test_a_pipeline_over_several_batches(model):
    texts, seen = ["one", "a longer one", "3", "four", "and five"], []
    pipeline = tf.pipeline(
        "text-generation", model, tokenizer=copy.deepcopy(tiny.tokenizer()), device="cpu"
    )
    settings = {"batch_size": 2, "max_new_tokens": 4, "do_sample": False}
    plain = pipeline(texts, **settings)
    with attach(model, tiny.tokenizer(), space=tiny.space(), on_trace=seen.append) as lens:
        assert pipeline(texts, **settings) == plain
    for trace, text in zip(seen, texts, strict=True):
        oracle.assert_teacher_forced(trace, model, lens.space, tiny.ids(text))


@pytest.mark.parametrize("mode", [{}, {"num_beams": 2}], ids=str)
def test_a_returned_dict_carries_the_traces(model, lens, mode):
    output = model.generate(**INPUTS, **mode, max_new_tokens=2, return_dict_in_generate=True)
    assert output.ulens is lens.last
    assert "ulens" not in output  # so that it still unpacks as before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_other_dtypes_against_tensors_from_the_same_pass(model, lens, dtype):
    from tests.support.readout_cases import expected

    output = model.to(dtype).generate(
        **INPUTS,
        max_new_tokens=5,
        return_dict_in_generate=True,
        output_logits=True,
        output_hidden_states=True,
    )
    for step, (logits, states) in enumerate(zip(output.logits, output.hidden_states, strict=True)):
        want = expected(logits, states[tiny.BLOCK + 1][:, -1], lens.space.basis)
        assert [t.entropy[step] for t in lens.last] == pytest.approx(want["entropy"], abs=1e-4)
        assert [t.cone[step] for t in lens.last] == pytest.approx(want["cone"], abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"custom_generate": lambda *_, **__: None}, "custom_generate"),
        ({"custom_generate": "someone/recipe"}, "custom_generate"),
        ({"cache_implementation": "paged"}, "paged"),
        ({"num_beams": 2, "attention_mask": torch.ones(1, 20)}, "reused"),
        ({"synced_gpus": True}, "synced_gpus"),
        ({"num_beams": 2, "position_ids": torch.arange(13)[None] + 5}, "position_ids"),
    ],
)
def test_what_cannot_be_read_is_refused_before_decoding(model, lens, settings, named):
    model.model.register_forward_pre_hook(lambda *_: pytest.fail("decoding started"))
    with pytest.raises(NotImplementedError, match=named):
        model.generate(**{**ONE, **settings}, max_new_tokens=2)


def test_a_model_with_its_own_decoding_loop_is_refused():
    class OwnLoop(tf.LlamaForCausalLM):
        def _sample(self, *args, **kwargs):
            raise AssertionError

    with pytest.raises(UnsupportedModelError, match="OwnLoop decodes with a custom generate"):
        attach(OwnLoop(tiny.CONFIGS["llama"]()), tiny.tokenizer(), space=tiny.space())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("logits_to_keep", [0, 1])
def test_a_step_is_one_native_call_that_reads_as_the_reference_does(
    dtype, logits_to_keep, monkeypatch
):
    model, faults, read = tiny.model().to(dtype), [], kernels.native.read
    monkeypatch.setattr(kernels.native, "read", lambda *a: faults.append(read(*a)) or faults[-1])
    options = {"space": tiny.space(), "extra": {"x": tiny.space(block=0)}, "deepconf": True}
    traces = {}
    for backend in ("cpu", "torch"):
        with attach(model, think_end=None, backend=backend, **options) as lens:
            faults.clear()
            model.generate(**INPUTS, max_new_tokens=3, logits_to_keep=logits_to_keep)
        traces[backend] = lens.last
        if backend == "cpu":  # float64 is turned down once in each step, and then copied
            assert (
                list(map(bool, faults))
                == ([True, False] if dtype == torch.float64 else [False]) * 3
            )
    for got, want in zip(*traces.values(), strict=True):
        for name in ("entropy", "logprob", "top_logprob", "alignment"):
            assert getattr(got, name) == pytest.approx(getattr(want, name), abs=1e-4)
        assert got.extra["x"].alignment == pytest.approx(want.extra["x"].alignment, abs=1e-5)
