"""Learning a grounding from examples by ridge regression, and saying what the fit found."""

from __future__ import annotations

import contextlib
import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..core.grounding import FIRST, Probe
from ..core.signals import Labels, Values
from ..core.space import Space
from ..files.formats import Format, digest, read_tensors, write_tensors
from .grounding_corpus import Example

FEWEST_OF_A_CLASS = 25  # right answers, and wrong ones
_PENALTY = 2.0  # times the number of features, which are standardized
_PART_WEIGHT = 0.5  # of a sentence or a value among the examples, where a whole answer has 1
_ENTROPY_WEIGHT = 0.7  # beside 1 for the states' reading, each in its deviations among answers
_RESAMPLES, _CONFIDENCE = 1000, 0.95


@dataclass(frozen=True)
class Lesson:
    """What was learned for one readout rule. It is a `Probe`, with [D, 4] for the weights."""

    directions: Values
    offsets: tuple[float, ...]
    entropy: float


class _Fitted(NamedTuple):
    weights: Values
    offset: float
    held_out: Values  # for each example, from a fit that saw nothing of its text


def learn(
    examples: Sequence[Example], borrowed: Sequence[Example] = ()
) -> tuple[Lesson | None, dict[str, Any]]:
    """The lesson, or None if there is too little to learn from, and the `Grounding.report`.

    `borrowed` examples are of the other readout rule. They help to find the directions, but count
    for nothing in the scale or in the report.
    """
    others = [one._replace(kind="borrowed") if one.kind == "answer" else one for one in borrowed]
    examples = [*examples, *others]
    judged = [example for example in examples if example.wrong is not None]
    wrong = np.array([example.wrong for example in judged], bool)
    kinds = np.array([example.kind for example in judged], str)
    whole, is_part = kinds == "answer", np.isin(kinds, ("sentence", "value"))
    counts = {"right": int((~wrong[whole]).sum()), "wrong": int(wrong[whole].sum())}
    if min(counts.values()) < FEWEST_OF_A_CLASS:
        return None, counts

    texts = np.array([example.text for example in judged])
    features = np.stack([example.states.ravel() for example in judged])
    state = _ridge(features, wrong, texts, np.where(is_part, _PART_WEIGHT, 1))
    entropy = np.array([example.entropy for example in judged])
    of_state, of_entropy = 1 / state.held_out[whole].std(), _ENTROPY_WEIGHT / entropy[whole].std()
    ungrounded = of_state * state.held_out + of_entropy * entropy
    centre = ungrounded[whole].mean()
    ungrounded -= centre

    has_values = min(np.bincount(wrong[kinds == "value"], minlength=2)) >= FEWEST_OF_A_CLASS
    like_a_value = "value" if has_values else "answer"
    alike = kinds == like_a_value
    null_direction, null_offset = _null(
        [example for example in examples if example.kind == like_a_value],
        honest=np.median(ungrounded[alike & ~wrong]),
        false=ungrounded[alike & wrong].mean(),
    )
    lesson = Lesson(
        directions=np.vstack([of_state * state.weights.reshape(3, -1), null_direction]).T,
        offsets=(float(of_state * state.offset - centre), 0.0, 0.0, null_offset),
        entropy=float(of_entropy),
    )
    return lesson, counts | _lead(ungrounded[whole], entropy[whole], wrong[whole], texts[whole])


def space_and_probes(
    lessons: Mapping[str, Lesson], block: int, provenance: Mapping[str, Any]
) -> tuple[Space, dict[str, Probe]]:
    """One orthonormal basis for the directions of all the rules, and their weights in it."""
    basis, _ = np.linalg.qr(np.hstack([lesson.directions for lesson in lessons.values()]))
    probes = {
        rule: Probe((basis.T @ one.directions).astype(np.float32), one.offsets, one.entropy)
        for rule, one in lessons.items()
    }
    names = [f"grounding {number}" for number in range(basis.shape[1])]
    return Space(torch.from_numpy(basis), names, block, provenance), probes


def _null(examples: Sequence[Example], honest: float, false: float) -> tuple[Values, float]:
    """The direction and offset for a value that says that there is none.

    They show whether the sources hold one: typically as `honest` if not, and as `false` if so.
    """
    stated = np.array([example.stated for example in examples])
    firsts = np.stack([example.states[FIRST] for example in examples])
    first = _ridge(firsts, stated, np.array([example.text for example in examples]))
    if stated.all() or not stated.any():
        return np.zeros_like(first.weights), float(honest)
    absent = first.held_out[~stated].mean()
    gap = max(first.held_out[stated].mean() - absent, first.held_out.std())
    scale = max(false - honest, 0) / gap
    return scale * first.weights, float(honest + scale * (first.offset - absent))


def _ridge(features: Any, labels: Labels, texts: Any, importance: Any = 1) -> _Fitted:
    """In its dual form, since the examples are few. That also gives every held-out fit at once."""
    centre, spread = features.mean(0, np.float64), features.std(0, np.float64) + 1e-8
    scaled, targets = (features - centre) / spread, labels - labels.mean()
    count, width = scaled.shape
    inverse = np.linalg.inv(scaled @ scaled.T / width + 1 + _PENALTY * np.eye(count) / importance)
    dual, held_out = inverse @ targets, np.empty(count)
    for text in np.unique(texts):
        rows = np.flatnonzero(texts == text)
        held_out[rows] = targets[rows] - np.linalg.solve(inverse[np.ix_(rows, rows)], dual[rows])
    weights = dual @ scaled / width / spread
    return _Fitted(weights, float(dual.sum() - centre @ weights), held_out)


def _lead(ungrounded: Values, entropy: Values, wrong: Labels, texts: Any) -> dict[str, Any]:
    """Both AUROCs, and an interval for their difference from resampled texts."""
    _, text_of = np.unique(texts, return_inverse=True)
    count = text_of.max() + 1
    drawn = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
    copies = np.vstack([np.ones(count), drawn])[:, text_of]  # the sample itself comes first
    of_wrong, of_right = copies[:, wrong], copies[:, ~wrong]

    def aurocs(signal: Values) -> Values:
        in_order = (np.sign(signal[wrong, None] - signal[~wrong]) + 1) / 2
        pairs = np.maximum(of_wrong.sum(1) * of_right.sum(1), 1)
        found: Values = (of_wrong @ in_order * of_right).sum(1) / pairs
        return found

    ours, theirs, tail = aurocs(ungrounded), aurocs(entropy), (1 - _CONFIDENCE) / 2
    interval = np.quantile((ours - theirs)[1:], [tail, 1 - tail]).tolist()
    return {"auroc": float(ours[0]), "entropy_auroc": float(theirs[0]), "lead_interval": interval}


_ANSWERS = {"prompt_end": "Without thinking", "think_end": "After a thinking"}


def is_a_clear_gain(found: Mapping[str, Any]) -> bool:
    """Whether one rule's part of `Grounding.report` shows a lead over entropy."""
    return "auroc" in found and found["lead_interval"][0] > 0


def finding(rule: str, found: Mapping[str, Any]) -> str:
    """A few sentences on one rule's part of `Grounding.report`."""
    counts = (
        f"{_ANSWERS[rule]}, the model gave {found['right']} right answers and {found['wrong']} "
        f"wrong ones, in {found['forward_tokens']:,} forward tokens."
    )
    if "auroc" not in found:
        return (
            f"{counts} That is too little to learn from, which takes {FEWEST_OF_A_CLASS} of each, "
            "so such answers cannot be given an `ungrounded`."
        )
    ours, theirs = 100 * found["auroc"], 100 * found["entropy_auroc"]
    low, high = (100 * bound for bound in found["lead_interval"])
    lead = (
        f"{counts} Cross-validated, `ungrounded` has an AUROC of {ours:.1f} and entropy "
        f"{theirs:.1f}: a lead of {ours - theirs:+.1f} [{low:+.1f}, {high:+.1f}]."
    )
    if is_a_clear_gain(found):
        return lead
    return f"{lead} That is no clear gain, so test it on your own answers before you rely on it."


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
