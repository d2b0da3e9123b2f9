"""The baseline that Triton's tutorials suggest: one program for each row."""

import torch
import triton
import triton.language as tl


@triton.jit
def _kernel(logits, hidden, basis, entropy, cone, vocabulary: tl.constexpr, width: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    top, mass, weighted = -1e30, 0.0, 0.0
    for start in range(0, vocabulary, 16384):
        index = start + tl.arange(0, 16384)
        x = tl.load(logits + row * vocabulary + index, index < vocabulary, -6e4).to(tl.float32)
        higher = tl.maximum(top, tl.max(x, 0))
        e, scale = tl.exp(x - higher), tl.exp(top - higher)
        mass, weighted = mass * scale + tl.sum(e, 0), weighted * scale + tl.sum(e * x, 0)
        top = higher
    tl.store(entropy + row, top + tl.log(mass) - weighted / mass)

    k, dots = tl.arange(0, 4), tl.zeros((4,), tl.float32)
    for start in range(0, width, 2048):
        d = start + tl.arange(0, 2048)
        h = tl.load(hidden + row * width + d, d < width, 0.0).to(tl.float32)
        u = tl.load(basis + d[:, None] * 4 + k[None, :], (d < width)[:, None], 0.0)
        dots += tl.sum(h[:, None] * u, 0)
    softplus = tl.log(1 + tl.exp(2 * dots / tl.sqrt(tl.sum(dots * dots, 0))))
    tl.store(cone + row, tl.sqrt(tl.sum(softplus * softplus, 0)))


def row_per_program(logits, hidden, basis):
    entropy, cone = torch.empty(2, len(logits), device=logits.device)
    sizes = logits.shape[1], hidden.shape[1]
    _kernel[(len(logits),)](logits, hidden, basis, entropy, cone, *sizes, num_warps=16)
    return entropy, cone
