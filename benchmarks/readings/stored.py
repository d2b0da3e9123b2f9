"""A subject's answers as the repository keeps them, in results/SUBJECT.npz.

Each step's readings are kept in float16. Two states of the scored block are kept for each answer,
as unit vectors rounded to a sixth of their spread: the one that the score reads, and the mean over
the steps of its mean entropy. Any other basis's readout and mean, though not its peaks, can be read
from those.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ulens_fast import Trace
from ulens_fast.core.reading import Reading

RESULTS = Path(__file__).parent / "results"
RANDOM = [f"random-{seed}" for seed in range(20)]  # bases, as `records.random_basis` draws them
_SERIES = ("entropy", "logprob", "self_certainty", "top_logprob")
_OF_A_TRACE = ("names", "thinking_steps", "finish_reason", "space_id", "flags")
_LEVELS = 6  # to a standard deviation


@dataclass(frozen=True)
class Stored:
    """One answer. Its id is like "everyday-3", "dev-7-clear", "test-…" or "triviaqa-…"."""

    id: str
    trace: Trace
    response: str
    wrong: bool | None
    states: np.ndarray  # [2, D]: at the readout, and the mean
    others: dict[str, list[float]]  # the peak alignments in `other_spaces.OTHERS` and RANDOM

    @property
    def part(self) -> str:
        return self.id.partition("-")[0]

    @property
    def group(self) -> str:
        """What is resampled as one: a question of TriviaQA, or a group of four."""
        return "-".join(self.id.split("-")[:2])

    @property
    def variant(self) -> str:
        return self.id.rpartition("-")[2]


def save(name: str, answers: Sequence[Stored]) -> None:
    rows = [
        {key: getattr(answer, key) for key in ("id", "response", "wrong", "others")}
        | {key: getattr(answer.trace, key) for key in (*_OF_A_TRACE, "readout_cone")}
        | {"readout_alignment": answer.trace.readout_alignment.tolist(), "steps": len(answer.trace)}
        for answer in answers
    ]
    steps = np.concatenate(
        [
            np.c_[np.array([getattr(a.trace, n) for n in _SERIES]).T, a.trace.alignment]
            for a in answers
        ]
    )
    states = np.array([answer.states for answer in answers])
    centre, level = states.mean(0), states.std(0) / _LEVELS
    RESULTS.mkdir(exist_ok=True)
    np.savez_compressed(
        RESULTS / f"{name}.npz",
        rows=np.frombuffer(json.dumps(rows).encode(), np.uint8),
        # Low bytes apart from high ones, which compress well.
        steps=steps.astype("<f2").view(np.uint8).T.copy(),
        states=((states - centre) / level).round().clip(-127, 127).astype(np.int8),
        centre=centre,
        level=level,
    )


def load(name: str) -> list[Stored]:
    with np.load(RESULTS / f"{name}.npz") as file:
        rows: list[dict[str, Any]] = json.loads(file["rows"].tobytes())
        steps = file["steps"].T.copy().view("<f2").astype(np.float32)
        states = file["centre"] + file["level"] * file["states"]
    answers, edges = [], np.cumsum([row["steps"] for row in rows])[:-1]
    for row, series, pair in zip(rows, np.split(steps, edges), states, strict=True):
        alignment = series[:, len(_SERIES) :]
        trace = Trace(
            **dict(zip(_SERIES, series.T, strict=False)),
            **{key: row[key] for key in (*_OF_A_TRACE, "readout_cone")},
            token_ids=np.arange(row["steps"]),
            cone=Reading(row["names"], row["space_id"], alignment).cone,
            alignment=alignment,
            readout_alignment=np.array(row["readout_alignment"], np.float32),
        )
        answers.append(Stored(row["id"], trace, row["response"], row["wrong"], pair, row["others"]))
    return answers
