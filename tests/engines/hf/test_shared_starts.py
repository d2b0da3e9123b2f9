"""Answers whose prompts begin alike are scored as if each were alone, from fewer tokens."""

import itertools

import numpy as np
import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st

from tests.support import oracle, tiny
from ulens_fast import attach, steer
from ulens_fast.models import shared_starts

START = tiny.ids("The same instruction. ")
PROMPTS = [[*START, *tiny.ids(text)] for text in ("a", "b and more", "b and more", "c?")]
ANSWERS = [tiny.ids(text) for text in ("Yes.", "No, it is not so.", "N", "Perhaps")]
RECURRENT = ("qwen3.5", "qwen3.5-multimodal")


@pytest.fixture(autouse=True)
def short_starts_count(monkeypatch):
    monkeypatch.setattr(shared_starts, "_COST_OF_A_START", 16)


def scored(model, prompts=PROMPTS, answers=ANSWERS, **options):
    """The traces, and the shape [B, T] of each pass."""
    shapes, first = [], oracle.blocks_of(model)[0]
    with (
        attach(model, space=tiny.space(), think_end=None) as lens,
        first.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[:2])),
    ):
        return lens.score(prompts, answers, **options), shapes


def assert_alone(traces, model, prompts=PROMPTS):
    for trace, prompt in zip(traces, prompts, strict=True):
        oracle.assert_teacher_forced(trace, model, tiny.space(), prompt)


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_the_start_is_read_once_for_all_batches(name):
    model = tiny.model(name)
    traces, shapes = scored(model, batch_tokens=70)
    assert_alone(traces, model)
    if name not in RECURRENT:
        assert shapes == [(1, len(START)), (1, 26), (2, 10), (1, 4)]


def test_each_group_has_its_own_start_and_the_rest_have_none(model):
    prompts = [*PROMPTS[:2], [1, 2], *([9] * 30 + [n] for n in range(2))]
    traces, shapes = scored(model, prompts, [[3]] * 5)
    assert_alone(traces, model, prompts)
    assert sorted(shapes) == [(1, 2), (1, len(START)), (1, 30), (2, 1), (2, 10)]


@pytest.mark.parametrize("name", ["llama", "gemma3"])
@pytest.mark.parametrize("window", [None, range(2, 12)])
def test_under_steering_and_in_chunks(name, window, monkeypatch):
    monkeypatch.setattr("ulens_fast.models.given._CHUNK", 8)
    model, spaces = tiny.model(name), [tiny.space(block=0)]
    with steer(model, {"east": 0.3}, spaces=spaces, window=window):
        traces, shapes = scored(model)
    assert max(length for rows, length in shapes if rows > 1) == 8
    for trace, prompt in zip(traces, PROMPTS, strict=True):
        end = len(prompt)
        where = range(end) if window is None else range(end + window.start, end + window.stop)
        assert_alone([trace], oracle.steered(model, spaces, {"east": 0.3}, where), [prompt])


def test_no_start_is_shared_where_the_whole_is_rotated_otherwise():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 28}
    rope |= {"factor": 4.0, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = tiny.model(rope_parameters=rope)
    assert_alone(scored(model)[0], model)


def test_a_window_that_the_model_does_not_apply_drops_nothing():
    model = tiny.model(sliding_window=6)
    traces, shapes = scored(model)
    assert shapes[0] == (1, len(START))
    assert_alone(traces, model)


def test_the_positions_of_an_earlier_image_do_not_carry_over():
    text = {**tiny.CONFIGS["llama"]().to_diff_dict(), "model_type": "qwen2_5_vl_text"}
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 3, 3]}
    config = tf.Qwen2_5_VLConfig(text_config=text, vision_config={"depth": 1, "hidden_size": 16})
    model = tf.AutoModelForImageTextToText.from_config(config).eval()
    model.model.rope_deltas = torch.tensor([[-7]])  # as generate leaves it after an image
    with attach(model, space=tiny.space(), think_end=None) as lens:
        traces = lens.score(PROMPTS, ANSWERS)
    model.model.rope_deltas = None
    for trace, prompt, answer in zip(traces, PROMPTS, ANSWERS, strict=True):
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].detach()
        want = torch.distributions.Categorical(logits=logits).entropy().numpy()
        assert trace.entropy == pytest.approx(want, abs=1e-4)


def runs_of(keys):
    """Every way to cut the keys into runs."""
    for count in range(len(keys) + 1):
        for cuts in itertools.combinations(range(1, len(keys)), count):
            yield [keys[a:b] for a, b in itertools.pairwise([0, *cuts, len(keys)])]


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=3), max_size=6))
def test_the_groups_save_as_much_as_any_runs_of_the_sorted_prompts(words):
    prompts = dict(enumerate(np.repeat(word, 10).tolist() for word in sorted(words)))

    def start_of(group):
        first, most = prompts[group[0]], min(len(prompts[key]) for key in group)
        alike = (n for n in range(most) if all(prompts[key][:n] == first[:n] for key in group))
        return first[: max(alike)]

    def saving(group):
        return max(0, (len(group) - 1) * len(start_of(group)) - shared_starts._COST_OF_A_START)

    groups = list(shared_starts.sharing_groups(prompts))
    keys = [key for _, group in groups for key in group]
    assert len(keys) == len(set(keys))
    for start, group in groups:
        assert start == start_of(group)
    best = max(sum(map(saving, filter(None, runs))) for runs in runs_of([*prompts]))
    assert sum(saving(group) for _, group in groups) == best
