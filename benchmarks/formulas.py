"""The readout as people write it in PyTorch. Each returns entropy and cone."""

import torch
from torch.nn.functional import normalize, softplus


def _cone(alignment):
    return softplus(alignment.shape[1] ** 0.5 * normalize(alignment, dim=1)).norm(dim=1)


def eager(logits, hidden, basis):
    log_p = logits.log_softmax(1, dtype=torch.float32)
    return -(log_p.exp() * log_p).sum(1), _cone(normalize(hidden.float(), dim=1) @ basis)


def shifted(logits, hidden, basis):
    """One exponential for each logit, and no matrix product, so that all of it can fuse."""
    x = logits.float() - logits.amax(1, keepdim=True).float()
    weights = x.exp()
    mass = weights.sum(1)
    alignment = (hidden.float()[:, None, :] * basis.T).sum(2)
    return mass.log() - (weights * x).sum(1) / mass, _cone(alignment)


def shifted_with_matmul(logits, hidden, basis):
    return shifted(logits, hidden, basis)[0], _cone(hidden.float() @ basis)


def inputs(batch, vocabulary, width, dtype, device="cpu"):
    generator = torch.Generator(device).manual_seed(0)

    def noise(*shape):
        return torch.randn(shape, generator=generator, device=device)

    logits = 3 * noise(batch, vocabulary)
    logits[:, vocabulary // 3] = 16  # a likely token, so that the running maximum has to move
    basis = torch.linalg.qr(noise(width, 4)).Q.contiguous()
    return logits.to(dtype), noise(batch, width).to(dtype), basis


def require_right(entropy_and_cone, logits, hidden, basis):
    """No timing without a check. The bound is wide enough for the float32 baselines."""
    log_p = logits.double().log_softmax(1)
    want = -(log_p.exp() * log_p).sum(1), _cone(hidden.double() @ basis.double())
    for got, expected in zip(entropy_and_cone, want, strict=True):
        torch.testing.assert_close(got.double(), expected, atol=2e-3, rtol=0)
