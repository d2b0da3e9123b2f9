"""Seeing where `generate`'s logits processors override the model."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch
from transformers import LogitsProcessorList

from ...core.flags import (
    BAN,
    BUDGET,
    GRAMMAR,
    PENALTY,
    TEMPERATURE,
    Causes,
    Processing,
    own_cause,
)
from ...ops import Stage

Processor = Callable[..., torch.Tensor]

# These only cut off the tail or shift every score, and always leave the model's first choice.
_PLAIN = (
    *(f"{kind}LogitsWarper" for kind in ("TopK", "TopP", "TopH", "MinP", "Epsilon", "Eta")),
    "LogitNormalization",
)
_CAUSE_OF_CLASS = {
    "RepetitionPenaltyLogitsProcessor": PENALTY,
    "EncoderRepetitionPenaltyLogitsProcessor": PENALTY,
    "SequenceBiasLogitsProcessor": BAN,
    "NoBadWordsLogitsProcessor": BAN,
    "SuppressTokensLogitsProcessor": BAN,
    "SuppressTokensAtBeginLogitsProcessor": BAN,
    "ForcedBOSTokenLogitsProcessor": BAN,
    "MinLengthLogitsProcessor": BUDGET,
    "MinNewTokensLengthLogitsProcessor": BUDGET,
    "ForcedEOSTokenLogitsProcessor": BUDGET,
    "ExponentialDecayLengthPenalty": BUDGET,
    "PrefixConstrainedLogitsProcessor": GRAMMAR,
}


def _cause_of(processor: Processor) -> str | None:
    """What `Trace.overrides` calls a processor, or None if all that it does is plain sampling."""
    kind = type(processor)
    if kind.__module__.startswith("xgrammar."):
        return GRAMMAR
    if not kind.__module__.startswith("transformers."):
        return own_cause(processor)
    if kind.__name__.endswith("TemperatureLogitsWarper"):
        # Under continuous batching each request may bring a temperature of its own.
        by_request = hasattr(processor, "supported_kwargs")
        return TEMPERATURE if by_request or vars(processor)["temperature"] > 1 else None
    if kind.__name__.endswith(_PLAIN):
        return None
    return _CAUSE_OF_CLASS.get(kind.__name__) or str(kind.__name__)


def in_stages(processors: Sequence[Processor]) -> dict[int, str]:
    """The place of each stage's first processor -> its cause. Plain ones join the stage before."""
    causes = [(place, _cause_of(processor)) for place, processor in enumerate(processors)]
    overriding_ones = [(place, cause) for place, cause in causes if cause is not None]
    runs = itertools.groupby(overriding_ones, key=lambda pair: pair[1])
    return dict(next(run) for _, run in runs)


class WatchedProcessors(LogitsProcessorList):
    """Processors of which some may override the model. Their causes are added to `causes`.

    Attributes:
        latest: What they did in their latest call, which in greedy decoding and sampling is a step.
    """

    def __init__(self, processors: Sequence[Processor], causes: Causes) -> None:
        super().__init__(processors)
        stages = in_stages(processors)
        edges = itertools.pairwise([0, *list(stages)[1:], len(processors)])
        self._parts = [
            (causes.bits(cause), LogitsProcessorList(processors[start:end]))
            for cause, (start, end) in zip(stages.values(), edges, strict=True)
        ]
        self.latest = Processing(())

    def __call__(
        self, input_ids: torch.Tensor, scores: torch.Tensor, **kwargs: object
    ) -> torch.Tensor:
        """Runs the processors, and keeps what is needed to judge them."""
        stages: list[Stage] = []
        for bits, part in self._parts:
            # A processor may write in place, and the stage before still holds its scores.
            scores = part(input_ids, scores.clone() if stages else scores, **kwargs)
            stages.append(Stage(bits, scores))
        self.latest = Processing(stages)
        return scores


class WatchedCandidates(WatchedProcessors):
    """Watches beam search and assisted decoding, which also process tokens that are not kept.

    A stage overrode the model if it unseated the first choice that it was given, in the answer's
    own beam or in the one that was leading, and the model's first choice did not come back. Of
    several calls for one position, the last is the one that was kept.
    """

    def __init__(self, processors: Sequence[Processor], causes: Causes) -> None:
        super().__init__(processors, causes)
        self._bits: dict[int, torch.Tensor] = {}  # by position, [beams]

    def __call__(
        self, input_ids: torch.Tensor, scores: torch.Tensor, **kwargs: object
    ) -> torch.Tensor:
        """Runs the processors, and keeps what is needed to judge them."""
        models = best = _leaders(scores)
        blamed = torch.zeros(len(scores), dtype=torch.long, device=scores.device)
        scores = super().__call__(input_ids, scores, **kwargs)
        for stage in self.latest.stages:
            before, best = best, _leaders(stage.scores)
            blamed |= ~(before & best).any(1) * stage.bits
        self._bits[input_ids.shape[1]] = blamed * ~(models & best).any(1)
        return scores

    def bits(self, start: int, beams: Sequence[int], prompts: int) -> list[int]:
        """The bits of each step of an answer that begins at `start`, and took these beams."""
        steps = [self._bits[position].tolist() for position in range(start, start + len(beams))]
        each = len(steps[0]) // prompts  # beams, of which the first leads
        return [
            step[beam] | step[beam - beam % each] for step, beam in zip(steps, beams, strict=True)
        ]


def _leaders(scores: torch.Tensor) -> torch.Tensor:
    return scores == scores.amax(1, keepdim=True)
