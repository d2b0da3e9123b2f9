"""The "ulens" entry of vLLM's additional config, and the rest of it that cannot be served."""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ...core.flags import CAUSES, own_cause
from ...core.settings import FILES, Settings, checked_entry, refuse_any
from ...fitting.stored import groundings_of
from . import PARTS

if TYPE_CHECKING:
    from vllm.config import VllmConfig

KEY = "ulens"
_SPECULATION = ("ngram", "ngram_gpu", "eagle", "eagle3", "mtp", "draft_model")


def is_enabled(config: VllmConfig) -> bool:
    """Raises if the entry is malformed."""
    extra = getattr(config, "additional_config", None)
    if not isinstance(extra, Mapping):
        return False
    for name in extra:
        if name != KEY and str(name).lower().startswith(KEY):
            raise ValueError(
                f'ulens_fast reads "{KEY}" from --additional-config, not {name!r:.60}.'
            )
    return KEY in extra and bool(checked_entry(extra[KEY], f'"{KEY}"', "pinned"))


def settings_of(config: VllmConfig, judges: bool = True) -> Settings:
    """Reads the settings from vLLM's config. `judges` is as in `Settings.of`."""
    entry = config.additional_config[KEY]
    settings = Settings.of(entry, groundings_of, judges)
    if entry.get("pinned") not in (None, _identity(settings)):
        raise ValueError(f'The files in "{KEY}" do not hold the same spaces for every process.')
    return settings


def pin(config: VllmConfig, settings: Settings) -> None:
    """Writes the spaces' identity into the config, by which vLLM keys compiled models.

    With a file's name alone, a new space for another block would be served by a graph that still
    returns the old block's state.
    """
    entry = {**config.additional_config[KEY], "pinned": _identity(settings)}
    entry |= {name: os.path.abspath(entry[name]) for name in FILES if name in entry}
    if settings.grounding is not None:  # a worker would not otherwise look for it in the policy
        named = entry.get("grounding", True)
        entry["grounding"] = True if named is True else os.path.abspath(named)
    if settings.deepconf:  # likewise
        entry["deepconf"] = True
    if settings.extra:
        entry["extra"] = {label: os.path.abspath(file) for label, file in entry["extra"].items()}
    config.additional_config = {**config.additional_config, KEY: entry}


def is_pinned(config: VllmConfig) -> bool:
    """Whether `pin` has been here."""
    return "pinned" in config.additional_config[KEY]


def causes_of(config: VllmConfig) -> list[str]:
    """What may override the model in this server, the operator's own processors included."""
    own = pkgutil.resolve_name(PARTS["processors"].path)(config.model_config.logits_processors)
    return [*CAUSES, *map(own_cause, own)]


def require_servable(config: VllmConfig, settings: Settings) -> None:
    """Raises for settings of vLLM, or a space, under which scores would be wrong."""
    refuse_any(_obstacles(config))
    settings.require_match(config.model_config.hf_text_config)


def _identity(settings: Settings) -> list[str]:
    return [space.id for space in settings.columns.spaces]


def _obstacles(config: VllmConfig) -> dict[str, object]:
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
        "the Rust front end; set VLLM_USE_RUST_FRONTEND=0": (
            envs.VLLM_USE_RUST_FRONTEND is not False  # None lets vLLM choose
        ),
        "a --scheduler-cls that does not derive from vLLM's Scheduler": not issubclass(
            config.scheduler_config.get_scheduler_cls(), Scheduler
        ),
    }
