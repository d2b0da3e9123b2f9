"""State that each thread keeps for itself, and that compiled code can write to."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Slot = TypeVar("Slot")


class PerThread(threading.local, Generic[Slot]):
    """Each thread sees a `slot` of its own, which `make` gives it on first use.

    The slot is a plain object because compiled code loses assignments to a thread-local.
    """

    def __init__(self, make: Callable[[], Slot]) -> None:
        self.slot = make()
