"""Telling one set of weights from another without reading them all."""

from __future__ import annotations

import collections
import hashlib
import json
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from .adapters import adapter_settings
from .anatomy import Anatomy
from .passes import finish_loading

# A few contiguous runs touch few pages, which matters when weights are memory-mapped.
_RUNS, _RUN_LENGTH = 16, 64
_READ_WHOLE_UP_TO = 16384
# Settings that change the states with the weights unchanged. The whole config cannot serve, as
# its fields come and go between transformers releases.
_SETTINGS = (
    "activation_function",
    "attention_multiplier",
    "attn_logit_softcapping",
    "embedding_multiplier",
    "hidden_act",
    "hidden_activation",
    "layer_norm_epsilon",
    "norm_topk_prob",
    "num_experts_per_tok",
    "query_pre_attn_scalar",
    "residual_multiplier",
    "rms_norm_eps",
    "rope_parameters",
    "routed_scaling_factor",
    "sliding_window",
)


def fingerprint(anatomy: Anatomy, token_ids: Sequence[int] = ()) -> str:
    """A digest of a sample of every weight, the head's rows for `token_ids`, and settings.

    Values are hashed as float32, so a bfloat16 checkpoint matches itself loaded in float32.
    """
    finish_loading(anatomy.model)
    digest = hashlib.sha256()
    settings = [
        anatomy.architecture,
        {name: value for name in _SETTINGS if (value := vars(anatomy.config).get(name))},
        adapter_settings(anatomy.model),
    ]
    digest.update(json.dumps(settings, sort_keys=True, default=str).encode())
    head = {id(module) for module in anatomy.head.modules()}
    for module, tensor in _weights(anatomy.model):
        parts = [_sample(tensor)]
        if id(module) in head and tensor.ndim == 2 and len(tensor) > max(token_ids, default=0):
            parts.append(tensor[list(token_ids)])
        digest.update(repr(tuple(tensor.shape)).encode())
        for part in parts:
            digest.update(part.to("cpu", torch.float32).numpy().tobytes())
    return digest.hexdigest()


def revision(model: nn.Module) -> list[object]:
    """A far cheaper value that changes when weights are trained or replaced, or adapters switch.

    It looks at the first values of each weight, since fused optimizers and writes through `.data`
    leave a tensor's version counter as it was.
    """
    firsts = collections.defaultdict(list)
    with torch.no_grad():
        for weight in model.parameters():
            if type(weight) is nn.Parameter and weight.is_contiguous() and not weight.is_meta:
                count = min(weight.numel(), _RUN_LENGTH)
                firsts[weight.device, weight.dtype].append(weight.as_strided((count,), (1,)))
        values = [torch.cat(parts).view(torch.uint8).cpu().numpy() for parts in firsts.values()]
    return [adapter_settings(model), *(part.tobytes() for part in values)]


def _weights(model: nn.Module) -> Iterator[tuple[nn.Module, torch.Tensor]]:
    for path, module in model.named_modules():
        for name, tensor in (
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        ):
            if name not in module._non_persistent_buffers_set:
                stored = _offloaded(model, path, name) if tensor.is_meta else tensor
                yield module, stored.detach()


def _offloaded(model: nn.Module, path: str, name: str) -> torch.Tensor:
    """The value that accelerate keeps for a weight, on the hook of its module or of a parent."""
    hook = getattr(model.get_submodule(path), "_hf_hook", None)
    for part in getattr(hook, "hooks", [hook]):
        if getattr(part, "offload", False):
            stored: torch.Tensor = part.weights_map[name]
            return stored
    if not path:
        raise ValueError(f"Weight {name} is on the meta device and has no values; load it first.")
    parent, _, child = path.rpartition(".")
    return _offloaded(model, parent, f"{child}.{name}")


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    if hasattr(tensor, "__tensor_flatten__"):  # a quantized subclass: sample what it wraps
        inner = [_sample(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
        return torch.cat([part.float().flatten() for part in inner])
    if tensor.numel() <= _READ_WHOLE_UP_TO:
        return tensor
    # Stacked experts can be tuned one at a time, so each gets a sample of its own.
    slices = len(tensor) if tensor.ndim == 3 and tensor[0].numel() >= _RUNS * _RUN_LENGTH else 1
    size = tensor.numel() // slices
    step = (size - _RUN_LENGTH) // (_RUNS - 1)
    runs = _RUNS if slices == 1 else 1
    if tensor.is_contiguous():
        return tensor.view(slices, size).unfold(1, _RUN_LENGTH, step)[:, :runs]
    starts = torch.arange(slices)[:, None] * size + torch.arange(runs) * step
    return tensor[torch.unravel_index(starts[..., None] + torch.arange(_RUN_LENGTH), tensor.shape)]
