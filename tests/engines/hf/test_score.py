"""`Lens.score` on answers generated elsewhere."""

import pytest
import torch
import transformers as tf
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support import oracle, tiny
from ulens_fast import attach, steer
from ulens_fast.engines.hf import teacher_forcing

token_lists = st.lists(st.integers(0, 255), min_size=1, max_size=40)


@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(token_lists, token_lists), max_size=5), st.integers(1, 200))
def test_each_answer_equals_its_solo_pass_however_it_is_batched(model, lens, answers, batch_tokens):
    traces = lens.score([p for p, _ in answers], [r for _, r in answers], batch_tokens=batch_tokens)
    for trace, (prompt, response) in zip(traces, answers, strict=True):
        assert trace.token_ids.tolist() == response
        oracle.assert_teacher_forced(trace, model, lens.space, prompt)


@pytest.mark.parametrize("name", ["gemma4", "granite"])
def test_the_head_runs_in_chunks_after_one_pass(name, monkeypatch):
    monkeypatch.setattr(teacher_forcing, "_LOGITS_PER_CHUNK", 4 * tiny.VOCABULARY)
    model, rows, passes = tiny.model(name), [], []
    with (
        attach(model, tiny.tokenizer(), space=tiny.space()) as lens,
        model.lm_head.register_forward_hook(lambda _m, _a, logits: rows.append(logits.shape[1])),
        model.model.layers[0].register_forward_hook(lambda *_: passes.append(1)),
    ):
        [trace] = lens.score([tiny.ids("A long prompt")], [tiny.ids("ten tokens")])
    assert (rows, passes) == ([4, 4, 2], [1])
    oracle.assert_teacher_forced(trace, model, lens.space, tiny.ids("A long prompt"))


def test_finish_reasons_and_what_follows_eos(lens):
    responses = [tiny.ids("a<eos>b<eos>"), tiny.ids("ab"), tiny.ids("abc")]
    traces = lens.score([[1]] * 3, responses, [None, None, "length"])
    assert [(len(t), t.finish_reason) for t in traces] == [
        (2, "stop"),
        (2, "unknown"),
        (3, "length"),
    ]


def test_padding_that_only_the_tokenizer_knows(model, lens):
    model.generation_config.pad_token_id = model.config.pad_token_id = None
    with pytest.raises(ValueError, match="starts with padding"):
        lens.score([[tiny.PAD, 1]], [[2]])
    assert lens.score([[1]], [[2, 3, tiny.PAD, tiny.PAD]])[0].token_ids.tolist() == [2, 3]


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic"},
        {
            "rope_type": "longrope",
            "original_max_position_embeddings": 16,
            "short_factor": [1.0] * 8,
            "long_factor": [4.0] * 8,
        },
    ],
    ids=["dynamic", "longrope"],
)
def test_a_long_answer_does_not_rescale_the_positions_of_a_short_one(rope):
    rope = {"rope_theta": 1e4, "factor": 4.0, **rope}
    model = tiny.model(rope_parameters=rope, max_position_embeddings=16)
    with attach(model, space=tiny.space(), think_end=None) as lens:
        _, short = lens.score([[1, 2, 3]] * 2, [[4] * 20, [4] * 8])
    oracle.assert_teacher_forced(short, model, lens.space, [1, 2, 3])


def test_dropout_is_off_while_scoring_and_last_is_left_alone():
    model = tiny.model("gpt2").train()
    with attach(model, space=tiny.space(), think_end=None) as lens:
        [trace] = lens.score(torch.tensor([[1, 2]]), torch.tensor([[3, 4]]))
    assert model.transformer.drop.training
    oracle.assert_teacher_forced(trace, model.eval(), lens.space, [1, 2])
    with pytest.raises(RuntimeError, match="has not called generate"):
        _ = lens.last


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[1], [2]], [[3]]), "got 2, 1"),
        (([[1]], [[]]), "response of answer 0 is empty"),
        (([1, 2], [3, 4]), "must be a list of token ids"),
        ((["text"], ["more"]), "must be a list of token ids"),
        (([[1], [272]], [[1], [1]]), "prompt of answer 1 holds id 272"),
        (([[1]], [[-100]]), "holds id -100"),
        (([[tiny.PAD, 1]], [[2]]), "starts with padding"),
        (([[1, tiny.PAD]], [[2]]), "ends with padding"),
        (([[1] * 60], [[2] * 6]), "65 positions; the limit is 64"),
    ],
)
def test_bad_input_is_named(arguments, message):
    lens = attach(tiny.model("gpt2"), space=tiny.space(), think_end=None)
    with pytest.raises((ValueError, TypeError), match=message):
        lens.score(*arguments)


def test_any_engines_finish_reason_is_taken_and_an_unknown_one_is_no_stop(lens):
    given = ["tool_calls", "END_TURN", "max_tokens", "repetition", "tired"]
    traces = lens.score([[1]] * 5, [tiny.ids("a<eos>")] * 5, given)
    assert [t.finish_reason for t in traces] == ["stop", "stop", "length", "aborted", "unknown"]


@pytest.mark.parametrize("name", ["gemma3", "gemma4-multimodal", "mistral", "gpt-oss", "bloom"])
def test_a_long_answer_makes_no_mask_of_every_position_against_every_other(name, monkeypatch):
    monkeypatch.setattr("ulens_fast.models.given._CHUNK", 8)
    model, lengths = tiny.model(name), []
    prompt, answer = tiny.ids("A long prompt"), tiny.ids("some thinking</think>and more")
    spaces = [tiny.space(block=0)]
    first = oracle.blocks_of(model)[0]
    with (
        attach(model, tiny.tokenizer(), space=tiny.space()) as lens,
        steer(model, {"east": 0.3}, spaces=spaces, window=range(2, 12)),
        first.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1])),
    ):
        trace, _ = lens.score([prompt, prompt[:9]], [answer, answer])
        [reading] = lens.read([prompt + answer])
    assert max(lengths) == 8
    steered = oracle.steered(model, spaces, {"east": 0.3}, range(15, 25))
    oracle.assert_teacher_forced(trace, steered, lens.space, prompt, 13)
    want = oracle.steps(model, lens.space, prompt[:1], prompt[1:] + answer)["alignment"]
    assert reading.alignment == pytest.approx(want, abs=1e-4)


@pytest.mark.parametrize("name", ["qwen3.5", "rwkv", "recurrent_gemma"])
def test_a_recurrent_model_reads_a_long_answer_in_one_pass(name, monkeypatch):
    monkeypatch.setattr("ulens_fast.models.given._CHUNK", 8)
    sizes = {"vocab_size": tiny.VOCABULARY, "hidden_size": 32, "num_hidden_layers": 4}
    if name == "recurrent_gemma":
        sizes |= {"num_attention_heads": 2, "intermediate_size": 16, "lru_width": 32}
    config = (
        tiny.CONFIGS[name]() if name in tiny.CONFIGS else tf.AutoConfig.for_model(name, **sizes)
    )
    model = tf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    ids = list(range(10, 40))
    with attach(model, space=tiny.space(), think_end=None) as lens:
        [trace] = lens.score([ids[:1]], [ids[1:]])
    logits = model(torch.tensor([ids[:-1]]), use_cache=False).logits[0].detach()
    want = torch.distributions.Categorical(logits=logits).entropy().numpy()
    assert trace.entropy == pytest.approx(want, abs=1e-4)


def test_one_padding_token_that_also_ends_a_text_shows_beside_other_rows(model):
    model.generation_config.pad_token_id = tiny.EOS
    prompts = torch.tensor([[1, 2, 3], [1, 2, tiny.EOS]])
    with attach(model, tiny.tokenizer(), space=tiny.space()) as lens:
        assert lens.score(prompts[1:], [[4]])[0].flags == ()
        with pytest.raises(ValueError, match="answer 1 is padded"):
            lens.score(prompts, [[4], [4]])
