"""The step record: its columns, and the reader that fills them. Every engine uses these."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ..ops import Readout, fused_readout
from ..ops.reference import top_logit_mean
from ..ops.result import ALIGNMENT, CONE, ENTROPY, LOGIT_COUNT, LOGIT_MAX, LOGIT_SUM, LOGSUMEXP
from .reading import Floats
from .space import Space

States = Mapping[int, torch.Tensor]  # block -> its output [B, D] at the positions that are read

_BLANK_ROWS = 4096


class Columns:
    """Where each quantity stands in a step's row of float32. The kernel's results come first."""

    entropy, logsumexp, cone = ENTROPY, LOGSUMEXP, CONE
    logit_max, logit_sum, logit_count = LOGIT_MAX, LOGIT_SUM, LOGIT_COUNT
    token_logit = -2  # the chosen token's raw logit, or NaN if the engine does not give it
    forced = -1  # 1 where decoding overrode the model, and otherwise 0

    def __init__(self, spaces: Sequence[Space], deepconf: bool = False) -> None:
        """The first of `spaces` is the one that is scored."""
        self.spaces = spaces
        edges = list(itertools.accumulate((len(s.names) for s in spaces), initial=ALIGNMENT))
        self.alignment, *self.further = itertools.starmap(slice, itertools.pairwise(edges))
        self.top_logits = edges[-1] if deepconf else None  # the mean of the 20 largest
        self.width = edges[-1] + deepconf + 2

    def unpack(self, rows: bytes | bytearray) -> Floats:
        """The record [T, width] from its rows' bytes."""
        return np.frombuffer(rows, np.float32).reshape(-1, self.width)


class Step(NamedTuple):
    """A step that has been read, and whose token is still to be chosen."""

    logits: torch.Tensor  # [B, V], raw
    readout: Readout
    further: list[torch.Tensor]  # the columns between the kernel's and the last two

    def shortfall(self, tokens: torch.Tensor, rows: slice = slice(None)) -> torch.Tensor:
        """How far the raw logits of `tokens` [B, 1] lie below the largest, as `overrode` takes."""
        return self.logits[rows].gather(1, tokens) - self.readout.logit_max[rows, None]


class StepReader:
    """Turns a step's tensors into its rows of the record, without leaving their device.

    Example:
        step = reader.read(logits, {block: states})  # before any processor changes the logits
        rows = reader.rows(step, tokens)  # once the tokens are chosen
    """

    def __init__(self, columns: Columns, backend: str) -> None:
        """`backend` is that of `fused_readout`."""
        self.columns, self.backend = columns, backend
        self.blocks = [space.block for space in columns.spaces]
        self._bases: dict[torch.device, list[torch.Tensor]] = {}
        self._blanks: dict[torch.device, torch.Tensor] = {}
        self._cut_blanks = functools.lru_cache(maxsize=512)(functools.partial(_cut, self._blanks))

    def prepare(self, device: torch.device) -> list[torch.Tensor]:
        """The spaces' bases on `device`. Call it before a step is captured in a graph there."""
        if device not in self._bases:
            blank = torch.tensor([math.nan, 0], dtype=torch.float32, device=device)
            self._blanks[device] = blank.repeat(_BLANK_ROWS, 1)
            self._bases[device] = [space.basis.to(device) for space in self.columns.spaces]
        return self._bases[device]

    def read(self, logits: torch.Tensor, states: States, out: Readout | None = None) -> Step:
        """Runs the kernel on raw logits [B, V] and the states that produced them.

        Args:
            logits: As the model returned them.
            states: For each of `blocks`.
            out: The `readout` of an earlier step of the same B, to be overwritten.
        """
        device = logits.device
        bases = self.prepare(device)
        scored = states[self.blocks[0]]
        if scored.device != device:
            scored = scored.to(device)
        logits, scored = _narrowed(logits), _narrowed(scored)
        readout = fused_readout(logits, scored, bases[0], backend=self.backend, out=out)
        further = []
        for place in range(1, len(bases)):
            state = states[self.blocks[place]].to(device)
            further.append(project(state, bases[place], self.backend).alignment)
        if self.columns.top_logits is not None:
            further.append(top_logit_mean(logits)[:, None])
        return Step(logits, readout, further)

    def rows(
        self, step: Step, tokens: torch.Tensor | None = None, forced: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The step's rows [B, width].

        Args:
            step: From `read`.
            tokens: [B, 1], the chosen ids, if they are known.
            forced: [B, 1], from `flags.overrode`. Leave it out if nothing could have overridden.
        """
        token_logits = None if tokens is None else step.logits.gather(1, tokens)
        return self.join([step.readout.values, *step.further], token_logits, forced)

    def join(
        self,
        read: Sequence[torch.Tensor],
        token_logits: torch.Tensor | None,
        forced: torch.Tensor | None,
    ) -> torch.Tensor:
        """As `rows`, for an engine that kept the parts of many steps and joins them once."""
        # Even a slice costs microseconds here, so those of each batch size are kept.
        key, compiling = (read[0].device, read[0].shape[0]), torch.compiler.is_compiling()
        both, unknown, unforced = _cut(self._blanks, *key) if compiling else self._cut_blanks(*key)
        if token_logits is None and forced is None:
            return torch.cat([*read, both], 1)
        token_logits = unknown if token_logits is None else token_logits
        return torch.cat([*read, token_logits, unforced if forced is None else forced], 1)


def _cut(
    blanks: Mapping[torch.device, torch.Tensor], device: torch.device, count: int
) -> tuple[torch.Tensor, ...]:
    """The last two columns [count, 2] where nothing is known, and then each of them alone."""
    both = blanks[device][:count] if count <= _BLANK_ROWS else blanks[device][:1].expand(count, 2)
    return both, both[:, :1], both[:, 1:]


def _narrowed(values: torch.Tensor) -> torch.Tensor:
    """The kernels take no float64."""
    return values.float() if values.dtype is torch.float64 else values


def project(states: torch.Tensor, basis: torch.Tensor, backend: str = "auto") -> Readout:
    """The `alignment` and `cone` of states [B, D] along a basis [D, K], with no logits to read."""
    states, out = _narrowed(states), unshared_readout(len(states), basis)
    return fused_readout(states[:, :1], states, basis, backend=backend, out=out)


def unshared_readout(rows: int, basis: torch.Tensor) -> Readout:
    """Room for one result. It keeps no scratch memory, as a captured graph's pool requires."""
    return Readout(basis.new_empty(rows, ALIGNMENT + basis.shape[1]), owns_scratch=False)
