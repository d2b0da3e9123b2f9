"""What PEFT adapters do to a model beyond their weights."""

from __future__ import annotations

from typing import Any

from torch import nn


def adapter_settings(model: nn.Module) -> list[object]:
    """Which adapters are in use in each adapted layer, and how strongly."""
    return [_settings(module) for module in model.modules() if _is_adapted(module)]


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
