"""Answers that the score cannot judge are flagged, sound ones are not, and no token changes."""

import copy
import math

import pytest
import torch
import transformers as tf

from tests.support import oracle, tiny
from tests.support.continuous import engine, generation
from tests.support.decoding import INPUTS, ONE, check
from tests.support.policies import lenient_policy
from ulens_fast import attach, steer
from ulens_fast.engines.hf.decoder import Decoder, Request, Sampling

PROMPT = ONE["input_ids"][0].tolist()
MODES = [
    {},
    {"do_sample": True, "top_k": 3},
    {"num_beams": 2},
    {"prompt_lookup_num_tokens": 3},
    {"cache_implementation": "static"},
]


@pytest.fixture
def ranked(model):
    """The first step's tokens, from the one that the model likes most."""
    return model(ONE["input_ids"]).logits[0, -1].argsort(descending=True).tolist()


def forced(model, **settings):
    return "forced" in check(model, ONE, **{"max_new_tokens": 2, **settings})[0].flags


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_whatever_overrides_the_model_is_seen(model, ranked, mode):
    def boost(_, scores):
        scores[:, ranked[-1]] += 50  # in place, as many processors work
        return scores

    assert forced(model, **mode, bad_words_ids=[ranked[:1]])
    assert forced(model, **mode, suppress_tokens=ranked[:1])
    assert forced(model, **mode, sequence_bias=[[ranked[-1:], 50.0]])
    assert forced(model, **mode, prefix_allowed_tokens_fn=lambda *_: ranked[100:102])
    assert forced(model, **mode, logits_processor=[boost])


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_processor_that_never_bites_flags_nothing(model, ranked, mode):
    assert not forced(model, **mode)
    assert not forced(model, **mode, bad_words_ids=[ranked[-1:]])
    assert not forced(model, **mode, logits_processor=[lambda _, scores: scores * 2 - 7])
    assert not forced(model, **mode, prefix_allowed_tokens_fn=lambda *_: [*range(tiny.VOCABULARY)])


@pytest.mark.parametrize("watched", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{"top_k": 0}, {"temperature": 0.6, "top_p": 0.9}, {"min_p": 0.1}],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_plain_sampling_is_never_flagged_however_long(model, lens, settings, watched, dtype):
    torch.manual_seed(0)
    model.to(dtype).generate(
        **ONE,
        **settings,
        do_sample=True,
        num_return_sequences=32,
        max_new_tokens=64,
        eos_token_id=-1,
        logits_processor=[lambda _, scores: scores] * watched,
    )
    assert min(trace.logprob.min() for trace in lens.last) < -3
    assert not any("forced" in trace.flags for trace in lens.last)


def test_a_bias_that_leaves_the_first_choice_first_flags_the_samples_that_it_won(
    model, lens, ranked
):
    logits = model(ONE["input_ids"]).logits[0, -1]
    bias = [[ranked[-1:], float(logits.max() - logits.min()) - 0.1]]
    torch.manual_seed(0)
    settings = {"do_sample": True, "top_k": 2, "num_return_sequences": 20, "max_new_tokens": 1}
    model.generate(**ONE, **settings, sequence_bias=bias)
    found = {(int(trace.token_ids[0]), "forced" in trace.flags) for trace in lens.last}
    assert found == {(ranked[0], False), (ranked[-1], True)}


@pytest.mark.parametrize("mode", MODES[:3], ids=str)
def test_only_the_row_that_was_overridden_is_flagged(model, mode):
    traces = check(model, INPUTS, **mode, **tiny.forced("", "zz", prompt_length=9))
    assert [trace.flags for trace in traces] == [(), ("forced",)]


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_an_end_token_that_was_forced_at_the_limit_is_no_stop(model, mode):
    [trace] = check(model, ONE, **mode, forced_eos_token_id=tiny.EOS, max_new_tokens=5)
    assert (trace.token_ids[-1], trace.finish_reason) == (tiny.EOS, "length")
    assert not lenient_policy(forced=True).decide(trace)


def test_an_end_token_that_the_model_wanted_at_the_limit_is_a_stop(model, lens):
    last = int(model.generate(**ONE, max_new_tokens=3)[0, -1])
    model.generate(**ONE, max_new_tokens=3, eos_token_id=last, forced_eos_token_id=last)
    assert (len(lens.last[0]), lens.last[0].finish_reason, lens.last[0].flags) == (3, "stop", ())
    assert lenient_policy().decide(lens.last[0])


def test_a_thinking_budget_is_forced_and_scoring_the_same_tokens_does_not_guess(model, lens):
    def budget(_, ids):
        return [tiny.MARKER] if len(ids) == len(PROMPT) + 4 else [*range(tiny.VOCABULARY)]

    model.generate(**ONE, prefix_allowed_tokens_fn=budget, max_new_tokens=8)
    [trace] = lens.last
    assert (trace.flags, trace.thinking_steps) == (("forced",), 5)
    assert lens.score([PROMPT], [trace.token_ids])[0].flags == ()


@pytest.mark.parametrize(
    ("script", "settings"),
    [
        ("<eos>", {}),
        (" \n<eos>", {}),
        ("<think>abc</think>\n\n<eos>", {}),
        ("<think>abc</think><response> </response><eos>", {}),
        ("<think>a</think><think>b</think></think><tool_call>\u200b<eos>", {}),
        ("<pad><end>", {"eos_token_id": tiny.END}),
        (".", {"eos_token_id": tiny.ids(".")}),
        ("\nQ:", {"stop_strings": "Q:", "tokenizer": tiny.tokenizer()}),
    ],
)
def test_an_answer_with_nothing_to_show_is_empty(model, lens, script, settings):
    model.generate(**ONE, **tiny.forced(script, prompt_length=13), max_new_tokens=60, **settings)
    assert (lens.last[0].flags, lens.last[0].finish_reason) == (("empty", "forced"), "stop")
    policy = lenient_policy(forced=True)
    assert policy.decide(lens.last[0]) == (False, "empty", None)


@pytest.mark.parametrize("mode", MODES[:3], ids=str)
@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("pad", ["<pad>", "<eos>"])
def test_rows_that_are_padded_on_the_right_have_no_score(model, pad, masked, mode):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.pad_token, tokenizer.padding_side = pad, "right"
    model.generation_config.pad_token_id = tokenizer.pad_token_id
    inputs = tokenizer(["Hi", "Who wrote", "Who wrot"], padding=True, return_tensors="pt")
    inputs = inputs if masked else {"input_ids": inputs["input_ids"]}
    torch.manual_seed(0)
    plain = model.generate(**inputs, **mode, max_new_tokens=3)
    with attach(model, tokenizer, space=tiny.space()) as lens:
        torch.manual_seed(0)
        assert model.generate(**inputs, **mode, max_new_tokens=3).equal(plain)
    assert ["padded" in trace.flags for trace in lens.last] == [True, False, True]
    assert [math.isnan(trace.score) for trace in lens.last] == [True, False, True]
    assert lenient_policy().decide(lens.last[0]).reason == "padded"
    oracle.assert_teacher_forced(lens.last[1], model, lens.space, tiny.ids("Who wrote"))


def test_padding_on_the_left_counts_only_if_the_model_reads_it(model, lens):
    model.generate(**INPUTS, max_new_tokens=2)
    assert [trace.flags for trace in lens.last] == [(), ()]
    ids = INPUTS["input_ids"]
    model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=2)
    assert [trace.flags for trace in lens.last] == [("padded",), ()]


def test_a_model_that_ignores_the_mask_reads_any_padding():
    config = tf.RwkvConfig(vocab_size=tiny.VOCABULARY, hidden_size=32, num_hidden_layers=4)
    model = tf.RwkvForCausalLM(config).eval()
    with attach(model, tiny.tokenizer(), space=tiny.space()) as lens:
        model.generate(**INPUTS, max_new_tokens=2)
    assert ["padded" in trace.flags for trace in lens.last] == [True, False]


def test_an_ordinary_token_that_a_config_names_as_padding_is_text(model):
    model.config.pad_token_id = tiny.ids("a")[0]
    with attach(model, tiny.tokenizer(), space=tiny.space()) as lens:
        model.generate(**ONE, max_new_tokens=2)
    assert lens.last[0].flags == ()


@pytest.mark.parametrize(
    ("alpha", "window", "flags"),
    [
        (-0.1, None, ("steered",)),
        (0.1, range(1, 3), ("steered",)),
        (0.1, range(50, 60), ()),
        (0, None, ()),
    ],
)
def test_steering_is_flagged_where_it_moved_a_state(model, lens, alpha, window, flags):
    with steer(model, {"east": alpha}, spaces=[tiny.space(block=1)], window=window):
        model.generate(**ONE, max_new_tokens=4)
        traces = [*lens.last, *lens.score([PROMPT], [[1, 2, 3, 4]])]
    assert [trace.flags for trace in traces] == [flags, flags]
    model.generate(**ONE, max_new_tokens=4)
    assert lens.last[0].flags == ()


def test_a_nan_logit_after_the_marker_is_deferred(model, lens):
    def spoil(_module, _args, logits):
        logits[0, -1, 7] = math.nan

    answer, policy = tiny.ids("ab</think>cd<eos>"), lenient_policy()
    assert policy.decide(*lens.score([PROMPT], [answer]))
    model.lm_head.register_forward_hook(spoil)
    [trace] = lens.score([PROMPT], [answer])
    assert math.isfinite(trace.score)
    assert policy.decide(trace) == (False, "no score", None)


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize(("place", "flags"), [(0, ("forced",)), (-1, ())])
def test_the_other_decoders_see_an_override_too(model, lens, ranked, do_sample, place, flags):
    settings = {"do_sample": do_sample, "suppress_tokens": [ranked[place]]}
    sampling = Sampling.of(tf.GenerationConfig(**settings))
    [reply] = Decoder(lens._attached(), sampling, [tiny.EOS]).answer([Request(PROMPT, "", 2)], 1)
    assert reply.trace.flags == flags
    batching = engine(drop_unsupported_processors=False)
    model.generate_batch([PROMPT], **generation(**settings, max_new_tokens=2), **batching)
    assert lens.last[0].flags == flags


def test_a_stop_string_that_is_a_word_can_be_the_answer(model):
    stop = {"stop_strings": ["Yes", "No"], "tokenizer": tiny.tokenizer()}
    assert check(model, ONE, **tiny.forced("No", prompt_length=13), **stop)[0].flags == ("forced",)


def test_a_high_temperature_is_flagged_where_it_more_than_doubled_the_tokens_odds(model, lens):
    settings = {"do_sample": True, "top_k": 0, "num_return_sequences": 40, "max_new_tokens": 1}
    torch.manual_seed(0)
    tokens = model.generate(**ONE, **settings, temperature=1.5)[:, -1]
    logits = model(ONE["input_ids"]).logits[0, -1].double()
    before, after = (p[tokens] / p.max() for p in (logits.softmax(0), (logits / 1.5).softmax(0)))
    assert ["forced" in trace.flags for trace in lens.last] == (after > 2 * before).tolist()
    assert 0 < (after > 2 * before).sum() < 40


def test_a_ban_that_bites_only_in_a_beam_that_lost_flags_nothing(model, lens, ranked):
    settings = {**ONE, "num_beams": 3, "max_new_tokens": 2}
    plain = model.generate(**settings)
    loser = next(token for token in ranked[1:3] if token != plain[0, -2])
    wanted = int(model(torch.tensor([[*PROMPT, loser]])).logits[0, -1].argmax())
    assert model.generate(**settings, bad_words_ids=[[loser, wanted]]).equal(plain)
    assert lens.last[0].flags == ()


def test_an_end_token_that_is_a_word_can_be_the_answer(model, lens):
    model.generate(**ONE, **tiny.forced("Y", prompt_length=13), eos_token_id=tiny.ids("YN"))
    assert lens.last[0].flags == ("forced",)


@pytest.mark.parametrize("padded", ["<eos><eos>Hi?", "Hi?<eos><eos>", "Hi<eos><eos>?", "Hi!?<eos>"])
def test_padding_with_the_end_token_that_no_config_names(model, lens, padded):
    model.generate(torch.tensor([tiny.ids(padded), tiny.ids("Hello")]), max_new_tokens=2)
    assert ["padded" in trace.flags for trace in lens.last] == [True, False]
