"""The vLLM plugin, and the table of the parts of vLLM that it depends on.

`hooks` puts it into vLLM's processes. `worker` reads each step, and its rows travel with vLLM's own
messages to `front_end`, which scores an answer once it has ended.
"""

from importlib import metadata

from ..parts import Part, require_parts

_ENGINE, _GPU = "vllm.v1.engine.", "vllm.v1.worker.gpu."
_WORKER, _RUNNER = "vllm.v1.worker.gpu_worker:Worker.", f"{_GPU}model_runner:GPUModelRunner."
_OUTPUTS, _STAGES = f"{_ENGINE}output_processor:", f"{_GPU}sample.logits_processor."
_STAGE, _DRAFTS = f"{_STAGES}interface:LogitsProcessor.", f"{_GPU}spec_decode."
_LAUNCHERS = "vllm.entrypoints.launchers."
_RPC = ("method", "args", "kwargs")

PARTS = {
    # Overridden, in the subclasses that `worker_cls` and `scheduler_cls` name.
    "load": Part(f"{_WORKER}load_model"),
    "warm_up": Part(f"{_WORKER}compile_or_warm_up_model"),
    "step_output": Part(f"{_WORKER}sample_tokens"),
    "update": Part(
        "vllm.v1.core.sched.scheduler:Scheduler.update_from_output",
        ("scheduler_output", "model_runner_output"),
    ),
    # Wrapped, although they are public.
    "engine_rpc": Part(f"{_ENGINE}llm_engine:LLMEngine.collective_rpc", _RPC),
    "server_rpc": Part(f"{_ENGINE}async_llm:AsyncLLM.collective_rpc", _RPC),
    "stage_request": Part(f"{_STAGE}add_request", ("req_idx", "sampling_params")),
    "stage_apply": Part(f"{_STAGE}apply", ("logits", "ctx")),
    # Wrapped.
    "config": Part("vllm.config:VllmConfig.__post_init__", ("self",)),
    "engine": Part(f"{_ENGINE}llm_engine:LLMEngine.__init__", ("self", "vllm_config")),
    "server": Part(f"{_ENGINE}async_llm:AsyncLLM.__init__", ("self", "vllm_config")),
    "app": Part(f"{_LAUNCHERS}app:init_entrypoints_middleware", ("app",)),
    "batch": Part(f"{_LAUNCHERS}run_batch:run_request", ("request",)),
    "request": Part(f"{_OUTPUTS}OutputProcessor.add_request", ("request", "parent_req")),
    "outputs": Part(f"{_OUTPUTS}OutputProcessor.process_outputs", ("engine_core_outputs",)),
    "completion": Part(
        f"{_OUTPUTS}RequestState._new_completion_output",
        ("token_ids", "finish_reason", "stop_reason"),
    ),
    "loaded": Part(f"{_GPU}model_runner:init_model_state"),
    "forward": Part(f"{_RUNNER}execute_model", ("dummy_run",)),
    "step": Part(f"{_RUNNER}sample", ("input_batch", "grammar_output")),
    "logits": Part(f"{_GPU}model_states.interface:ModelState.compute_sample_logits"),
    "sample": Part(f"{_GPU}sample.sampler:Sampler.sample"),
    "verify": Part(f"{_DRAFTS}rejection_sampler:RejectionSampler._verify", ("expanded_local_pos",)),
    # Only called.
    "dummy_run": Part(
        f"{_RUNNER}_dummy_run",
        ("skip_attn", "skip_eplb", "is_profile", "randomize_inputs", "num_active_loras"),
    ),
    "processors": Part(f"{_STAGES}loader:_load_v2_logitsprocs"),
    "draft_layers": Part(f"{_DRAFTS}eagle.eagle3_utils:get_eagle3_aux_layers_from_config"),
}
# Each process checks only the parts in these packages, since a check imports what it looks at.
IN_FRONT_END = ("vllm.config", "vllm.v1.core", _ENGINE, _STAGES)
IN_SERVER = (f"{_LAUNCHERS}app",)
BATCH_RUNNER = f"{_LAUNCHERS}run_batch"
IN_WORKER = ("vllm.v1.worker",)


def release() -> str:
    """The installed one, as a refusal names it."""
    return f"vLLM {metadata.version('vllm')}"


def require_parts_in(packages: tuple[str, ...]) -> None:
    """Raises NotImplementedError, with the name of each part of theirs that has changed."""
    require_parts((part for part in PARTS.values() if part.path.startswith(packages)), release())
