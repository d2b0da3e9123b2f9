"""The benchmarks on spans and voting: their labels, their replays, and the results' tables."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.spans import figures as span_figures
from benchmarks.voting import figures, stopping
from benchmarks.voting.collect import vote_of
from benchmarks.voting.samples import Samples
from benchmarks.voting.votes import ORDERS, Poll, auroc_within
from tests.support import tiny
from ulens_fast import StopWhenUncertain


def test_votes():
    texts = (r"2 and \boxed{\$1,200.50} in 3", "5 - 2 is 3.", r"so -4 \boxed{}", "none")
    assert [vote_of(text, "math") for text in texts] == ["1200.5", "3", "-4", ""]


def test_a_replayed_poll_is_that_of_drawing_one_sample_at_a_time():
    random = np.random.default_rng(0)
    drawn = random.integers(4, size=(6, 17))
    votes = np.where(drawn == 3, -1, (drawn[:, :, None] == drawn[:, None]).argmax(2))
    lengths, weights = random.integers(1, 9, drawn.shape), random.integers(1, 3, drawn.shape)
    samples = Samples(votes, {"right": drawn == 0, "length": lengths})
    got = Poll.of(samples, weights).until_lead(4)
    for question, answers in enumerate(drawn):
        right = tokens = 0
        for order in ORDERS:
            tally = Counter()
            for sample in order:
                tokens += lengths[question, sample]
                if answers[sample] != 3:
                    tally[answers[sample]] += weights[question, sample]
                first, second, *_ = [*sorted(tally.values(), reverse=True), 0, 0]
                if first - second >= 4:
                    break
            right += tally.most_common(1)[0][0] == 0
        want = right / len(ORDERS), tokens / len(ORDERS)
        assert (got.right[question], got.tokens[question]) == pytest.approx(want)
    assert set(auroc_within(samples, drawn)) == {1}


def test_a_replayed_stop_is_where_the_criterion_stops(model, lens):
    options = {"input_ids": torch.tensor([tiny.ids(t) for t in "abcdef"]), "max_new_tokens": 60}
    model.generate(**options)
    whole, questions = lens.last, np.arange(6)
    peaks = [stopping.windows(t.cone * t.entropy).max(initial=0) for t in whole]
    allowed = stopping.stops(whole, questions)["stop_usual"]
    assert allowed.sum() < sum(map(len, whole))
    for half in (0, 1):
        stop = StopWhenUncertain(lens, float(np.quantile(peaks[1 - half :: 2], 0.8)))
        model.generate(**options, stopping_criteria=[stop])
        assert list(map(len, lens.last[half::2])) == list(allowed[half::2])


@pytest.mark.large
def test_the_results_page_has_the_tables_that_the_stored_results_give():
    files = ("docs/results.md", "benchmarks/voting/tried.md")
    page = "".join((Path(__file__).parents[2] / file).read_text("utf-8") for file in files)
    tested = [Samples.load(name, "test") for name in figures.TITLES]
    voting = figures.weights_table(tested), figures.recipes_table(tested)
    for table in (span_figures.table(), *voting, stopping.stopping_table()):
        assert "\n".join(table) in page
