"""Fitting a policy: which answers count, the signal of each, and the threshold on it."""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from ..files.formats import Fields
from .calibration import (
    Repeats,
    certified_threshold,
    checked_labels,
    first_answers,
    threshold_accepting,
)
from .signals import (
    COMBINED,
    SIGNALS,
    Number,
    as_judged,
    learn_from_half,
    reads_grounding,
    signal_of,
)
from .summary import Judged, Sample, one_grounding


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
    asked, is_first = first_answers(questions, len(given))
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
        require_fraction("confidence", confidence)
        repeats = None if is_first.all() else Repeats(asked[places], is_first[places])
        threshold, curve, found = certified_threshold(
            values, labels[places], max_error, confidence, repeats
        )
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


def require_fraction(name: str, value: Any) -> None:
    """Raises ValueError unless the setting `name` lies strictly between 0 and 1."""
    if not isinstance(value, numbers.Real) or not 0 < cast(float, value) < 1:
        raise ValueError(f"{name} must lie between 0 and 1, such as 0.1, not {value!r:.60}.")


def _require_one_aim(wrong: Any, max_error: Any, defer: Any, signal: Any) -> None:
    if signal not in (None, *SIGNALS):
        raise ValueError(f"signal must be one of {', '.join(SIGNALS)}, not {signal!r:.60}.")
    bounds_errors = wrong is not None and max_error is not None and defer is None
    defers_a_share = wrong is None and max_error is None and defer is not None
    if not (bounds_errors or defers_a_share):
        raise ValueError("Give wrong and max_error, or with no labels give defer alone.")
    require_fraction(*(("max_error", max_error) if defer is None else ("defer", defer)))
    if defer is not None and signal == COMBINED:
        raise ValueError(
            "The combined signal learns from labels; to defer a share, choose another."
        )
