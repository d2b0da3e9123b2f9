"""`ulens-fast`, with float32 linear layers on the CPU computed by oneDNN instead of MKL.

The arithmetic is the same up to rounding. For a dozen rows, which is what a batch shrinks to
while its longest answers finish, MKL took 2.4 times as long on an Ice Lake Xeon.
"""

from __future__ import annotations

import sys

import torch

from ulens_fast.cli import main


def use_onednn() -> None:
    plain = torch.nn.Linear.forward

    def forward(self: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled() or not x.is_cpu or x.dtype is not torch.float32:
            return plain(self, x)
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")

    if torch.backends.mkldnn.is_available():
        torch.nn.Linear.forward = forward


if __name__ == "__main__":
    use_onednn()
    sys.exit(main())
