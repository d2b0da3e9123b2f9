"""`Reader`: the half of a tracer that turns a step's tensors into its rows of the step record."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..ops import Inputs, Readout, arguments, read_step, resolve_backend
from ..ops.arguments import MAX_SPACES, plain_basis
from ..ops.kernels import CpuStep, LastSteps
from .flags import Processing, Stage, overriding
from .reading import Floats
from .space import Space

if TYPE_CHECKING:
    from .grounding import Grounding

_log = logging.getLogger("ulens_fast")

States = Mapping[int, torch.Tensor]  # block -> its output [B, D] at the positions that are read


class Columns:
    """Where each quantity stands in a step's row of float32, as the kernel writes it."""

    entropy, logsumexp, cone = arguments.ENTROPY, arguments.LOGSUMEXP, arguments.CONE
    logit_max, logit_sum = arguments.LOGIT_MAX, arguments.LOGIT_SUM
    logit_count = arguments.LOGIT_COUNT
    token_logit = arguments.TOKEN_LOGIT  # the chosen token's raw logit, or NaN if it is not known
    overrides = arguments.OVERRIDES  # the bits of what overrode the model, from `overriding`

    def __init__(
        self, spaces: Sequence[Space], deepconf: bool = False, grounding: Grounding | None = None
    ) -> None:
        """The first of `spaces` is the one that is scored. A grounding's is read after them."""
        self.spaces = [*spaces] if grounding is None else [*spaces, grounding.space]
        sizes = (len(space.names) for space in self.spaces)
        edges = list(itertools.accumulate(sizes, initial=arguments.ALIGNMENT))
        self.alignment, *rest = itertools.starmap(slice, itertools.pairwise(edges))
        self.further, self.grounding = rest[: len(spaces) - 1], slice(edges[len(spaces)], edges[-1])
        self.top_logits = arguments.TOP_MEAN if deepconf else None  # the mean of the 20 largest
        self.tail = 3 if deepconf else 2
        self.width = edges[-1] + self.tail

    def unpack(self, rows: bytes | bytearray) -> Floats:
        """The record [T, width] from its rows' bytes."""
        return np.frombuffer(rows, np.float32).reshape(-1, self.width)


class Reader:
    """Turns a step's tensors into its rows of the record, in one call on their device.

    It keeps nothing of any answer, so threads may share one.
    """

    def __init__(self, columns: Columns, backend: str) -> None:
        """`backend` is that of `fused_readout`."""
        self.columns, self.backend = columns, backend
        self.blocks = [space.block for space in columns.spaces]
        self.widths = {space.block: len(space.basis) for space in columns.spaces}  # of the states
        self._bases: dict[torch.device, list[torch.Tensor]] = {}
        self._logged: set[type] = set()

    def prepare(self, device: torch.device) -> list[torch.Tensor]:
        """The spaces' bases on `device`. Call it before a step is captured in a graph there."""
        if device not in self._bases:
            # Never replaced, since another thread's reader or graph may hold their addresses.
            self._bases.setdefault(device, [s.basis.to(device) for s in self.columns.spaces])
        return self._bases[device]

    def direct(self, device: torch.device) -> CpuStep | None:
        """The shortest way to the kernel, if the "cpu" back end serves `device`."""
        if resolve_backend(self.backend, device) != "cpu" or len(self.blocks) > MAX_SPACES:
            return None
        return CpuStep(self.prepare(device), self.columns.tail)

    def of_last_steps(self, logits: torch.Tensor) -> LastSteps | None:
        """A direct reader for the last position of any logits [B, T, V] with this B and V."""
        direct, (batch, _, vocabulary) = self.direct(logits.device), logits.shape
        return direct.of_last_steps(batch, vocabulary, self.blocks).read if direct else None

    def give_up(self, error: Exception, rows: torch.Tensor | None = None) -> None:
        """A step that cannot be read costs its answers their scores, and nothing else.

        Its `rows` become NaN. Each kind of error is logged once.
        """
        if type(error) not in self._logged:
            _log.error("A step could not be read, so its answers get no score.", exc_info=error)
        self._logged.add(type(error))
        if rows is not None:
            mark_unread(rows)

    def read(
        self,
        logits: torch.Tensor,
        states: States,
        tokens: torch.Tensor | None = None,
        places: torch.Tensor | None = None,
        out: Readout | None = None,
    ) -> torch.Tensor:
        """The step's rows [B, width], in which nothing is forced.

        Args:
            logits: [B, V], as the model returned them.
            states: For each of `blocks`, those that produced them.
            tokens: [B], the chosen ids, if they are known.
            places: [B], the rows of `states` that count, if they hold others too.
            out: Where to write, if not to new memory.
        """
        bases = self.prepare(logits.device)
        read = [states[block] for block in self.blocks]
        inputs = Inputs(logits, read, bases, self.columns.tail, tokens, places)
        if out is None:
            out = Readout(bases[0].new_empty(logits.shape[0], self.columns.width))
        return read_step(inputs, self.backend, out).values


def mark_overrides(
    rows: torch.Tensor,
    logits: torch.Tensor,
    tokens: torch.Tensor,
    processing: Processing,
    first_choice: torch.Tensor | None = None,
) -> None:
    """Writes to a step's `rows` which stages overrode the model. Every engine judges by this.

    Args:
        rows: [B, width], which hold the chosen tokens' logits.
        logits: [B, V], raw.
        tokens: [B, 1], the chosen ids.
        processing: What led to them.
        first_choice: [B, 1], the ids of the largest logits, if those have been changed since.
    """
    stages, temperature, greedy = processing
    if greedy and len(stages) == 1:
        bits = (_shortfall(rows) < 0) * stages[0].bits  # the stage put the token first
    else:
        if first_choice is None:
            first_choice = logits.argmax(1, keepdim=True)
        stages = [Stage(bits, scores.to(rows.device)) for bits, scores in stages]
        chosen = in_range(tokens.to(rows.device), logits)
        bits = overriding(_shortfall(rows), first_choice, stages, chosen, temperature)
    rows[:, Columns.overrides, None] = bits


def mark_unread(rows: torch.Tensor) -> torch.Tensor:
    """Fills and returns the rows of a step that could not be read."""
    rows.fill_(math.nan)[:, Columns.overrides] = 0
    return rows


def in_range(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """A row whose token is never used, such as one that has finished, may hold any id."""
    return tokens.long().clamp(0, scores.shape[1] - 1)


def _shortfall(rows: torch.Tensor) -> torch.Tensor:
    """How far the chosen tokens' logits lie below the largest: [B, 1]."""
    return rows[:, Columns.token_logit, None] - rows[:, Columns.logit_max, None]


def project(states: torch.Tensor, basis: torch.Tensor, backend: str = "auto") -> Readout:
    """The `alignment` and `cone` of states [B, D] along a space's basis, with no logits to read."""
    return read_step(Inputs(states[:, :1], [states], [plain_basis(basis)]), backend)
