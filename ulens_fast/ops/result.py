"""What `fused_readout` returns."""

from __future__ import annotations

import torch

MAX_DIRECTIONS = 32

# Columns of `Readout.values`, in the order of `Column` in csrc/readout.h.
ENTROPY, LOGSUMEXP, LOGIT_MAX, LOGIT_SUM, LOGIT_COUNT, CONE, ALIGNMENT = range(7)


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
