"""A running call ends as it began, whatever another thread does to the model meanwhile."""

import contextlib
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import oracle, tiny
from tests.support.decoding import ONE
from ulens_fast import Space, attach, steer

PROMPT = ONE["input_ids"][0].tolist()
SPACES, ALPHAS = [tiny.space(block=block, seed=block) for block in (0, 1)], {"east": 2.0}
MODES = [{}, {"num_beams": 2}, {"use_cache": False}]


def generate(model, meanwhile=lambda: None, **settings):
    """Has another thread do `meanwhile` in the middle of the third forward pass."""
    passes = []

    def interrupt(*_):
        passes.append(1)
        if len(passes) == 3:
            with ThreadPoolExecutor(1) as other:
                other.submit(meanwhile).result(timeout=60)

    with model.model.layers[0].mlp.register_forward_hook(interrupt):
        return model.generate(**ONE, max_new_tokens=8, **settings)


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("window", [None, range(0, 50)], ids=["prompt", "window"])
@pytest.mark.parametrize("attached", [True, False])
def test_entering_steer(model, window, mode, attached):
    plain = generate(model, **mode)
    with contextlib.ExitStack() as stack:
        lens = attached and stack.enter_context(attach(model, space=tiny.space(), think_end=None))
        steering = steer(model, ALPHAS, spaces=SPACES, window=window)
        assert generate(model, lambda: stack.enter_context(steering), **mode).equal(plain)
        traces = lens.last if attached else []
        assert not generate(model, **mode).equal(plain)
    for trace in traces:
        assert trace.flags == ()
        oracle.assert_teacher_forced(trace, model, tiny.space(), PROMPT)


def test_entering_steer_before_a_final_marker_is_read(model, lens):
    script = tiny.forced("abcdefg</think>", prompt_length=len(PROMPT))
    with contextlib.ExitStack() as stack:
        generate(model, lambda: stack.enter_context(steer(model, ALPHAS, spaces=SPACES)), **script)
    oracle.assert_teacher_forced(lens.last[0], model, lens.space, PROMPT, 7)


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_leaving_steer(model, lens, mode):
    before, plain, stack = oracle.attributes(model), generate(model, **mode), contextlib.ExitStack()
    stack.enter_context(steer(model, ALPHAS, spaces=SPACES, window=range(0, 50)))
    steered, later = generate(model, **mode), []

    def leave():
        stack.close()
        later.append(model.generate(**ONE, max_new_tokens=8, **mode))

    assert generate(model, leave, **mode).equal(steered)
    assert later[0].equal(plain)
    assert oracle.attributes(model) == before
    assert "steered" in lens.last[0].flags
    reference = oracle.steered(model, SPACES, ALPHAS, range(len(PROMPT), 50))
    oracle.assert_teacher_forced(lens.last[0], reference, lens.space, PROMPT)


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_detaching_and_attaching_again(model, mode):
    before, plain, seen, second = oracle.attributes(model), generate(model, **mode), [], []
    lens = attach(model, space=tiny.space(), think_end=None, on_trace=seen.append)

    def replace_the_lens():
        lens.detach()
        with attach(model, space=tiny.space(block=1), think_end=None, on_trace=second.append):
            model.generate(torch.tensor([[1, 2]]), max_new_tokens=2)

    assert generate(model, replace_the_lens, **mode).equal(plain)
    assert oracle.attributes(model) == before
    assert seen == lens.last
    oracle.assert_teacher_forced(seen[0], model, tiny.space(), PROMPT)
    oracle.assert_teacher_forced(*second, model, tiny.space(block=1), [1, 2])


def test_entering_steer_just_as_a_call_begins(model):
    plain, prepare = generate(model), model._prepare_generation_config
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as other:

        def interrupted(*args, **kwargs):
            other.submit(stack.enter_context, steer(model, ALPHAS, spaces=SPACES)).result(60)
            return prepare(*args, **kwargs)

        model._prepare_generation_config = interrupted
        assert generate(model).equal(plain)


def test_two_first_calls_at_once_keep_each_others_bases(model, monkeypatch):
    """One call begins to copy the bases first, and finishes while the other runs."""
    basis, main = Space.basis.fget, threading.current_thread()
    copying, go_on, spoilt = threading.Event(), threading.Event(), []

    def spoil(memory):
        memory.fill(7)
        spoilt.append(memory)

    def copy(space):
        if threading.current_thread() is not main:
            copying.set()
            assert go_on.wait(60)
        memory = basis(space).numpy().copy()  # spoilt when its tensor goes, as if it were reused
        weakref.finalize(tensor := torch.from_numpy(memory), spoil, memory)
        return tensor

    lens = attach(model, space=SPACES[0], extra={"other": SPACES[1]}, think_end=None)
    with lens, ThreadPoolExecutor(1) as other, monkeypatch.context() as patch:
        patch.setattr(Space, "basis", property(copy))
        slow = other.submit(model.generate, **ONE, max_new_tokens=1)
        assert copying.wait(60)
        generate(model, lambda: (go_on.set(), slow.result(60)))
        [trace] = lens.last
    want = oracle.states(model, 1, PROMPT + trace.token_ids.tolist())[len(PROMPT) - 1 : -1]
    want = torch.nn.functional.normalize(want.float(), dim=1) @ SPACES[1].basis
    assert trace.extra["other"].alignment == pytest.approx(want.numpy(), abs=1e-4)
