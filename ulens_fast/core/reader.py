"""`Reader`: the half of a tracer that turns a step's tensors into its rows of the step record."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from ..ops import Inputs, Readout, Stage, arguments, read_step
from ..ops.arguments import at_last_position, plain_basis
from ..ops.reference import lifted, shortfall_of
from .flags import Processing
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
    overrides = arguments.OVERRIDES  # the bits of what overrode the model, by their causes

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
        states: States | None,
        tokens: torch.Tensor | None = None,
        places: torch.Tensor | None = None,
        out: Readout | None = None,
        processing: Processing | None = None,
        first: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The step's rows [B, width].

        Args:
            logits: [B, V] as the model returned them, or [B, T, V] of which the last counts.
            states: For each of `blocks`, those that produced them. Only `judge` gives None.
            tokens: The chosen ids, if they are known: [B], or [B, L] of which the last counts.
            places: [B], the rows of `states` that count, if they hold others too.
            out: Where to write, if not to new memory.
            processing: What led to the tokens, if it may have overridden the model.
            first: Int64 [B], to get the model's first choices, which `judge` needs.
        """
        read, bases = [], []
        if states is not None:
            read = list(map(states.__getitem__, self.blocks))
            bases = self._bases.get(logits.device) or self.prepare(logits.device)
        stages, temperatures = processing or ((), None)
        if len(stages) > 1 and first is None:
            first = logits.new_empty(len(logits), dtype=torch.long)
        last = stages[-1] if stages else None
        tail, only_tail = self.columns.tail, states is None
        inputs = Inputs(
            logits, read, bases, tail, tokens, places, first, last, temperatures, only_tail
        )
        rows = read_step(inputs, self.backend, out).values
        if len(stages) > 1:  # the kernel has given the last of them all the blame
            overridden = rows[:, Columns.overrides, None] != 0
            rows[:, Columns.overrides, None] = overridden * _blamed(rows, inputs, stages)
        return rows

    def judge(
        self,
        rows: torch.Tensor,
        logits: torch.Tensor,
        tokens: torch.Tensor,
        first: torch.Tensor,
        processing: Processing | None = None,
    ) -> None:
        """Completes `rows` that were read, with their `first` choices, before the tokens came.

        Of the logits, only those of the tokens need still be raw.
        """
        self.read(logits, None, tokens, None, Readout(rows), processing, first)


def _blamed(rows: torch.Tensor, inputs: Inputs, stages: Sequence[Stage]) -> torch.Tensor:
    """The bits [B, 1] of each stage that lifted the chosen token against its own input."""
    *earlier, last = stages
    step = at_last_position(inputs)
    logits, tokens, first_choices = step.logits, step.tokens, step.first_choices
    assert tokens is not None and first_choices is not None
    # A row whose token is never used, such as one that has finished, may hold any id.
    chosen = tokens[:, None].to(rows.device).long().clamp(0, logits.shape[1] - 1)

    def gap(scores: torch.Tensor, leader: torch.Tensor) -> torch.Tensor:
        return scores.gather(1, chosen) - scores.gather(1, leader)

    blamed, leader, shortfall = torch.zeros_like(chosen), first_choices[:, None], shortfall_of(rows)
    for stage in earlier:
        scores = stage.scores.to(rows.device)
        blamed |= lifted(shortfall, gap(scores, leader)) * stage.bits
        leader = scores.argmax(1, keepdim=True)
        shortfall = gap(scores, leader)
    final = gap(last.scores.to(rows.device), leader)
    if step.temperatures is not None:
        final = final / step.temperatures.to(rows.device)
    return blamed | lifted(shortfall, final) * last.bits


def mark_unread(rows: torch.Tensor) -> torch.Tensor:
    """Fills and returns the rows of a step that could not be read."""
    rows.fill_(math.nan)[:, Columns.overrides] = 0
    return rows


def project(states: torch.Tensor, basis: torch.Tensor, backend: str = "auto") -> Readout:
    """The `alignment` and `cone` of states [B, D] along a space's basis, with no logits to read."""
    return read_step(Inputs(states[:, :1], [states], [plain_basis(basis)]), backend)
