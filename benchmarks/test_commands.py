"""How long the commands take that load no model, and what a shared start saves in scoring."""

import functools
import subprocess
import sys
from statistics import median

import numpy as np
import pytest

from tests.support import made_up
from ulens_fast import attach

from . import models


def python(*arguments):
    command = [sys.executable, *arguments]
    return functools.partial(subprocess.run, command, check=True, capture_output=True)


def scored_answer(number, random):
    steps = random.integers(5, 80)
    readings = {
        name: random.uniform(0, 3, steps).tolist() for name in ("entropy", "self_certainty")
    }
    trace = made_up.trace([f" w{n}" for n in range(steps)], readout_cone=1.5, **readings)
    labelled = {"question": f"Q{number}?", "wrong": bool(random.uniform(1.5, 3.5) < trace.score)}
    return {"response": trace.text, **labelled, **trace.summary()}


@pytest.mark.parametrize(
    ("command", "most"),
    [
        ("--help", 0.2),
        ("calibrate a.jsonl --max-error 0.3", None),
        ("eval --scored a.jsonl", None),
        ("view a.jsonl --scored", None),
    ],
)
def test_a_command_on_a_thousand_answers(race, report, command, most, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    made_up.write("a.jsonl", [scored_answer(number, random) for number in range(1000)])
    ours, importing = python("-m", "ulens_fast", *command.split()), python("-c", "import torch")
    seconds = race(ours, {"torch": importing}, rounds=5, warm=False)
    report("seconds", median(seconds["ours"]))
    report("over importing torch", median(seconds["ours"]) / median(seconds["torch"]), at_most=most)


def test_scoring_answers_that_share_a_start(race, report):
    """Twelve answers of 20 tokens, whose prompts of 420 tokens share 400 or none."""
    model, tokenizer = models.pretrained()
    ids = np.random.default_rng(0).integers(100, 40_000, (12, 440))
    apart, answers = ids[:, :420].tolist(), ids[:, 420:].tolist()
    alike = [apart[0][:400] + prompt[400:] for prompt in apart]
    with attach(model, tokenizer) as lens:
        shared, unshared = (functools.partial(lens.score, p, answers) for p in (alike, apart))
        assert shared()[0].score == pytest.approx(unshared()[0].score, rel=1e-4)
        seconds = race(shared, {"apart": unshared}, rounds=3, warm=False)
    report("times as fast", median(seconds["apart"]) / median(seconds["ours"]), at_least=5)
