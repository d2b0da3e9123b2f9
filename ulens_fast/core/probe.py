"""`Probe`: how the states and entropies of an answer, or of a part of one, give `ungrounded`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from .baselines import mean
from .reading import Floats

# A probe's readings. A claim is judged by its mean state, its last, its first, and its entropy.
# A value such as `null` is wrong if the sources do give one, and its first state shows that.
READINGS = MEAN, LAST, FIRST, NULL = range(4)
# An answer or sentence that only declines makes no claim, so it ranks below most right ones.
OF_A_DECLINE = -3.0

TextKind = Literal["claim", "decline", "null"]

_LEAST_ENTROPY = 0.01  # nats; below this, differences are noise


def log_entropy(entropy: Floats) -> float:
    """The logarithm of the geometric mean of some steps' mean entropy and their largest."""
    return math.log((mean(entropy) + _LEAST_ENTROPY) * (float(entropy.max()) + _LEAST_ENTROPY)) / 2


@dataclass(frozen=True, eq=False)
class Probe:
    """The weights for the answers of one readout rule.

    Attributes:
        weights: [K, 4], from the alignments with a grounding's directions to the `READINGS`.
        offsets: What is added to each of those.
        entropy: The weight of `log_entropy`.
    """

    weights: Floats
    offsets: tuple[float, ...]
    entropy: float

    def of_claim(self, alignment: Floats, entropy: Floats) -> float:
        """From the alignments [T or T + 1, K] and the entropies [T] of its steps."""
        read = alignment @ self.weights
        state = mean(read[:, MEAN]) + float(read[-1, LAST] + read[0, FIRST])
        return state + sum(self.offsets[:NULL]) + self.entropy * log_entropy(entropy)

    def of_null(self, alignment: Floats) -> float:
        """From the alignment [K] of its first step."""
        return float(alignment @ self.weights[:, NULL]) + self.offsets[NULL]

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values."""
        return {**vars(self), "weights": self.weights.tolist(), "offsets": list(self.offsets)}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any], directions: int) -> Probe:
        """The inverse of `to_dict`, for a grounding of so many directions."""
        weights, entropy = np.array(saved["weights"], np.float32), float(saved["entropy"])
        offsets = tuple(map(float, saved["offsets"]))
        if weights.shape != (directions, len(READINGS)) or len(offsets) != len(READINGS):
            raise ValueError(f"a probe has weights {weights.shape} and {len(offsets)} offsets")
        if not np.isfinite([*weights.flat, *offsets, entropy]).all():
            raise ValueError("a probe's numbers must be finite")
        return cls(weights, offsets, entropy)


@dataclass(frozen=True, eq=False)
class GroundingReading:
    """What a trace keeps of a grounding. It is enough to judge any part of the answer.

    Attributes:
        grounding_id: The grounding's `id`.
        probe: Its probe for this answer's readout rule. It is None if the answer cannot be judged.
        alignment: [T, K], of each step's state with the grounding's directions.
        declines: Whether the answer only says that the sources hold none.
    """

    grounding_id: str
    probe: Probe | None
    alignment: Floats
    declines: bool

    def of_answer(self, entropy: Floats) -> float:
        """From the entropies [T]. Every step counts, those of a thinking too."""
        kind: TextKind = "decline" if self.declines else "claim"
        return self.of_part(entropy, slice(0, len(entropy)), kind)

    def of_part(self, entropy: Floats, steps: slice, kind: TextKind) -> float:
        """For the text that `steps` wrote."""
        if self.probe is None:
            return math.nan
        if kind == "decline":
            return OF_A_DECLINE
        if kind == "null":
            return self.probe.of_null(self.alignment[steps.start])
        return self.probe.of_claim(self.alignment[with_the_next(steps)], entropy[steps])

    def to_dict(self) -> dict[str, Any]:
        """Its fields, with those of the probe."""
        return vars(self) | {"probe": self.probe and self.probe.to_dict()}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any], steps: int) -> GroundingReading:
        """The inverse of `to_dict`, for an answer of so many steps."""
        alignment, probe = np.array(saved["alignment"], np.float32), saved["probe"]
        if alignment.ndim != 2 or len(alignment) != steps:
            raise ValueError(f"the grounding's alignment has shape {alignment.shape}")
        probe = None if probe is None else Probe.from_dict(probe, alignment.shape[1])
        return cls(str(saved["grounding_id"]), probe, alignment, bool(saved["declines"]))


def with_the_next(steps: slice) -> slice:
    """The steps that wrote a text, and the one after them, whose state has read all of it."""
    return slice(steps.start, steps.stop + 1)
