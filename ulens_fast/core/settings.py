"""What an operator sets for a server, and what a client sets for one request."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..files.text import parse_json
from .grounding import Grounding, fullest, grounding_of
from .policy import Policy
from .reference import AUTO
from .scorer import Keywords, Options
from .space import Space
from .spans import FORMS

VARIABLE = "ULENS_FAST_SERVE"  # holds the settings, for a server with no option for a plugin
FILES = ("space", "policy")
_AS_IN_ATTACH = ("think_end", "backend", "deepconf", "extra")
_KEYS = (*FILES, "grounding", "reference", *_AS_IN_ATTACH, "allow_weights", "allow_traces")
_SWITCH = {"true": True, "false": False, "1": True, "0": False}
_REQUEST_OPTIONS: dict[str, Mapping[str, object]] = {
    "ulens_steps": _SWITCH,
    "ulens_spans": {form: form for form in FORMS},
    "ulens_trace": _SWITCH,
    "ulens_space": _SWITCH,
}

_ENGINES_FIELDS = ("vllm_xargs", "custom_params")  # of a request, for what plugins read

StoredGroundings = Callable[[str | None], Sequence[Grounding]]  # finds those of some weights


@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    """A server's options, with their files opened.

    Attributes:
        allow_traces: Whether a client may ask for whole traces and for the space.
    """

    allow_traces: bool = False

    @classmethod
    def of(
        cls, entry: Mapping[str, Any], stored: StoredGroundings, judges: bool = True
    ) -> Settings:
        """Opens a `checked_entry`. A worker `judges` nothing, and opens fewer files."""
        may_be_carried = "space" not in entry or entry.get("grounding") is True
        wanted = "policy" in entry and (judges or may_be_carried)
        allowed = entry.get("allow_weights")
        policy = Policy.load(entry["policy"], allow_weights=allowed) if wanted else None
        space = Space.load(entry["space"]) if "space" in entry else getattr(policy, "space", None)
        if space is None:
            raise ValueError(
                f'The policy in {entry["policy"]} does not carry its space; give "space" too.'
            )
        options = Keywords(
            space=space,
            reference=entry.get("reference", AUTO) if judges else None,
            grounding=_grounding_of(entry, policy, space, stored) or False,
            policy=policy,
            **{name: entry[name] for name in _AS_IN_ATTACH if name in entry},
        ).opened()
        return cls(**vars(options), allow_traces=entry.get("allow_traces", False))

    @classmethod
    def from_environment(cls, stored: StoredGroundings, **given: object) -> Settings | None:
        """Those `given`, over any that `VARIABLE` holds as JSON. It is None if there are none."""
        if not (text := os.environ.get(VARIABLE, "").strip()) and not given:
            return None
        entry = parse_json(text, VARIABLE) if text.startswith("{") else text or {}
        entry = entry | given if isinstance(entry, dict) else entry
        return cls.of(checked_entry(entry, VARIABLE), stored)

    def require_before_last(self, depth: int, engine: str) -> None:
        """Refuses the last block, in an engine that shows an output only as the next input."""
        if self.blocks[-1] == depth - 1:
            raise ValueError(
                f"{engine} does not give the output of its last block, {depth - 1}. Fit a space at "
                "an earlier one."
            )


def refuse_any(obstacles: Mapping[str, object]) -> None:
    """Takes what cannot be served with -> whether it applies. The error names all that do."""
    if met := [what for what, applies in obstacles.items() if applies]:
        raise ValueError(f"ulens_fast cannot serve with {'; or with '.join(met)}.")


def checked_entry(entry: object, name: str, *further_keys: str) -> Mapping[str, Any]:
    """Raises ValueError unless `entry`, which errors call `name`, has the form of settings."""
    if not isinstance(entry, Mapping) or entry.keys().isdisjoint(FILES):
        raise ValueError(
            f'{name} must be like {{"space": "space.safetensors"}}, not {entry!r:.80}. '
            "`ulens-fast fit -o space.safetensors` makes the file."
        )
    if unknown := [key for key in entry if key not in (*_KEYS, *further_keys)]:
        raise ValueError(f"{name} takes {', '.join(_KEYS)}, not {unknown[0]!r:.60}.")
    for key in FILES:
        if not isinstance(entry.get(key, ""), (str, os.PathLike)):
            raise ValueError(f'"{key}" must name a file, not {entry[key]!r:.60}.')
    if not isinstance(grounding := entry.get("grounding", False), (bool, str, os.PathLike)):
        raise ValueError(f'"grounding" must be true, false or a file, not {grounding!r:.60}.')
    for key in ("deepconf", "allow_traces"):
        if not isinstance(entry.get(key, False), bool):
            raise ValueError(f'"{key}" must be true or false, not {entry[key]!r:.60}.')
    is_tied = "policy" in entry or grounding
    if "allow_weights" in entry and not (is_tied and isinstance(entry["allow_weights"], str)):
        raise ValueError(
            '"allow_weights" goes with a "policy" or a "grounding", and is the name of the '
            f"weights that are served, as a refusal gives it; not {entry['allow_weights']!r:.60}."
        )
    return entry


def ours_in(body: Mapping[str, object]) -> dict[str, object]:
    """Our options in a request's JSON: at its top level, or in any engine's field for plugins.

    Raises ValueError for one that stands in another field, where no server would look.
    """
    given: dict[str, object] = {}
    for field, value in body.items():
        if not isinstance(value, Mapping):
            continue
        if field in _ENGINES_FIELDS:
            given |= value
        elif misplaced := sorted(_REQUEST_OPTIONS.keys() & value.keys()):
            raise ValueError(
                f"{misplaced[0]} goes at the top level of the request, and not in {field!r:.60}."
            )
    return {name: value for name, value in {**given, **body}.items() if _is_ours(name)}


def _is_ours(name: object) -> bool:
    return str(name).lower().startswith("ulens")


def requested(options: object, allow_traces: bool) -> dict[str, Any]:
    """Ours among a request's options, without their prefix. Raises ValueError for a bad one."""
    wanted = {}
    for name, value in options.items() if isinstance(options, Mapping) else ():
        if name in _REQUEST_OPTIONS:
            if (word := str(value).lower()) not in (meanings := _REQUEST_OPTIONS[name]):
                raise ValueError(f"{name} must be {' or '.join(meanings)}, not {value!r:.60}.")
            wanted[name.removeprefix("ulens_")] = meanings[word]
        elif _is_ours(name):
            known = ", ".join(_REQUEST_OPTIONS)
            raise ValueError(f"{name!r:.60} is not an option of ulens_fast; it has {known}.")
    if (wanted.get("trace") or wanted.get("space")) and not allow_traces:
        raise ValueError(
            "This server gives no ulens_trace or ulens_space, which hold the model's thinking and "
            'its space. Its operator can allow them with the setting "allow_traces": true.'
        )
    return wanted


def _grounding_of(
    entry: Mapping[str, Any], policy: Policy | None, space: Space, stored: StoredGroundings
) -> Grounding | None:
    """A file goes first, and then the policy's. A server fits none."""
    carried = policy.grounding if policy else None
    named = entry.get("grounding", bool(carried))
    if named is not True:
        return None if named is False else grounding_of(named, entry.get("allow_weights"))
    # The model has not been read yet. It is held to the grounding's weights once it has.
    weights = (policy.weights if policy else None) or space.provenance.get("weights")
    found = [carried] if carried else stored(weights)
    return fullest(found).for_weights(entry.get("allow_weights"))
