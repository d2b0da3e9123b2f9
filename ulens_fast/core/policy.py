"""`Policy`: accept an answer or defer it, with a bound on the errors that get through."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from ..extras import require_extra
from ..files.formats import Fields, Format
from .calibration import certify, checked_labels, error_curve
from .flags import FLAGS
from .sketch import Sketch
from .space import Space
from .trace import READOUT_RULES, Trace

# A service that forces this share of its answers does so by design, with a grammar or a budget.
_FORCED_BY_DESIGN = 0.1


def _from_version_1(saved: Fields) -> Fields:
    """It named its space without carrying it, and knew of no forced answers."""
    return {**saved, "allows_forced": False, "space": None, "space_sketch": None}


FORMAT = Format("policy", 2, {1: _from_version_1})


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What a policy looks at in an answer. A `Trace` has the same attributes."""

    score: float
    has_nan: bool
    finish_reason: str = "stop"
    flags: tuple[str, ...] = ()
    readout_at: str | None = None
    space_id: str | None = None
    space_sketch: Sketch | None = None
    space: Space | None = None


class Decision(NamedTuple):
    """What a policy makes of one answer. It is true if the answer is accepted.

    Attributes:
        accept: Whether to use the answer.
        reason: Why not: a flag, "unfinished", "no score", "other rule" or "above threshold".
            It is None for an accepted answer.
        error_probability: The estimated chance that it is wrong, or None if its score did not
            decide.
    """

    accept: bool
    reason: str | None
    error_probability: float | None

    def __bool__(self) -> bool:
        return self.accept


@dataclass(frozen=True)
class Policy:
    """A threshold on the score, with a guarantee. Make one with `fit` or `load`.

    With probability `confidence` over the answers that it was fitted on, at most `max_error` of
    the like answers that it accepts are wrong.

    Attributes:
        threshold: Accept at or below it. It is -inf when nothing could be certified.
        max_error: The share of accepted answers that may be wrong.
        confidence: The chance that the bound holds.
        space_id: The space that the answers were read through, or None for plain scores.
        readout_at: Their readout rule, or None for plain scores.
        calibration: Counts from the fit.
        curve: The "score" and "probability" of each knot of `probability`.
        allows_forced: Whether it was fitted on forced answers too, and judges them by their score.
        space_sketch: What it knows a refit of its space by.
        space: That space itself, for `attach(model, space=policy.space)`. It is None if the
            answers did not carry it.

    Example:
        policy = Policy.fit(traces, wrong, max_error=0.1)
        decision = policy.decide(lens.last[0])
        print("accept" if decision.accept else f"defer: {decision.reason}")
    """

    threshold: float
    max_error: float
    confidence: float
    space_id: str | None
    readout_at: str | None
    calibration: dict[str, Any] = field(repr=False)
    curve: dict[str, list[float]] = field(repr=False)
    allows_forced: bool = False
    space_sketch: Sketch | None = field(default=None, repr=False)
    space: Space | None = field(default=None, repr=False, compare=False)

    @classmethod
    def fit(
        cls,
        answers: Iterable[Trace | Summary | float],
        wrong: ArrayLike,
        *,
        max_error: float,
        confidence: float = 0.9,
    ) -> Policy:
        """Finds the highest threshold that can be certified. It needs the `eval` extra.

        Answers that no threshold would accept, such as flagged ones, are left out. If a tenth or
        more were forced, those stay in, and `allows_forced` says so.

        Args:
            answers: Traces or plain scores, one for each question, drawn as they will be in use.
            wrong: For each, True if it is wrong.
            max_error: The share of accepted answers that may be wrong, such as 0.1.
            confidence: The chance that this bound holds.
        """
        require_extra("eval", "scipy")
        _require_fraction("max_error", max_error)
        _require_fraction("confidence", confidence)
        given = [_as_summary(answer) for answer in answers]
        labels = checked_labels(wrong, len(given))
        forced = sum("forced" in answer.flags for answer in given)
        allows_forced = forced > 0 and forced / len(given) >= _FORCED_BY_DESIGN
        reasons = [why_never_accepted(answer, allows_forced) for answer in given]
        left_out = dict(sorted(Counter(filter(None, reasons)).items()))
        kept = [place for place, reason in enumerate(reasons) if reason is None]
        if not kept:
            raise ValueError(
                f"None of the {len(given)} answers could ever be accepted: {left_out}."
            )
        usable, labels = [given[place] for place in kept], labels[kept]
        first = next((answer for answer in usable if answer.space is not None), usable[0])
        _require_one("space_id", [a for a in usable if not _is_refit(a, first)] + [first])
        _require_one("readout_at", usable)
        scores = np.array([answer.score for answer in usable])
        threshold, lowest = certify(scores, labels, max_error, confidence)
        knots, probabilities = error_curve(scores, labels)
        return cls(
            threshold=threshold,
            max_error=float(max_error),
            confidence=float(confidence),
            space_id=first.space_id,
            readout_at=first.readout_at,
            calibration={
                "answers": len(given),
                "forced": forced,
                "left_out": left_out,
                "usable": len(usable),
                "usable_wrong": int(labels.sum()),
                "accepted": int((scores <= threshold).sum()),
                "accepted_wrong": int(labels[scores <= threshold].sum()),
                "lowest_max_error": lowest,
            },
            curve={"score": knots.tolist(), "probability": probabilities.tolist()},
            allows_forced=allows_forced,
            space_sketch=first.space_sketch,
            space=first.space,
        )

    def decide(self, trace: Trace | Summary | float) -> Decision:
        """Accepts or defers one answer, and says why.

        An answer that is flagged, unfinished, has a NaN, or was read by the other rule is deferred
        whatever its score.

        Args:
            trace: The answer. A policy that was fitted on plain scores takes one of those too.

        Raises:
            ValueError: If the answer was read through another space.
        """
        if self.space_id is not None and not isinstance(trace, (Trace, Summary)):
            raise TypeError(
                f"This policy takes a Trace, not {type(trace).__name__}: a score alone does not "
                "show its space, or whether the answer was cut off."
            )
        answer = _as_summary(trace)
        if not self.serves(answer):
            raise self._mismatch("space_id", answer)
        if reason := why_never_accepted(answer, self.allows_forced):
            return Decision(False, reason, None)
        if self.readout_at not in (None, answer.readout_at):
            return Decision(False, "other rule", None)
        accept = bool(answer.score <= self.threshold)
        reason = None if accept else "above threshold"
        return Decision(accept, reason, self.probability(answer.score))

    def accepts(self, trace: Trace | Summary | float) -> bool:
        """`decide(trace).accept`, except that the other readout rule raises ValueError too."""
        if (decision := self.decide(trace)).reason == "other rule":
            raise self._mismatch("readout_at", trace)
        return decision.accept

    def serves(self, read: Space | Trace | Summary) -> bool:
        """Whether this space, or the one that this answer was read through, is the policy's."""
        if isinstance(read, Space):
            read = Summary(score=0, has_nan=False, space_id=read.id, space_sketch=read.sketch)
        return self.space_id in (None, read.space_id) or _is_refit(read, self)

    def probability(self, score: ArrayLike) -> Any:
        """The estimated chance that a finished, unflagged answer is wrong. It has no guarantee.

        Args:
            score: One score or an array of them. NaN gives NaN.
        """
        scores = np.asarray(score, dtype=np.float64)
        chances = np.interp(scores, self.curve["score"], self.curve["probability"])
        chances = np.where(np.isnan(scores), np.nan, chances)  # a single knot would hide it
        return chances if chances.ndim else float(chances)

    def to_dict(self) -> Fields:
        """Plain JSON values. The threshold is None if nothing was certified."""
        return vars(self) | {
            "threshold": self.threshold if self.threshold > -math.inf else None,
            "space_sketch": self.space_sketch and dataclasses.asdict(self.space_sketch),
            "space": self.space and self.space.to_dict(),
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one JSON file that holds the space too, whole or not at all."""
        FORMAT.write(Path(path), self.to_dict())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Policy:
        """Opens what `save` wrote, in any release. Raises ValueError for a damaged file."""
        saved = FORMAT.read(Path(path))
        try:
            given = {entry.name: saved[entry.name] for entry in dataclasses.fields(cls)}
            if given["threshold"] is None:
                given["threshold"] = -math.inf
            for name, kind in (("space", Space), ("space_sketch", Sketch)):
                given[name] = None if given[name] is None else kind.from_dict(given[name])
            return cls(**given)
        except KeyError as error:
            raise ValueError(f"{path} is damaged: it has no {error}.") from None
        except (TypeError, ValueError, ArithmeticError) as error:
            raise ValueError(f"{path} does not hold a valid policy: {error}") from None

    def __post_init__(self) -> None:
        _require_fraction("max_error", self.max_error)
        _require_fraction("confidence", self.confidence)
        threshold = self.threshold
        if type(threshold) not in (int, float) or not (
            threshold == -math.inf or abs(threshold) <= sys.float_info.max
        ):
            raise ValueError(f"threshold must be a number, not {threshold!r:.60}.")
        if self.readout_at not in (None, *READOUT_RULES):
            raise ValueError(f"readout_at must be one of {READOUT_RULES}.")
        if type(self.allows_forced) is not bool:
            raise ValueError(
                f"allows_forced must be true or false, not {self.allows_forced!r:.60}."
            )
        knots, chances = np.array([self.curve["score"], self.curve["probability"]], dtype=float)
        if not (len(knots) and (np.diff(knots) > 0).all() and (abs(chances - 0.5) <= 0.5).all()):
            raise ValueError("curve must pair rising scores with probabilities.")
        if self.space is not None and self.space.id != self.space_id:
            raise ValueError(f"its space is {self.space.id}, and not {self.space_id!r:.60}.")

    def _mismatch(self, name: str, answer: object) -> ValueError:
        carried = name == "space_id" and self.space is not None
        return ValueError(
            f"This policy is for answers with {name} {getattr(self, name)!r}, and this one has "
            f"{getattr(answer, name)!r}. Their scores are on different scales; fit a policy on "
            f"answers like this one{', or attach with space=policy.space' * carried}."
        )


def why_never_accepted(answer: Trace | Summary, allows_forced: bool) -> str | None:
    """The reason to defer an answer whatever its score, or None."""
    flags = [flag for flag in answer.flags if not (flag == "forced" and allows_forced)]
    if flags:
        return next((flag for flag in FLAGS if flag in flags), flags[0])
    if answer.finish_reason != "stop":
        return "unfinished"
    return "no score" if answer.has_nan else None


def _as_summary(given: Any) -> Trace | Summary:
    if isinstance(given, (Trace, Summary)):
        return given
    score = given.item() if getattr(given, "ndim", None) == 0 else given
    if not isinstance(score, numbers.Real):
        raise TypeError(f"An answer must be a Trace or a score, not {given!r:.60}.")
    return Summary(score=float(score), has_nan=not math.isfinite(score))


def _is_refit(answer: Trace | Summary, other: Trace | Summary | Policy) -> bool:
    if answer.space_id == other.space_id:
        return False
    ours, theirs = answer.space_sketch, other.space_sketch
    return ours is not None and theirs is not None and ours.matches(theirs)


def _require_one(name: str, answers: list[Trace | Summary]) -> None:
    if len(values := {getattr(answer, name) for answer in answers}) > 1:
        raise ValueError(
            f"A policy serves one {name}, and these answers have {sorted(map(str, values))!r:.200}."
            " Fit one for each."
        )


def _require_fraction(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Real) or not 0 < cast(float, value) < 1:
        raise ValueError(f"{name} must lie between 0 and 1, such as 0.1, not {value!r:.60}.")
