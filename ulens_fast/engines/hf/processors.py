"""Watching `generate`'s logits processors, to see where they override the model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from transformers import LogitsProcessorList, TemperatureLogitsWarper

from ...core.flags import overrode
from ...core.steps import shortfall

# These only cut off the tail or shift every score, and always leave the model's first choice.
_PLAIN = (
    *(f"{kind}LogitsWarper" for kind in ("TopK", "TopP", "TopH", "MinP", "Epsilon", "Eta")),
    "LogitNormalization",
)


def may_override(processors: Iterable[Any]) -> bool:
    """False if all that the processors do is plain sampling, which then costs nothing to watch."""
    return not all(
        processor.temperature <= 1
        if type(processor) is TemperatureLogitsWarper
        else type(processor).__module__.startswith("transformers.")
        and type(processor).__name__.endswith(_PLAIN)
        for processor in processors
    )


class WatchedProcessors(LogitsProcessorList):
    """For greedy decoding and sampling, where each call of the processors is one step."""

    def __init__(self, processors: Any, settings: Any) -> None:
        super().__init__(processors)
        self._samples, self._processed = bool(settings.do_sample), torch.empty(0)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor, **kwargs: Any) -> Any:
        """Runs the processors, and keeps what is needed to judge them."""
        self._processed = super().__call__(input_ids, scores, **kwargs)
        return self._processed

    def judge(self, rows: torch.Tensor, logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """Where a step's `tokens` [B, 1] were forced, given its rows and raw logits."""
        if not self._samples:  # the processors put the token first, and the model did not
            return shortfall(rows) < 0
        # A finished row's padding may be no token at all.
        tokens = tokens.to(logits.device).clamp(0, logits.shape[1] - 1)
        first, processed = logits.argmax(1, keepdim=True), self._processed.to(logits.device)
        return overrode(shortfall(rows), first, processed, tokens)


class WatchedCandidates(LogitsProcessorList):
    """For beam search and assisted decoding, which also process tokens that are not kept.

    A step counts as forced if the processors unseated the model's first choice, in the answer's own
    beam or in the one that was leading. Of several calls for one position, the last is the one
    that was kept.
    """

    def __init__(self, processors: Any) -> None:
        super().__init__(processors)
        self._unseated: dict[int, torch.Tensor] = {}  # by position

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor, **kwargs: Any) -> Any:
        """Runs the processors, and keeps what is needed to judge them."""
        best = scores == scores.amax(1, keepdim=True)  # a processor may write in place
        processed = super().__call__(input_ids, scores, **kwargs)
        still_best = best & (processed == processed.amax(1, keepdim=True))
        self._unseated[input_ids.shape[1]] = ~still_best.any(1)
        return processed

    def forced(self, start: int, beams: Sequence[int], prompts: int) -> list[bool]:
        """For each step of an answer that begins at `start`, and that went through these beams."""
        steps = [self._unseated[position].tolist() for position in range(start, start + len(beams))]
        each = len(steps[0]) // prompts  # beams, of which the first leads
        return [
            step[beam] or step[beam - beam % each] for step, beam in zip(steps, beams, strict=True)
        ]
