"""Sums of v^T J over prompts, with a progress bar and a checkpoint."""

from __future__ import annotations

import contextlib
import logging
import time
from pathlib import Path

import torch
from tqdm.auto import tqdm

from ..files.formats import Format
from ..files.tensors import read_tensors, write_tensors
from .pullback import Pullback

# Sums of an earlier version may have come through a wrong gradient, and are not resumed.
_FORMAT = Format("checkpoint", 3)
_CHECKPOINT_SECONDS = 15.0
_WORK_PER_SAVE = 30  # so that saving a lens of many gigabytes stays a small part of the time

_log = logging.getLogger("ulens_fast")


class Checkpoint:
    """Running sums of pulled-back vectors, saved as they grow so that a fit can resume.

    Leaving the context saves them once more.
    """

    def __init__(self, pullback: Pullback, path: Path | None, title: str | None) -> None:
        """With no `path` nothing is saved, and with no `title` no progress is shown."""
        self._pullback, self._path = pullback, path
        self._done: dict[str, int] = {}
        self._totals: dict[str, torch.Tensor] = {}
        if path is not None:
            with contextlib.suppress(OSError, ValueError):
                self._done, self._totals = read_tensors(path, _FORMAT)
        self._latest: tuple[str, int, slice, torch.Tensor] | None = None
        self._expected: dict[str, int] = {}
        self._warned = False
        self._save_at = time.monotonic() + _CHECKPOINT_SECONDS
        self._bar = tqdm(
            desc=title,
            initial=sum(self._done.values()),
            unit="pass",
            smoothing=0.05,
            disable=title is None,
        )

    def expect(self, part: str, passes: int) -> None:
        """Tells the progress bar how many passes a `part` of the work now looks like taking."""
        self._expected[part] = passes
        self._bar.total = max(self._bar.n, sum(self._expected.values()))

    def sum(self, name: str, cotangents: torch.Tensor, prompts: list[list[int]]) -> torch.Tensor:
        """v^T J [blocks, N, D] for `cotangents` [N, D], summed over `prompts`, in their dtype."""
        if name not in self._totals:
            self._totals[name] = cotangents.new_zeros(len(self._pullback.blocks), *cotangents.shape)
        total = self._totals[name]
        for done, rows, part in self._pullback.sweep(cotangents, prompts, self._done.get(name, 0)):
            self._bar.update(done - self._done.get(name, 0))
            self._latest = name, done, rows, total[:, rows] + part
            self._record_latest()
            if time.monotonic() > self._save_at:
                self._save()
        return total

    def _record_latest(self) -> None:
        """It can be repeated, so Ctrl-C cannot leave a sum and its count out of step."""
        if self._latest is not None:
            name, self._done[name], rows, self._totals[name][:, rows] = self._latest

    def _save(self) -> None:
        started = time.monotonic()
        if self._path is not None and self._latest is not None:
            self._record_latest()
            try:
                write_tensors(self._path, _FORMAT, self._done, self._totals)
            except OSError as error:  # a full disk must not cost the fit itself
                if not self._warned:
                    _log.warning("This fit will not resume if it is stopped: %s", error)
                self._warned = True
        now = time.monotonic()
        self._save_at = now + max(_CHECKPOINT_SECONDS, _WORK_PER_SAVE * (now - started))

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        self._save()
