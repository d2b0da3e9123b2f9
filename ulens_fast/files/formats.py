"""The version of each saved format, and the way from every older version to today's."""

from __future__ import annotations

import inspect
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from .atomic import write_atomically
from .text import parse_json, read_text

Fields = dict[str, Any]
Loaded = TypeVar("Loaded")


@dataclass(frozen=True)
class Format:
    """One kind of saved thing.

    To change a format, raise its `version`, add the migration from the version before, and put a
    sample in tests/fixtures.

    Attributes:
        kind: Its name in files and messages.
        version: The one that this release writes.
        migrations: Version -> a function that turns its fields into those of the next version.
        optional: The fields that a file may lack, which are then None. An older release can pass
            them over, so adding one takes no new version.
    """

    kind: str
    version: int
    migrations: Mapping[int, Callable[[Fields], Fields]] = field(default_factory=dict)
    optional: tuple[str, ...] = ()

    @property
    def stamp(self) -> Fields:
        """The two fields by which a saved thing is known."""
        return {"format": f"ulens_fast.{self.kind}", "version": self.version}

    def open(self, saved: Any, place: object) -> Fields:
        """The fields of a stamped dictionary, as today's version has them. Errors name `place`."""
        if not isinstance(saved, Mapping) or saved.get("format") != self.stamp["format"]:
            raise ValueError(f"{place} is not a ulens_fast {self.kind}.")
        return self.migrated(dict(saved), saved.get("version"), place)

    def migrated(self, fields: Fields, version: Any, place: object) -> Fields:
        """As `open`, for a file that keeps its version apart from its fields."""
        if type(version) is not int:
            raise ValueError(f"{place} is damaged: it has no version number.")
        if version > self.version:
            raise ValueError(
                f"{place} has format version {version!r:.20}, and this release reads up to "
                f"version {self.version}; upgrade ulens_fast."
            )
        for older in range(version, self.version):
            if older not in self.migrations:
                raise ValueError(f"{place} is damaged: no release saved version {version!r:.20}.")
            try:
                fields = self.migrations[older](fields)
            except (LookupError, TypeError, AttributeError) as error:
                raise ValueError(f"{place} is damaged: {error!r:.120}.") from None
        return dict.fromkeys(self.optional) | fields

    def read(self, path: Path) -> Fields:
        """Opens a JSON file."""
        return self.open(parse_json(read_text(path), str(path)), path)

    def load(
        self,
        path: Path,
        cls: type[Loaded],
        nested: Mapping[str, Callable[[Any], Any]],
        **nulls: Any,
    ) -> Loaded:
        """A dataclass from a JSON file of its fields.

        `nested` opens those that are objects, and `nulls` says what null stands for in any.
        """
        saved = self.read(path)

        def opened(name: str) -> Any:
            if saved[name] is None:
                return nulls.get(name)
            return nested[name](saved[name]) if name in nested else saved[name]

        try:
            return cls(**{name: opened(name) for name in inspect.signature(cls).parameters})
        except KeyError as error:
            raise ValueError(f"{path} is damaged: it has no {error}.") from None
        except (TypeError, ValueError, ArithmeticError) as error:
            raise ValueError(f"{path} does not hold a valid {self.kind}: {error}") from None

    def write(self, path: Path, fields: Mapping[str, Any]) -> None:
        """Saves a JSON file, whole or not at all."""
        text = json.dumps({**self.stamp, **fields}, indent=1, allow_nan=False)
        write_atomically(path, f"{text}\n".encode())


def plain_values(value: Any) -> Any:
    """For strict JSON: arrays and tuples become lists, NaN None, and an infinity its text."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, dict):
        return {key: plain_values(part) for key, part in value.items()}
    if isinstance(value, np.ndarray):
        return value.tolist() if np.isfinite(value).all() else plain_values(value.tolist())
    return list(map(plain_values, value)) if isinstance(value, (list, tuple)) else value
