"""What overrode the model is named, and policies and references go by that name."""

import dataclasses

import pytest
import torch
import transformers as tf

from tests.support import FIXTURES, tiny
from tests.support.continuous import engine, generation
from tests.support.decoding import ONE, check
from ulens_fast import Policy, Reference, attach
from ulens_fast.engines.hf.decoder import Decoder, Request, Sampling

PROMPT = ONE["input_ids"][0].tolist()
MODES = [{}, {"do_sample": True, "top_k": 1}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}]


class Reverse(tf.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return scores.neg_().nan_to_num_(posinf=-torch.inf)


@pytest.fixture
def ranked(model):
    return model(ONE["input_ids"]).logits[0, -1].argsort(descending=True).tolist()


@pytest.fixture
def echo(model):
    """It would first repeat a token of the prompt, and otherwise says the tokens 1, 2 or 3."""

    def prefer(_module, _args, logits):
        logits[...] = -9
        logits[..., [PROMPT[0], 1, 2, 3]] = torch.tensor([4, 3.9, 2, 1])

    model.lm_head.register_forward_hook(prefer)
    return model


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("penalty", [1.0, 1.0001])
def test_each_cause_has_its_name(model, ranked, mode, penalty):
    def overrides(**settings):
        asked = {"max_new_tokens": 2, "repetition_penalty": penalty, **mode, **settings}
        return check(model, ONE, **asked)[0].overrides

    assert overrides() == ()
    assert overrides(bad_words_ids=[ranked[:1]]) == ("ban",)
    assert overrides(sequence_bias=[[ranked[-1:], 50.0]]) == ("ban",)
    assert overrides(prefix_allowed_tokens_fn=lambda *_: ranked[100:102]) == ("grammar",)
    assert overrides(forced_eos_token_id=tiny.EOS) == ("budget",)
    assert overrides(min_new_tokens=2, eos_token_id=ranked[0]) == ("budget",)
    assert overrides(logits_processor=[Reverse()], suppress_tokens=ranked[50:51]) == ("Reverse",)


CASES = [
    ([], 1, ("penalty",)),
    ([3], 1, ("penalty",)),
    ([1], 2, ("ban", "penalty")),  # the ban hits only the token that the penalty put first
]


@pytest.mark.parametrize(("banned", "token", "overrides"), CASES)
@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_ban_counts_beside_a_penalty_only_if_it_bites(echo, lens, mode, banned, token, overrides):
    settings = {"repetition_penalty": 9.0, "suppress_tokens": banned or None}
    echo.generate(**ONE, **mode, **settings, max_new_tokens=1)
    [trace] = lens.last
    assert (trace.token_ids[0], trace.overrides) == (token, overrides)
    assert trace.flags == (("forced",) if "ban" in overrides else ())


@pytest.mark.parametrize(("banned", "token", "overrides"), CASES)
def test_evals_decoder_names_them_alike(echo, lens, banned, token, overrides):
    sampling = Sampling(repetition_penalty=3, suppress_tokens=tuple(banned))
    [reply] = Decoder(lens._attached(), sampling, [tiny.EOS]).answer([Request(PROMPT, "", 1)], 1)
    assert (reply.trace.token_ids[0], reply.trace.overrides) == (token, overrides)


def test_a_block_on_repeats_is_no_licence_for_bans(echo, lens):
    echo.generate(**ONE, no_repeat_ngram_size=1, max_new_tokens=1)
    assert lens.last[0].overrides == ("NoRepeatNGramLogitsProcessor",)


def test_continuous_batching_tells_a_ban_from_a_temperature(model, lens, ranked):
    def overrides(banned, count):
        settings = {"do_sample": True, "temperature": 3.0, "suppress_tokens": [banned]}
        asked = generation(**settings, top_k=count, max_new_tokens=1)
        model.generate_batch([PROMPT] * 8, **asked, **engine(drop_unsupported_processors=False))
        return {trace.overrides for trace in lens.last}

    torch.manual_seed(0)
    assert overrides(ranked[0], 1) == {("ban",)}
    assert overrides(ranked[-1], 200) - {()} == {("temperature",)}


def test_a_penalty_costs_no_percentile_and_a_policy_allows_only_what_it_saw(model, ranked):
    prompts = tiny.batch(
        *(f"{letter}{letter} or {letter}?" for letter in "abcdefghijklmnopqrstuvwx")
    )

    def answers(reference=None, **settings):
        with attach(
            model, tiny.tokenizer(), space=tiny.space(), think_end=None, reference=reference
        ) as lens:
            model.generate(**prompts, **settings, max_new_tokens=12)
        return [dataclasses.replace(trace, finish_reason="stop") for trace in lens.last]

    plain = answers()
    penalized = [t for t in answers(Reference.fit(plain), repetition_penalty=1.3) if t.overrides]
    assert len(penalized) > 3
    assert all(trace.percentile is not None for trace in penalized)
    assert {Policy.fit(plain, defer=0.1).decide(t).reason for t in penalized} == {"penalty"}

    policy = Policy.fit([*plain, penalized[0]], defer=0.1)
    assert (policy.overrides, policy.allows_forced) == (("penalty",), False)
    assert {policy.decide(trace).reason for trace in penalized} <= {None, "above threshold"}
    wanted = sorted({int(t.token_ids[0]) for t in answers(repetition_penalty=1.3)})
    banned = answers(Reference.fit(plain), repetition_penalty=1.3, suppress_tokens=wanted)
    assert {policy.decide(trace).reason for trace in banned if trace.flags} == {"ban"}
    assert sum(trace.percentile is None for trace in banned) >= 22


def test_a_saved_policy_that_allows_forced_answers_allows_all_but_bans(model, lens):
    policy = dataclasses.replace(Policy.load(FIXTURES / "policy-v2.json"), readout_at=None)
    [trace] = lens.score([PROMPT], [tiny.ids("ok<eos>")])

    def reason(*overrides):
        forced = dataclasses.replace(trace, overrides=overrides, flags=("forced",))
        return policy.decide(forced).reason

    judged = policy.decide(trace).reason
    assert judged in (None, "above threshold")
    assert {reason(), reason("budget", "grammar", "penalty", "temperature", "Mine")} == {judged}
    assert reason("ban") == reason("ban", "grammar") == "ban"
