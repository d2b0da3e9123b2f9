"""Watching llama.cpp's chain of samplers, to see which of them overrode the model."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...core.overrides import (
    BAN,
    BUDGET,
    CAUSES,
    GRAMMAR,
    PENALTY,
    TEMPERATURE,
    Stage,
    bit_of,
    overriding,
    own_cause,
)
from ...core.reading import Floats
from .loading import library
from .tap import array_at

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_TYPICAL = "TypicalLogitsWarper"  # as in transformers; it may cut off the model's first choice


class WatchedSampler:
    """The chain of one completion. Plain sampling is left as it is, and costs nothing to watch.

    Attributes:
        causes: What the bits of its steps stand for.
    """

    def __init__(self, sampler: Any, options: Mapping[str, Any]) -> None:
        """`sampler` is what `Llama._init_sampler` has made from `options`."""
        own = [_cause_of(processor) for processor in options.get("logits_processor") or ()]
        self.causes = list(dict.fromkeys([*CAUSES, _TYPICAL, *own]))
        by_name = {"penalties": [PENALTY], "grammar": [GRAMMAR], "typical": [_TYPICAL]}
        if options.get("temp", 1) > 1:
            by_name["temp"] = [TEMPERATURE]
        llama_cpp, chain = library(), sampler.sampler
        count = llama_cpp.llama_sampler_chain_n(chain)
        links = [llama_cpp.llama_sampler_chain_remove(chain, 0) for _ in range(count)]
        self._bits: list[int] = []  # of each stage
        self._left: dict[int, NDArray[Any]] = {}  # the candidates that each left, at this step
        # The link that runs the caller's processors has no name, and asking for it would crash.
        callers = [place for place, _ in sampler.custom_samplers]
        for place, link in enumerate(links):
            if place in callers:
                causes = own
            else:  # one that is set to do nothing has a "?" before its name
                causes = by_name.get(llama_cpp.llama_sampler_name(link).decode(), [])
            if causes:
                if self._bits:
                    sampler.add_custom(functools.partial(self._note, len(self._bits) - 1))
                self._bits.append(sum({bit_of(cause, self.causes) for cause in causes}))
            llama_cpp.llama_sampler_chain_add(chain, link)
        if self._bits:  # last in the chain, where the choice has been made
            sampler.add_custom(functools.partial(self._note, len(self._bits) - 1))

    def judge(self, logits: Floats, token: int) -> int:
        """The bits of what overrode the model, given the raw logits [V] of the latest token."""
        if not self._bits or (first := int(logits.argmax())) == token:
            return 0
        stages = []
        for place, bits in enumerate(self._bits):
            # The sampler drops the candidates that it cuts off, and may reorder the rest.
            candidates, scores = self._left[place], np.full_like(logits, -math.inf)
            scores[candidates["id"]] = candidates["logit"]
            stages.append(Stage(bits, torch.from_numpy(scores[None])))
        shortfall, first_choice, chosen = (
            torch.tensor([[value]], device="cpu")
            for value in (float(logits[token] - logits[first]), first, token)
        )
        return int(overriding(shortfall, first_choice, stages, chosen))

    def _note(self, stage: int, array: Any) -> None:
        address, size = ctypes.addressof(array.contents.data.contents), array.contents.size
        candidates = array_at(address, size, _CANDIDATE)
        self._left[stage] = candidates if stage == len(self._bits) - 1 else candidates.copy()


def _cause_of(processor: object) -> str:
    name = own_cause(processor)
    return {"logit_bias_processor": BAN, "MinTokensLogitsProcessor": BUDGET}.get(name, name)
