"""How a model is opened and asked, as Python, a command line or a YAML file gives it."""

from __future__ import annotations

import dataclasses
import datetime
import math
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..core.grounding import Grounding, grounding_of
from ..core.reference import AUTO, ReferenceLike, references_named
from ..core.space import Space
from ..core.thinking import MarkerLike, think_end_of
from ..files.text import parse_json, read_yaml, with_plain_keys
from .grading import GRADERS
from .questions import NAMED_SETS

DTYPES = ("auto", "float32", "bfloat16", "float16")
_PAPER = Path(__file__).with_name("paper.yaml")
_ALTERNATIVES = (("system", "system_file"), ("space", "block"))
_MAY_BE_NONE = ("think_end", "reference")
_OF_TORCH = (("torch", "dtype"), ("torch", "device"))  # by name, so as not to import it
_CHOICES = {"dtype": DTYPES, "grader": ("auto", *GRADERS)}
_NUMBERS: dict[str, tuple[type[float], float, float]] = {  # kind, lowest and highest
    "block": (int, 0, math.inf),
    "limit": (int, 1, math.inf),
    "batch_size": (int, 1, math.inf),
    "max_new_tokens": (int, 1, math.inf),
    "temperature": (float, 0, 100),
    "top_k": (int, 0, 2**31),
    "top_p": (float, 0, 1),
}


@dataclass(frozen=True)
class Settings:
    """`of` checks them and opens their files. `ulens-fast eval --help` explains each."""

    revision: str | None = None
    dtype: str = "auto"
    device: str | None = None
    space: Space | None = None
    reference: ReferenceLike = AUTO
    grounding: Grounding | bool = False
    block: int | None = None
    think_end: MarkerLike = "auto"
    limit: int | None = None
    grader: str = "auto"
    seeds: Sequence[int] = (41,)
    batch_size: int = 16
    max_new_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    instruction: str | None = None
    system: str | None = None
    system_file: str | None = None
    chat_template_kwargs: Mapping[str, object] = field(default_factory=dict)
    prompt_format: str | None = None
    extra_body: Mapping[str, Any] = field(default_factory=dict)
    trace: bool = False

    @classmethod
    def of(cls, given: Mapping[str, object]) -> Settings:
        """Takes name -> value. A number may be given as its text. Raises ValueError by name."""
        if unknown := [name for name in given if name not in NAMES]:
            raise ValueError(f"{unknown[0]!r:.60} is not one of {', '.join(NAMES)}.")
        filled = {n: value for n, value in given.items() if value is not None or n in _MAY_BE_NONE}
        for first, second in _ALTERNATIVES:
            if first in filled and second in filled:
                raise ValueError(f"Give {first} or {second}, not both.")
        return cls(**{name: _checked(name, value) for name, value in filled.items()})

    def require_varied_seeds(self, temperature: float | None) -> None:
        """Raises if several seeds are asked for at a `temperature` of 0."""
        if temperature == 0 and len(self.seeds) > 1:
            raise ValueError("Greedy decoding gives every seed the same answer; set --temperature.")


NAMES = tuple(entry.name for entry in dataclasses.fields(Settings))


def _checked(name: str, value: Any) -> Any:
    """The value as its field of `Settings` holds it."""
    if name in _NUMBERS:
        return _number(name, value, *_NUMBERS[name])
    if name == "seeds":
        seeds = [_number(name, seed, int, -math.inf, math.inf) for seed in _listed(value)]
        if not seeds or len(set(seeds)) < len(seeds):
            raise ValueError(f"seeds must be one or more, and none twice; they are {seeds}.")
        return tuple(seeds)
    if name == "trace":
        _require(isinstance(value, bool), name, "true or false", value)
        return value
    if name in ("chat_template_kwargs", "extra_body"):
        parsed = parse_json(value, name) if isinstance(value, str) else value
        _require(isinstance(parsed, Mapping), name, "an object with named fields", parsed)
        return dict(parsed)
    if name == "reference":
        return references_named(value)
    if name == "grounding":
        is_known = isinstance(value, bool | str | os.PathLike | Grounding)
        _require(is_known, name, "true, false or a file", value)
        return value if isinstance(value, bool) else grounding_of(value)
    if name == "space":
        return value if isinstance(value, Space) else Space.load(_text(name, value))
    if name == "think_end":
        are_ids = all(type(token) is int for token in _listed(value))
        return value if value is None or are_ids else think_end_of(_text(name, value))
    return _text(name, value)


def _text(name: str, value: object) -> str:
    _require(not isinstance(value, bool), name, "a number or quoted text", value)  # YAML's bare no
    kinds = (str, os.PathLike, numbers.Real, datetime.date)
    is_of_torch = (type(value).__module__, type(value).__name__) in _OF_TORCH
    _require(
        isinstance(value, kinds) or is_of_torch,
        name,
        "one value; put text with brackets in quotes",
        value,
    )
    text = str(value).removeprefix("torch.") if name == "dtype" else str(value)
    if name in _CHOICES:
        _require(text in _CHOICES[name], name, f"one of {', '.join(_CHOICES[name])}", text)
    if name == "prompt_format" and text.count("{question}") != 1:
        raise ValueError(f"prompt_format must hold {{question}} once, not {text!r:.60}.")
    return text


def _number(name: str, value: object, kind: type[float], lowest: float, highest: float) -> float:
    try:
        number = kind(str(value))
    except ValueError:
        wanted = "a whole number" if kind is int else "a number"
        raise ValueError(f"{name} must be {wanted}, not {value!r:.60}.") from None
    wanted = f"{lowest} or more" if highest == math.inf else f"from {lowest} to {highest}"
    _require(lowest <= number <= highest, name, wanted, value)
    return number


def _require(holds: bool, name: str, wanted: str, value: object) -> None:
    if not holds:
        raise ValueError(f"{name} must be {wanted}, not {value!r:.60}.")


def read_config(
    source: str, only_model: str | None, overrides: Mapping[str, object]
) -> list[tuple[str, str, Settings]]:
    """The model, data and settings of each run.

    Args:
        source: A YAML file, or "paper".
        only_model: Picks one of the file's models.
        overrides: Settings that go before the file's.
    """
    path = _PAPER if source == "paper" else Path(source)
    shared = with_plain_keys(read_yaml(path), str(path))
    runs = []
    for number, entry in enumerate(_listed(shared.pop("models", [{}])), 1):
        place = f"{path}, model {number}"
        entry = {"model": entry} if isinstance(entry, str) else with_plain_keys(entry, place)
        given = shared | entry
        model, data = given.pop("model", None), _listed(given.pop("data", []))
        if not data or not all(text and isinstance(text, str) for text in (model, *data)):
            raise ValueError(f'{place} needs a "model", and "data" as names or files.')
        if blank := [name for name, value in given.items() if value is None]:
            raise ValueError(f"{place}: {blank[0]} has no value.")
        if only_model not in (None, model):
            continue
        for name in ("space", "reference", "grounding"):
            if isinstance(file := given.get(name), str) and file not in ("auto", "none"):
                given[name] = str(path.parent / file)
        replaced = {name for pair in _ALTERNATIVES if overrides.keys() & pair for name in pair}
        kept = {name: value for name, value in given.items() if name not in replaced}
        try:
            settings = Settings.of({**kept, **overrides})
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        located = (name if name.lower() in NAMED_SETS else str(path.parent / name) for name in data)
        runs += [(model, name, settings) for name in located]
    if not runs:
        raise ValueError(f"{path} lists no model {only_model or 'at all'}.")
    return runs


def _listed(value: object) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]
