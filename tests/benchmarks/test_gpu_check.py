"""The GPU check keeps what it has when a stage goes wrong, and calls nothing met that was not."""

import json
import math
import os
import sys
import sysconfig
import threading
import time
from pathlib import Path

import pytest
import torch

from benchmarks import models
from benchmarks.gpu_check import __main__ as check
from benchmarks.gpu_check import building, generating, subjects, suites, vllm_answers
from benchmarks.gpu_check.claims import ESSENTIAL, STAGES, Claim, Stage
from benchmarks.gpu_check.running import Run
from tests.support import oracle, tiny
from ulens_fast import attach

IMPORTS = "from benchmarks.gpu_check.stage import *; import time; "
HANGS = "report('first', 1, '1 µs'); time.sleep(600)"


def stage(name, script, *claims, seconds=60):
    claims = claims or [Claim(name, name, most=5)]
    return Stage(name, script, seconds, list(claims))


@pytest.fixture
def run_of(tmp_path, monkeypatch):
    """Each stage's `call` is a script."""

    def make(*stages, rehearse=False, environment="pass"):
        scripts = {"environment": environment, "build": "report('build', 0, 'none')"}
        run = Run([*ESSENTIAL, *stages], tmp_path / "results.json", tmp_path, rehearse)
        monkeypatch.setattr(
            run, "_command", lambda s: [sys.executable, "-c", IMPORTS + scripts.get(s.name, s.call)]
        )
        return run

    return make


def carry_out(run, *left_out):
    return check.carry_out(run, {s.name for s in run.stages} - set(left_out))


def verdicts(run):
    lines = run.output.with_suffix(".md").read_text("utf-8").splitlines()
    rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("|")]
    return {row[0]: row[-1] for row in rows}


@pytest.mark.launches
def test_stages_are_independent_and_each_claim_says_what_became_of_it(run_of):
    two = [Claim(key, key, most=5) for key in ("first", "second")]
    run = run_of(
        stage("crashes", f"raise SystemExit('no {Path.home()}/a, nor /home/ada/b.py')"),
        stage("hangs", HANGS, *two, seconds=3),
        stage("forgets", "pass"),
        stage("cannot", "give_up('it needs vLLM')"),
        stage("skips", "skip('skips', 'no nvcc')"),
        stage("slow", "report('slow', 6, '6 µs')"),
        stage("null", "report('null', float('nan'), 'nan')", Claim("null", "null")),
        stage("unasked", "report('unasked', 1, '1 µs')"),
        stage("looks", "report('looks', 9 - 8 * ('1 µs' in open('results.md').read()), '')"),
    )
    assert not carry_out(run, "unasked")
    assert verdicts(run).items() >= {
        ("crashes", "**failed**"),
        ("first", "met"),
        ("second", "**timed out**"),
        ("forgets", "**failed**"),
        ("cannot", "not run: it needs vLLM"),
        ("skips", "not run: no nvcc"),
        ("slow", "**missed**"),
        ("null", "**missed**"),
        ("unasked", "not run: it was not asked for"),
        ("looks", "met"),
        ("SGLang", "not covered"),
    }
    assert json.loads(run.output.read_text())["stages"]["crashes"]["log"] == ["no ~/a, nor b.py"]


@pytest.mark.parametrize(
    ("script", "required", "rehearse", "sound", "verdict"),
    [
        ("report('x', 6, '')", False, False, True, "**missed**"),
        ("report('x', 6, '')", True, False, False, "**missed**"),
        ("report('x', 6, '')", True, True, False, "**missed**"),
        ("report('x', 1, '')", True, True, True, "rehearsed"),
        ("give_up('why')", True, False, True, "not run: why"),
        ("give_up('why')", True, True, False, "not run: why"),
    ],
)
@pytest.mark.launches
def test_what_fails_a_run(run_of, script, required, rehearse, sound, verdict):
    claim = Claim("x", "x", most=5, required=required)
    run = run_of(stage("x", script, claim), rehearse=rehearse)
    assert (carry_out(run), verdicts(run)["x"]) == (sound, verdict)


@pytest.mark.launches
def test_without_a_gpu_nothing_is_run_and_the_run_fails(run_of):
    run = run_of(*STAGES[len(ESSENTIAL) :], environment="give_up('torch sees no GPU')")
    assert not carry_out(run)
    assert set(verdicts(run).values()) == {
        "Result",
        "---",
        "not run: torch sees no GPU",
        "not covered",
    }


@pytest.mark.launches
def test_a_stopped_run_keeps_its_figures(run_of):
    two = [Claim(key, key, most=5) for key in ("first", "second")]
    run = run_of(stage("hangs", HANGS, *two), stage("later", "report('later', 1, '')"))

    def stop_after_the_first_figure():
        deadline = time.monotonic() + 50
        while "first" not in run.results["claims"] and time.monotonic() < deadline:
            time.sleep(0.05)
        run.stop()

    threading.Thread(target=stop_after_the_first_figure).start()
    assert not carry_out(run)
    assert [verdicts(run)[key] for key in ("first", "second", "later")] == [
        "met",
        "not run: the run ended during it",
        "not run: the run ended before it",
    ]


def test_only_an_up_to_date_editable_build_is_reused(tmp_path, monkeypatch):
    module = tmp_path / "ulens_fast" / f"_native{sysconfig.get_config_var('EXT_SUFFIX')}"
    source = tmp_path / "csrc" / "cuda" / "kernel.cuh"
    origin = tmp_path / "site" / "ulens_fast-1.dist-info" / "direct_url.json"
    for path in (tmp_path / "CMakeLists.txt", source, origin, module):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert not building.is_built(tmp_path)
    origin.write_text(json.dumps({"url": tmp_path.as_uri()}))
    assert building.is_built(tmp_path)
    os.utime(source, (time.time() + 9,) * 2)
    assert not building.is_built(tmp_path)


@pytest.mark.parametrize(
    ("outcomes", "told"),
    [
        (["passed", "failed", "skipped"], {"value": 1, "figure": "1 of 2, in test_1; 1 skipped"}),
        (["skipped"] * 2, {"not_run": "all 2 tests were skipped"}),
    ],
)
def test_a_skipped_test_has_not_passed(outcomes, told, capsys):
    tally = suites.Tally()
    tally.outcomes = {f"a.py::test_{n}[cuda]": outcome for n, outcome in enumerate(outcomes)}
    tally.settle("x")
    assert json.loads(capsys.readouterr().out.partition(" ")[2]) == {"claim": "x", **told}


def test_a_served_answer_that_is_a_step_off_or_null_is_seen(model):
    prompt, tokens = tiny.ids("Who?"), tiny.ids("Nobody")
    want = oracle.steps(model, tiny.space(), prompt, tokens)
    score = want["cone"][0] * want["entropy"][:-1].mean()

    def error(steps, score):
        ulens = {"score": score, "steps": {name: values[steps] for name, values in want.items()}}
        served = vllm_answers.Served([prompt], [tokens], [ulens], 0, 0)
        return vllm_answers.largest_error(served, model, tiny.space())

    assert error(slice(-1), score) < 1e-6
    assert error(slice(1, None), score) > 0.1
    assert math.isnan(error(slice(-1), None))


def test_generate_is_not_timed_on_the_wrong_block(model):
    with attach(model, space=tiny.space(), think_end=None) as lens:
        output = models.generator(model, 1, 4, return_dict_in_generate=True, output_logits=True)()
    generating.require_right(lens.last[0], output, model, tiny.space())
    with pytest.raises(AssertionError, match="block 1"):
        generating.require_right(lens.last[0], output, model, tiny.space(block=1))


@pytest.mark.parametrize(
    ("name", "billions"), [("dense", 7.7), ("hybrid", 26.9), ("experts", 30.5), ("served", 8.2)]
)
def test_the_real_shapes_have_the_sizes_in_their_names(name, billions):
    size = subjects.model(name, "meta", torch.bfloat16).num_parameters()
    assert size / 1e9 == pytest.approx(billions, abs=0.05)
