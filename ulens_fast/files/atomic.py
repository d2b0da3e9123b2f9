"""Saving a file so that it is whole or absent, whatever stops the process."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import socket
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import psutil

_PREFIX = ".ulens_fast-saving-"
_OWNER = re.compile(rf"{re.escape(_PREFIX)}(?P<host>\d+)-(?P<process>\d{{1,9}})-.*")
_ABANDONED_AFTER = 24 * 3600  # seconds; whether another machine's process lives cannot be seen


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
