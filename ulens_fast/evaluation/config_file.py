"""A config file for `eval`: its settings by name, for several models and question sets."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..files.text import read_yaml, with_plain_keys
from .named_sets import NAMED_SETS
from .settings import ALTERNATIVES, Settings

PAPER = Path(__file__).with_name("paper.yaml")


def read_config(
    source: str, only_model: str | None, overrides: Mapping[str, Any]
) -> list[tuple[str, str, Settings]]:
    """The model, data and settings of each run.

    Args:
        source: A YAML file, or "paper".
        only_model: Picks one of the file's models.
        overrides: Settings that go before the file's.
    """
    path = PAPER if source == "paper" else Path(source)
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
        replaced = {name for pair in ALTERNATIVES if overrides.keys() & pair for name in pair}
        try:
            settings = Settings.of(
                {n: given[n] for n in given if n not in replaced} | {**overrides}
            )
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        located = (name if name.lower() in NAMED_SETS else str(path.parent / name) for name in data)
        runs += [(model, name, settings) for name in located]
    if not runs:
        raise ValueError(f"{path} lists no model {only_model or 'at all'}.")
    return runs


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
