"""A config file for `eval`: its options by name, for several models and question sets."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from ..files.text import read_yaml, with_plain_keys
from .named_sets import NAMED_SETS

PAPER = Path(__file__).with_name("paper.yaml")
_ALTERNATIVES = ({"system", "system_file"}, {"space", "block"})


def read_protocol(
    source: str, parser: argparse.ArgumentParser, given: dict[str, Any]
) -> list[argparse.Namespace]:
    """The options of each run. `given` overrides the file; its model picks one of the file's."""
    path = PAPER if source == "paper" else Path(source)
    shared = with_plain_keys(read_yaml(path), str(path))
    models = _listed(shared.pop("models", [{}]))
    jobs = []
    for number, entry in enumerate(models, 1):
        place = f"{path}, model {number}"
        entry = {"model": entry} if isinstance(entry, str) else with_plain_keys(entry, place)
        options = {
            name.replace("-", "_"): v for part in (shared, entry) for name, v in part.items()
        }
        data = _listed(options.pop("data", []))
        if not data or not options.get("model") or not all(isinstance(d, str) for d in data):
            raise ValueError(f'{place} needs a "model", and "data" as names or files.')
        if given.get("model") not in (None, options["model"]):
            continue
        if isinstance(options.get("space"), str):
            options["space"] = str(path.parent / options["space"])
        for pair in _ALTERNATIVES:
            if given.keys() & pair:
                options = {name: value for name, value in options.items() if name not in pair}
        job = vars(_parse(options, parser, place))
        job |= {name: value for name, value in given.items() if name in job}
        for name in data:
            located = name if name.lower() in NAMED_SETS else str(path.parent / name)
            jobs.append(argparse.Namespace(**job, data=located))
    if not jobs:
        raise ValueError(f"{path} lists no model {given.get('model', 'at all')}.")
    return jobs


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parse(
    options: dict[str, Any], parser: argparse.ArgumentParser, place: str
) -> argparse.Namespace:
    defaults, words = vars(parser.parse_args([])), []
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if name not in defaults:
            raise ValueError(f"{place}: {name!r:.60} is not one of {', '.join(defaults)}.")
        if value is None:
            raise ValueError(f"{place}: {name} has no value.")
        if isinstance(defaults[name], bool) != isinstance(value, bool):
            wanted = (
                "true or false" if isinstance(defaults[name], bool) else "a number or quoted text"
            )
            raise ValueError(f"{place}: {name} must be {wanted}, not {value!r:.60}.")
        if isinstance(value, bool):
            words += [flag] * value
        elif isinstance(defaults[name], list):
            words += [flag, *map(str, _listed(value))]
        elif isinstance(value, list) or (isinstance(value, dict) and defaults[name] != {}):
            raise ValueError(f"{place}: {name} takes one value; put text with brackets in quotes.")
        else:
            words.append(f"{flag}={json.dumps(value) if isinstance(value, dict) else value}")
    try:
        return parser.parse_args(words)
    except argparse.ArgumentError as error:
        raise ValueError(f"{place}: {error}.") from None
