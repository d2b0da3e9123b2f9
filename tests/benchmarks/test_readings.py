"""The benchmark behind the results page: its questions, its decoder, and the page's tables."""

from pathlib import Path

import numpy as np
import pytest

from benchmarks.readings import figures, sets, stored
from benchmarks.readings.ragged import RaggedDecoder
from benchmarks.readings.runs import Run
from tests.support import oracle, tiny
from ulens_fast.core.scorer import Keywords
from ulens_fast.engines.hf.model import TracedModel
from ulens_fast.evaluation.usual_answers import EVERYDAY


def test_the_groups_are_minimal_and_the_test_part_is_apart():
    dev, test = (sets.passage_questions(part) for part in ("dev", "test"))
    assert len({*dev.values(), *test.values()}) == len(dev) + len(test) >= 400
    seen = {question.text for question in dev} | {*EVERYDAY.read_text().splitlines()}
    assert seen.isdisjoint(question.text for question in test)
    for question, text in (dev | test).items():
        if not question.id.endswith("incompleteness"):
            assert question.answer.lower() in text.lower(), question.id


def test_the_ragged_decoder_reads_as_a_teacher_forced_pass_does():
    prompts = {text: tiny.ids(f"Tell me: {text}") for text in ("a", "why not?", "how so", "b c")}
    traced = TracedModel(tiny.model(), tiny.tokenizer(), Keywords(space=tiny.space()))
    answers = list(RaggedDecoder(traced, [0, tiny.BLOCK], 9).answer([prompts], at_once=3))
    assert {name for name, *_ in answers} == {*prompts}
    for name, trace, states in answers:
        want = oracle.steps(tiny.model(), tiny.space(), prompts[name], trace.token_ids.tolist())
        # Its keys and values are rounded to bfloat16.
        np.testing.assert_allclose(trace.entropy, want["entropy"][: len(trace)], atol=0.05)
        alignment = states[:, 1] @ tiny.space().basis / states[:, 1].norm(dim=1, keepdim=True)
        np.testing.assert_allclose(alignment, want["alignment"][: len(states)], atol=0.02)


def test_the_stored_answers_are_small():
    assert sum(path.stat().st_size for path in stored.RESULTS.iterdir()) < 15e6


@pytest.fixture(scope="module")
def runs():
    return list(map(Run.named, figures.NAMES))


@pytest.mark.parametrize("name", ["runs", "flaws", "kinds", "tried"])
def test_the_results_page_has_the_tables_that_the_stored_answers_give(runs, name):
    file = "benchmarks/readings/tried.md" if name == "tried" else "docs/results.md"
    page = (Path(__file__).parents[2] / file).read_text("utf-8")
    assert "\n".join(figures.table(name, runs)) in page
