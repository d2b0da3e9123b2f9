"""Which of `generate`'s modes can be read, and when."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from ...models.anatomy import (
    CACHE_NAMES,
    Anatomy,
    UnsupportedModelError,
    has_adapters_by_row,
    refuse_input_dependent_adapters,
)
from ...models.patch import require_attributes

if TYPE_CHECKING:
    from transformers import Cache, GenerationConfig, PreTrainedModel

_READ_LIVE = ("greedy_search", "sample")
_READ_AFTERWARDS = ("beam_search", "beam_sample", "assisted_generation")

_REPLAYABLE_INPUTS = {
    "inputs",
    "input_ids",
    "inputs_embeds",
    "attention_mask",
    "negative_prompt_ids",
    "negative_prompt_attention_mask",
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
}


def require_standard_generate(model: PreTrainedModel) -> None:
    """Refuses a model that decodes with a loop of its own."""
    from transformers import GenerationMixin

    require_attributes(GenerationMixin, "_sample")
    # A repository's custom_generate replaces the method with a partial.
    replaced = isinstance(model.generate, functools.partial) and "model" in model.generate.keywords
    if replaced or type(model)._sample is not GenerationMixin._sample:
        raise UnsupportedModelError(
            f"{type(model).__name__} decodes with a custom generate function, whose steps "
            "cannot be read."
        )


def refuse_unreadable_call(model: PreTrainedModel, arguments: Mapping[str, object]) -> None:
    """Raises NotImplementedError for arguments of `generate` under which no step can be read."""
    from transformers.generation.utils import is_deepspeed_zero3_enabled, is_fsdp_managed_module

    # PEFT lends its wrapper's method for the call, which shows a wrapper added after attach.
    wrapper = getattr(model.prepare_inputs_for_generation, "__self__", None)
    if hasattr(type(wrapper), "get_base_model"):
        refuse_input_dependent_adapters(wrapper)
    if arguments.get("custom_generate") is not None:
        raise _refusal("custom_generate", "its steps cannot be told from other forward passes")
    if arguments.get("cache_implementation") == "paged":
        raise _refusal('cache_implementation="paged"', "call generate_batch instead")
    synced = arguments.get("synced_gpus")
    if synced is None and torch.distributed.is_available() and torch.distributed.is_initialized():
        sharded = is_fsdp_managed_module(model) or is_deepspeed_zero3_enabled()
        synced = sharded and torch.distributed.get_world_size() > 1
    if synced:
        raise _refusal("synced_gpus", "one rank may need a forward pass that the others do not")


def is_read_live(settings: GenerationConfig, arguments: Mapping[str, object]) -> bool:
    """False for modes that need a teacher-forced pass afterwards. Raises for any other."""
    mode = settings.get_generation_mode(arguments.get("assistant_model")).value
    if mode not in _READ_LIVE + _READ_AFTERWARDS:
        raise _refusal(mode, "it runs as a custom generate function")
    return mode in _READ_LIVE


def why_not_replayable(
    anatomy: Anatomy, settings: GenerationConfig, arguments: Mapping[str, Any]
) -> str | None:
    """Why a pass over the prompt's tokens or embeddings would not give the same states, if so."""
    if settings.token_healing:
        return "token_healing"
    if has_adapters_by_row(anatomy.model):
        return "adapter_names"
    multimodal = anatomy.config is not anatomy.model.config
    for name, value in arguments.items():
        if name in _REPLAYABLE_INPUTS or not _holds_tensors(value):
            continue
        if not (multimodal and name.endswith("token_type_ids") and not value.any()):
            return name
    prompt, mask = prompt_of(arguments), arguments.get("attention_mask")
    if prompt is None:
        return "an empty prompt"
    if mask is not None and mask.shape[1] != prompt.shape[1]:
        return "a reused cache whose tokens are not in input_ids"
    if cache_of(arguments) is not None and prompt.ndim == 2:
        for medium in ("image", "video", "audio"):
            placeholder = getattr(anatomy.model.config, f"{medium}_token_id", None)
            if placeholder is not None and (prompt == placeholder).any():
                return f"a reused cache that holds {medium} input"
    return None


def refusal_to_replay(obstacle: str) -> NotImplementedError:
    """The error for a mode that is read afterwards, when `obstacle` prevents that."""
    return _refusal(
        f"beam search or assisted decoding with {obstacle}", "use greedy decoding or sampling"
    )


def ids_of(arguments: Mapping[str, Any]) -> torch.Tensor | None:
    """The prompt's token ids, which `generate` takes under two names."""
    ids: torch.Tensor | None = arguments.get("input_ids")
    return arguments.get("inputs") if ids is None else ids


def prompt_of(arguments: Mapping[str, Any]) -> torch.Tensor | None:
    """What the model reads as the prompt: embeddings [B, P, D] if given, or else ids [B, P]."""
    embeddings: torch.Tensor | None = arguments.get("inputs_embeds")
    return ids_of(arguments) if embeddings is None else embeddings


def cache_of(arguments: Mapping[str, Any]) -> Cache | None:
    """The key-value cache among `generate`'s arguments, under any of its names, or None."""
    return next((arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None), None)


def _holds_tensors(value: object) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return any(map(_holds_tensors, value))
    return torch.is_tensor(value)


def _refusal(what: str, why: str) -> NotImplementedError:
    return NotImplementedError(
        f"ulens_fast cannot read {what}: {why}. Detach the lens to decode without readings."
    )
