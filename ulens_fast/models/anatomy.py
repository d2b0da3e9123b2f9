"""The parts and adapters of a causal language model, found by structure."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..core.space import ModelShape

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

BlockOutput = torch.Tensor | tuple[torch.Tensor, ...] | list[torch.Tensor]

CACHE_NAMES = ("cache", "past_key_values", "cache_params")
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

BLOCK_DID_NOT_RUN = "The readout block did not run. If it was replaced, attach again."

_has_run: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the models that `finish_loading` ran


class UnsupportedModelError(TypeError):
    """The model is not a decoder-only transformers language model that can be read."""


@dataclass(frozen=True)
class Anatomy:
    """`model` is the transformers model itself, inside any PEFT or `torch.compile` wrapper."""

    model: PreTrainedModel
    decoder: nn.Module
    blocks: nn.ModuleList
    head: nn.Module
    config: PreTrainedConfig  # of the text tower

    @classmethod
    def of(cls, wrapped: object) -> Anatomy:
        """Finds the parts. Raises UnsupportedModelError for a model that cannot be read."""
        model = _unwrap(wrapped)
        name = type(model).__name__
        if model.config.is_encoder_decoder:
            raise UnsupportedModelError(
                f"{name} is an encoder-decoder model; only decoder-only models can be read."
            )
        head = model.get_output_embeddings()
        if head is None or not model.can_generate():
            raise UnsupportedModelError(
                f"{name} has no language-model head that generates text; "
                "load the model with AutoModelForCausalLM."
            )
        config = model.config.get_text_config(decoder=True)
        if getattr(config, "use_bidirectional_attention", None) in (True, "all"):
            raise UnsupportedModelError(
                f"{name} reads its prompt in both directions; only causal models can be read."
            )
        decoder, blocks = _find_blocks(model, getattr(config, "num_hidden_layers", None))
        return cls(model, decoder, blocks, head, config)

    @property
    def architecture(self) -> str:
        """The text tower's model type, such as "llama"."""
        return str(self.config.model_type)

    @property
    def width(self) -> int:
        """D, the size of a state."""
        return int(self.config.hidden_size)

    @property
    def depth(self) -> int:
        """How many blocks there are."""
        return len(self.blocks)

    @property
    def configs(self) -> tuple[object, ...]:
        """Wherever the ids of its padding, opening and closing tokens may be set."""
        return self.model.generation_config, self.config

    @property
    def shape(self) -> ModelShape:
        """What a space or a lens must agree with."""
        return ModelShape(self.architecture, self.width, self.depth)

    @property
    def settings(self) -> dict[str, object]:
        """The fields of its config that decide its states, beside its weights."""
        return {name: value for name in _SETTINGS if (value := vars(self.config).get(name))}

    @property
    def vocabulary(self) -> int:
        """How many token ids the model can take as input."""
        return int(self.model.get_input_embeddings().weight.shape[0])

    @property
    def max_tokens(self) -> float:
        """The longest input. Learned positions run out; rotary ones do not."""
        if getattr(self.config, "rope_parameters", None):
            return math.inf
        return getattr(self.config, "max_position_embeddings", None) or math.inf

    @property
    def rescales_after(self) -> float:
        """The length past which LongRoPE or dynamic RoPE changes every position of a pass."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        limits = [math.inf]
        for settings in (rope, *(kind for kind in rope.values() if isinstance(kind, dict))):
            if settings.get("rope_type") == "longrope":
                limits.append(settings["original_max_position_embeddings"])
            elif "dynamic" in settings.get("rope_type", ""):
                limits.append(self.config.max_position_embeddings)
        return min(limits)

    @property
    def device(self) -> torch.device:
        """Where token ids go in. Offloaded embeddings fetch theirs from the CPU."""
        device = self.model.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def is_sharded(self) -> bool:
        """Whether this process holds only a share of the weights."""
        return any(hasattr(weight, "device_mesh") for weight in self.model.parameters())

    @property
    def cache_name(self) -> str:
        """The name under which the model takes and returns its cache."""
        accepted = inspect.signature(self.model.forward).parameters
        return next((name for name in CACHE_NAMES if name in accepted), "past_key_values")

    def provenance(self) -> dict[str, object]:
        """What a space or a lens records of the model that it was made for."""
        return {
            "model": str(self.model.name_or_path),
            "architecture": self.architecture,
            "depth": self.depth,
            "dtype": str(self.model.dtype).removeprefix("torch."),
        }

    def require_tokens(self, texts: Iterable[list[int]]) -> None:
        """Raises if a tokenizer has given an id that the model does not have."""
        if (largest := max(map(max, texts))) >= self.vocabulary:
            raise ValueError(
                f"The tokenizer gives id {largest}, but the model has {self.vocabulary} "
                "tokens; pass the model's own tokenizer."
            )

    def readout_block(self, block: int | None = None) -> int:
        """`block` once checked, or by default the one two thirds of the way up."""
        if block is None:
            return round(2 * self.depth / 3) - 1
        if isinstance(block, bool) or not isinstance(block, int) or not 0 <= block < self.depth:
            raise ValueError(
                f"block must be an integer from 0 to {self.depth - 1} for this model, "
                f"not {block!r}."
            )
        return block

    def checked_blocks(self, blocks: Iterable[int] | None) -> tuple[int, ...]:
        """`blocks` in rising order and each once, or by default the readout block."""
        if blocks is None:
            return (self.readout_block(),)
        if isinstance(blocks, str) or not isinstance(blocks, Iterable):
            raise TypeError(f"blocks must be a list or a range of blocks, not {blocks!r:.60}.")
        if not (checked := {self.readout_block(block) for block in blocks}):
            raise ValueError("blocks is empty; name at least one.")
        return tuple(sorted(checked))


def state_of(block_output: BlockOutput) -> torch.Tensor:
    """The residual stream [B, T, D] in what a block returns."""
    state = block_output[0] if isinstance(block_output, (tuple, list)) else block_output
    if state.ndim != 3:
        raise UnsupportedModelError(
            f"This model's blocks return a state of shape {tuple(state.shape)}; "
            "only a single residual stream [batch, tokens, width] can be read."
        )
    return state


def with_state(block_output: BlockOutput, state: torch.Tensor) -> BlockOutput:
    """What a block returned, with `state` for its residual stream."""
    if isinstance(block_output, torch.Tensor):
        return state
    return type(block_output)([state, *block_output[1:]])


def _unwrap(model: object) -> PreTrainedModel:
    from transformers import PreTrainedModel

    while not isinstance(model, PreTrainedModel):
        if hasattr(model, "_orig_mod"):
            model = model._orig_mod
        elif hasattr(model, "get_base_model"):
            refuse_input_dependent_adapters(model)
            model = model.get_base_model()
        else:
            raise UnsupportedModelError(
                f"Expected a transformers causal language model, not {type(model).__name__}. "
                "For a pipeline, pass its `.model`; for a decoder of your own, see Tracer."
            )
    return model


def _find_blocks(model: PreTrainedModel, depth: int | None) -> tuple[nn.Module, nn.ModuleList]:
    # Searching outwards from the token embeddings finds the text tower before a vision tower.
    embeddings = model.get_input_embeddings()
    path = next((name for name, module in model.named_modules() if module is embeddings), "")
    while path := path.rpartition(".")[0]:
        owner = model.get_submodule(path)
        stacks = [
            child
            for child in owner.children()
            if isinstance(child, nn.ModuleList) and len(child) == depth
        ]
        if len(stacks) == 1:
            return owner, stacks[0]
    raise UnsupportedModelError(
        f"Found no single stack of {depth} decoder blocks in {type(model).__name__}."
    )


def finish_loading(model: nn.Module) -> None:
    """Runs a quantized model once, because its first forward pass may rewrite its weights.

    compressed-tensors decompresses them then, by a hook that fails on a copy of the model, and
    bitsandbytes repacks them on some CPUs. Either would also pass for a change of weights.
    """
    is_quantized = getattr(model, "hf_quantizer", None) is not None
    if hasattr(model, "ct_decompress_hook") or (is_quantized and model not in _has_run):
        # Weights made under inference_mode could not be trained or used in a backward pass.
        with torch.inference_mode(False), torch.no_grad(), without_dropout(model):
            ids = torch.zeros(1, 1, dtype=torch.long, device=Anatomy.of(model).device)
            model(input_ids=ids, use_cache=False)
        _has_run.add(model)


@contextlib.contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Gives each module its own mode back afterwards."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def adapter_settings(model: nn.Module) -> list[object]:
    """Which adapters are in use in each adapted layer, and how strongly."""
    settings: list[object] = []
    for _, layer in _adapted_layers(model):
        active, scaling = list(layer.active_adapters), repr(vars(layer).get("scaling"))
        settings.append([active, layer.disable_adapters, scaling, list(_hooks_by_row(layer))])
    return settings


def adapters_in_use(
    model: nn.Module, tensors: Mapping[str, torch.Tensor]
) -> tuple[dict[str, torch.Tensor], list[object]]:
    """The model's `tensors` without those of idle adapters, and the strengths of the others.

    Neither shows what an adapter was named. With none in use, the tensors are the base model's.
    """
    places: dict[str, int | None] = {}  # an adapter's path -> its place among the active ones
    strengths: list[object] = []
    for path, layer in _adapted_layers(model):
        active = _active_in(layer)
        for kind in (*layer.adapter_layer_names, *layer.other_param_names):
            if isinstance(held := getattr(layer, kind, None), (nn.ModuleDict, nn.ParameterDict)):
                for name in held:
                    places[f"{path}.{kind}.{name}"] = active.index(name) if name in active else None
        strengths += [vars(layer).get("scaling", {}).get(name) for name in active]
    kept = {}
    for name, tensor in tensors.items():
        paths = itertools.accumulate(name.split("."), lambda path, part: f"{path}.{part}")
        owner = next((path for path in paths if path in places), None)
        if owner is None:
            kept[name.replace(".base_layer", "").replace(".original_module", "")] = tensor
        elif places[owner] is not None:
            kept[f"{owner.rpartition('.')[0]}.{places[owner]}{name.removeprefix(owner)}"] = tensor
    return kept, strengths


def _active_in(layer: Any) -> list[str]:
    if layer.disable_adapters or getattr(layer, "merged", False):
        return []
    by_row = sorted({name for names in _hooks_by_row(layer).values() for name in names})
    return by_row or list(layer.active_adapters)


def refuse_input_dependent_adapters(wrapper: Any) -> None:
    """Raises for a PEFT adapter that works by changing the input."""
    for name, config in wrapper.peft_config.items():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise UnsupportedModelError(
                f"Adapter {name!r} uses prompt learning or activated LoRA; "
                "only adapters that change weights (LoRA, IA3 and the like) can be read."
            )


def has_adapters_by_row(model: nn.Module) -> bool:
    """Whether PEFT is serving `adapter_names=`, which it does through pre-hooks."""
    return any(_hooks_by_row(module) for module in model.modules())


def drop_adapters_by_row(model: nn.Module) -> None:
    """PEFT removes those hooks only if its call succeeds. Left on, they would serve the next."""
    for module in model.modules():
        for key in _hooks_by_row(module):
            del module._forward_pre_hooks[key]
            module._forward_pre_hooks_with_kwargs.pop(key, None)


def _adapted_layers(model: nn.Module) -> list[tuple[str, Any]]:
    """PEFT's layers, with their paths."""
    return [(path, layer) for path, layer in model.named_modules() if is_adapted_kind(type(layer))]


def is_adapted_kind(kind: type) -> bool:
    """Whether this is the class of one of PEFT's layers."""
    return hasattr(kind, "adapter_layer_names")


def _hooks_by_row(module: nn.Module) -> dict[int, list[str]]:
    """The key of each pre-hook that serves `adapter_names=`, and those names."""
    hooks = list(module._forward_pre_hooks.items())  # another thread may be adding one
    bound = {key: getattr(hook, "keywords", {}) for key, hook in hooks}
    return {key: given["adapter_names"] for key, given in bound.items() if "adapter_names" in given}
