"""This process's place among those that `torchrun` or `accelerate launch` started."""

from __future__ import annotations

import os
from typing import NamedTuple


class Process(NamedTuple):
    """Without a launcher, it is rank 0 of 1."""

    rank: int
    local_rank: int  # on this machine
    world_size: int


def this_process() -> Process:
    """From the launcher's environment variables."""
    defaults = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1}
    return Process(*(int(os.environ.get(name, default)) for name, default in defaults.items()))
