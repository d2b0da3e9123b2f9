"""`Policy`: accept an answer or defer it, with a bound on the errors that get through."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..evaluation.labelled import Scored
from ..evaluation.ranking import checked_labels
from ..files.text import read_document, write_document
from .calibration import certify, error_curve
from .trace import READOUT_RULES, Trace

FORMAT_VERSION = 1
Answer = Trace | Scored | float


@dataclass(frozen=True)
class Policy:
    """With probability `confidence` over the answers that it was fitted on, at most `max_error`
    of the like answers that it accepts are wrong. Make one with `fit` or `load`.
    """

    threshold: float  # accept at or below it; -inf when nothing could be certified
    max_error: float
    confidence: float
    space_id: str | None  # None for a policy fitted on plain scores
    readout_at: str | None
    calibration: dict[str, Any] = field(repr=False)  # counts from the fit
    curve: dict[str, list[float]] = field(repr=False)  # "score" and "probability" of each knot

    @classmethod
    def fit(
        cls,
        answers: Iterable[Answer],
        wrong: ArrayLike,
        *,
        max_error: float,
        confidence: float = 0.9,
    ) -> Policy:
        """`answers` are traces or plain scores, one for each question, drawn as in use."""
        _require_fraction("max_error", max_error)
        _require_fraction("confidence", confidence)
        given = [_as_answer(answer) for answer in answers]
        labels = checked_labels(wrong, len(given))
        kept = [place for place, answer in enumerate(given) if why_never_accepted(answer) is None]
        if not kept:
            reasons = dict(Counter(map(why_never_accepted, given)))
            raise ValueError(f"None of the {len(given)} answers could ever be accepted: {reasons}.")
        usable, labels = [given[place] for place in kept], labels[kept]
        scores = np.array([answer.score for answer in usable])
        threshold, lowest = certify(scores, labels, max_error, confidence)
        knots, probabilities = error_curve(scores, labels)
        return cls(
            threshold=threshold,
            max_error=float(max_error),
            confidence=float(confidence),
            space_id=_the_one("space_id", usable),
            readout_at=_the_one("readout_at", usable),
            calibration={
                "answers": len(given),
                "usable": len(usable),
                "usable_wrong": int(labels.sum()),
                "accepted": int((scores <= threshold).sum()),
                "accepted_wrong": int(labels[scores <= threshold].sum()),
                "lowest_max_error": lowest,
            },
            curve={"score": knots.tolist(), "probability": probabilities.tolist()},
        )

    def accepts(self, trace: Answer) -> bool:
        """False for an answer that was cut off, loops or has a NaN score, whatever the threshold.

        Raises ValueError for one that was read through another space or by the other rule.
        """
        if self.space_id is not None and not isinstance(trace, (Trace, Scored)):
            raise TypeError(
                f"This policy takes a Trace, not {type(trace).__name__}: a score alone does not "
                "show its space, or whether the answer was cut off."
            )
        answer = _as_answer(trace)
        self._require_same("space_id", answer)
        if why_never_accepted(answer) is not None:
            return False
        self._require_same("readout_at", answer)
        return bool(answer.score <= self.threshold)

    def probability(self, score: ArrayLike) -> Any:
        """The estimated chance that a finished answer with this score is wrong. NaN gives NaN."""
        scores = np.asarray(score, dtype=np.float64)
        chances = np.interp(scores, self.curve["score"], self.curve["probability"])
        chances = np.where(np.isnan(scores), np.nan, chances)  # a single knot would hide it
        return chances if chances.ndim else float(chances)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_document(Path(path), "policy", FORMAT_VERSION, self._plain())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Policy:
        names = [entry.name for entry in dataclasses.fields(cls)]
        saved = read_document(Path(path), "policy", FORMAT_VERSION, names)
        if saved["threshold"] is None:
            saved["threshold"] = -math.inf
        try:
            return cls(**{name: saved[name] for name in names})
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} does not hold a valid policy: {error}") from None

    def __post_init__(self) -> None:
        _require_fraction("max_error", self.max_error)
        _require_fraction("confidence", self.confidence)
        if type(self.threshold) not in (int, float) or not self.threshold < math.inf:
            raise ValueError(f"threshold must be a number, not {self.threshold!r:.60}.")
        if self.readout_at not in (None, *READOUT_RULES):
            raise ValueError(f"readout_at must be one of {READOUT_RULES}.")
        knots, chances = np.array([self.curve["score"], self.curve["probability"]], dtype=float)
        if not (len(knots) and (np.diff(knots) > 0).all() and (abs(chances - 0.5) <= 0.5).all()):
            raise ValueError("curve must pair rising scores with probabilities.")

    def _plain(self) -> dict[str, Any]:
        certified = self.threshold > -math.inf
        return dataclasses.asdict(self) | {"threshold": self.threshold if certified else None}

    def _require_same(self, name: str, answer: Trace | Scored) -> None:
        if getattr(self, name) not in (None, getattr(answer, name)):
            raise ValueError(
                f"This policy is for answers with {name} {getattr(self, name)!r}, and this one has "
                f"{getattr(answer, name)!r}. Their scores are on different scales; fit a policy on "
                "answers like this one."
            )


def why_never_accepted(answer: Trace | Scored) -> str | None:
    if answer.finish_reason != "stop":
        return "unfinished"
    if not math.isfinite(answer.score):
        return "no score"
    return "looping" if answer.looping else None


def _as_answer(given: Any) -> Trace | Scored:
    if isinstance(given, (Trace, Scored)):
        return given
    score = given.item() if getattr(given, "ndim", None) == 0 else given
    if not isinstance(score, numbers.Real):
        raise TypeError(f"An answer must be a Trace or a score, not {given!r:.60}.")
    return Scored(id="", seed=0, wrong=None, score=float(score), rivals={})


def _the_one(name: str, answers: list[Trace | Scored]) -> Any:
    counts = Counter(getattr(answer, name) for answer in answers)
    if len(counts) > 1:
        raise ValueError(
            f"A policy serves one {name}, and these answers have {dict(counts)!r:.200}. "
            "Fit one for each."
        )
    return next(iter(counts))


def _require_fraction(name: str, value: float) -> None:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise ValueError(f"{name} must lie between 0 and 1, such as 0.1, not {value!r:.60}.")
