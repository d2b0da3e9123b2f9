"""The decoder behind `eval`, against `generate` and a teacher-forced pass."""

import numpy as np
import pytest
import torch
import transformers as tf

from tests.support import oracle, tiny
from tests.support.readout_cases import unit
from ulens_fast import attach
from ulens_fast.engines.hf.decoder import Decoder, Request, Sampling

PROMPTS = [tiny.ids(f"Say it: {text}") for text in ("a", "bcd", "efghijk", "a", "lm")]
BUDGETS = (9, 3, 6, 45, 1)


def replies(lens, sampling=None, budgets=BUDGETS, batch_size=8, ends=(tiny.EOS,)):
    requests = [Request(p, f"seed {i}", budgets[i]) for i, p in enumerate(PROMPTS)]
    decoder = Decoder(lens._attached(), sampling or Sampling(), ends)
    return sorted(decoder.answer(requests, batch_size), key=lambda reply: reply.index)


def tokens(found):
    return [reply.trace.token_ids.tolist() for reply in found]


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_rows_that_start_and_end_apart_equal_their_solo_runs(name):
    model = tiny.model(name)
    with attach(model, tiny.tokenizer(), space=tiny.space(), think_end=None) as lens:
        found = replies(lens)
    for reply, prompt, budget in zip(found, PROMPTS, BUDGETS, strict=True):
        alone = model.generate(torch.tensor([prompt]), max_new_tokens=budget, do_sample=False)
        assert reply.trace.token_ids.tolist() == alone[0, len(prompt) :].tolist()
        oracle.assert_teacher_forced(reply.trace, model, tiny.space(), prompt)


@pytest.mark.parametrize("budget", [4, 8])
def test_the_state_kept_is_the_one_that_read_the_marker(model, budget):
    with attach(model, tiny.tokenizer(), space=tiny.space(), think_end=None) as lens:
        marker = tokens(replies(lens))[0][2:4]
    with attach(
        model, tiny.tokenizer(), space=tiny.space(), think_end=marker, deepconf=True
    ) as lens:
        found = replies(lens, budgets=[budget] * 5)
    oracle.assert_teacher_forced(found[0].trace, model, tiny.space(), PROMPTS[0], marker_at=3)
    assert {reply.trace.readout_at for reply in found} == {"think_end", "prompt_end"}
    for reply, prompt in zip(found, PROMPTS, strict=True):
        want = oracle.steps(model, tiny.space(), prompt, reply.trace.token_ids.tolist())
        alignment = unit(reply.state) @ tiny.space().basis.numpy()
        np.testing.assert_allclose(
            alignment, want["alignment"][reply.trace.thinking_steps], 0, 1e-4
        )
        top = np.sort(want["log_p"])[: len(reply.trace), -20:].mean()
        assert reply.trace.baselines["deepconf"] == pytest.approx(top, rel=1e-4)


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen3.5", "bloom"])
def test_a_shared_start_is_read_once_for_all_batches(name):
    model, start = tiny.model(name), "The same long instruction. " * 3
    prompts = [tiny.ids(f"{start}{n}: {'x' * n}") for n in range(6)]
    with attach(model, tiny.tokenizer(), space=tiny.space(), think_end=None) as lens:
        decoder = Decoder(lens._attached(), Sampling(), ())
    replies = list(decoder.answer([Request(prompt, "", 3) for prompt in prompts], 2))
    assert decoder.forward_tokens == len(start) + sum(len(p) - len(start) + 2 for p in prompts)
    for reply in replies:
        oracle.assert_teacher_forced(reply.trace, model, tiny.space(), prompts[reply.index])


def test_a_start_is_not_shared_where_the_whole_prompt_is_rotated_otherwise():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = tiny.model(rope_parameters=rope, max_position_embeddings=16)
    prompts = [tiny.ids(f"The start. {text * 30}") for text in "ab"]
    with attach(model, tiny.tokenizer(), space=tiny.space(), think_end=None) as lens:
        decoder = Decoder(lens._attached(), Sampling(), ())
    for reply in decoder.answer([Request(prompt, "", 1) for prompt in prompts], 1):
        with torch.no_grad():
            log_p = model(torch.tensor([prompts[reply.index]])).logits[0, -1].log_softmax(0)
        assert reply.trace.entropy[0] == pytest.approx(-(log_p.exp() @ log_p).item(), abs=1e-4)


def test_an_end_token_stops_its_row_alone(lens):
    whole = tokens(replies(lens))
    found = replies(lens, ends=[whole[0][1]])
    assert tokens(found)[0] == whole[0][:2]
    assert [reply.trace.finish_reason for reply in found[:2]] == ["stop", "length"]


def test_a_sampled_answer_depends_on_its_seed_and_not_on_its_batch(lens):
    sampling = Sampling(temperature=1.0, top_k=40, top_p=0.9)
    together = tokens(replies(lens, sampling))
    assert together == tokens(replies(lens, sampling, batch_size=1))
    assert together[0] != together[3][:9]  # the same prompt


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.6, "top_p": 0.8, "top_k": 0},
        {"top_k": 5, "repetition_penalty": 1.7},
        {"min_p": 0.3, "suppress_tokens": list(range(100))},
    ],
)
def test_tokens_are_drawn_from_the_distribution_that_generate_uses(model, settings):
    config = tf.GenerationConfig(do_sample=True, **settings)
    prompt = torch.tensor([PROMPTS[2]])
    options = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(prompt, max_new_tokens=1, do_sample=True, **settings, **options)
    count = 2000
    even = (np.arange(count) + 0.5) / count
    logits, history = output.logits[0].expand(count, -1), prompt.expand(count, -1)
    sampling = Sampling.of(config)
    drawn = sampling.choose(sampling.processed(logits, history)[0], even.tolist())
    shares = torch.bincount(drawn, minlength=tiny.VOCABULARY) / count
    torch.testing.assert_close(shares, output.scores[0][0].softmax(0), rtol=0, atol=1.01 / count)
