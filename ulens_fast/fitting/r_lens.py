"""The R-lens's three stop-gradients, which leave every forward value as it is.

The rules are those of github.com/safety-research/jpp_lens.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ..models.anatomy import UnsupportedModelError
from ..models.unembedding import measure_norm

Slope = Callable[[Any, torch.Tensor, torch.Tensor], torch.Tensor]  # of a module, input and output


class RelevanceRules:
    """Each rule makes a module's gradient a fixed multiple of what comes back to it."""

    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        self._slopes: dict[nn.Module, Slope] = {}
        self._gains: dict[nn.Module, torch.Tensor] = {}
        self._halved: list[nn.Module] = []
        for block in blocks:
            # A block's own children only: the norms inside attention keep their true gradient.
            norms = [child for child in block.children() if "norm" in _kind(child)]
            if not norms or not all("rmsnorm" in _kind(norm) for norm in norms):
                raise _refusal(block, "does not use RMSNorm")
            self._slopes |= dict.fromkeys(norms, self._norm_slope)
            mlp, activation = _gated_mlp(block)
            self._slopes[activation] = _gate_slope
            self._halved.append(mlp)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """For this thread's forward passes. Hooks serve here, as they keep a block's offloading."""
        thread, unseen = threading.get_ident(), set(self._slopes)

        def hook(module: nn.Module, inputs: tuple[torch.Tensor, ...], y: torch.Tensor) -> Any:
            if threading.get_ident() != thread or not y.requires_grad:
                return None
            unseen.discard(module)
            x, y = inputs[0].to(y.device), y.detach()
            with torch.no_grad():
                slope = self._slopes[module](module, x, y).to(y.dtype)
            return y + (x - x.detach()).to(y.dtype) * slope

        def halve(_module: nn.Module, _inputs: object, y: torch.Tensor) -> Any:
            # Only a linear layer lies between the gated product and here.
            return y.detach() + (y - y.detach()) / 2 if threading.get_ident() == thread else None

        with contextlib.ExitStack() as hooks:
            for module in self._halved:
                hooks.enter_context(module.register_forward_hook(halve))
            for module in self._slopes:
                hooks.enter_context(module.register_forward_hook(hook))
            yield
        if unseen:
            raise _refusal(unseen.pop(), "was passed over by compiled or fused code")

    def _norm_slope(self, norm: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """gain / rms, where the rms is found from the output, whatever the norm's epsilon."""
        if norm not in self._gains:
            self._gains[norm] = measure_norm(norm, x[:1, :1])[0].float().to(y.device)
        gain = self._gains[norm]
        before, after = (v.norm(dim=-1, keepdim=True) for v in (x * gain, y.float()))
        return gain * after / before.clamp(min=1e-30)


def _gate_slope(activation: nn.Module, z: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    """act(z) / z, which both SiLU and GELU take to a half at 0."""
    z = z.float()
    return torch.where(z.abs() > 1e-20, activation.forward(z) / z, 0.5)


def _gated_mlp(block: nn.Module) -> tuple[nn.Module, nn.Module]:
    """The block's MLP, and its activation."""
    mlp: Any = getattr(block, "mlp", None)
    parts = dict(mlp.named_children()) if isinstance(mlp, nn.Module) else {}
    activations = [m for m in parts.values() if "silu" in _kind(m) or "gelu" in _kind(m)]
    has_experts = any("expert" in name for name, _ in block.named_modules())
    others = parts.keys() - {"up_proj", "down_proj", "act_fn", "activation_fn"}
    if has_experts or len(activations) != 1 or others not in ({"gate_proj"}, {"gate_up_proj"}):
        raise _refusal(block, "does not have one dense MLP gated by SiLU or GELU")
    return mlp, activations[0]


def _kind(module: nn.Module) -> str:
    return type(module).__name__.lower()


def _refusal(module: nn.Module, why: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"The R-lens cannot be fitted here: {type(module).__name__} {why}. The J-lens can."
    )
