"""`Probe`: how the states and entropies of an answer, or of a part of one, give `ungrounded`."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .baselines import mean
from .flags import WRAPPING_TAGS
from .reading import Floats

LONGEST_DECLINE = 48  # tokens; a longer answer is taken to say more than that it does not know
_LEAST_ENTROPY = 0.01  # nats; below this, differences are noise

_NO_VALUE = re.compile(
    r"(?i)\W{0,9}(null|none|nil|n/?a|tb[acd]|un(known|defined|specified|stated|available|answerable)"
    r"|not (known|given|stated|specified|mentioned|provided|available|found))?\W{0,9}"
)
_DOES_NOT_SAY = re.compile(
    r"(?i)(\b(texts?|passages?|contexts?|documents?|sources?|notes?|information|articles?)\b"
    r"( \w+){0,2} (do|does|did)( not|n['\u2019]t)( \w+ly)? "
    r"(say|mention|state|specify|provide|give|contain|include|tell|indicate)"
    r"|\bnot( \w+ly)? (mentioned|stated|specified|provided|given)( (in|by) the \w+|\W*$)"
    r"|\bno( \w+)? (information|mention)\b"
    r"|\bI (do not|don['\u2019]t) (know|have (\w+ ){0,2}information)"
    r"|\bcannot be (answered|determined))"
)
_GOES_ON = re.compile(r"(?i)\b(but|however|though|although|probably|likely)\b|[.!?;]\s+\w")


def says_there_is_no_answer(text: str) -> bool:
    """Whether an English answer says anywhere that its sources hold none."""
    text = WRAPPING_TAGS.sub("", text)
    return bool(_DOES_NOT_SAY.search(text) or _NO_VALUE.fullmatch(text))


def only_declines(text: str) -> bool:
    """Whether that is all that an answer, a sentence or a JSON value says."""
    return says_there_is_no_answer(text) and not _GOES_ON.search(text)


def log_entropy(entropy: Floats) -> float:
    """The mean of the logarithms of the mean and of the largest among some steps' entropies."""
    return math.log((mean(entropy) + _LEAST_ENTROPY) * (float(entropy.max()) + _LEAST_ENTROPY)) / 2


@dataclass(frozen=True)
class Probe:
    """The weights for one readout rule. Each tuple has one for each of a grounding's directions.

    Attributes:
        mean: For the mean alignment over the steps.
        last: For the alignment of the last step, which has read all that was said.
        entropy: For `log_entropy`.
        offset: What is added to those.
        first: For the alignment of the first step. It alone judges a text that `only_declines`,
            which is wrong if the sources do hold an answer.
        first_offset: What is added to that.
    """

    mean: tuple[float, ...]
    last: tuple[float, ...]
    entropy: float
    offset: float
    first: tuple[float, ...]
    first_offset: float

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any], directions: int) -> Probe:
        """The inverse of `dataclasses.asdict`. Raises ValueError for other numbers than those."""
        weights = {name: tuple(map(float, saved[name])) for name in ("mean", "last", "first")}
        numbers = {name: float(saved[name]) for name in ("entropy", "offset", "first_offset")}
        if any(len(one) != directions for one in weights.values()):
            raise ValueError(f"a probe needs {directions} weights of each kind")
        if not np.isfinite([*np.ravel(list(weights.values())), *numbers.values()]).all():
            raise ValueError("a probe's weights must be finite")
        return cls(**weights, **numbers)  # type: ignore[arg-type]

    def __call__(self, alignment: Floats, entropy: Floats, declines: bool) -> float:
        """`ungrounded`, from the alignments [T or T + 1, K] and entropies [T] of some steps."""
        if declines:
            return float(alignment[0] @ self._weights[:, 2]) + self.first_offset
        read = alignment @ self._weights
        state = mean(read[:, 0]) + float(read[-1, 1])
        return state + self.entropy * log_entropy(entropy) + self.offset

    @cached_property
    def _weights(self) -> Floats:
        return np.array([self.mean, self.last, self.first], np.float32).T.copy()


@dataclass(frozen=True, eq=False)
class GroundingReading:
    """What a trace keeps of a grounding. It is enough to judge any part of the answer.

    Attributes:
        grounding_id: The grounding's `id`.
        probe: Its probe for this answer's readout rule. It is None if the answer cannot be judged.
        alignment: [T, K], of each step's state with the grounding's directions.
        declines: Whether the whole answer only says that the sources hold none.
    """

    grounding_id: str
    probe: Probe | None
    alignment: Floats
    declines: bool

    def of_answer(self, entropy: Floats, start: int) -> float:
        """For the answer that begins at step `start`. `entropy` has every step's."""
        return self.of_part(entropy, slice(start, len(entropy)), self.declines)

    def of_part(self, entropy: Floats, steps: slice, declines: bool) -> float:
        """For the text that `steps` wrote. The step after them, which has read it, counts too."""
        if self.probe is None or steps.start >= steps.stop:
            return math.nan
        return self.probe(self.alignment[steps.start : steps.stop + 1], entropy[steps], declines)

    def to_dict(self) -> dict[str, Any]:
        """Its fields, with those of the probe."""
        return vars(self) | {"probe": self.probe and dataclasses.asdict(self.probe)}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any], steps: int) -> GroundingReading:
        """The inverse of `to_dict`, for an answer of so many steps."""
        alignment = np.array(saved["alignment"], np.float32)
        if alignment.ndim != 2 or len(alignment) != steps:
            raise ValueError(f"the grounding's alignment has shape {alignment.shape}")
        probe = saved["probe"] and Probe.from_dict(saved["probe"], alignment.shape[1])
        return cls(str(saved["grounding_id"]), probe or None, alignment, bool(saved["declines"]))
