"""An evaluation run on disk: its settings, and a record for each answer."""

from __future__ import annotations

import datetime
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import filelock

from ..core.grounding import Grounding
from ..core.identity import Identity, why_differ
from ..core.space import Space
from ..files.formats import Format
from ..files.text import Place, parse_json

# Version 1 did not carry its space, and its records have no flags.
# Version 2's records all have a "wrong", and none has a percentile or a peak alignment.
# Version 3's records all have a "state", and none has a quantization.
FORMAT = Format("run", 4, {1: lambda header: {**header, "space": None}, 2: dict, 3: dict})
FILES = ("run.json", "answers.jsonl", "report.json", ".lock")

Key = tuple[str, int]  # a question's id, and a seed
_Part = TypeVar("_Part")


class RunFolder:
    """A folder that any number of processes add to, and that any of them may leave by a kill.

    A record counts once its line has its newline. Writers take turns, and each first reads what
    the others have added, so no answer is ever written twice.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._header, self._answers = folder / "run.json", folder / "answers.jsonl"
        self._lock = filelock.FileLock(folder / ".lock")
        self._done: set[Key] = set()
        self._read_up_to = self._planned = 0

    @classmethod
    def at(cls, source: Path) -> RunFolder | None:
        """The run whose folder or file of answers `source` is, if any."""
        if source.name == "answers.jsonl" and source.with_name("run.json").exists():
            return cls(source.parent)
        return cls(source) if source.is_dir() else None

    @property
    def header(self) -> dict[str, Any]:
        """Empty for a run that has not begun."""
        if not self._header.exists():
            return {}
        header = FORMAT.read(self._header)
        for name, kind in {"started": str, "answers": int, "settings": dict}.items():
            if type(header.get(name)) is not kind:
                raise ValueError(
                    f'{self._header} is damaged: "{name}" is {header.get(name)!r:.60}.'
                )
        return header

    @property
    def started(self) -> datetime.date:
        """The day on which it began, or today."""
        started = self.header.get("started", datetime.date.today().isoformat())
        try:
            return datetime.date.fromisoformat(started)
        except ValueError:
            raise ValueError(f'{self._header} is damaged: "started" is {started!r:.60}.') from None

    @property
    def model(self) -> Identity:
        """The model that gave its answers. Up to release 0.7, `weights` was a digest."""
        settings = self.header.get("settings", {})
        return Identity(*(str(settings[n]) if settings.get(n) else None for n in Identity._fields))

    @property
    def space(self) -> Space | None:
        """The space that its answers were read through, if it carries that."""
        return self._carried("space", Space.from_dict)

    @property
    def grounding(self) -> Grounding | None:
        """The grounding that its answers were read with, if it carries one."""
        return self._carried("grounding", Grounding.from_dict)

    def _carried(self, name: str, opened: Callable[[dict[str, object]], _Part]) -> _Part | None:
        saved = self.header.get(name)
        try:
            return None if saved is None else opened(saved)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{self._header} does not hold a valid {name}: {error!r}.") from None

    def require_settings(self, settings: Mapping[str, Any]) -> None:
        """Raises if the run began with another value for any of these."""
        if not (header := self.header):
            if self._answers.exists():
                raise ValueError(
                    f"{self.folder} has answers but no run.json; choose another folder."
                )
            return
        changed = [
            f"{name} was {header['settings'].get(name)!r:.70}, and is now {value!r:.70}"
            for name, value in json.loads(json.dumps(settings)).items()
            if name not in Identity._fields and header["settings"].get(name) != value
        ]
        model = Identity(*map(settings.get, Identity._fields))
        if model.weights and (difference := why_differ(self.model, model)):
            changed.append(f"the model is another, as {difference}")
        if changed:
            raise ValueError(
                f"The run in {self.folder} began with other settings: {'; '.join(changed)}. "
                "Restore them to resume, or choose another --output."
            )

    def begin(
        self,
        settings: Mapping[str, object],
        answers: int,
        started: datetime.date,
        space: Space | None = None,
        grounding: Grounding | None = None,
    ) -> None:
        """Starts a run that will hold `answers` records, or joins one with the same settings."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._lock:
            self.require_settings(settings)
            self._planned = answers
            if not self._header.exists():
                header = {
                    "started": started.isoformat(),
                    "answers": answers,
                    "settings": settings,
                    "space": space.to_dict() if space else None,
                    "grounding": grounding.to_dict() if grounding else None,
                }
                FORMAT.write(self._header, header)

    def done(self) -> set[Key]:
        """What has been answered so far, by any process."""
        if self._answers.exists():
            with self._lock:
                for end, _, record in self._lines(self._read_up_to, len(self._done) + 1):
                    self._done.add((record["id"], record["seed"]))
                    self._read_up_to = end
        return self._done

    def add(self, record: Mapping[str, object]) -> bool:
        """Returns whether this record was the one that completed the run."""
        line = json.dumps(record, allow_nan=False).encode() + b"\n"
        with self._lock:
            if (record["id"], record["seed"]) in self.done():
                return False
            with self._answers.open("ab") as file:
                file.truncate(self._read_up_to)  # what a killed writer left of its line
                file.write(line)
                file.flush()
                os.fsync(file.fileno())
            return len(self.done()) == self._planned

    def records(self, whole: bool = True) -> Iterator[tuple[Place, dict[str, Any]]]:
        """Yields (place, record) for each answer. If `whole`, raises if some are still to come."""
        if not (header := self.header):
            raise ValueError(f"{self.folder} is not an evaluation run: it has no run.json.")
        count = 0
        for _, place, record in self._lines(0, 1) if self._answers.exists() else ():
            count += 1
            yield place, record
        if whole and count < header["answers"]:
            raise ValueError(
                f"The run in {self.folder} has {count} of {header['answers']} answers, and short "
                "ones end first, so they are no fair sample. Repeat its eval command to finish it."
            )

    def _lines(self, offset: int, first: int) -> Iterator[tuple[int, Place, dict[str, Any]]]:
        with self._answers.open("rb") as file:
            file.seek(offset)
            for number, line in enumerate(file, first):
                if not line.endswith(b"\n"):
                    return
                place, offset = Place(self._answers, number), offset + len(line)
                record = parse_json(line.decode(errors="replace").strip(), str(place))
                if not isinstance(record, dict) or not (
                    type(record.get("id")) is str and type(record.get("seed")) is int
                ):
                    raise ValueError(f"{place} is damaged; delete that line and resume the run.")
                yield offset, place, record


def is_part_of_a_run(path: Path) -> bool:
    """Whether writing to `path` would overwrite one of a run's own files."""
    path = path.resolve()
    return path.name.lower() in FILES and path.with_name("run.json").exists()
