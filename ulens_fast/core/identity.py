"""`Identity`: which model gave an answer. Readings compare only within one model."""

from __future__ import annotations

import functools
from typing import NamedTuple, Protocol

from .quantization import same_quantization

# How the name begins of weights that could not be read. It is the same as no other name.
UNKNOWN_WEIGHTS = "unknown"


class Identified(Protocol):
    """A trace, a policy or a reference."""

    @property
    def weights(self) -> str | None:
        """As in `Identity`."""

    @property
    def quantization(self) -> str | None:
        """As in `Identity`."""


class Identity(NamedTuple):
    """Each engine makes one for its model. A part is None if a saved file did not record it.

    Attributes:
        weights: Their name, as `models.weights.name_of` gives it.
        quantization: Its name, as `quantization_of` gives it.
    """

    weights: str | None = None
    quantization: str | None = None

    @classmethod
    def of(cls, source: Identified) -> Identity:
        """That of the model behind a trace, a policy or a reference."""
        return cls(source.weights, source.quantization)


@functools.lru_cache(maxsize=256)  # it is asked for every answer
def why_differ(ours: Identity, theirs: Identity) -> str | None:
    """How the model `theirs` differs from `ours`, or None if nothing shows that it does."""
    # What was saved with no weights named its quantization in less detail too.
    detailed = all(one.weights or "+" in (one.quantization or "") for one in (ours, theirs))
    if not same_quantization(ours.quantization, theirs.quantization, detailed):
        return (
            f"its quantization is {theirs.quantization or 'not recorded'}, and not "
            f"{ours.quantization or 'that of a model that is no GGUF file'}"
        )
    if ours.weights and theirs.weights and not _same_weights(ours.weights, theirs.weights):
        return f"its weights are {theirs.weights:.80}, and not {ours.weights:.80}"
    return None


def _same_weights(ours: str, theirs: str) -> bool:
    """A name is a list of "scope.digest", and two digests compare only within one scope."""
    if ours == theirs:
        return True
    mine, others = (
        dict(part.partition(".")[::2] for part in name.split("-")) for name in (ours, theirs)
    )
    shared = mine.keys() & others.keys()
    return bool(shared) and all(mine[scope] == others[scope] != "" for scope in shared)
