"""The step record: its columns, and the reader that fills them. Every engine uses these."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ..ops import Inputs, Readout, read_step, resolve_backend, result
from ..ops.checks import plain_basis
from ..ops.cpu import DirectReader
from .grounding import Grounding
from .reading import Floats
from .space import Space

States = Mapping[int, torch.Tensor]  # block -> its output [B, D] at the positions that are read


class Columns:
    """Where each quantity stands in a step's row of float32, as the kernel writes it."""

    entropy, logsumexp, cone = result.ENTROPY, result.LOGSUMEXP, result.CONE
    logit_max, logit_sum, logit_count = result.LOGIT_MAX, result.LOGIT_SUM, result.LOGIT_COUNT
    token_logit = result.TOKEN_LOGIT  # the chosen token's raw logit, or NaN if it is not known
    overrides = result.OVERRIDES  # the bits of what overrode the model, as `overriding` gives them

    def __init__(
        self, spaces: Sequence[Space], deepconf: bool = False, grounding: Grounding | None = None
    ) -> None:
        """The first of `spaces` is the one that is scored. A grounding's is read after them."""
        self.spaces = [*spaces] if grounding is None else [*spaces, grounding.space]
        sizes = (len(space.names) for space in self.spaces)
        edges = list(itertools.accumulate(sizes, initial=result.ALIGNMENT))
        self.alignment, *rest = itertools.starmap(slice, itertools.pairwise(edges))
        self.further, self.grounding = rest[: len(spaces) - 1], slice(edges[len(spaces)], edges[-1])
        self.top_logits = result.TOP_MEAN if deepconf else None  # the mean of the 20 largest
        self.tail = 2 + deepconf
        self.width = edges[-1] + self.tail

    def unpack(self, rows: bytes | bytearray) -> Floats:
        """The record [T, width] from its rows' bytes."""
        return np.frombuffer(rows, np.float32).reshape(-1, self.width)


class StepReader:
    """Turns a step's tensors into its rows of the record, in one call on their device.

    Example:
        rows = reader.read(logits, {block: states}, tokens)
        rows[:, -1:] = overriding(shortfall(rows), ...)  # if more than plain sampling applies
    """

    def __init__(self, columns: Columns, backend: str) -> None:
        """`backend` is that of `fused_readout`."""
        self.columns, self.backend = columns, backend
        self.blocks = [space.block for space in columns.spaces]
        self._bases: dict[torch.device, list[torch.Tensor]] = {}

    def prepare(self, device: torch.device) -> list[torch.Tensor]:
        """The spaces' bases on `device`. Call it before a step is captured in a graph there."""
        if device not in self._bases:
            # Never replaced, since another thread's reader or graph may hold their addresses.
            self._bases.setdefault(device, [s.basis.to(device) for s in self.columns.spaces])
        return self._bases[device]

    def direct(self, device: torch.device) -> DirectReader | None:
        """The shortest way to the kernel, if the "cpu" back end serves `device`."""
        if resolve_backend(self.backend, device) != "cpu" or len(self.blocks) > result.MAX_SPACES:
            return None
        return DirectReader(self.prepare(device), self.columns.tail)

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


def shortfall(rows: torch.Tensor) -> torch.Tensor:
    """How far the chosen tokens' logits lie below the largest: [B, 1]."""
    return rows[:, Columns.token_logit, None] - rows[:, Columns.logit_max, None]


def project(states: torch.Tensor, basis: torch.Tensor, backend: str = "auto") -> Readout:
    """The `alignment` and `cone` of states [B, D] along a space's basis, with no logits to read."""
    return read_step(Inputs(states[:, :1], [states], [plain_basis(basis)]), backend)
