"""From the last block's output to logits, and the direction there that raises a token's logit."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import nn

from .anatomy import Anatomy, BlockOutput, UnsupportedModelError, state_of
from .passes import WrongGradientError, evaluating, up_to

_ROWS_PER_PASS = 64
_HEAD_PROBES = 16
_HEAD_TOLERANCE = 0.1  # of the logits' change; rounding the head's input to FP8 costs about 0.03


def token_cotangents(
    anatomy: Anatomy, token_ids: Sequence[int], stored_gain: bool = False
) -> torch.Tensor:
    """W_U[token] * gain as float64 [N, D], centred if the final norm centres.

    Both factors are measured by calling the modules, not read from their weights, so a norm that
    applies 1 + w and an adapted, quantized or offloaded head all come out right. With
    `stored_gain`, the norm's weight is taken as it stands. Call it under `differentiable`.
    """
    norm, norm_input, head_input = _find_final_norm(anatomy)
    rows = _head_rows(anatomy.head, head_input, token_ids)
    _require_true_rows(anatomy.head, head_input, token_ids, rows)
    if stored_gain:
        weight = getattr(norm, "weight", None)
        if weight is None or weight.is_meta:
            raise ValueError("The final norm has no stored gain, or it is offloaded.")
        return rows * _vector(weight.detach())
    gain, centres = measure_norm(norm, norm_input)
    cotangents = rows * gain
    return cotangents - cotangents.mean(1, keepdim=True) if centres else cotangents


def unembed(anatomy: Anatomy, states: torch.Tensor) -> torch.Tensor:
    """The final norm and then the head, from [N, D] to float32 [N, V] on the CPU."""
    with torch.no_grad(), evaluating(anatomy.model):
        norm, norm_input, head_input = _find_final_norm(anatomy)
        normed = norm(states[None].to(norm_input))
        logits: torch.Tensor = anatomy.head(normed.to(head_input))
    return logits[0].float().cpu()


def _find_final_norm(anatomy: Anatomy) -> tuple[nn.Module, torch.Tensor, torch.Tensor]:
    """The norm between the last block and the head, with a sample input of it and of the head."""
    calls: dict[nn.Module, tuple[torch.Tensor, BlockOutput]] = {}

    def keep(module: nn.Module, given: torch.Tensor, output: BlockOutput) -> BlockOutput:
        calls[module] = given, output
        return output

    norms = [
        module
        for module in (*anatomy.decoder.children(), *anatomy.model.children())
        if "norm" in type(module).__name__.lower()
    ]
    last = anatomy.blocks[-1]
    watchers = {module: functools.partial(keep, module) for module in (*norms, last, anatomy.head)}
    run = up_to(anatomy, anatomy.head, watchers)
    run(input_ids=torch.tensor([[anatomy.vocabulary // 2]], device=anatomy.device))

    state, head_input = state_of(calls[last][1]), calls[anatomy.head][0]
    if not state.isfinite().all():
        raise ValueError(f"The model's last block gives NaN or infinity in {state.dtype}.")
    for norm in norms:
        if norm in calls:
            norm_input, norm_output = calls[norm]
            if _parallel(norm_input, state) and _parallel(norm_output, head_input):
                return norm, norm_input, head_input
    raise UnsupportedModelError(
        f"{type(anatomy.model).__name__} does not pass its last block's output through one norm "
        "and then the head, so words cannot be turned into directions."
    )


def _parallel(a: BlockOutput, b: torch.Tensor) -> bool:
    if not isinstance(a, torch.Tensor) or a.shape != b.shape:
        return False
    return bool(torch.cosine_similarity(_vector(a), _vector(b), dim=0, eps=1e-30) > 0.999)


def _vector(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().double().flatten()


def measure_norm(norm: nn.Module, like: torch.Tensor) -> tuple[torch.Tensor, bool]:
    """The gain [D] that `norm` applies to one position shaped `like` this, and if it centres."""

    def apply(x: torch.Tensor) -> torch.Tensor:
        # Scaled up so that the norm's epsilon does not count.
        return _vector(norm((16 * x).to(like).view(like.shape)))

    # Every kind of norm maps a vector of mean 0 and variance 1 to gain * x + bias.
    x = (-1.0) ** torch.arange(like.shape[-1], dtype=torch.float64)
    x = (x - x.mean()) / x.std(correction=0)
    at_x = apply(x)
    gain = (at_x - apply(-x)) / (2 * x)
    centres = bool((apply(x + 1) - at_x).norm() < 0.1 * gain.norm())
    return gain, centres


def _head_rows(head: nn.Module, like: torch.Tensor, token_ids: Sequence[int]) -> torch.Tensor:
    rows = []
    with torch.enable_grad():
        for ids in torch.tensor(token_ids).split(_ROWS_PER_PASS):
            x = like.new_zeros(1, len(ids), like.shape[-1], requires_grad=True)
            logits = head(x)[0]
            picked = logits.gather(1, ids[:, None].to(logits.device))
            rows.append(torch.autograd.grad(picked.sum(), x)[0][0].cpu().double())
    return torch.cat(rows)


def _require_true_rows(
    head: nn.Module, like: torch.Tensor, token_ids: Sequence[int], rows: torch.Tensor
) -> None:
    """`rows` came from the head's backward pass, so they must predict its forward pass."""
    x = torch.randn(1, _HEAD_PROBES, like.shape[-1], generator=torch.Generator().manual_seed(0))
    x = (x * _vector(like).square().mean().sqrt()).to(like)
    ahead, behind = (head(side)[0][:, list(token_ids)].cpu().double() for side in (x, -x))
    measured, predicted = (ahead - behind) / 2, x[0].cpu().double() @ rows.T
    error = float((predicted - measured).norm() / max(predicted.norm(), measured.norm()))
    if error > _HEAD_TOLERANCE:
        raise WrongGradientError("the head", head, error)
