"""`Policy`: accept an answer or defer it, with labels under a bound on the errors."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
import numbers
import os
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from ..files.formats import Fields, Format
from .certificate import certified_threshold, error_curve, first_answers, threshold_accepting
from .flags import FORCED, checked_causes, forces
from .grounding import Grounding
from .identity import UNQUANTIZED, Identity, why_differ
from .reading import READOUT_RULES, Decision
from .signals import (
    COMBINED,
    SIGNALS,
    Combination,
    Number,
    as_judged,
    checked_labels,
    learn_from_half,
    reads_grounding,
    signal_of,
)
from .space import Sketch, Space
from .summary import Judged, Sample, one_grounding, same_space, why_not_judged


def _from_version_1(saved: Fields) -> Fields:
    """It named its space without carrying it, and knew of no forced answers."""
    return {**saved, "allows_forced": False, "space": None, "space_sketch": None}


def _from_version_2(saved: Fields) -> Fields:
    """It always took a trace's score, and always had labels."""
    return {**saved, "signal": "score", "combination": None, "defer": None}


def _from_version_3(saved: Fields) -> Fields:
    """It did not record the model's quantization."""
    return {**saved, "quantization": None}


def _from_version_4(saved: Fields) -> Fields:
    """It did not record the model's weights, or what had forced an answer."""
    if type(saved["allows_forced"]) is not bool:
        raise TypeError("allows_forced must be true or false")
    return {**saved, "weights": None, "overrides": [FORCED] if saved["allows_forced"] else []}


_MIGRATIONS = (_from_version_1, _from_version_2, _from_version_3, _from_version_4)
FORMAT = Format("policy", 5, dict(enumerate(_MIGRATIONS, 1)), ("grounding_id", "grounding"))
_NESTED: dict[str, Callable[[Any], object]] = {
    "space": Space.from_dict,
    "space_sketch": Sketch.from_dict,
    "combination": Combination,
    "grounding": Grounding.from_dict,
}

_log = logging.getLogger("ulens_fast")


@dataclass(frozen=True)
class Policy:
    """A threshold on one signal. Make one with `fit` or `load`.

    If it was fitted with labels, then with probability `confidence` over those answers, at most
    `max_error` of the like answers that it accepts are wrong.

    Attributes:
        threshold: Accept at or below it. It is -inf when nothing could be certified.
        max_error: The share of accepted answers that may be wrong. None without labels.
        confidence: The chance that the bound holds. None without labels.
        space_id: The space that the answers were read through, or None for plain numbers.
        readout_at: Their readout rule, or None for plain numbers.
        calibration: Counts from the fit.
        curve: The "score" (a value of the signal) and "probability" of each knot of `probability`.
        overrides: The causes that it was fitted under. It defers an answer that has any other.
            "forced" stands for answers that were saved with no cause, and allows all but "ban".
        signal: What it computes from a trace. If None, it takes only plain numbers.
        defer: The share of like answers that it defers, if it was fitted without labels.
        combination: What the "combined" signal has learned.
        space_sketch: What it knows a refit of its space by.
        space: The space itself. It is None if the answers did not carry it.
        weights: Those of the model that gave the answers, or None if they did not say.
        quantization: That model's quantization, or None if they did not say.
        grounding_id: The grounding behind the answers' `ungrounded`, if its signal reads that.
        grounding: The grounding itself. It is None if the answers did not carry it.

    Example:
        policy = Policy.fit(traces, wrong, max_error=0.1, signal="max_entropy")
        policy.save("policy.json")
        lens = attach(model, policy="policy.json")  # each trace now has a decision
    """

    threshold: float
    max_error: float | None
    confidence: float | None
    space_id: str | None
    readout_at: str | None
    calibration: dict[str, Any] = field(repr=False)
    curve: dict[str, list[float]] | None = field(repr=False)
    overrides: Sequence[str] = ()
    signal: str | None = "score"
    defer: float | None = None
    combination: Combination | None = field(default=None, repr=False)
    space_sketch: Sketch | None = field(default=None, repr=False)
    space: Space | None = field(default=None, repr=False, compare=False)
    weights: str | None = None
    quantization: str | None = None
    grounding_id: str | None = None
    grounding: Grounding | None = field(default=None, repr=False, compare=False)

    @classmethod
    def fit(
        cls,
        answers: Iterable[Judged | float],
        wrong: ArrayLike | None = None,
        *,
        max_error: float | None = None,
        confidence: float = 0.9,
        signal: str | None = None,
        defer: float | None = None,
        questions: Sequence[Hashable] | None = None,
    ) -> Policy:
        """Finds the highest threshold that can be certified, or one that defers a given share.

        Answers that no threshold would accept, such as flagged ones, are left out. Those under a
        penalty stay in, as do those that another cause overrode if a tenth or more have that cause.
        If no threshold can be certified, the policy defers every answer, and a warning says so.

        Args:
            answers: Traces or plain numbers, drawn as they will be in use.
            wrong: For each, True if it is wrong. Labels need the `eval` extra.
            max_error: The share of accepted answers that may be wrong, such as 0.1.
            confidence: The chance that this bound holds.
            signal: "score", which is the default for traces; its factor "cone" or "entropy";
                "ungrounded"; a baseline's name; or "combined", which learns from a random half of
                the answers and is certified on the other half. With plain numbers, it says what
                they are.
            defer: In place of `wrong` and `max_error`: the share of like answers to defer, those
                that are always deferred included. No error rate is claimed.
            questions: For each answer, a key of its question. Give it if several answers may be
                samples for one question. The bound then holds whether a question that repeats is
                popular or was only sampled again.
        """
        policy = cls(
            **fitted_fields(answers, wrong, questions, max_error, confidence, signal, defer)
        )
        if policy.threshold == -math.inf:
            lowest = policy.calibration.get("lowest_max_error", 1)
            reach = f" These answers support a max_error of {lowest:.3g}." if lowest < 1 else ""
            _log.warning("No threshold meets the aim, so this policy defers every answer.%s", reach)
        counts = policy.calibration
        if defer is not None and counts["left_out"] and counts["accepted"] == counts["usable"]:
            _log.warning(
                "The answers that are always deferred (%s) use up defer=%g, so the signal holds "
                "back none of the others. Mend their cause, or raise defer.",
                ", ".join(f"{why} {count:,}" for why, count in counts["left_out"].items()),
                defer,
            )
        return policy

    @property
    def allows_forced(self) -> bool:
        """Whether it was fitted on forced answers too. `overrides` says on which."""
        return forces(self.overrides)

    def decide(self, trace: Judged | float) -> Decision:
        """Accepts or defers one answer, and says why.

        An answer that is flagged, unfinished, has a NaN, or was read by the other rule is deferred
        whatever its signal.

        Args:
            trace: The answer. A policy that was fitted on plain numbers takes one of those.

        Raises:
            ValueError: If the answer was read through another space or grounding, is from a model
                with other weights or another quantization, or lacks the signal.
        """
        if self.space_id is not None and not isinstance(trace, Judged):
            raise TypeError(
                f"This policy takes a Trace, not {type(trace).__name__}: a number alone does not "
                "show its space, or whether the answer was cut off."
            )
        value, reason = self._read(as_judged(trace, self.signal))
        if reason is not None:
            return Decision(False, reason, None)
        accept = bool(value <= self.threshold)
        chance = None if self.curve is None else self.probability(value)
        return Decision(accept, None if accept else "above threshold", chance)

    def accepts(self, trace: Judged | float) -> bool:
        """Whether `decide` accepts the answer."""
        return self.decide(trace).accept

    def serves(self, read: Space | Judged) -> bool:
        """Whether this space, or the one that this answer was read through, is the policy's.

        A refit is, though it has another `id`: one of the same model, words, corpus and estimator,
        on any machine and in any float dtype. A sampled fit and a full one are different spaces.
        """
        return self.space_id is None or same_space(read, self)

    def probability(self, score: Judged | ArrayLike) -> Any:
        """The estimated chance that an answer is wrong. It has no guarantee.

        Args:
            score: A trace, one value of the policy's signal, or an array of them. NaN gives NaN,
                and so does a trace that is deferred whatever its signal.

        Raises:
            ValueError: If the policy was fitted without labels.
        """
        if self.curve is None:
            raise ValueError("This policy was fitted without labels, so it knows no error rates.")
        values = np.asarray(self._read(score)[0] if isinstance(score, Judged) else score, float)
        chances = np.interp(values, self.curve["score"], self.curve["probability"])
        chances = np.where(np.isnan(values), np.nan, chances)  # a single knot would hide it
        return chances if chances.ndim else float(chances)

    def to_dict(self) -> Fields:
        """Plain JSON values. The threshold is None if nothing was certified."""
        sketch = self.space_sketch
        return vars(self) | {
            "overrides": list(self.overrides),
            "threshold": self.threshold if self.threshold > -math.inf else None,
            "combination": None if self.combination is None else self.combination.curves,
            "space_sketch": None if sketch is None else dataclasses.asdict(sketch),
            "space": None if self.space is None else self.space.to_dict(),
            "grounding": None if self.grounding is None else self.grounding.to_dict(),
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one JSON file that holds the space and any grounding too, whole or not at all."""
        FORMAT.write(Path(path), self.to_dict())

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, allow_weights: str | None = None) -> Policy:
        """Opens what `save` wrote, in any release. Raises ValueError for a damaged file.

        Args:
            path: The file.
            allow_weights: A trace's `weights`, to judge that model's answers in place of those that
                the policy was fitted on. No error rate is then guaranteed.
        """
        policy = FORMAT.load(Path(path), cls, _NESTED, threshold=-math.inf)
        if not allow_weights:
            return policy
        grounding = policy.grounding.for_weights(allow_weights) if policy.grounding else None
        return dataclasses.replace(policy, weights=allow_weights, grounding=grounding)

    def require_model(self, model: Identity) -> None:
        """Raises ValueError if it is for another model, and warns if it cannot tell."""
        _require_model(Identity.of(self), model, self.space_id is not None)

    def require_readings(self, space: Space, grounding: Grounding | None, thinks: bool) -> None:
        """Raises ValueError unless it can judge answers that are read with these."""
        if not self.serves(space):
            fault = f"was fitted through space {self.space_id}, and the space given is {space.id}"
        elif self.signal is None:
            fault = "is for unnamed numbers, which no trace gives. Calibrate with a --signal"
        elif reads_grounding(self.signal, self.combination) and grounding is None:
            fault = 'reads ungrounded; set "grounding" to true, or to its file'
        elif grounding and self.grounding_id not in (None, grounding.id):
            fault = f"was fitted with grounding {self.grounding_id}, and not {grounding.id}"
        elif self.readout_at == "think_end" and not thinks:
            fault = 'is for answers that think, and "think_end" is null'
        else:
            return
        raise ValueError(f"The policy {fault}.")

    def __post_init__(self) -> None:
        if self.defer is None:
            _require_fraction("max_error", self.max_error)
            _require_fraction("confidence", self.confidence)
            _require_curve(self.curve)
        elif self.max_error is not None or self.curve is not None:
            raise ValueError("a policy with defer has no max_error and no curve.")
        _require_signal(self.signal)
        is_combined, has_combination = self.signal == COMBINED, self.combination is not None
        if is_combined != has_combination:
            raise ValueError("the combined signal, and no other, has a combination.")
        threshold = self.threshold
        if type(threshold) not in (int, float) or not (
            threshold == -math.inf or abs(threshold) <= sys.float_info.max
        ):
            raise ValueError(f"threshold must be a number, not {threshold!r:.60}.")
        if self.readout_at not in (None, *READOUT_RULES):
            raise ValueError(f"readout_at must be one of {READOUT_RULES}.")
        object.__setattr__(self, "overrides", checked_causes(self.overrides))
        Identity.of(self).require_names()
        if self.space is not None and self.space.id != self.space_id:
            raise ValueError(f"its space is {self.space.id}, and not {self.space_id!r:.60}.")
        if self.grounding is not None and self.grounding.id != self.grounding_id:
            raise ValueError(
                f"its grounding is {self.grounding.id}, not {self.grounding_id!r:.60}."
            )

    def _read(self, answer: Judged) -> tuple[float, str | None]:
        """The answer's signal, or else NaN and the reason why its signal does not decide."""
        if self.signal is None and not isinstance(answer, Number):
            raise TypeError(
                "This policy was fitted on plain numbers, and does not know which of a trace's "
                'they were. Pass that number, or fit again with a signal, such as signal="score".'
            )
        if not self.serves(answer):
            raise self._mismatch("space_id", answer)
        if not isinstance(answer, Number):
            self.require_model(Identity.of(answer))
        if reason := why_not_judged(answer, self.overrides):
            return math.nan, reason
        if self.readout_at not in (None, answer.readout_at):
            return math.nan, "other rule"
        if self.grounding_id not in (None, answer.grounding_id):
            raise self._mismatch("grounding_id", answer)
        value = signal_of(answer, self.signal, self.combination)
        return (value, None) if math.isfinite(value) else (math.nan, "no score")

    def _mismatch(self, name: str, answer: object) -> ValueError:
        part, remedy = name.removesuffix("_id"), ""
        if getattr(self, part) is not None:
            remedy = f", or for the same model attach with {part}=policy.{part}"
        return ValueError(
            f"This policy is for answers with {name} {getattr(self, name)!r}, and this one has "
            f"{getattr(answer, name)!r}. Their scores are on different scales; fit a policy on "
            f"answers like this one{remedy}."
        )


PolicyLike = Policy | str | os.PathLike[str] | None


def policy_of(given: object) -> Policy:
    """`given`, loaded if it is a file."""
    if not isinstance(given, Policy | str | os.PathLike):
        raise TypeError(f"policy must be a Policy or its file, not {given!r:.60}.")
    return given if isinstance(given, Policy) else Policy.load(given)


def refusing(policy: Policy, reason: str) -> Callable[[Judged], Decision]:
    """What decides on another model's answers. Any fault of an answer goes before `reason`."""
    return lambda answer: Decision(False, why_not_judged(answer, policy.overrides) or reason, None)


def fitted_fields(
    answers: Iterable[Judged | float],
    wrong: ArrayLike | None,
    questions: Sequence[Hashable] | None,
    max_error: float | None = None,
    confidence: float = 0.9,
    signal: str | None = None,
    defer: float | None = None,
) -> Fields:
    """The arguments of `Policy`, from those of `Policy.fit`."""
    _require_one_aim(wrong, max_error, defer, signal)
    given = [as_judged(answer, signal) for answer in answers]
    sample = Sample.of(given, "policy")
    labels = None if wrong is None else checked_labels(wrong, len(given))
    is_first = first_answers(questions, len(given))
    if signal is None and not any(isinstance(answer, Number) for answer in given):
        signal = "score"
    places, combination = np.array(sample.places), None
    if labels is not None and signal == COMBINED:
        combination, places = learn_from_half(given, labels, places, is_first)
    values = np.array([signal_of(given[place], signal, combination) for place in places])
    if not np.isfinite(values).all():
        raise ValueError(f"{(~np.isfinite(values)).sum()} answers have no number as {signal}.")
    grounding_id = grounding = None
    if reads_grounding(signal, combination):
        grounding_id, grounding = one_grounding([given[p] for p in sample.places], "policy")
    counts = {
        "answers": len(given),
        "overridden": sample.overrides,
        "left_out": sample.left_out,
        "trained": len(sample.places) - len(places),
        "usable": len(places),
    }
    curve = None
    if defer is not None:
        threshold = threshold_accepting(values, round((1 - defer) * len(given)))
    else:
        assert labels is not None and max_error is not None
        _require_fraction("confidence", confidence)
        threshold, found = certified_threshold(
            values, labels[places], is_first[places], float(max_error), confidence
        )
        curve = error_curve(values, labels[places])
        counts |= found
    return {
        "threshold": threshold,
        "max_error": None if max_error is None else float(max_error),
        "confidence": None if max_error is None else float(confidence),
        "space_id": sample.first.space_id,
        "readout_at": sample.first.readout_at,
        "calibration": {**counts, "accepted": int((values <= threshold).sum())},
        "curve": curve,
        "overrides": tuple(sample.overrides),
        "signal": signal,
        "defer": None if defer is None else float(defer),
        "combination": combination,
        "space_sketch": sample.first.space_sketch,
        "space": sample.first.space,
        "weights": sample.model.weights,
        "quantization": sample.model.quantization,
        "grounding_id": grounding_id,
        "grounding": grounding,
    }


def _require_fraction(name: str, value: object) -> None:
    """Raises ValueError unless the setting `name` lies strictly between 0 and 1."""
    if not isinstance(value, numbers.Real) or not 0 < cast(float, value) < 1:
        raise ValueError(f"{name} must lie between 0 and 1, such as 0.1, not {value!r:.60}.")


def _require_signal(signal: str | None) -> None:
    if signal not in (None, *SIGNALS):
        raise ValueError(f"signal must be one of {', '.join(SIGNALS)}, not {signal!r:.60}.")


def _require_one_aim(
    wrong: ArrayLike | None, max_error: float | None, defer: float | None, signal: str | None
) -> None:
    _require_signal(signal)
    bounds_errors = wrong is not None and max_error is not None and defer is None
    defers_a_share = wrong is None and max_error is None and defer is not None
    if not (bounds_errors or defers_a_share):
        raise ValueError("Give wrong and max_error, or with no labels give defer alone.")
    if defer is None:
        _require_fraction("max_error", max_error)
    else:
        _require_fraction("defer", defer)
    if defer is not None and signal == COMBINED:
        raise ValueError(
            "The combined signal learns from labels; to defer a share, choose another."
        )


@functools.lru_cache(maxsize=64)  # so that a warning comes once, and not with each answer
def _require_model(fitted: Identity, met: Identity, is_of_traces: bool) -> None:
    remedy = "Fit a policy on this model's own answers."
    if difference := why_differ(fitted, met):
        if not why_differ(fitted._replace(weights=met.weights), met):
            remedy += " To use this one with no guarantee, give those weights as allow_weights."
        raise ValueError(f"The policy is for another model than this one: {difference}. {remedy}")
    quantizations = fitted.quantization, met.quantization
    if quantizations.count(None) == 1 and UNQUANTIZED not in quantizations:
        silent = "policy" if fitted.quantization is None else "answer"
        _log.warning("The %s names no quantization, and that moves the scores. %s", silent, remedy)
    elif is_of_traces and fitted.weights is None and met.weights is not None:
        _log.warning("The policy names no weights, so it cannot refuse another model. %s", remedy)


def _require_curve(curve: Any) -> None:
    knots, chances = np.array([curve["score"], curve["probability"]], dtype=float)
    if not (len(knots) and (np.diff(knots) > 0).all() and (abs(chances - 0.5) <= 0.5).all()):
        raise ValueError("curve must pair rising scores with probabilities.")
