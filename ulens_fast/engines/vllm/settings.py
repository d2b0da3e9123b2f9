"""The "ulens" entry of vLLM's additional config, and the options of a request."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from ...core.flags import CAUSES, own_cause
from ...core.settings import FILES, Settings, checked_entry, requested
from ...fitting.stored import groundings_of

KEY = "ulens"
# An endpoint puts this among a request's options if it will drop all tool calls but the first.
FIRST_CALL_ONLY = "first_call_only_for_ulens"


def settings_of(config: Any, judges: bool = True) -> Settings:
    """From vLLM's config. `judges` is as in `Settings.of`."""
    entry = config.additional_config[KEY]
    settings = Settings.of(entry, groundings_of, judges)
    if entry.get("pinned") not in (None, _identity(settings)):
        raise ValueError(f'The files in "{KEY}" do not hold the same spaces for every process.')
    return settings


def pin(config: Any, settings: Settings) -> None:
    """Writes the spaces' identity into the config, by which vLLM keys compiled models.

    With a file's name alone, a new space for another block would be served by a graph that still
    returns the old block's state.
    """
    entry = {**config.additional_config[KEY], "pinned": _identity(settings)}
    entry |= {name: os.path.abspath(entry[name]) for name in FILES if name in entry}
    if settings.grounding is not None:  # a worker would not otherwise look for it in the policy
        named = entry.get("grounding", True)
        entry["grounding"] = True if named is True else os.path.abspath(named)
    if settings.extra:
        entry["extra"] = {label: os.path.abspath(file) for label, file in entry["extra"].items()}
    config.additional_config = {**config.additional_config, KEY: entry}


def is_pinned(config: Any) -> bool:
    """Whether `pin` has been here."""
    return "pinned" in config.additional_config[KEY]


def causes_of(config: Any) -> list[str]:
    """What may override the model in this server, the operator's own processors included."""
    from vllm.v1.worker.gpu.sample.logits_processor.loader import _load_v2_logitsprocs

    own = _load_v2_logitsprocs(config.model_config.logits_processors)
    return [*CAUSES, *map(own_cause, own)]


def validate_options(options: Any, config: Any, hides_thinking: bool = False) -> None:
    """Raises the error that vLLM turns into a 400."""
    from vllm.exceptions import VLLMValidationError

    try:
        wanted = requested(options, config.additional_config[KEY].get("allow_traces", False))
        if wanted.get("trace") and hides_thinking:
            raise ValueError("ulens_trace holds the thinking, which include_reasoning=false hides.")
    except ValueError as error:
        raise VLLMValidationError(str(error), parameter="vllm_xargs") from None


def is_enabled(config: Any) -> bool:
    """Raises if the entry is malformed."""
    extra = config.additional_config
    if not isinstance(extra, Mapping):
        return False
    for name in extra:
        if name != KEY and str(name).lower().startswith(KEY):
            raise ValueError(
                f'ulens_fast reads "{KEY}" from --additional-config, not {name!r:.60}.'
            )
    return KEY in extra and bool(checked_entry(extra[KEY], f'"{KEY}"', "pinned"))


def _identity(settings: Settings) -> list[str]:
    return [space.id for space in settings.columns.spaces]
