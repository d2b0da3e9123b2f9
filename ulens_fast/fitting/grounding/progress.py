"""The examples of each batch of questions on disk, so that a fit can resume."""

from __future__ import annotations

import contextlib
import logging
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ...files.formats import Format
from ...files.tensors import digest, read_tensors, write_tensors
from .examples import Example

_FORMAT = Format("grounding examples", 1)

_log = logging.getLogger("ulens_fast")


class Answered(NamedTuple):
    """What came of one batch."""

    examples: list[Example]
    forward_tokens: int


class Progress:
    """A batch is known by all that decides its examples, given as JSON values."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._warned = folder, False

    def load(self, batch: object) -> Answered | None:
        """None if it is still to be answered, or its file is damaged."""
        with contextlib.suppress(OSError, ValueError):
            header, tensors = read_tensors(self._file(batch), _FORMAT)
            rows = zip(header["examples"], tensors["states"].numpy(), strict=True)
            examples = [Example._make([*fields, states]) for fields, states in rows]
            return Answered(examples, header["forward_tokens"])
        return None

    def save(self, batch: object, answered: Answered) -> None:
        """A full disk does not cost the fit itself."""
        examples = [example[:-1] for example in answered.examples]
        header = {"examples": examples, "forward_tokens": answered.forward_tokens}
        states = np.array([example.states for example in answered.examples], np.float32)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            write_tensors(self._file(batch), _FORMAT, header, {"states": torch.from_numpy(states)})
        except OSError as error:
            if not self._warned:
                _log.warning("This fit will not resume if it is stopped: %s", error)
            self._warned = True

    def remove(self) -> None:
        """Call it once the fit is done."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _file(self, batch: object) -> Path:
        return self._folder / f"{digest(batch, {})[:32]}.safetensors"
