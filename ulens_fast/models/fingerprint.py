"""Telling one set of weights from another without reading them all."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .anatomy import Anatomy

# A few contiguous runs touch few pages, which matters when weights are memory-mapped.
_RUNS, _RUN_LENGTH = 16, 64
_READ_WHOLE_UP_TO = 16384


def fingerprint(anatomy: Anatomy, token_ids: Sequence[int] = ()) -> str:
    """A digest of a sample of every weight, the head's rows for `token_ids`, and adapter settings.

    Values are hashed as float32, so a bfloat16 checkpoint matches itself loaded in float32.
    """
    digest = hashlib.sha256()
    settings = [
        anatomy.architecture,
        getattr(anatomy.config, "rope_parameters", None),
        [_adapter_state(module) for module in anatomy.model.modules() if _is_adapter(module)],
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
    """A far cheaper value that changes when weights are replaced or trained or adapters switch."""
    marks: list[object] = []
    for module in model.modules():
        if _is_adapter(module):
            marks.append(_adapter_state(module))
        for weight in module._parameters.values():
            if weight is not None and not weight.is_meta:
                marks.append((id(weight), 0 if weight.is_inference() else weight._version))
    return marks


def _is_adapter(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def _adapter_state(layer: Any) -> list[object]:
    # PEFT serves `adapter_names=`, an adapter for each row, through pre-hooks.
    per_row = [
        getattr(hook, "keywords", {}).get("adapter_names")
        for hook in layer._forward_pre_hooks.values()
    ]
    return [
        list(layer.active_adapters),
        layer.disable_adapters,
        repr(vars(layer).get("scaling")),
        [names for names in per_row if names],
    ]


def _weights(model: nn.Module) -> Iterator[tuple[nn.Module, torch.Tensor]]:
    for path, module in model.named_modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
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
    step = (tensor.numel() - _RUN_LENGTH) // (_RUNS - 1)
    if tensor.is_contiguous():
        return tensor.view(-1).unfold(0, _RUN_LENGTH, step)
    places = torch.arange(_RUNS)[:, None] * step + torch.arange(_RUN_LENGTH)
    return tensor[torch.unravel_index(places, tensor.shape)]
