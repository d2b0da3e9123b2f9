"""What stands in for `ulens_fast._native` where it could not be built.

It has no kernel, so PyTorch or Triton reads the steps. The classes are slower twins of those in
csrc/row_log.h and csrc/llama_tap.h, which say what they do.
"""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

has_cuda = False


def cpu_instruction_sets() -> list[str]:
    """There are none, since there is no kernel."""
    return []


def identities(objects: Sequence[object]) -> Integers:
    """The `id` of each object."""
    return np.fromiter(map(id, objects), np.int64)


class RowLog:
    """Sorts a server's steps into the step records of its requests."""

    def __init__(self, width: int) -> None:
        self._width = width
        self.requests: weakref.WeakValueDictionary[int, RequestRows] = weakref.WeakValueDictionary()

    def add(
        self,
        rows: NDArray[np.float32],
        keys: Integers,
        positions: Integers,
        tokens: Integers | None,
    ) -> None:
        """Hands each row to the request with its key, if there is one."""
        ids = [None] * len(keys) if tokens is None else tokens.tolist()
        if rows.size != len(keys) * self._width or not len(keys) == len(positions) == len(ids):
            raise ValueError("A step needs one row, position and token for each key.")
        tags = zip(keys.tolist(), positions.tolist(), ids, strict=True)
        for row, (key, position, token) in zip(rows.reshape(-1, self._width), tags, strict=True):
            if (request := self.requests.get(key)) is not None:
                request.add(position, token, row.tobytes())


class RequestRows:
    """Gets the rows that bear its key, for as long as it lives."""

    def __init__(self, log: RowLog, key: int) -> None:
        self._entries: list[tuple[int, int | None, bytes]] = []
        log.requests[key] = self

    def add(self, position: int, token: int | None, row: bytes) -> None:
        """A row with no token takes back those at its position and beyond."""
        while token is None and self._entries and self._entries[-1][0] >= position:
            self._entries.pop()
        self._entries.append((position, token, row))

    def record(self, first: int, tokens: Sequence[int]) -> bytes:
        """The rows of `tokens` from position `first`, up to the first token that has none."""
        rows = {}
        for position, token, row in self._entries:
            step = position - first
            if 0 <= step < len(tokens) and token in (None, tokens[step]):
                rows[step] = row
        count = next(step for step in range(len(tokens) + 1) if step not in rows)
        return b"".join(rows[step] for step in range(count))


class LlamaTap:
    """Copies named nodes out of a llama.cpp graph while it runs."""

    def __init__(self, name_of: int, bytes_of: int, copy_out: int) -> None:
        """Takes the addresses of ggml's functions."""
        pointer, size, flag = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool
        self._name_of = ctypes.CFUNCTYPE(ctypes.c_char_p, pointer)(name_of)
        self._bytes_of = ctypes.CFUNCTYPE(size, pointer)(bytes_of)
        self._copy_out = ctypes.CFUNCTYPE(None, pointer, pointer, size, size)(copy_out)
        self._callback = ctypes.CFUNCTYPE(flag, pointer, flag, pointer)(self._on_node)
        self._copies: dict[bytes, NDArray[np.uint8]] = {}

    def watch(self, names: Sequence[str]) -> None:
        """Forgets the copies so far, and from now on copies the nodes with these names."""
        self._copies = {name.encode(): np.empty(0, np.uint8) for name in names}

    def callback(self) -> tuple[int, int]:
        """The addresses of a context's `cb_eval`, and of its argument."""
        return ctypes.cast(self._callback, ctypes.c_void_p).value or 0, 0

    def copy(self, place: int) -> tuple[int, int]:
        """The address and size of the bytes under the name at this place."""
        copy = list(self._copies.values())[place]
        return copy.ctypes.data, copy.size

    def _on_node(self, node: int, ask: bool, _: object) -> bool:
        name = self._name_of(node)
        if ask:
            return name in self._copies
        if name in self._copies:
            part = np.empty(self._bytes_of(node), np.uint8)
            self._copy_out(node, part.ctypes.data, 0, part.size)
            self._copies[name] = np.concatenate([self._copies[name], part])
        return True
