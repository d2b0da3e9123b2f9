"""The "ulens" entry of vLLM's additional config, and the settings that cannot be served with it."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from packaging.specifiers import SpecifierSet

from ...models.marker import MarkerLike
from ...spaces.space import Space

if TYPE_CHECKING:
    from ...evaluation.policy import Policy

KEY = "ulens"
SUPPORTED_VLLM = SpecifierSet("==0.36.*")
STEPS_OPTION = "ulens_steps"
_OPTIONS = ("space", "policy", "think_end", "backend")
_SWITCH = {"1": True, "true": True, "0": False, "false": False}


@dataclass(frozen=True)
class Settings:
    space: Space
    policy_file: str | None
    think_end: MarkerLike
    backend: str

    @classmethod
    def of(cls, config: Any) -> Settings | None:
        """None if the plugin was not asked for."""
        if (entry := _entry(config)) is None:
            return None
        space = Space.load(entry["space"])
        if entry.get("pinned", {"space_id": space.id})["space_id"] != space.id:
            raise ValueError(f"{entry['space']} does not hold the same space for every process.")
        return cls(
            space, entry.get("policy"), entry.get("think_end", "auto"), entry.get("backend", "auto")
        )

    def policy(self) -> Policy | None:
        if self.policy_file is None:
            return None
        from ...evaluation.policy import Policy

        policy = Policy.load(self.policy_file)
        if policy.space_id not in (None, self.space.id):
            raise ValueError(
                f"The policy in {self.policy_file} was fitted through space {policy.space_id}, "
                f"and the space given is {self.space.id}."
            )
        return policy


def is_enabled(config: Any) -> bool:
    return _entry(config) is not None


def require_version(version: str) -> None:
    if not SUPPORTED_VLLM.contains(version, prereleases=False):
        raise RuntimeError(
            f"ulens_fast serves with vllm{SUPPORTED_VLLM}, and this is {version}. "
            f'Install that version, or take "{KEY}" out of --additional-config.'
        )


def check_and_pin(config: Any, rust_front_end: bool) -> None:
    """Raises for what cannot be served, and writes the space's identity into the config.

    vLLM keys compiled models by this config. With the file's name alone, a new space for another
    block would be served by a graph that still returns the old block's state.
    """
    settings, model = Settings.of(config), config.model_config
    assert settings is not None
    if obstacles := list(_obstacles(config, rust_front_end)):
        raise ValueError(f"ulens_fast cannot serve with {'; or with '.join(obstacles)}.")
    text = model.hf_text_config
    settings.space.require_match(
        SimpleNamespace(
            architecture=text.model_type, width=text.hidden_size, depth=text.num_hidden_layers
        )
    )
    settings.space.require_scorable()
    settings.policy()
    pinned = {"space_id": settings.space.id, "block": settings.space.block}
    entry = {**config.additional_config[KEY], "pinned": pinned}
    entry["space"] = os.path.abspath(entry["space"])
    config.additional_config = {**config.additional_config, KEY: entry}


def wants_steps(options: Mapping[str, Any] | None) -> bool:
    """Reads a request's `vllm_xargs`. Raises ValueError for an option of ours that is malformed."""
    for name, value in (options or {}).items():
        if name != STEPS_OPTION and str(name).lower().startswith(KEY):
            raise ValueError(f"{name!r:.60} is not an option of ulens_fast; it has {STEPS_OPTION}.")
        if name == STEPS_OPTION and str(value).lower() not in _SWITCH:
            raise ValueError(f"{STEPS_OPTION} must be true or false, not {value!r:.60}.")
    return _SWITCH[str((options or {}).get(STEPS_OPTION, False)).lower()]


def _entry(config: Any) -> Mapping[str, Any] | None:
    extra = config.additional_config
    if not isinstance(extra, Mapping):
        return None
    for name in extra:
        if name != KEY and str(name).lower().startswith(KEY):
            raise ValueError(
                f'ulens_fast reads "{KEY}" from --additional-config, not {name!r:.60}.'
            )
    if KEY not in extra:
        return None
    entry = extra[KEY]
    if not isinstance(entry, Mapping) or not isinstance(entry.get("space"), (str, os.PathLike)):
        raise ValueError(
            f'"{KEY}" must be like {{"space": "space.safetensors"}}, not {entry!r:.80}. '
            "`ulens-fast fit -o space.safetensors` makes the file."
        )
    if unknown := [name for name in entry if name not in (*_OPTIONS, "pinned")]:
        raise ValueError(f'"{KEY}" takes {", ".join(_OPTIONS)}, not {unknown[0]!r:.60}.')
    if not isinstance(entry.get("policy", ""), (str, os.PathLike)):
        raise ValueError(f'"policy" must name a file, not {entry["policy"]!r:.60}.')
    return entry


def _obstacles(config: Any, rust_front_end: bool) -> Iterator[str]:
    model, parallel = config.model_config, config.parallel_config
    speculation = config.speculative_config
    method = "ngram" if speculation is None else speculation.method
    refused = {
        "a model that does not generate text": model.runner_type != "generate",
        "an encoder-decoder model": model.is_encoder_decoder,
        "a diffusion model": model.is_diffusion,
        f"{method} speculation, only with n-gram speculation": method not in ("ngram", "ngram_gpu"),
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
        "the Rust front end; set VLLM_USE_RUST_FRONTEND=0": rust_front_end,
    }
    return (what for what, applies in refused.items() if applies)
