"""What users keep: files that have a format version, and are saved whole or not at all."""

from __future__ import annotations

import base64
import contextlib
import errno
import hashlib
import inspect
import json
import math
import os
import re
import shutil
import socket
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
import safetensors
import safetensors.numpy
from numpy.typing import ArrayLike, NDArray

from .text import parse_json, read_text

_PREFIX = ".ulens_fast-saving-"
_OWNER = re.compile(rf"{re.escape(_PREFIX)}(?P<host>\d+)-(?P<process>\d{{1,9}})-.*")
_ABANDONED_AFTER = 24 * 3600  # seconds; whether another machine's process lives cannot be seen

Fields = dict[str, Any]
Loaded = TypeVar("Loaded")


def write_atomically(path: Path, content: bytes) -> None:
    """Saves `content` at `path`, as `replacing` does."""
    with replacing(path) as temporary:
        temporary.write_bytes(content)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to fill. Readers of `path` see the old file or the whole new one.

    The file lies in a hidden folder beside `path`, which also catches the temporary files of the
    library that fills it. A kill leaves that folder behind, and the next save there clears it.
    """
    host = zlib.crc32(socket.gethostname().encode())
    _clear_abandoned(path.parent, host)
    try:
        prefix = f"{_PREFIX}{host}-{os.getpid()}-"
        with tempfile.TemporaryDirectory(prefix=prefix, dir=path.parent) as folder:
            temporary = Path(folder, "file")
            temporary.touch()
            mode = temporary.stat().st_mode
            yield temporary
            temporary.chmod(mode)  # safetensors makes its files private
            with temporary.open("ab") as file:
                os.fsync(file.fileno())
            temporary.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _clear_abandoned(folder: Path, host: int) -> None:
    with contextlib.suppress(OSError):  # another process may be clearing them too
        for left in folder.glob(f"{_PREFIX}*"):
            if owner := _OWNER.fullmatch(left.name):
                dead = int(owner["host"]) == host and not psutil.pid_exists(int(owner["process"]))
                if dead or time.time() - left.stat().st_mtime > _ABANDONED_AFTER:
                    shutil.rmtree(left, ignore_errors=True)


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

    def open(self, saved: object, place: object) -> Fields:
        """The fields of a stamped dictionary, as today's version has them. Errors name `place`."""
        if not isinstance(saved, Mapping) or saved.get("format") != self.stamp["format"]:
            raise ValueError(f"{place} is not a ulens_fast {self.kind}.")
        return self.migrated(dict(saved), saved.get("version"), place)

    def migrated(self, fields: Fields, version: object, place: object) -> Fields:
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
        nested: Mapping[str, Callable[[Fields], object]],
        **nulls: object,
    ) -> Loaded:
        """A dataclass from a JSON file of its fields.

        `nested` opens those that are objects, and `nulls` says what null stands for in any.
        """
        saved = self.read(path)

        def opened(name: str) -> object:
            if saved[name] is None:
                return nulls.get(name)
            return nested[name](saved[name]) if name in nested else saved[name]

        try:
            return cls(**{name: opened(name) for name in inspect.signature(cls).parameters})
        except KeyError as error:
            raise ValueError(f"{path} is damaged: it has no {error}.") from None
        except (TypeError, ValueError, ArithmeticError) as error:
            raise ValueError(f"{path} does not hold a valid {self.kind}: {error}") from None

    def write(self, path: Path, fields: Mapping[str, object]) -> None:
        """Saves a JSON file, whole or not at all."""
        text = json.dumps({**self.stamp, **fields}, indent=1, allow_nan=False)
        write_atomically(path, f"{text}\n".encode())


def plain_values(value: object) -> Any:
    """Makes strict JSON: arrays and tuples become lists, NaN None, and an infinity its text."""
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if value is None or isinstance(value, (str, int, float)):
        return value
    if isinstance(value, dict):
        return {key: plain_values(part) for key, part in value.items()}
    if isinstance(value, np.ndarray):
        return value.tolist() if np.isfinite(value).all() else plain_values(value.tolist())
    return list(map(plain_values, value)) if isinstance(value, (list, tuple)) else value


def digest(header: object, tensors: Mapping[str, ArrayLike]) -> str:
    """SHA-256 of `header` as sorted JSON, then of the tensors' bytes in order of name."""
    sha = hashlib.sha256(json.dumps(header, sort_keys=True).encode())
    for name in sorted(tensors):
        sha.update(np.asarray(tensors[name]).tobytes())
    return sha.hexdigest()


def pack_floats(values: ArrayLike) -> str:
    """An array as text: little-endian float32, in base64."""
    return base64.b64encode(np.asarray(values, "<f4").tobytes()).decode()


def unpack_floats(text: str) -> NDArray[np.float32]:
    """The flat array that `pack_floats` made `text` from."""
    return np.frombuffer(base64.b64decode(text), "<f4").astype(np.float32)


def write_tensors(
    path: Path, form: Format, header: Mapping[str, object], tensors: Mapping[str, ArrayLike]
) -> None:
    """Saves a safetensors file, with `header` and a checksum in its metadata."""
    metadata = {name: str(value) for name, value in form.stamp.items()}
    metadata |= {"header": json.dumps(header), "sha256": digest(header, tensors)}
    with replacing(path) as temporary:
        try:
            whole = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
            safetensors.numpy.save_file(whole, temporary, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(errno.EIO, str(error)) from None


def read_tensors(path: Path, form: Format) -> tuple[Fields, dict[str, NDArray[Any]]]:
    """The header and tensors. Raises ValueError for a damaged, foreign or later file."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no {form.kind} file at {path}.")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != form.stamp["format"]:  # it may be a whole model
                raise ValueError(f"{path} is a safetensors file, but not a ulens_fast {form.kind}.")
            tensors = {name: file.get_tensor(name).copy() for name in file.keys()}  # noqa: SIM118
        version = metadata.get("version", "")
        saved = {**metadata, "version": int(version) if version.isdecimal() else None}
        saved |= {"header": json.loads(saved.get("header", "null")), "tensors": tensors}
        current = form.open(saved, path)
        intact = digest(saved["header"], tensors) == metadata["sha256"]
    except (safetensors.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged or is not a {form.kind} file: {error}.") from None
    if not intact:
        raise ValueError(f"{path} is damaged: its contents do not match their checksum.")
    return current["header"], current["tensors"]
