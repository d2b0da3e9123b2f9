"""The flags of SGLang's that the plugin sets, and those that it cannot serve correctly with."""

from __future__ import annotations

from typing import Any

from ...core.settings import Settings, refuse_any

# These count a layer by its input, unless the first is layer 1. The others count by its output.
_BY_INPUT = ("sglang.srt.models.deepseek_v2", "sglang.srt.models.glm4_moe_lite")
# This returns what the block's last part adds to the state, and not the state.
_WITHOUT_RESIDUAL = "sglang.srt.models.gemma3_causal"


def arrange(arguments: Any, settings: Settings) -> None:
    """Sets the flags on a `ServerArgs` that is still to be resolved, or says what is in the way."""
    flags = {
        "speculative_algorithm": "EAGLE3",  # with the next, it only names how layers are counted
        "enable_return_aux_hidden_states": True,
        "return_aux_hidden_state_layer_ids": settings.blocks,
        "return_hidden_states_mode": "last",
    }
    if all(getattr(arguments, name) == value for name, value in flags.items()):
        return  # a copy of arguments that have been here
    refuse_any(_obstacles(arguments))
    for name, value in flags.items():
        setattr(arguments, name, value)


def require_whole_states(resolved: Any) -> None:
    """Takes the resolved arguments, since SGLang may choose some of these by itself."""
    shared = resolved.tp_size // (resolved.attn_dp_size or 1) > 1
    sliced = shared and (resolved.moe_a2a_backend != "none" or resolved.moe_dense_tp_size == 1)
    splits = "which splits the states among ranks"
    refuse_any(
        {
            "--enable-two-batch-overlap, which skips the states": resolved.enable_two_batch_overlap,
            f"--enable-layernorm-sp, {splits}": resolved.enable_layernorm_sp,
            f"--enable-attn-tp-input-scattered, {splits}": resolved.enable_attn_tp_input_scattered,
            f"context parallelism, {splits}": (resolved.attn_cp_size or 1) > 1,
            f"--moe-a2a-backend or --moe-dense-tp-size 1 without DP attention, {splits}": sliced,
        }
    )


def require_servable(model_config: Any, settings: Settings) -> None:
    """Raises for a model, or a space, under which scores would be wrong."""
    if not model_config.is_generation or model_config.is_encoder_decoder:
        raise ValueError("ulens_fast serves only decoders that generate text.")
    settings.require_match(text := model_config.hf_text_config)
    settings.require_before_last(text.num_hidden_layers, "SGLang")


def require_captured(model: Any, blocks: list[int]) -> None:
    """Raises unless the loaded model will return these blocks' outputs, and not others'."""
    inputs, sources = [b + 1 for b in blocks], {type(part).__module__ for part in model.modules()}
    if _WITHOUT_RESIDUAL in sources:
        raise ValueError(f"SGLang's {type(model).__name__} cannot give ulens_fast a block's state.")

    def captured() -> bool:
        lists = [getattr(module, "layers_to_capture", None) for module in model.modules()]
        return {tuple(layers) for layers in lists if layers} == {tuple(inputs)}

    if not captured() and not sources.isdisjoint(_BY_INPUT):
        model.set_eagle3_layers_to_capture(inputs)
    if not captured():
        raise ValueError(
            f"SGLang's {type(model).__name__} counts its layers in a way that ulens_fast does not "
            f"know, so nothing shows that it would return the output of block {blocks[0]}."
        )


def _obstacles(arguments: Any) -> dict[str, object]:
    from sglang.srt.environ import envs

    return {
        "speculation, which takes the output that carries the states": (
            arguments.speculative_algorithm
        ),
        "the flags that return hidden states, which take that output": (
            arguments.enable_return_hidden_states
            or arguments.return_hidden_states_mode
            or arguments.enable_return_aux_hidden_states
        ),
        "pipeline parallelism, under which SGLang returns no block's state": arguments.pp_size > 1,
        "disaggregation, under which another server reads the first token": (
            arguments.disaggregation_mode != "null"
        ),
        "a diffusion model": arguments.dllm_algorithm,
        "--grpc-mode, which has another front end": arguments.grpc_mode,
        "the Rust front end; unset SGLANG_RUST_SERVER": envs.SGLANG_RUST_SERVER.get(),
    }
