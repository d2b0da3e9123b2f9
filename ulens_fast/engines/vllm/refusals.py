"""The versions, settings and models that the plugin cannot serve correctly."""

from __future__ import annotations

from typing import Any

from packaging.specifiers import SpecifierSet

from ...core.settings import Settings, refuse_any
from .settings import KEY

SUPPORTED_VLLM = SpecifierSet("==0.36.*", prereleases=False)
_SPECULATION = ("ngram", "ngram_gpu", "eagle", "eagle3", "mtp", "draft_model")
# What these return for a drafter is derived from a block's output, and is not that output.
_DERIVED_STATE = ("vllm.models.deepseek_v4.", "vllm.models.deepseek_v41.", "vllm.models.kimi_k3.")
# Under tensor parallelism, no rank of these is sure to hold the whole state.
_SPLIT_STATE = ("vllm.models.deepseek_v32.", "vllm.models.hy_v4.", "vllm.models.qwen3_5.xpu.")


def require_version(version: str) -> None:
    """Raises for a release of vLLM whose private methods have not been checked."""
    if version not in SUPPORTED_VLLM:
        raise RuntimeError(
            f"ulens_fast serves with vllm{SUPPORTED_VLLM}, and this is {version}. "
            f'Install that version, or take "{KEY}" out of --additional-config.'
        )


def require_servable(config: Any, settings: Settings) -> None:
    """Raises for settings of vLLM, or a space, under which scores would be wrong."""
    refuse_any(_obstacles(config))
    settings.require_match(config.model_config.hf_text_config)


def require_readable(model: Any, parallel: Any) -> None:
    """Takes the loaded model."""
    from vllm.model_executor.models.interfaces import get_eagle_decoder, supports_eagle3

    sources = {type(module).__module__ for module in model.modules()}
    relays = getattr(get_eagle_decoder(model), "supports_aux_hidden_states_over_pp", False)
    if not supports_eagle3(model) or any(name.startswith(_DERIVED_STATE) for name in sources):
        when = ""
    elif parallel.pipeline_parallel_size > 1 and not relays:
        when = " under pipeline parallelism"
    elif parallel.tensor_parallel_size > 1 and any(n.startswith(_SPLIT_STATE) for n in sources):
        when = " under tensor parallelism"
    else:
        return
    raise ValueError(
        f"vLLM's {type(model).__name__} cannot give ulens_fast a block's state{when}; "
        "try --model-impl transformers."
    )


def _obstacles(config: Any) -> dict[str, object]:
    from vllm import envs
    from vllm.v1.core.sched.scheduler import Scheduler

    model, parallel = config.model_config, config.parallel_config
    speculation = config.speculative_config
    method = "ngram" if speculation is None else speculation.method
    verifies = "standard" if speculation is None else speculation.rejection_sample_method
    return {
        "a model that does not generate text": model.runner_type != "generate",
        "an encoder-decoder model": model.is_encoder_decoder,
        "a diffusion model": model.is_diffusion,
        f"{method} speculation, only with {', '.join(_SPECULATION)}": method not in _SPECULATION,
        f"{verifies} rejection sampling, which accepts drafts that the model would not draw": (
            verifies not in ("standard", "block")
        ),
        "adaptive verification, under which the host does not know whose rows are whose": (
            speculation is not None and speculation.enable_adaptive_verification
        ),
        "--enable-batch-sharded-sampling, where no rank has all the logits": (
            parallel.enable_batch_sharded_sampling
        ),
        "--prefill-context-parallel-size above 1, which splits the states among ranks": (
            parallel.prefill_context_parallel_size > 1
        ),
        "--kv-sharing-fast-prefill, which returns no block's state": (
            config.cache_config.kv_sharing_fast_prefill
        ),
        "--monokernel, which returns no block's state": config.kernel_config.monokernel,
        "the Rust front end; set VLLM_USE_RUST_FRONTEND=0": envs.VLLM_USE_RUST_FRONTEND
        is not False,
        "a --scheduler-cls that does not derive from vLLM's Scheduler": not issubclass(
            config.scheduler_config.get_scheduler_cls(), Scheduler
        ),
    }
