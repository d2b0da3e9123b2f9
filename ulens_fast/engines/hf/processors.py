"""Watching `generate`'s logits processors, to see where they override the model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessorList

from ...core.flags import overrode
from ...core.steps import Step

# They keep the order of the tokens that are left, and always leave the first.
_WARPERS = ("Temperature", "TopK", "TopP", "TopH", "MinP", "Epsilon", "Eta")
_PLAIN = (*(f"{kind}LogitsWarper" for kind in _WARPERS), "LogitNormalization")


def may_override(processors: Iterable[Any]) -> bool:
    """False if all that the processors do is plain sampling, which then costs nothing to watch."""
    return not all(
        kind.__module__.startswith("transformers.") and kind.__name__.endswith(_PLAIN)
        for kind in map(type, processors)
    )


class WatchedProcessors(LogitsProcessorList):
    """For greedy decoding and sampling, where each call of the processors is one step."""

    def __init__(self, processors: Any, settings: Any) -> None:
        super().__init__(processors)
        self._samples, self._processed = bool(settings.do_sample), torch.empty(0)
        self._temperature = float(settings.temperature or 1)

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor, **kwargs: Any) -> Any:
        """Runs the processors, and keeps what is needed to judge them."""
        self._processed = super().__call__(input_ids, scores, **kwargs)
        return self._processed

    def judge(self, step: Step, tokens: torch.Tensor) -> torch.Tensor:
        """Where the step's `tokens` [B, 1] were forced."""
        if not self._samples:  # the processors put the token first, and the model did not
            return step.shortfall(tokens) < 0
        first, processed = step.logits.argmax(1, keepdim=True), self._processed.to(tokens.device)
        return overrode(step.shortfall(tokens), first, processed, tokens, self._temperature)


class WatchedCandidates(LogitsProcessorList):
    """For beam search and assisted decoding, which also process tokens that are not kept.

    A step counts as forced if the processors unseated the model's first choice in any beam. Of
    several calls for one position, the last is the one that was kept.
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

    def forced(self, positions: range, prompts: int) -> Any:
        """Bools [prompts, positions]."""
        forced = np.zeros((prompts, len(positions)), dtype=bool)
        for column, position in enumerate(positions):
            if (beams := self._unseated.get(position)) is not None:
                forced[:, column] = beams.view(prompts, -1).any(1).tolist()
        return forced
