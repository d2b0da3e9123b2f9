"""What policies and references look at in an answer, and which answers they can be fitted on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .flags import FLAGS
from .quantization import same_quantization
from .sketch import Sketch
from .space import Space
from .trace import Trace

# A service that forces this share of its answers does so by design, with a grammar or a budget.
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
    readout_at: str | None = None
    space_id: str | None = None
    space_sketch: Sketch | None = None
    space: Space | None = None
    quantization: str | None = None


Judged = Trace | Summary


class Sample(NamedTuple):
    """The answers that a fit can use. They are all of one space, readout rule and quantization."""

    places: list[int]  # among those given
    first: Judged  # one of them, which carries their space if any does
    left_out: dict[str, int]  # by reason
    forced: int
    allows_forced: bool
    quantization: str | None

    @classmethod
    def of(cls, given: Sequence[Judged], fit: str, cut_off: bool = False) -> Sample:
        """Errors name the `fit`. With `cut_off`, answers that did not finish stay in."""
        forced = sum("forced" in answer.flags for answer in given)
        allows_forced = forced > 0 and forced / len(given) >= _FORCED_BY_DESIGN
        reasons = [why_not_judged(answer, allows_forced, cut_off) for answer in given]
        left_out = dict(sorted(Counter(filter(None, reasons)).items()))
        places = [place for place, reason in enumerate(reasons) if reason is None]
        if not (usable := [given[place] for place in places]):
            raise ValueError(f"None of the {len(given)} answers can be judged: {left_out}.")
        first = next((answer for answer in usable if answer.space is not None), usable[0])
        spaces = {answer.space_id for answer in usable if not same_space(answer, first)}
        rules = {answer.readout_at for answer in usable}
        recorded = {answer.quantization for answer in usable}
        quantization = max(filter(None, recorded), default=None)
        others = {other for other in recorded if not same_quantization(other, quantization)}
        for name, values in (
            ("space_id", {first.space_id, *spaces}),
            ("readout_at", rules),
            ("quantization", {quantization, *others}),
        ):
            if len(values) > 1:
                raise ValueError(
                    f"A {fit} serves one {name}, and these answers have "
                    f"{sorted(map(str, values))!r:.200}. Fit one for each."
                )
        return cls(places, first, left_out, forced, allows_forced, quantization)


def why_not_judged(answer: Judged, allows_forced: bool, cut_off: bool = False) -> str | None:
    """The reason why no reading of an answer counts, or None. `cut_off` is as in `Sample.of`."""
    flags = [flag for flag in answer.flags if not (flag == "forced" and allows_forced)]
    if flags:
        return next((flag for flag in FLAGS if flag in flags), flags[0])
    if answer.finish_reason != "stop" and not cut_off:
        return "unfinished"
    return "no score" if answer.has_nan else None


def same_space(ours: Any, theirs: Any) -> bool:
    """Whether two things with a `space_id` and `space_sketch` are of one space or its refit."""
    if ours.space_id == theirs.space_id:
        return True
    sketch, other = ours.space_sketch, theirs.space_sketch
    return sketch is not None and other is not None and sketch.matches(other)


def read_through(space: Space) -> Summary:
    """A stand-in for any answer that was read through `space`."""
    return Summary(score=0, has_nan=False, space_id=space.id, space_sketch=space.sketch)
