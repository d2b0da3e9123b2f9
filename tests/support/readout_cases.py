"""Inputs for every back end, and what float64 says their readings are."""

import importlib.util
import math

import numpy as np
import pytest
import torch

from tests.support.gpu import DEVICE
from ulens_fast.ops import Readout

DTYPES = [torch.float32, torch.bfloat16, torch.float16]

not_interpreted = pytest.mark.skipif(
    torch.cuda.is_available() or not importlib.util.find_spec("triton"),
    reason="needs Triton's interpreter",
)


def fill(kernel, inputs, earlier=None):
    """The rows that a back end's own function writes, between two that it must leave alone."""
    width = 6 + sum(basis.shape[1] for basis in inputs.bases) + inputs.tail
    width = width if earlier is None else earlier.shape[1]
    values = torch.full((len(inputs.logits) + 2, width), 12345.0, device=inputs.logits.device)
    if earlier is not None:
        values[1:-1] = earlier
    kernel(inputs, Readout(values[1:-1]))
    assert (values[[0, -1]] == 12345).all()
    return values[1:-1].cpu()


def on_gpu(tensor):
    """A copy with the same strides and the same offset, and so the same alignment."""
    whole = tensor.new_empty(0).set_(tensor.untyped_storage()).to(DEVICE)
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def logit_rows(vocabulary, seed=0):
    """One row of each kind: flat, peaked, shifted, rising, falling and masked."""
    noise = torch.randn(12, vocabulary, generator=torch.Generator().manual_seed(seed))
    ramp = torch.linspace(-60, 60, vocabulary)
    rows = {
        "constant": torch.full((vocabulary,), -20.0),
        "flat": 0.01 * noise[0],
        "usual": 3 * noise[1],
        "cold": 30 * noise[2],
        "peak last": noise[3].index_fill(0, torch.tensor(vocabulary - 1), 25),
        "peak inside": noise[4].index_fill(0, torch.tensor(vocabulary * 2 // 3), 7),
        "shifted up": 2 * noise[5] + 10_000,
        "shifted down": 2 * noise[6] - 190,
        "rising": noise[7] + ramp,
        "falling": noise[8] - ramp,
        "masked start": noise[9].masked_fill(
            torch.arange(vocabulary) < vocabulary * 0.7 - 1, -math.inf
        ),
        "masked at random": noise[10].masked_fill(noise[11] > noise[11].median(), -math.inf),
    }
    return torch.stack(list(rows.values()))


def state_and_basis(batch, width, directions, seed=0):
    generator = torch.Generator().manual_seed(seed)
    hidden = torch.randn(batch, width, generator=generator)
    hidden[::2, width // 2] *= 300  # real states have a few huge dimensions
    basis = torch.randn(width, directions, generator=generator)
    return hidden, torch.linalg.qr(basis).Q.contiguous() if width >= directions else basis / 8


def expected(logits, hidden, basis):
    x, h, u = (tensor.detach().cpu().double().numpy() for tensor in (logits, hidden, basis))
    readings = []
    for row, state in zip(x, h, strict=True):
        row = row[row != -np.inf]
        logsumexp = row.max() + np.log(np.exp(row - row.max()).sum())
        log_p = (row - row.max()) - np.log(np.exp(row - row.max()).sum())
        alignment = u.T @ unit(state)
        readings.append(
            {
                "entropy": -(np.exp(log_p) * log_p).sum(),
                "logsumexp": logsumexp,
                "logit_max": row.max(),
                "logit_sum": row.sum(),
                "magnitude": np.abs(row).sum(),
                "logit_count": len(row),
                "alignment": alignment,
                "cone": np.linalg.norm(softplus(alignment)),
            }
        )
    return {name: np.array([row[name] for row in readings]) for name in readings[0]}


def unit(x):
    return x / np.linalg.norm(x) if x.any() else x


def softplus(alignment):
    return np.logaddexp(0, math.sqrt(len(alignment)) * unit(alignment))


def assert_right(result, logits, hidden, basis):
    want = expected(logits, hidden, basis)
    for name, rtol, atol in [
        ("entropy", 0, 1e-4),
        ("logsumexp", 2e-7, 1e-4),
        ("logit_max", 0, 0),
        ("logit_count", 0, 0),
        ("alignment", 0, 1e-6),
        ("cone", 0, 1e-5),
    ]:
        got = getattr(result, name)
        assert got.dtype == torch.float32
        np.testing.assert_allclose(got.cpu().numpy(), want[name], rtol, atol, err_msg=name)
    assert (result.entropy >= 0).all()
    in_range = want["magnitude"] < 1e38
    error = np.abs(result.logit_sum.cpu().numpy() - want["logit_sum"])
    assert (error <= 2e-6 * want["magnitude"])[in_range].all()
