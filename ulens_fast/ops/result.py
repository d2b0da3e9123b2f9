"""What the kernels take, and what `fused_readout` returns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

MAX_DIRECTIONS = 32
MAX_SPACES = 8  # in one call
TOP_LOGITS = 20

# Columns of `Readout.values`, in the order of `Column` in csrc/readout.h.
ENTROPY, LOGSUMEXP, LOGIT_MAX, LOGIT_SUM, LOGIT_COUNT, CONE, ALIGNMENT = range(7)
# A step's row has further spaces' alignments next, and ends with the last two of these, or all.
TOP_MEAN, TOKEN_LOGIT, OVERRIDES = -3, -2, -1


class Inputs(NamedTuple):
    """Those of one call. A kernel gets them checked, on one device, and with contiguous rows.

    Attributes:
        logits: [B, V], with B and V above 0.
        states: For each space, [B, D], or with `places` [N, D]. N is the same for all.
        bases: For each space, contiguous float32 [D, K].
        tail: How many columns follow the alignments: 0, 2 or 3.
        tokens: The chosen ids [B], as int32 or int64. Without one in range, its logit is NaN.
        places: Likewise, the row of the states that is behind each row of logits.
    """

    logits: torch.Tensor
    states: Sequence[torch.Tensor]
    bases: Sequence[torch.Tensor]
    tail: int = 0
    tokens: torch.Tensor | None = None
    places: torch.Tensor | None = None


class Readout:
    """The readings of B rows, all float32. Pass it back as `out=` to reuse its memory.

    Each is a view of `values` [B, 6 + K], so that a step is stored or copied in one piece.
    """

    def __init__(self, values: torch.Tensor, owns_scratch: bool = True) -> None:
        self.values = values
        # What the GPU kernels merge through, by (B, size of a row).
        self.scratch: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] | None
        self.scratch = {} if owns_scratch else None

    @property
    def entropy(self) -> torch.Tensor:
        """[B], in nats."""
        return self.values[:, ENTROPY]

    @property
    def logsumexp(self) -> torch.Tensor:
        """[B]."""
        return self.values[:, LOGSUMEXP]

    @property
    def logit_max(self) -> torch.Tensor:
        """[B]."""
        return self.values[:, LOGIT_MAX]

    @property
    def logit_sum(self) -> torch.Tensor:
        """[B], over the logits that are not -inf."""
        return self.values[:, LOGIT_SUM]

    @property
    def logit_count(self) -> torch.Tensor:
        """[B], how many logits are not -inf."""
        return self.values[:, LOGIT_COUNT]

    @property
    def cone(self) -> torch.Tensor:
        """[B]."""
        return self.values[:, CONE]

    @property
    def alignment(self) -> torch.Tensor:
        """[B, K]."""
        return self.values[:, ALIGNMENT:]

    def __repr__(self) -> str:
        return f"Readout(entropy={self.entropy}, cone={self.cone})"
