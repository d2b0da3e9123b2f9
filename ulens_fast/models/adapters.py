"""What PEFT adapters do to a model beyond their weights."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn


def adapter_settings(model: nn.Module) -> list[object]:
    """Which adapters are in use in each adapted layer, and how strongly."""
    return [_settings(module) for module in model.modules() if _is_adapted(module)]


def adapters_in_use(
    model: nn.Module, tensors: Mapping[str, torch.Tensor]
) -> tuple[dict[str, torch.Tensor], list[object]]:
    """The model's `tensors` without those of idle adapters, and the strengths of the others.

    Neither shows what an adapter was named. With none in use, the tensors are the base model's.
    """
    places: dict[str, int | None] = {}  # an adapter's path -> its place among the active ones
    strengths: list[object] = []
    layer: Any
    for path, layer in model.named_modules():
        if _is_adapted(layer):
            active = _active_in(layer)
            for kind in (*layer.adapter_layer_names, *layer.other_param_names):
                held = getattr(layer, kind, None)
                for name in held if isinstance(held, (nn.ModuleDict, nn.ParameterDict)) else ():
                    places[f"{path}.{kind}.{name}"] = active.index(name) if name in active else None
            strengths += [vars(layer).get("scaling", {}).get(name) for name in active]
    kept = {}
    for name, tensor in tensors.items():
        owner = next((path for path in _paths_to(name) if path in places), None)
        if owner is None:
            kept[name.replace(".base_layer", "").replace(".original_module", "")] = tensor
        elif places[owner] is not None:
            kept[f"{owner.rpartition('.')[0]}.{places[owner]}{name.removeprefix(owner)}"] = tensor
    return kept, strengths


def _active_in(layer: Any) -> list[str]:
    if layer.disable_adapters or getattr(layer, "merged", False):
        return []
    hooks = [layer._forward_pre_hooks[key] for key in _hooks_by_row(layer)]
    by_row = sorted({name for hook in hooks for name in hook.keywords["adapter_names"]})
    return by_row or list(layer.active_adapters)


def _paths_to(name: str) -> Iterator[str]:
    return itertools.accumulate(name.split("."), lambda path, part: f"{path}.{part}")


def input_dependent_adapter(wrapper: Any) -> str | None:
    """The name of an adapter that acts in the PEFT wrapper, where only `generate` would see it."""
    for name, config in wrapper.peft_config.items():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            return str(name)
    return None


def has_adapters_by_row(model: nn.Module) -> bool:
    """Whether PEFT is serving `adapter_names=`, which it does through pre-hooks."""
    return any(_hooks_by_row(module) for module in model.modules())


def drop_adapters_by_row(model: nn.Module) -> None:
    """PEFT removes those hooks only if its call succeeds. Left on, they would serve the next."""
    for module in model.modules():
        for key in _hooks_by_row(module):
            del module._forward_pre_hooks[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)


def _is_adapted(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def _settings(layer: Any) -> list[object]:
    scaling = repr(vars(layer).get("scaling"))
    return [list(layer.active_adapters), layer.disable_adapters, scaling, _hooks_by_row(layer)]


def _hooks_by_row(module: nn.Module) -> list[int]:
    hooks = list(module._forward_pre_hooks.items())
    return [key for key, hook in hooks if "adapter_names" in getattr(hook, "keywords", ())]
