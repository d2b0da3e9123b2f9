"""The "cpu" back end."""

from __future__ import annotations

import torch

from .native import native, rows
from .result import Readout

INSTRUCTION_SETS = tuple(native.cpu_instruction_sets())  # fastest first


def readout(
    logits: torch.Tensor,
    hidden: torch.Tensor,
    basis: torch.Tensor,
    out: Readout,
    instruction_set: int = 0,
) -> None:
    native.cpu_readout(
        logits.shape[0],
        rows(logits),
        rows(hidden),
        basis.data_ptr(),
        basis.shape[1],
        out.values.data_ptr(),
        instruction_set,
        torch.get_num_threads(),
    )
