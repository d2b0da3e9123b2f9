"""`Reading`: what one space shows of a series of states, and the rival scores of the same pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Text = str | Sequence[int]  # a text, or its token ids

READOUT_RULES = ("think_end", "prompt_end")
BATCH_TOKENS = 8192  # in one forward pass over text that is given
_PEAK_STEPS = 3


@dataclass(frozen=True, eq=False, repr=False)
class Reading:
    """One space's reading of T states. `reading[name]` is that direction's alignment [T].

    Attributes:
        names: The space's K directions.
        space_id: The space's `id`.
        alignment: [T, K], the cosine of each state with each direction.
    """

    names: tuple[str, ...]
    space_id: str
    alignment: Floats

    @cached_property
    def cone(self) -> Floats:
        """[T], how far each state points along all the directions at once."""
        cones: Floats = np.linalg.norm(_strengths(self.alignment), axis=-1).astype(np.float32)
        return cones

    @cached_property
    def shares(self) -> Floats:
        """[T, K], each direction's part in that. A row adds up to 1."""
        return shares_of(self.alignment)

    def __getitem__(self, name: str) -> Floats:
        if name not in self.names:
            raise KeyError(f"The space has no {name!r:.60}; it has {list(self.names)}.")
        return self.alignment[:, self.names.index(name)]

    def __len__(self) -> int:
        return len(self.alignment)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(names={self.names}, length={len(self)})"


@dataclass(frozen=True, eq=False, repr=False)
class TextReading(Reading):
    """A reading of a given text. Row i is of the state that has read token i.

    Attributes:
        token_ids: [T].
        tokens: Each token's text, or None without a tokenizer.
    """

    token_ids: NDArray[np.int64]
    tokens: list[str] | None


@dataclass(frozen=True, eq=False, repr=False)
class AnswerReading(Reading):
    """A further space's reading of an answer. Row i is of the state that produced token i.

    Attributes:
        readout_alignment: [K], at the step whose state the score reads.
    """

    readout_alignment: Floats

    @property
    def readout_shares(self) -> dict[str, float]:
        """Name -> share, at that step."""
        return by_name(self.names, shares_of(self.readout_alignment))


class Decision(NamedTuple):
    """What a policy makes of one answer. It is true if the answer is accepted.

    Attributes:
        accept: Whether to use the answer.
        reason: Why not: a flag, one of its `overrides`, "unfinished", "no score", "other rule",
            "other model" or "above threshold". It is None for an accepted answer.
        error_probability: The estimated chance that it is wrong. It is None if its signal did not
            decide, or the policy had no labels.
    """

    accept: bool
    reason: str | None
    error_probability: float | None

    def __bool__(self) -> bool:
        return self.accept


class Standing(NamedTuple):
    """Where an answer stands among a model's usual ones. `Trace` explains each part."""

    percentile: float | None = None
    kinds: dict[str, float] | None = None
    dominant: str | None = None
    ungrounded_percentile: float | None = None
    why_no_percentile: str | None = None


NO_REFERENCE = Standing(
    why_no_percentile="No reference is in use for this model's answers of this kind. Run "
    "`ulens-fast fit --reference --model MODEL`, and then attach or start the server again."
)


def by_name(names: Sequence[str], values: NDArray[np.floating]) -> dict[str, float]:
    """Pairs a space's names with values [K]."""
    return dict(zip(names, values.tolist(), strict=True))


def shares_of(alignment: Floats) -> Floats:
    """Each direction's share for alignments [..., K]. In NumPy, which costs a server far less."""
    parts = _strengths(alignment)
    shares: Floats = (parts / parts.sum(-1, keepdims=True)).astype(np.float32)
    return shares


def peaks_of(alignment: Floats) -> NDArray[np.float64]:
    """The mean [K] of each direction's largest few among alignments [T, K].

    A kind of doubt shows in the few steps that voice it, which a mean over all steps would drown.
    """
    count = min(_PEAK_STEPS, len(alignment))
    peaks: NDArray[np.float64] = np.sort(alignment.T)[:, -count:].sum(1, dtype=np.float64) / count
    return peaks


def token_doubts(entropy: Floats, logprob: Floats) -> Floats:
    """[T]. Under greedy decoding it is the entropy, as it is where a trace has no logprob.

    Half of -log p shows a token that the model would not have chosen. All of it would show every
    sampled turn of phrase too.
    """
    return np.where(np.isnan(entropy), np.inf, np.fmax(entropy, -logprob / 2))


def _strengths(alignment: Floats) -> NDArray[np.float64]:
    exact = alignment.astype(np.float64)
    lengths = np.sqrt((exact * exact).sum(-1, keepdims=True) / exact.shape[-1])
    parts: NDArray[np.float64] = np.log1p(np.exp(exact / np.maximum(lengths, 1e-300)))
    return parts


class Baseline(NamedTuple):
    """A score over the whole answer: `value` of the `Trace` attribute named by `reads`."""

    title: str
    reads: str
    value: Callable[[Any], float]


def mean(values: Floats) -> float:
    """Summed in float64."""
    return float(np.add.reduce(values, dtype=np.float64)) / len(values)


BASELINES = {
    "length": Baseline("length", "token_ids", lambda ids: float(len(ids))),
    "thinking_length": Baseline("thinking length", "thinking_steps", float),
    "msp": Baseline("MSP", "logprob", lambda logprob: -math.exp(logprob[0])),
    "predictive_entropy": Baseline("predictive entropy", "entropy", mean),
    "max_entropy": Baseline("max entropy", "entropy", lambda entropy: float(entropy.max())),
    "mean_nll": Baseline("mean NLL", "logprob", lambda logprob: -mean(logprob)),
    "self_certainty": Baseline("Self-Certainty", "self_certainty", mean),
    "deepconf": Baseline("DeepConf", "top_logprob", mean),
}
