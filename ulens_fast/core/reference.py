"""`Reference`: what is usual for one model, learned from answers with no labels."""

from __future__ import annotations

import bisect
import dataclasses
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..files.formats import Fields, Format
from .flags import FORCED, PENALTY, checked_causes, why_unranked
from .identity import Identity, why_differ
from .reading import READOUT_RULES, Standing
from .space import Sketch, Space
from .summary import Judged, Sample, one_grounding, same_space, why_not_judged
from .trace import Trace

EARLIER_WEIGHTS = "earlier_weights"  # in `provenance`


def _from_version_1(saved: Fields) -> Fields:
    """It did not know what had forced an answer, and its "weights" were another kind of digest."""
    if type(saved["allows_forced"]) is not bool:
        raise TypeError("allows_forced must be true or false")
    provenance = {
        EARLIER_WEIGHTS if name == "weights" else name: value
        for name, value in saved["provenance"].items()
    }
    overrides = [FORCED] if saved["allows_forced"] else []
    return {**saved, "overrides": overrides, "provenance": provenance}


FORMAT = Format("reference", 2, {1: _from_version_1}, ("grounding_id", "ungrounded", "everyday"))
AUTO = "auto"  # whichever are bundled or cached
FEWEST_ANSWERS = 10
_MOST_SCORES = 1000  # more are kept as so many quantiles
_STANDS_OUT = 2.5  # standard deviations; at 2, over a tenth of clear questions were given a kind
_REFIT = "`ulens-fast fit --reference FILE` fits a reference on your own logged answers."


@dataclass(frozen=True)
class Reference:
    """The usual readings of one model, space and readout rule. Make one with `fit` or `load`.

    Attributes:
        space_id: The space that its answers were read through.
        readout_at: Their readout rule.
        answers: How many it was fitted on.
        scores: Their scores, in rising order.
        means: Name -> the mean of their `peak_alignment`.
        deviations: Name -> its standard deviation.
        overrides: The causes that it was fitted under. It ranks answers that have those, or a
            penalty, and no other forced ones.
        space_sketch: What it knows a refit of its space by.
        provenance: The "weights" and "quantization" of its answers' model, and for one that
            `ulens-fast fit` made, the name of that "model".
        grounding_id: The grounding behind its answers' `ungrounded`, or None if they had none.
        ungrounded: Their `ungrounded` values in rising order, or None if they had none.
        everyday: True if its answers were to the package's everyday questions. It then ranks no
            JSON and no tool call.

    Example:
        Reference.fit(traces).save("reference.json")
        lens = attach(model, reference="reference.json")
    """

    space_id: str
    readout_at: str
    answers: int
    scores: Sequence[float] = field(repr=False)
    means: Mapping[str, float] = field(repr=False)
    deviations: Mapping[str, float] = field(repr=False)
    overrides: Sequence[str] = ()
    space_sketch: Sketch | None = field(default=None, repr=False)
    provenance: Mapping[str, str | None] = field(default_factory=dict, repr=False)
    grounding_id: str | None = None
    ungrounded: Sequence[float] | None = field(default=None, repr=False)
    everyday: bool | None = field(default=None, repr=False)

    @classmethod
    def fit(cls, traces: Iterable[Judged]) -> Reference:
        """Fits a reference on answers to ordinary questions. Twenty are enough to start with.

        Flagged answers and those with a NaN are left out, and ten must remain. If ten of them
        have an `ungrounded`, it ranks that too.
        """
        given = list(traces)
        if others := [trace for trace in given if not isinstance(trace, Judged)]:
            raise TypeError(f"A reference is fitted on traces, not on {others[0]!r:.60}.")
        sample = Sample.of(given, "reference", cut_off=True)
        usable, first = [given[place] for place in sample.places], sample.first
        if len(usable) < FEWEST_ANSWERS:
            left_out = f" Left out: {sample.left_out}." if sample.left_out else ""
            raise ValueError(
                f"A reference takes {FEWEST_ANSWERS} answers or more, and there are "
                f"{len(usable)}.{left_out}"
            )
        names = list(first.peak_alignment)
        table = np.array([[a.peak_alignment.get(n, math.nan) for n in names] for a in usable])
        if not (first.space_id and first.readout_at and names and np.isfinite(table).all()):
            raise ValueError(
                "A reference needs each answer's space_id, readout_at and peak_alignment, "
                "or its whole trace."
            )
        if not (deviations := table.std(0, ddof=1)).min() > 1e-6:
            raise ValueError("These answers all read alike; a reference takes varied questions.")
        grounded = [a for a in usable if a.grounding_id and math.isfinite(_ungrounded(a))]
        if len(grounded) < FEWEST_ANSWERS:
            grounded = []
        return cls(
            space_id=first.space_id,
            readout_at=first.readout_at,
            answers=len(usable),
            scores=_quantiles([answer.score for answer in usable]),
            means=dict(zip(names, table.mean(0).tolist(), strict=True)),
            deviations=dict(zip(names, deviations.tolist(), strict=True)),
            overrides=tuple(sample.overrides),
            space_sketch=first.space_sketch,
            provenance=sample.model._asdict(),
            grounding_id=one_grounding(grounded, "reference")[0],
            ungrounded=_quantiles(list(map(_ungrounded, grounded))) if grounded else None,
        )

    @property
    def weights(self) -> str | None:
        """The weights of the model that gave its answers, or None if they did not say."""
        return self.provenance.get("weights")

    @property
    def quantization(self) -> str | None:
        """That model's quantization, or None if its answers did not say."""
        return self.provenance.get("quantization")

    def percentile(self, trace: Judged) -> float | None:
        """The share of the usual answers that score lower, from 0 to 1. Ties count half.

        It is None for an answer that is flagged or has a NaN. One of another space, readout rule
        or model raises ValueError.
        """
        return self.standing(trace).percentile

    def kinds(self, trace: Judged) -> dict[str, float] | None:
        """Name -> how far the answer stands above the usual, in standard deviations.

        It is None, or raises, where `percentile` does.
        """
        return self.standing(trace).kinds

    def serves(self, read: Space | Judged) -> bool:
        """Whether this space, or the one that this answer was read through, is the reference's."""
        return same_space(read, self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one JSON file, whole or not at all. It holds no text of any answer."""
        FORMAT.write(Path(path), dataclasses.asdict(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Reference:
        """Opens what `save` wrote, in any release. Raises ValueError for a damaged file."""
        return FORMAT.load(Path(path), cls, {"space_sketch": Sketch.from_dict})

    def __post_init__(self) -> None:
        if self.readout_at not in READOUT_RULES:
            raise ValueError(f"readout_at must be one of {READOUT_RULES}.")
        means, deviations = dict(self.means), dict(self.deviations)
        numbers = [*means.values(), *deviations.values()]
        if not (_are_rising(self.scores) and all(map(math.isfinite, numbers))):
            raise ValueError("scores must be rising numbers, and means and deviations numbers.")
        if self.grounding_id is not None and not _are_rising(self.ungrounded or ()):
            raise ValueError("ungrounded must be rising numbers.")
        if means.keys() != deviations.keys() or min(deviations.values()) <= 0:
            raise ValueError("each of means needs a deviation above 0.")
        if not isinstance(self.provenance, Mapping):
            raise ValueError("provenance must be an object.")
        Identity.of(self).require_names()
        object.__setattr__(self, "overrides", checked_causes(self.overrides))

    def standing(self, answer: Judged) -> Standing:
        """The answer's percentiles, kinds and dominant kind at once, as a `Trace` has them."""
        if not isinstance(answer, Judged):
            raise TypeError(f"A reference takes a Trace, not {answer!r:.60}.")
        if not self.serves(answer):
            raise self._mismatch("space_id", answer.space_id)
        self._require_model(Identity.of(answer))
        if cause := why_not_judged(answer, (*self.overrides, PENALTY), cut_off=True):
            why = f"The reference was not fitted under the override {cause!r}. {_REFIT}"
            return Standing(why_no_percentile=why_unranked(answer.flags, answer.has_nan) or why)
        if answer.readout_at != self.readout_at:
            raise self._mismatch("readout_at", answer.readout_at)
        if self.everyday and _is_structured(answer):
            why = "The reference is of everyday answers, which say nothing of JSON or a tool call."
            return Standing(why_no_percentile=f'{why} Check the "json" spans instead. {_REFIT}')
        alignment = answer.peak_alignment
        kinds = {n: (alignment[n] - mean) / self.deviations[n] for n, mean in self.means.items()}
        leader = max(kinds, key=kinds.__getitem__)
        # Without a thinking, no reading that was tried tells the kinds apart.
        named = self.readout_at == "think_end" and kinds[leader] > _STANDS_OUT
        of_ungrounded = None
        if self.ungrounded and answer.grounding_id == self.grounding_id:
            of_ungrounded = _rank(_ungrounded(answer), self.ungrounded)
        percentile = _rank(answer.score, self.scores)
        return Standing(percentile, kinds, leader if named else None, of_ungrounded)

    def _require_model(self, model: Identity) -> None:
        if difference := why_differ(Identity.of(self), model):
            raise ValueError(
                f"This reference is for another model than this one: {difference}. Their readings "
                "are on different scales; fit a reference on this model's answers."
            )

    def _mismatch(self, name: str, other: object) -> ValueError:
        return ValueError(
            f"This reference is for answers with {name} {getattr(self, name)!r}, not {other!r}. "
            "Their readings are on different scales; fit a reference on answers like these."
        )


def _is_structured(answer: Judged) -> bool:
    from .spans import opens_with_data

    return isinstance(answer, Trace) and opens_with_data(answer)


def _ungrounded(answer: Judged) -> float:
    return math.nan if answer.ungrounded is None else answer.ungrounded


def _quantiles(values: Sequence[float]) -> list[float]:
    count = min(len(values), _MOST_SCORES)
    places = (2 * np.arange(count) + 1) * len(values) // (2 * count)
    kept: list[float] = np.sort(values)[places].tolist()
    return kept


def _are_rising(values: Sequence[float]) -> bool:
    return len(values) > 1 and all(map(math.isfinite, values)) and min(np.diff(values)) >= 0


def _rank(value: float, usual: Sequence[float]) -> float | None:
    if math.isnan(value):
        return None
    return (bisect.bisect_left(usual, value) + bisect.bisect_right(usual, value)) / (2 * len(usual))


OneReference = Reference | str | os.PathLike[str]
ReferenceLike = OneReference | Sequence[OneReference] | None


def references_named(given: ReferenceLike) -> list[Reference] | str:
    """Opens the references that an option names: none, one, or one for each readout rule.

    `AUTO` stays as it is, and "none" names none.
    """
    if given == AUTO:
        return AUTO
    if given is None or given == "none":
        return []
    found = list(map(_opened, given if isinstance(given, (list, tuple)) else [given]))
    if len({reference.readout_at for reference in found}) < len(found):
        raise ValueError("Two of the references are for the same readout rule; give one.")
    return found


def _opened(given: object) -> Reference:
    if not isinstance(given, (Reference, str, os.PathLike)):
        raise TypeError(f"Expected a Reference or its file, not {type(given).__name__}.")
    return given if isinstance(given, Reference) else Reference.load(given)


def require_serving(references: Iterable[Reference], space: Space, model: Identity) -> None:
    """Raises ValueError unless each is for this model, and for `space` or a refit of it."""
    for reference in references:
        if not (reference.serves(space) and reference.means.keys() == set(space.names)):
            raise reference._mismatch("space_id", space.id)
        reference._require_model(model)
