"""The entry point: the parts of SGLang that the plugin uses, and the flags that it sets."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from ...core.settings import VARIABLE, Settings, refuse_any
from ...fitting.stored import groundings_of
from ..parts import Part, Proceed, require_parts
from .front_end import FrontEnd, abort, check_readings, respond
from .worker import KEY, Steps, require_captured, streamer_class

if TYPE_CHECKING:
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.managers.tokenizer_manager import TokenizerManager
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.server_args import ServerArgs

_RUNNER = "sglang.srt.model_executor.model_runner:ModelRunner"
_PIPELINE = "sglang.srt.sampling.sampling_pipeline"
_STREAMER = "sglang.srt.managers.scheduler_components.output_streamer:SchedulerOutputStreamer"
_MANAGER = "sglang.srt.managers.tokenizer_manager:TokenizerManager"
_ENDPOINT = "sglang.srt.entrypoints.openai.serving_base:OpenAIServingBase"
_META_INFO = ("meta_info", "state", "customized_info", "index", "finish_reason")

# SGLang's `HookRegistry` serves on if it cannot apply a hook, so each part is checked first. It
# takes hooks only as a process starts, so those on the manager and on a step go in by `Part.wrap`.
PARTS = {
    # What SGLang offers to plugins.
    "hooks": Part("sglang.srt.plugins.hook_registry:HookRegistry.register", ("hook_type",)),
    "flags": Part("sglang.srt.arg_groups.resolution_hooks:register_resolution_hook"),
    "self-check": Part("sglang.srt.entrypoints.warmup:warmup"),
    "forward observer": Part(f"{_RUNNER}.supports_forward_observer"),
    "sampling observer": Part(f"{_RUNNER}.supports_sampling_observer"),
    "streamer": Part("sglang.srt.managers.scheduler:Scheduler.get_output_streamer_class"),
    "sending": Part(f"{_STREAMER}.build_additional_customized_info", ("reqs",)),
    "receiving": Part(f"{_MANAGER}.update_request_meta_info", _META_INFO),
    # Its public operations, which are wrapped.
    "manager": Part(f"{_MANAGER}.__init__", ("self",)),
    "started": Part(f"{_MANAGER}.set_startup_time"),
    "generate": Part(f"{_MANAGER}.generate_request", ("obj", "request")),
    "endpoint": Part(f"{_ENDPOINT}.handle_request", ("self", "request", "raw_request")),
    "disk": Part(f"{_MANAGER}.update_weights_from_disk"),
    "distributed": Part(f"{_MANAGER}.update_weights_from_distributed"),
    "tensor": Part(f"{_MANAGER}.update_weights_from_tensor"),
    "ipc": Part(f"{_MANAGER}.update_weights_from_ipc"),
    "plugin": Part(f"{_MANAGER}.plugin_weight_update"),
    # Its private functions, which are wrapped.
    "runner": Part(f"{_RUNNER}.init_attention_backends", ("self",)),
    "bias": Part(f"{_PIPELINE}:apply_logit_bias", ("logits",)),
    "last stages": Part(f"{_PIPELINE}:_adjust_after_watermark", ("logits",)),
    "abort": Part(f"{_MANAGER}._handle_abort_req", ("self", "recv_obj")),
}


def register() -> None:
    """SGLang calls it in each of its processes. It would only log an Exception, and serve on."""
    try:
        if (settings := Settings.from_environment(groundings_of)) is not None:
            _install(settings)
    except Exception as error:
        raise SystemExit(f"ulens_fast cannot start with this {VARIABLE}: {error}") from error


def _install(settings: Settings) -> None:
    import sglang

    require_parts(PARTS.values(), f"SGLang {sglang.__version__}")
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.entrypoints.warmup import warmup
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    register_resolution_hook("handle_return_hidden_states_mode")(partial(set_flags, settings))
    register_resolution_hook("handle_model_capability_adjustments")(partial(_check, settings))
    warmup(KEY)(check_readings)
    wrappers: dict[str, Callable[..., object]] = {
        "runner": partial(_observe, settings),
        "manager": partial(_serve, settings),
        "endpoint": respond,
        "abort": abort,
    }
    for name, wrapper in wrappers.items():
        part = PARTS[name]
        HookRegistry.register(part.path, part.hook(wrapper), hook_type=HookType.AROUND)


def _serve(settings: Settings, proceed: Proceed, manager: TokenizerManager) -> None:
    proceed()
    front_end = FrontEnd(settings, manager)
    # Not through `wrap`, which would cost too much for each request of a message.
    manager.update_request_meta_info = front_end.update_request_meta_info
    PARTS["started"].wrap(front_end.note_start, manager)
    PARTS["generate"].wrap(front_end.generate, manager)
    PARTS["disk"].wrap(front_end.reload_weights, manager)
    for source in ("distributed", "tensor", "ipc", "plugin"):
        PARTS[source].wrap(front_end.lose_weights, manager)


def _observe(settings: Settings, proceed: Proceed, runner: ModelRunner) -> None:
    proceed()  # which has told the model its layers; no graph has been captured yet
    require_captured(runner.model, settings.blocks)
    if not isinstance(runner.forward_observer, Steps):
        taken = runner.forward_observer or runner.sampling_observer
        refuse_any({"another plugin's observer, since SGLang takes only one": taken})
        steps = runner.forward_observer = runner.sampling_observer = Steps(runner, settings)
        PARTS["bias"].wrap(steps.around_bias)
        PARTS["last stages"].wrap(steps.around_last_stages)
        PARTS["streamer"].wrap(partial(streamer_class, steps))


def set_flags(settings: Settings, given: ServerArgs, step: Callable[[ServerArgs], None]) -> None:
    """Asks for the blocks' states and for the self-check, or says which flag is in the way."""
    from sglang.srt.arg_groups.overrides import declare_resolution
    from sglang.srt.environ import envs

    returns_states = (
        given.enable_return_hidden_states
        or given.return_hidden_states_mode
        or given.enable_return_aux_hidden_states
    )
    disaggregated = given.disaggregation_mode != "null"
    obstacles = {
        "speculation, which takes the output that carries the states": given.speculative_algorithm,
        "the flags that return hidden states, which take that output": returns_states,
        "pipeline parallelism, under which SGLang returns no block's state": given.pp_size > 1,
        "disaggregation, under which another server reads the first token": disaggregated,
        "a diffusion model": given.dllm_algorithm,
        "--grpc-mode, which has another front end": given.grpc_mode,
        "the Rust front end; unset SGLANG_RUST_SERVER": envs.SGLANG_RUST_SERVER.get(),
    }
    refuse_any(obstacles)
    declare_resolution(
        given,
        "ulens_fast",
        speculative_algorithm="EAGLE3",  # with the next, it only names how layers are counted
        enable_return_aux_hidden_states=True,
        return_aux_hidden_state_layer_ids=settings.blocks,
        return_hidden_states_mode="last",
        warmups=f"{KEY},{given.warmups}" if given.warmups else KEY,
    )
    step(given)


def _check(settings: Settings, given: ServerArgs, step: Callable[[ServerArgs], None]) -> None:
    from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view

    step(given)
    require_whole_states(resolving_view(given))
    require_servable(model_config_of(given), settings)


def require_whole_states(resolved: ServerArgs) -> None:
    """Takes the resolved arguments, since SGLang may choose some of these by itself."""
    shared = resolved.tp_size // (resolved.attn_dp_size or 1) > 1
    sliced = shared and (resolved.moe_a2a_backend != "none" or resolved.moe_dense_tp_size == 1)
    splits = "which splits the states among ranks"
    obstacles = {
        "--enable-two-batch-overlap, which skips the states": resolved.enable_two_batch_overlap,
        f"--enable-layernorm-sp, {splits}": resolved.enable_layernorm_sp,
        f"--enable-attn-tp-input-scattered, {splits}": resolved.enable_attn_tp_input_scattered,
        f"context parallelism, {splits}": (resolved.attn_cp_size or 1) > 1,
        f"--moe-a2a-backend or --moe-dense-tp-size 1 without DP attention, {splits}": sliced,
    }
    refuse_any(obstacles)


def require_servable(model_config: ModelConfig, settings: Settings) -> None:
    """Raises for a model, or a space, under which scores would be wrong."""
    if not model_config.is_generation or model_config.is_encoder_decoder:
        raise ValueError("ulens_fast serves only decoders that generate text.")
    settings.require_match(text := model_config.hf_text_config)
    settings.require_before_last(text.num_hidden_layers, "SGLang")
