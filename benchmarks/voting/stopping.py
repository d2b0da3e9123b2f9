"""What `StopWhenUncertain` would have done to answers that ran to their end."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ulens_fast import Trace

from ..readings.runs import Run
from .samples import Samples, mean
from .sets import SAMPLES

WINDOW, _QUANTILE = 32, 0.8
_THINKERS = ("SmolLM3-3B", "granite-3.3-2b")
_SETTINGS = ("stop_fixed", "stop_usual")  # at a limit of 4, and at one from the usual peaks


def windows(series: np.ndarray) -> np.ndarray:
    """The mean of each full window."""
    return np.convolve(series, np.full(WINDOW, 1 / WINDOW))[WINDOW - 1 : len(series)]


def stops(traces: Sequence[Trace], questions: np.ndarray) -> dict[str, np.ndarray]:
    """The tokens that each setting allows. A usual limit comes from the other half of questions."""
    series = [windows(trace.cone * trace.entropy) for trace in traces]
    peaks, half = np.array([means.max(initial=0) for means in series]), questions % 2
    usual = np.array([np.quantile(peaks[half != own], _QUANTILE) for own in (0, 1)])[half]
    return {
        name: np.array(
            [
                (means > limit).argmax() + WINDOW if peak > limit else len(trace)
                for trace, means, peak, limit in zip(traces, series, peaks, limits, strict=True)
            ]
        )
        for name, limits in zip(_SETTINGS, (np.full(len(traces), 4), usual), strict=True)
    }


def _thinking(name: str) -> dict[str, np.ndarray]:
    """Its answers to TriviaQA, as [questions, 1]. One with no grade counts as wrong."""
    answers = [answer for answer in Run.named(name).answers if answer.part == "triviaqa"]
    columns = stops([answer.trace for answer in answers], np.arange(len(answers)))
    columns["right"] = np.array([answer.wrong is False for answer in answers])
    columns["length"] = np.array([len(answer.trace) for answer in answers])
    return {name: column[:, None] for name, column in columns.items()}


def stopping_table() -> Iterator[str]:
    sums = {name: c[:, :SAMPLES] for name, c in Samples.load("gsm8k", "test").columns.items()}
    runs = {"GSM8K": sums} | {f"TriviaQA, {name}": _thinking(name) for name in _THINKERS}
    yield "| Answers | Stopped | Tokens saved | Wrong among the stopped | Wrong among all |"
    yield "| --- " * 5 + "|"
    for title, run in runs.items():
        stopped = run["stop_usual"] < run["length"]
        saved = 1 - run["stop_usual"].sum() / run["length"].sum()
        wrong = mean((stopped * (1 - run["right"])).sum(1), of=stopped.sum(1))
        overall = mean(1 - run["right"].mean(1))
        yield f"| {title} | {stopped.mean():.0%} | {saved:.0%} | {wrong} | {overall} |"
