"""`Lens.stream`, callers' own streamers, and `StopWhenUncertain`."""

import threading
import time

import numpy as np
import pytest
import torch
import transformers as tf

from tests.support import oracle, tiny
from tests.support.decoding import INPUTS, ONE, PROMPTS
from ulens_fast import StopWhenUncertain, attach


def test_a_stream_gives_live_readings_and_ends_with_the_trace(model, lens):
    passes, tokens = [], []
    script = tiny.forced("é</think>ok<eos>", prompt_length=13)
    with model.lm_head.register_forward_hook(lambda *_: passes.append(1)):
        for token in lens.stream(**ONE, **script, max_new_tokens=20):
            tokens.append(token)
            assert len(passes) == len(tokens)
    trace = tokens[-1].trace
    assert [token.trace for token in tokens] == [None] * 5 + lens.last
    oracle.assert_teacher_forced(trace, model, lens.space, oracle.unpadded(ONE)[0], 2)
    assert trace.tokens == ["", "é", "</think>", "o", "k", "<eos>"]
    assert [t.text for t in tokens] == ["", "é", "</think>", "o", "k", ""]
    assert [t.token_id for t in tokens] == trace.token_ids.tolist()
    assert [t.entropy for t in tokens] == trace.entropy.tolist()
    np.testing.assert_allclose([list(t.shares.values()) for t in tokens], trace.shares, atol=1e-6)


def test_a_sampled_stream_gives_the_tokens_of_generate(model, lens):
    torch.manual_seed(0)
    plain = model.generate(**ONE, do_sample=True, max_new_tokens=6)[0, 13:].tolist()
    torch.manual_seed(0)
    assert [t.token_id for t in lens.stream(**ONE, do_sample=True, max_new_tokens=6)] == plain


def test_leaving_the_loop_stops_generation(lens):
    threads = threading.active_count()
    for count, _ in enumerate(lens.stream(**ONE, max_new_tokens=500), 1):
        if count == 3:
            break
    assert (len(lens.last[0]), lens.last[0].finish_reason) == (3, "aborted")
    assert threading.active_count() == threads


def test_the_callers_autocast_applies_to_the_stream(model, lens):
    with torch.autocast("cpu"):
        model.generate(**ONE, max_new_tokens=2)
        want = lens.last[0].entropy.tolist()
        assert [token.entropy for token in lens.stream(**ONE, max_new_tokens=2)] == want


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (INPUTS, "one sequence, not 2"),
        ({**ONE, "num_beams": 2}, "Lens.stream"),
        ({"typo": 1}, "typo"),
    ],
)
def test_an_error_reaches_the_loop(model, lens, arguments, message):
    model.generate(**ONE, max_new_tokens=1)
    with pytest.raises((ValueError, NotImplementedError), match=message):
        list(lens.stream(**arguments, max_new_tokens=2))
    with pytest.raises(RuntimeError, match="failed"):
        _ = lens.last


def test_a_callers_streamer_on_a_thread(model):
    def slowly(trace):
        time.sleep(0.2)
        seen.append(trace)

    seen, streamer = [], tf.TextIteratorStreamer(tiny.tokenizer(), skip_prompt=True, timeout=60)
    arguments = {**ONE, **tiny.forced("one two", prompt_length=13), "max_new_tokens": 7}
    with attach(model, tiny.tokenizer(), space=tiny.space(), on_trace=slowly) as lens:
        worker = threading.Thread(target=model.generate, kwargs={**arguments, "streamer": streamer})
        worker.start()
        assert "".join(streamer) == "one two"
        assert len(seen) == 1  # the stream ends only once the trace is there
        worker.join()
        streamer = tf.TextIteratorStreamer(tiny.tokenizer(), skip_prompt=True, timeout=60)
        assert len(list(lens.stream(**arguments, streamer=streamer))) == 7
        assert "".join(streamer) == "one two"
    assert len(seen) == 2


def test_a_row_stops_once_its_window_passes_the_limit(model, lens):
    answers = model.generate(**INPUTS, max_new_tokens=12)[:, 9:].tolist()
    windows = []
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        want = oracle.steps(model, lens.space, prompt, answer)
        windows.append(np.convolve((want["cone"] * want["entropy"])[:12], [1 / 3] * 3, "valid"))
    limit = np.mean([window.max() for window in windows])  # so that just one row passes it
    row = int(windows[1].max() > limit)

    stop = StopWhenUncertain(lens, limit, window=3)
    model.generate(**INPUTS, max_new_tokens=12, stopping_criteria=[stop])
    stopped, other = lens.last[row], lens.last[1 - row]
    assert (len(stopped), stopped.finish_reason) == ((windows[row] > limit).argmax() + 3, "aborted")
    assert (other.token_ids.tolist(), other.finish_reason) == (answers[1 - row], "length")
    oracle.assert_teacher_forced(stopped, model, lens.space, PROMPTS[row])


@pytest.mark.parametrize("window", [5, 130])
def test_a_window_deep_into_a_long_answer(model, lens, window):
    stop, verdicts = StopWhenUncertain(lens, 0, window), []
    settings = {**ONE, "max_new_tokens": 270, "suppress_tokens": [tiny.EOS]}
    model.generate(**settings)
    windows = np.convolve(lens.last[0].cone * lens.last[0].entropy, [1 / window] * window, "valid")
    stop.limit = np.sort(windows)[len(windows) // 2 :][:2].mean()
    model.generate(**settings, stopping_criteria=[lambda *a: verdicts.append(stop(*a)) or False])
    assert torch.cat(verdicts).tolist() == [False] * (window - 1) + (windows > stop.limit).tolist()


def test_the_criterion_refuses_what_it_cannot_see(model, lens):
    criteria = {"stopping_criteria": [StopWhenUncertain(lens, 1.0)], "max_new_tokens": 2}
    with pytest.raises(NotImplementedError, match="StopWhenUncertain"):
        model.generate(**ONE, **criteria, num_beams=2)
    with pytest.raises(RuntimeError, match="its lens reads"):
        tiny.model().generate(**ONE, **criteria)
    with pytest.raises(ValueError, match="window"):
        StopWhenUncertain(lens, 1.0, window=0)
