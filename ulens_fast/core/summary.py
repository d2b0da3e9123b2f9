"""What policies and references look at in an answer, and which answers they can be fitted on."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from .flags import FLAGS, FORCED, PENALTY, forces, is_allowed
from .identity import Identity, why_differ
from .space import Sketch, Space
from .trace import Trace

if TYPE_CHECKING:
    from .grounding import Grounding

# A service that overrides this share of its answers by one cause, such as a grammar, does so by
# design.
_FORCED_BY_DESIGN = 0.1


@dataclass(frozen=True, kw_only=True)
class Summary:
    """An answer as a whole, such as a server's log keeps. A `Trace` has the same attributes."""

    score: float
    has_nan: bool
    signals: Mapping[str, float] = field(default_factory=dict)
    peak_alignment: Mapping[str, float] = field(default_factory=dict)
    readout_shares: Mapping[str, float] = field(default_factory=dict)
    finish_reason: str = "stop"
    flags: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()
    readout_at: str | None = None
    space_id: str | None = None
    space_sketch: Sketch | None = None
    space: Space | None = None
    grounding_id: str | None = None
    grounding: Grounding | None = None
    weights: str | None = None
    quantization: str | None = None

    @property
    def ungrounded(self) -> float | None:
        """It is kept among the `signals`."""
        return self.signals.get("ungrounded")


Judged = Trace | Summary


class Sample(NamedTuple):
    """The answers that a fit can use. They are all of one space, readout rule and model."""

    places: list[int]  # among those given
    first: Judged  # one of them, which carries their space if any does
    left_out: dict[str, int]  # by reason
    overrides: dict[str, int]  # the causes that they were made under -> how many answers had it
    model: Identity

    @classmethod
    def of(cls, given: Sequence[Judged], fit: str, cut_off: bool = False) -> Sample:
        """Errors name the `fit`. With `cut_off`, answers that did not finish stay in."""
        causes = Counter(cause for answer in given for cause in causes_of(answer))
        overrides = {
            cause: count
            for cause, count in sorted(causes.items())
            # A mild penalty changes few answers, though it applies to them all.
            if cause == PENALTY or count / len(given) >= _FORCED_BY_DESIGN
        }
        reasons = [why_not_judged(answer, overrides, cut_off) for answer in given]
        left_out = dict(sorted(Counter(filter(None, reasons)).items()))
        places = [place for place, reason in enumerate(reasons) if reason is None]
        if not (usable := [given[place] for place in places]):
            raise ValueError(f"None of the {len(given)} answers can be judged: {left_out}.")
        first = next((answer for answer in usable if answer.space is not None), usable[0])
        spaces = {answer.space_id for answer in usable if not same_space(answer, first)}
        rules = {answer.readout_at for answer in usable}
        for name, values in (("space_id", {first.space_id, *spaces}), ("readout_at", rules)):
            if len(values) > 1:
                raise ValueError(
                    f"A {fit} serves one {name}, and these answers have "
                    f"{sorted(map(str, values))!r:.200}. Fit one for each."
                )
        return cls(places, first, left_out, overrides, _one_model(usable, fit))


def _one_model(answers: Sequence[Judged], fit: str) -> Identity:
    """The identity that records the most, once it is known that no two differ."""
    models = set(map(Identity.of, answers))
    model = max(models, key=lambda one: (one.weights or "", one.quantization or ""))
    for ours, theirs in itertools.combinations(models, 2):
        if difference := why_differ(ours, theirs):
            raise ValueError(
                f"A {fit} serves one model, and one of these answers is from another: "
                f"{difference}. Fit one for each."
            )
    return model


def one_grounding(answers: Sequence[Judged], fit: str) -> tuple[str | None, Grounding | None]:
    """The id of the grounding behind any answer's `ungrounded`, and that itself if one has it."""
    ids = sorted({answer.grounding_id for answer in answers if answer.grounding_id})
    if len(ids) > 1:
        raise ValueError(
            f"A {fit} serves one grounding, and these answers have {ids!r:.200}. Fit one for each."
        )
    carried = (answer.grounding for answer in answers if answer.grounding)
    return next(iter(ids), None), next(carried, None)


def causes_of(answer: Judged) -> tuple[str, ...]:
    """Its `overrides`, with "forced" for one that was saved with that flag and no cause."""
    if FORCED in answer.flags and not forces(answer.overrides):
        return (*answer.overrides, FORCED)
    return answer.overrides


def why_not_judged(
    answer: Judged, allowed: Collection[str] | None = None, cut_off: bool = False
) -> str | None:
    """The reason why no reading of an answer counts, or None.

    Args:
        answer: A trace or a summary.
        allowed: The causes that may have overridden the model. By default, any may.
        cut_off: Whether one that did not finish counts.
    """
    if flags := [flag for flag in answer.flags if flag != FORCED]:
        return next((flag for flag in FLAGS if flag in flags), flags[0])
    if allowed is not None:
        others = [cause for cause in causes_of(answer) if not is_allowed(cause, allowed)]
        if others:
            return next((cause for cause in others if cause != PENALTY), PENALTY)
    if answer.finish_reason != "stop" and not cut_off:
        return "unfinished"
    return "no score" if answer.has_nan else None


class OfASpace(Protocol):
    """An answer, a policy or a reference."""

    @property
    def space_id(self) -> str | None:
        """The `id` of its space."""

    @property
    def space_sketch(self) -> Sketch | None:
        """What that is known by after a refit."""


def same_space(ours: OfASpace | Space, theirs: OfASpace) -> bool:
    """Whether the two are of one space or its refit."""
    if theirs.space_id == (ours.id if isinstance(ours, Space) else ours.space_id):
        return True
    sketch = ours.sketch if isinstance(ours, Space) else ours.space_sketch
    other = theirs.space_sketch
    return sketch is not None and other is not None and sketch.matches(other)
