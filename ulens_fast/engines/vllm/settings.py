"""The "ulens" entry of vLLM's additional config, and the options of a request."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...core.marker import MarkerLike
from ...core.policy import Policy
from ...core.reference import Reference, require_serving
from ...core.signals import NOT_EVERYWHERE
from ...core.space import Space
from ...core.spans import FORMS
from ...fitting.references import AUTO, references_named, stored_references

KEY = "ulens"
_FILES = ("space", "policy")
_OPTIONS = (*_FILES, "reference", "think_end", "backend")
_REQUEST_OPTIONS: dict[str, dict[str, Any]] = {
    "ulens_steps": {"true": True, "false": False, "1": True, "0": False},
    "ulens_spans": {form: form for form in FORMS},
}


@dataclass(frozen=True)
class Settings:
    """The entry, with its files opened."""

    space: Space
    policy: Policy | None
    think_end: MarkerLike
    backend: str
    references: Sequence[Reference] = ()

    @classmethod
    def of(cls, config: Any, judges: bool = True) -> Settings:
        """From vLLM's config. A worker `judges` nothing, and may lack the files for that."""
        entry = config.additional_config[KEY]
        wanted = "policy" in entry and (judges or "space" not in entry)
        policy = Policy.load(entry["policy"]) if wanted else None
        source = entry.get("space", entry.get("policy"))
        space = Space.load(source) if "space" in entry else getattr(policy, "space", None)
        if space is None:
            raise ValueError(f'The policy in {source} does not carry its space; give "space" too.')
        if policy is not None and not policy.serves(space):
            raise ValueError(
                f"The policy in {entry['policy']} was fitted through space {policy.space_id}, "
                f"and the space given is {space.id}."
            )
        if entry.get("pinned", {"space_id": space.id})["space_id"] != space.id:
            raise ValueError(f"{source} does not hold the same space for every process.")
        if policy is not None and policy.signal in (None, *NOT_EVERYWHERE):
            raise ValueError(
                f"The policy in {entry['policy']} is for {policy.signal or 'unnamed numbers'}, "
                "which vLLM does not give. Calibrate with another --signal."
            )
        references = _references(config, space) if judges else ()
        think_end, backend = entry.get("think_end", "auto"), entry.get("backend", "auto")
        return cls(space, policy, think_end, backend, references)


def _references(config: Any, space: Space) -> list[Reference]:
    """vLLM's weights have no fingerprint here, so a stored reference must name the model."""
    model = config.model_config
    given = references_named(config.additional_config[KEY].get("reference", AUTO))
    if not isinstance(given, str):
        require_serving(given, space)
        return given
    if model.quantization:
        return []
    return stored_references(space, lambda known: known.provenance.get("model") == model.model)


def pin(config: Any, space: Space) -> None:
    """Writes the space's identity into the config, by which vLLM keys compiled models.

    With the file's name alone, a new space for another block would be served by a graph that
    still returns the old block's state.
    """
    entry = {
        **config.additional_config[KEY],
        "pinned": {"space_id": space.id, "block": space.block},
    }
    entry |= {name: os.path.abspath(entry[name]) for name in _FILES if name in entry}
    config.additional_config = {**config.additional_config, KEY: entry}


def is_pinned(config: Any) -> bool:
    """Whether `pin` has been here."""
    return "pinned" in config.additional_config[KEY]


def requested(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """A request's `vllm_xargs` as arguments of `served`. Raises ValueError for a malformed one."""
    wanted = {}
    for name, value in (options or {}).items():
        if name in _REQUEST_OPTIONS:
            if (word := str(value).lower()) not in (meanings := _REQUEST_OPTIONS[name]):
                raise ValueError(f"{name} must be {' or '.join(meanings)}, not {value!r:.60}.")
            wanted[name.removeprefix(f"{KEY}_")] = meanings[word]
        elif str(name).lower().startswith(KEY):
            known = " and ".join(_REQUEST_OPTIONS)
            raise ValueError(f"{name!r:.60} is not an option of ulens_fast; it has {known}.")
    return wanted


def validate_options(options: Any) -> None:
    """Raises the error that vLLM turns into a 400."""
    from vllm.exceptions import VLLMValidationError

    try:
        requested(options)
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
    if KEY not in extra:
        return False
    entry = extra[KEY]
    if not isinstance(entry, Mapping) or entry.keys().isdisjoint(_FILES):
        raise ValueError(
            f'"{KEY}" must be like {{"space": "space.safetensors"}}, not {entry!r:.80}. '
            "`ulens-fast fit -o space.safetensors` makes the file."
        )
    if unknown := [name for name in entry if name not in (*_OPTIONS, "pinned")]:
        raise ValueError(f'"{KEY}" takes {", ".join(_OPTIONS)}, not {unknown[0]!r:.60}.')
    for name in _FILES:
        if not isinstance(entry.get(name, ""), (str, os.PathLike)):
            raise ValueError(f'"{name}" must name a file, not {entry[name]!r:.60}.')
    return True
