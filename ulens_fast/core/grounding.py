"""`Grounding`: the directions that show whether a model's answer is supported by its sources."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ..files.formats import Format
from ..files.tensors import digest, read_tensors, write_tensors
from .identity import Identity, why_differ
from .marker import MarkerLike
from .probe import Probe
from .reading import READOUT_RULES
from .space import Space

FORMAT = Format("grounding", 1)


@dataclass(frozen=True, eq=False)
class Grounding:
    """What gives one model's traces their `ungrounded`. Make one with `fit` or `load`.

    Attributes:
        space: Its directions, which the kernel reads as a further space.
        probes: Readout rule -> how those readings are weighed. An answer under any other rule has
            no `ungrounded`.
        weights: The name of the model's weights. It serves no others.
        report: Readout rule -> what the fit found: the `right` and `wrong` examples that it had,
            the `forward_tokens` that they took, and the cross-validated `auroc`, `entropy_auroc`
            and `lead_interval`. If there was too little to learn from, those last three are absent.
        marker: The token ids by which the fit knew the end of a thinking, or None.

    Example:
        Grounding.fit(model, tokenizer).save("grounding.safetensors")
        lens = attach(model, grounding="grounding.safetensors")
    """

    space: Space
    probes: Mapping[str, Probe] = field(repr=False)
    weights: str
    report: Mapping[str, Mapping[str, Any]] = field(repr=False)
    marker: tuple[int, ...] | None = field(default=None, repr=False)

    @classmethod
    def fit(cls, model: Any, tokenizer: Any, *, think_end: MarkerLike = "auto") -> Grounding:
        """Fits a grounding, or loads the one that is bundled or cached for these weights.

        The model answers made-up questions on made-up texts, and the grounding learns from its
        mistakes. That takes no gradient and no labels, and at most 40,000 forward tokens. A model
        that can think then answers some 300 more with thinking. An interrupted fit resumes.

        Args:
            model: A transformers causal language model.
            tokenizer: Its tokenizer, which must have a chat template.
            think_end: As in `attach`. With None, the slow fit for answers that think is left out.

        Raises:
            ValueError: If the model gives too few right answers, or too few wrong ones, to learn
                from. If what it learns is no clear gain over entropy, that is logged as a warning.
        """
        from ..engines.hf.grounding_fit import grounding_for

        return grounding_for(model, tokenizer, think_end)

    @cached_property
    def id(self) -> str:
        """A digest of the directions and probes. Traces carry it as `grounding_id`."""
        return digest([self.space.id, self._header()["probes"]], {})[:16]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file with a checksum, whole or not at all."""
        space = {name: getattr(self.space, name) for name in ("names", "block", "provenance")}
        header = {**self._header(), "space": space}
        write_tensors(Path(path), FORMAT, header, {"basis": self.space.basis})

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, allow_weights: str | None = None) -> Grounding:
        """Opens what `save` wrote. Raises ValueError for a damaged or foreign file.

        Args:
            path: The file.
            allow_weights: A trace's `weights`, to read that model in place of the one that the
                grounding was fitted on. This suits a quantized copy.
        """
        header, tensors = read_tensors(Path(path), FORMAT)
        try:
            grounding = cls._of(Space(tensors["basis"], **header["space"]), header)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} does not hold a valid grounding: {error}") from None
        return grounding.for_weights(allow_weights)

    def to_dict(self) -> dict[str, Any]:
        """The whole grounding as plain JSON values, for a file that carries it."""
        return {**FORMAT.stamp, **self._header(), "space": self.space.to_dict()}

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> Grounding:
        """The inverse of `to_dict`."""
        fields = FORMAT.open(saved, "Its grounding")
        return cls._of(Space.from_dict(fields["space"]), fields)

    def for_weights(self, weights: str | None) -> Grounding:
        """The same grounding for other `weights`, if any are named."""
        return dataclasses.replace(self, weights=weights) if weights else self

    def why_not_for(self, model: Identity) -> str | None:
        """How `model` differs from its own, or None. Only the weights count."""
        return why_differ(model._replace(weights=self.weights), model)

    def require_model(self, model: Identity) -> None:
        """Raises ValueError if it is for other weights."""
        if difference := self.why_not_for(model):
            raise ValueError(
                f"This grounding is for another model than this one: {difference}. Give the file "
                "that `ulens-fast fit --grounding --save-grounding FILE` makes for this one, or "
                "for a quantized copy, give those weights as allow_weights."
            )

    def _header(self) -> dict[str, Any]:
        probes = {rule: probe.to_dict() for rule, probe in self.probes.items()}
        rest = {"weights": self.weights, "report": self.report, "marker": self.marker}
        return {"probes": probes, **rest}

    @classmethod
    def _of(cls, space: Space, header: Mapping[str, Any]) -> Grounding:
        saved, weights = dict(header["probes"]), header["weights"]
        if not saved or not saved.keys() <= set(READOUT_RULES):
            raise ValueError(f"its probes must be for one or both of {READOUT_RULES}")
        if not isinstance(weights, str) or not weights:
            raise ValueError(f"weights must be a name, not {weights!r:.60}")
        probes = {rule: Probe.from_dict(one, len(space.names)) for rule, one in saved.items()}
        marker = None if header["marker"] is None else tuple(map(int, header["marker"]))
        return cls(space, probes, weights, dict(header["report"]), marker)


GroundingLike = Grounding | bool | str | os.PathLike[str] | None


def grounding_named(given: object, allow_weights: str | None = None) -> Grounding | bool:
    """The grounding that an option names, opened. True stands for the model's own."""
    if isinstance(given, str | os.PathLike):
        return Grounding.load(given, allow_weights=allow_weights)
    if not isinstance(given, Grounding | bool | None):
        raise TypeError(f"grounding must be True, a Grounding or its file, not {given!r:.60}.")
    return given or False
