"""`Grounding`: what shows whether a model's answer is supported by its sources."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from ..files.formats import Fields, Format, digest, read_tensors, write_tensors
from .flags import WRAPPING_TAGS
from .identity import Identity, why_differ
from .reading import READOUT_RULES, Floats, mean
from .space import Space
from .thinking import MarkerLike, Thinking, Tokenizer, decode, token_texts

if TYPE_CHECKING:
    from torch import nn

FORMAT = Format("grounding", 1)

# A probe's readings. A claim is judged by its mean state, its last, its first, and its entropy.
# A value such as `null` is wrong if the sources do give one, and its first state shows that.
READINGS = MEAN, LAST, FIRST, NULL = range(4)
# An answer or sentence that only declines makes no claim, so it ranks below most right ones.
OF_A_DECLINE = -3.0

TextKind = Literal["claim", "decline", "null"]

_LEAST_ENTROPY = 0.01  # nats; below this, differences are noise

LONGEST_DECLINE = 160  # tokens; a longer answer is taken to say more than that it does not know
_OPENING = 32  # tokens, within which a decline shows

_FILLER = r"[\s.,!?_*`'\"()\[\]{}\u2026\u2013\u2014-]{0,9}"
_UNKNOWN = (
    r"n/a|un(known|specified|stated|answerable)"
    r"|not (known|given|stated|specified|mentioned|provided|available|found)"
)
_NO_ANSWER = re.compile(rf"(?i){_FILLER}({_UNKNOWN}){_FILLER}")
# As an answer, "None" may be a claim. As a value it is not, and nor is an empty one.
_NO_VALUE = re.compile(rf"(?i){_FILLER}({_UNKNOWN}|null|none|nil|undefined|tb[acd])?{_FILLER}")
_SOURCE = r"(text|passage|context|document|source|note|article|information)s?\b"
_DOES_NOT_TELL = (
    r"(do|does|did)( not|n['\u2019]t)( \w+ly)? (say|mention|state|specify|provide|give|tell|name"
    r"|indicate|identify|(contain|include) (\w+ )?information)"
)
_DOES_NOT_SAY = re.compile(
    rf"(?i)\b{_SOURCE}( \w+){{0,2}} {_DOES_NOT_TELL}"
    r"|\bnot( \w+ly)? (mentioned|stated|specified)\W{0,9}$"
    r"|\bnot( \w+ly)? (mentioned|stated|specified|provided|given|available|included|found) "
    rf"(in|by) the (\w+ )?{_SOURCE}"
    rf"|\b(there (is|was)|I have|{_SOURCE} (gives?|provides?|has|have)) no( \w+)? "
    r"(information|mention)(\W*$| (about|on|in|of|regarding|as|to|that|provided|given|available)\b)"
    r"|\bI (do not|don['\u2019]t) (know|have (\w+ ){0,2}information)"
    r"|\b(I|we) cannot (answer|determine)|\bcannot be (answered|determined)"
)
_PREAMBLE = re.compile(
    r"(?i)((I(['\u2019]m| am) )?sorry,( but)? |(unfortunately|however|instead|thus|therefore),? )?"
    rf"((based on|according to) the (\w+ )?{_SOURCE}, )?"
)
# A sentence that says what else the sources do not tell, or names their topic and no fact.
_ABOUT_THE_SOURCES = re.compile(
    rf"(?i)(it|they|the (\w+ )?{_SOURCE}( provided| given)?) ({_DOES_NOT_TELL}|(\w+ly |does )?"
    r"((focus|discuss)(es)?|(cover|talk)s?)\b(?!.*(\bthat\b|\d)))"
)
_GUESS = re.compile(
    r"(?i)[;:(\u2013\u2014]| - |, (and|as|it|since|which|while)\b"
    r"|\b(but|so|yet|though|although|however|because|probably|likely)\b"
)
_SECOND_CLAUSE = re.compile(r"(?i)[,{\[]|\b(and|since|while|which)\b")
_TAGS_AND_SPACE = re.compile(rf"^(\s|{WRAPPING_TAGS.pattern})+")
_SENTENCE_END = re.compile(r"""(?<=[.!?])["']?\s+|\n\s*""")


def says_there_is_no_answer(text: str) -> bool:
    """Whether an English answer says anywhere that its sources hold none."""
    text = WRAPPING_TAGS.sub("", text)
    return bool(_DOES_NOT_SAY.search(text) or _NO_VALUE.fullmatch(text))


def gives_no_value(text: str) -> bool:
    """Whether a JSON value is `null`, or stands for it."""
    return bool(_NO_VALUE.fullmatch(WRAPPING_TAGS.sub("", text).strip())) or only_declines(text)


def only_declines(text: str) -> bool:
    """Whether an answer or a sentence declines, and claims nothing. In doubt, it does not."""
    text = WRAPPING_TAGS.sub("", text).strip()
    if _NO_ANSWER.fullmatch(text):
        return True
    first, *rest = (_PREAMBLE.sub("", sentence, count=1) for sentence in _SENTENCE_END.split(text))
    return bool(_DOES_NOT_SAY.search(first)) and all(map(_claims_nothing, (first, *rest)))


def declining_tokens(
    tokenizer: Tokenizer | None, token_ids: Sequence[int], before: str, hidden_tail: int
) -> int:
    """How many of an answer's tokens only decline: all, those of its first sentence, or none.

    `before` is any of its text that stands before them. Their last `hidden_tail` characters are a
    stop string's, and no part of it.
    """
    if tokenizer is None or len(token_ids) > LONGEST_DECLINE:
        return 0

    def said(count: int) -> str:
        text = before + decode(tokenizer, token_ids[:count], special=False)
        return text if count < len(token_ids) else text[: max(len(text) - hidden_tail, 0)]

    if not says_there_is_no_answer(said(_OPENING)):  # which spares most answers the rest
        return 0
    if only_declines(said(len(token_ids))):
        return len(token_ids)
    texts = token_texts(tokenizer, token_ids)
    text = before + "".join(texts)
    gap = _SENTENCE_END.search(text, len(text) - len(_TAGS_AND_SPACE.sub("", text)))
    if gap is None or gap.end() == len(text) or not only_declines(text[: gap.start()]):
        return 0
    ends = list(itertools.accumulate(map(len, texts)))
    return bisect.bisect_right(ends, gap.end() - len(before))


def _claims_nothing(sentence: str) -> bool:
    if _GUESS.search(sentence):
        return False
    is_plain_decline = _DOES_NOT_SAY.search(sentence) and not _SECOND_CLAUSE.search(sentence)
    return bool(is_plain_decline or _ABOUT_THE_SOURCES.match(sentence))


def log_entropy(entropy: Floats) -> float:
    """The logarithm of the geometric mean of some steps' mean entropy and their largest."""
    return math.log((mean(entropy) + _LEAST_ENTROPY) * (float(entropy.max()) + _LEAST_ENTROPY)) / 2


@dataclass(frozen=True, eq=False)
class Probe:
    """The weights for the answers of one readout rule.

    Attributes:
        weights: [K, 4], from the alignments with a grounding's directions to the `READINGS`.
        offsets: What is added to each of those.
        entropy: The weight of `log_entropy`.
    """

    weights: Floats
    offsets: tuple[float, ...]
    entropy: float

    def of_claim(self, alignment: Floats, entropy: Floats) -> float:
        """Judges a claim by the alignments [T or T + 1, K] and the entropies [T] of its steps."""
        read = alignment @ self.weights
        state = mean(read[:, MEAN]) + float(read[-1, LAST] + read[0, FIRST])
        return state + sum(self.offsets[:NULL]) + self.entropy * log_entropy(entropy)

    def of_null(self, alignment: Floats) -> float:
        """Judges a `null` by the alignment [K] of its first step."""
        return float(alignment @ self.weights[:, NULL]) + self.offsets[NULL]

    def to_dict(self) -> Fields:
        """Plain JSON values."""
        return {**vars(self), "weights": self.weights.tolist(), "offsets": list(self.offsets)}

    @classmethod
    def from_dict(cls, saved: Fields, directions: int) -> Probe:
        """The inverse of `to_dict`, for a grounding of so many directions."""
        weights, entropy = np.array(saved["weights"], np.float32), float(saved["entropy"])
        offsets = tuple(map(float, saved["offsets"]))
        if weights.shape != (directions, len(READINGS)) or len(offsets) != len(READINGS):
            raise ValueError(f"a probe has weights {weights.shape} and {len(offsets)} offsets")
        if not np.isfinite([*weights.flat, *offsets, entropy]).all():
            raise ValueError("a probe's numbers must be finite")
        return cls(weights, offsets, entropy)


@dataclass(frozen=True, eq=False)
class GroundingReading:
    """What a trace keeps of a grounding. It is enough to judge any part of the answer.

    Attributes:
        grounding_id: The grounding's `id`.
        probe: Its probe for this answer's readout rule. It is None if the answer cannot be judged.
        alignment: [T, K], of each step's state with the grounding's directions.
        declines: Whether the answer only says that the sources hold none.
        first_step: If it says so and goes on, with no thinking, the step where it does. Else 0.
    """

    grounding_id: str
    probe: Probe | None
    alignment: Floats
    declines: bool
    first_step: int = 0

    def of_answer(self, entropy: Floats) -> float:
        """Judges the answer, given its entropies [T]. A thinking's steps count too."""
        kind: TextKind = "decline" if self.declines else "claim"
        return self.of_part(entropy, slice(self.first_step, len(entropy)), kind)

    def of_part(self, entropy: Floats, steps: slice, kind: TextKind) -> float:
        """Judges the text that `steps` wrote."""
        if self.probe is None:
            return math.nan
        if kind == "decline":
            return OF_A_DECLINE
        if kind == "null":
            return self.probe.of_null(self.alignment[steps.start])
        return self.probe.of_claim(self.alignment[with_the_next(steps)], entropy[steps])

    def to_dict(self) -> Fields:
        """Its fields, with those of the probe."""
        return vars(self) | {"probe": None if self.probe is None else self.probe.to_dict()}

    @classmethod
    def from_dict(cls, saved: Fields, steps: int) -> GroundingReading:
        """The inverse of `to_dict`, for an answer of so many steps."""
        alignment, probe = np.array(saved["alignment"], np.float32), saved["probe"]
        if alignment.ndim != 2 or len(alignment) != steps:
            raise ValueError(f"the grounding's alignment has shape {alignment.shape}")
        probe = None if probe is None else Probe.from_dict(probe, alignment.shape[1])
        if (first := saved.get("first_step", 0)) not in range(steps):
            raise ValueError(f"the grounding's first_step is {first!r:.30} for {steps} steps")
        return cls(
            str(saved["grounding_id"]), probe, alignment, bool(saved["declines"]), int(first)
        )


def with_the_next(steps: slice) -> slice:
    """The steps that wrote a text, and the one after them, whose state has read all of it."""
    return slice(steps.start, steps.stop + 1)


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
    def fit(
        cls, model: nn.Module, tokenizer: Tokenizer, *, think_end: MarkerLike = "auto"
    ) -> Grounding:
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

    def to_dict(self) -> Fields:
        """The whole grounding as plain JSON values, for a file that carries it."""
        return {**FORMAT.stamp, **self._header(), "space": self.space.to_dict()}

    @classmethod
    def from_dict(cls, saved: Fields) -> Grounding:
        """The inverse of `to_dict`."""
        fields = FORMAT.open(saved, "Its grounding")
        return cls._of(Space.from_dict(fields["space"]), fields)

    def reading(
        self,
        rule: str | None,
        alignment: Floats,
        tokenizer: Tokenizer | None,
        shown: Sequence[int],
        thinking: Thinking,
        hidden_tail: int,
    ) -> GroundingReading | None:
        """What a trace keeps, or None if there is no probe for the answer's readout `rule`.

        With no rule, the answer cannot be judged. The last four arguments are those of `is_empty`.
        """
        if rule is not None and rule not in self.probes:
            return None
        probe = None if rule is None else self.probes[rule]
        response = shown[thinking.response_start :]
        declining = declining_tokens(tokenizer, response, thinking.overhang, hidden_tail)
        declines = declining > 0 and declining == len(response)
        # The probe for a thinking was fitted over all steps, and reads the last alone far too low.
        goes_on = declining > 0 and not declines and not thinking.steps
        first_step = thinking.response_start + declining if goes_on else 0
        return GroundingReading(self.id, probe, alignment, declines, first_step)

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

    def _header(self) -> Fields:
        probes = {rule: probe.to_dict() for rule, probe in self.probes.items()}
        rest = {"weights": self.weights, "report": self.report, "marker": self.marker}
        return {"probes": probes, **rest}

    @classmethod
    def _of(cls, space: Space, header: Fields) -> Grounding:
        saved, weights = dict(header["probes"]), header["weights"]
        if not saved or not saved.keys() <= set(READOUT_RULES):
            raise ValueError(f"its probes must be for one or both of {READOUT_RULES}")
        if not isinstance(weights, str) or not weights:
            raise ValueError(f"weights must be a name, not {weights!r:.60}")
        probes = {rule: Probe.from_dict(one, len(space.names)) for rule, one in saved.items()}
        marker = None if header["marker"] is None else tuple(map(int, header["marker"]))
        return cls(space, probes, weights, dict(header["report"]), marker)


GroundingLike = Grounding | bool | str | os.PathLike[str] | None


def grounding_of(given: object, allow_weights: str | None = None) -> Grounding:
    """`given`, loaded if it is a file."""
    if isinstance(given, str | os.PathLike):
        return Grounding.load(given, allow_weights=allow_weights)
    if not isinstance(given, Grounding):
        raise TypeError(f"grounding must be True, a Grounding or its file, not {given!r:.60}.")
    return given


def fullest(stored: Sequence[Grounding]) -> Grounding:
    """The one with the most probes, for a caller that cannot fit one if none is `stored`."""
    if not stored:
        raise ValueError(
            "No grounding is bundled or cached for this model. Run `ulens-fast fit --grounding "
            "--save-grounding FILE`, and give that file as the grounding."
        )
    return max(stored, key=lambda grounding: len(grounding.probes))
