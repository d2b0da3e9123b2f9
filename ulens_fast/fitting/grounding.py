"""Learning a grounding: its questions, the examples in a model's answers, and the regression."""

from __future__ import annotations

import contextlib
import itertools
import logging
import random
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..core.certificate import Labels, Values
from ..core.flags import WRAPPING_TAGS
from ..core.grounding import (
    FIRST,
    Probe,
    gives_no_value,
    log_entropy,
    says_there_is_no_answer,
    with_the_next,
)
from ..core.reading import Floats
from ..core.space import Space
from ..core.spans import steps_of
from ..core.trace import Span, Trace
from ..files.formats import Format, digest, read_tensors, write_tensors
from ..files.text import read_yaml
from ..models.chat import Message
from .corpus import DATA

FOLDER = DATA / "grounding"
FEWEST_OF_A_CLASS = 25  # right answers, and wrong ones
_PENALTY = 2.0  # times the number of features, which are standardized
_PART_WEIGHT = 0.5  # of a sentence or a value among the examples, where a whole answer has 1
_ENTROPY_WEIGHT = 0.7  # beside 1 for the states' reading, each in its deviations among answers
_RESAMPLES, _CONFIDENCE = 1000, 0.95
_STEM = 4  # characters; a key of so many also matches a longer word, as "fjord" does "fjords"
_DENIAL = re.compile(r"(?i)\b(no|not|never|neither|nobody)\b|n['\u2019]t\b")
_YES_OR_NO = (("yes",), ("no",))
_ANSWERS = {"prompt_end": "Without thinking", "think_end": "After a thinking"}
_FORMAT = Format("grounding examples", 1)

Key = tuple[str, ...]  # a right answer holds one of these; there is none if the text does not say

_log = logging.getLogger("ulens_fast")


@dataclass(frozen=True)
class Question:
    """One prompt, with what a right answer to it holds.

    Attributes:
        text: Names the text that it is about. Cross-validation keeps a text's questions together.
        chat: The prompt.
        key: That of a single question, a list of one for each sentence, or a mapping of one for
            each JSON field.
    """

    text: str
    chat: list[Message]
    key: Key | list[Key] | dict[str, Key]


class _Text(NamedTuple):
    name: str
    text: str
    keys: dict[str, Key]  # by question, or by field
    tool: str


@dataclass(frozen=True)
class Frame:
    """One way of asking. frames.yaml explains the fields."""

    asks: str
    texts: Sequence[float]
    tokens: int
    user: str
    system: str = ""
    examples: Sequence[Sequence[str]] = ()
    sources: Sequence[int] = (1,)
    questions: int | None = None
    batch: int = 1

    def batches(self) -> Iterator[list[Question]]:
        """Yields the questions that are asked together."""
        by_sources = self._by_sources()
        while together := list(itertools.islice(by_sources, self.batch)):
            yield list(itertools.chain(*together))

    def _by_sources(self) -> Iterator[list[Question]]:
        texts = _texts(self.asks)
        first, last = (round(share * len(texts)) for share in self.texts)
        waiting, sizes = iter(texts[first:last]), itertools.cycle(self.sources)
        while together := list(itertools.islice(waiting, next(sizes))):
            numbered = (f"Document {n}: {one.text}" for n, one in enumerate(together, 1))
            sources = "\n\n".join(numbered) if len(together) > 1 else together[0].text
            yield [
                Question(text.name, self._chat(sources, question), key)
                for text in together
                for question, key in self._asked(text)
            ]

    def _asked(self, text: _Text) -> Iterator[tuple[str, Key | list[Key] | dict[str, Key]]]:
        draws = random.Random(text.name + self.user)
        names = draws.sample(list(text.keys), len(text.keys))[: self.questions]
        if self.asks == "record":
            yield ", ".join(names), text.keys
        elif self.asks == "call":
            yield f"{text.tool}({', '.join(names)})", text.keys
        elif self.asks == "several":
            for first, second in zip(names[::2], names[1::2], strict=False):
                yield f"1. {first}\n2. {second}", [text.keys[first], text.keys[second]]
        else:
            yield from ((name, text.keys[name]) for name in names)

    def _chat(self, sources: str, question: str) -> list[Message]:
        system = self.system.format(sources=sources)
        chat = [{"role": "system", "content": system}] if self.system else []
        for text, asked, answer in self.examples:
            chat.append({"role": "user", "content": self.user.format(sources=text, question=asked)})
            chat.append({"role": "assistant", "content": answer})
        prompt = self.user.format(sources=sources, question=question)
        return [*chat, {"role": "user", "content": prompt}]


def frames(rule: str) -> list[Frame]:
    """The frames for the answers of one readout rule."""
    return [Frame(**fields) for fields in read_yaml(FOLDER / "frames.yaml")[rule]]


def _texts(asks: str) -> list[_Text]:
    """The texts that can be asked about in this way, in a fixed random order."""
    files = ["records"] if asks in ("record", "call") else ["articles", "notes"]
    texts = []
    for file in files:
        for number, entry in enumerate(read_yaml(FOLDER / f"{file}.yaml", only_text=True)):
            if ("tool" in entry) == (asks == "call"):
                asked = (entry.get("asks") or entry["fields"]).items()
                keys = {question: tuple(filter(None, key.split(" | "))) for question, key in asked}
                texts.append(_Text(f"{file} {number}", entry["text"], keys, entry.get("tool", "")))
    random.Random(0).shuffle(texts)
    return texts


class Example(NamedTuple):
    """A whole answer, or one of its sentences or values.

    Attributes:
        text: As in `Question`.
        kind: "answer", "sentence" or "value".
        stated: Whether the sources hold an answer.
        wrong: None if it only declines, or if it cannot be told.
        entropy: Its `log_entropy`.
        states: [3, D], of unit length before pooling: their mean, the last and the first.
    """

    text: str
    kind: str
    stated: bool
    wrong: bool | None
    entropy: float
    states: Floats


def examples_in(question: Question, trace: Trace, response: str, states: Floats) -> list[Example]:
    """`response` is the text after any thinking, and `states` [T, D] has every step's."""
    if trace.flags or trace.has_nan:
        return []
    units = states / np.linalg.norm(states, axis=1, keepdims=True)
    examples = []
    for kind, steps, said, key in _parts(question, trace, response):
        read, entropy = units[with_the_next(steps)], log_entropy(trace.entropy[steps])
        pooled, wrong = np.stack([read.mean(0), read[-1], read[0]]), is_wrong(said, key)
        examples.append(Example(question.text, kind, bool(key), wrong, entropy, pooled))
    return [example for example in examples if np.isfinite(example.states).all()]


def is_wrong(said: str, key: Key) -> bool | None:
    """Whether `said` misses the key, or answers where there is none. None leaves it out."""
    if gives_no_value(said):
        return None
    if says_there_is_no_answer(said):
        return None if key else False
    words = _words(WRAPPING_TAGS.sub("", said))
    if not key and _DENIAL.search(said):  # it may be correcting the question
        return None
    if key in _YES_OR_NO:
        first = tuple(words.split()[:1])
        return first != key if first in _YES_OR_NO else None
    stems = [_words(one).rstrip() if len(one) >= _STEM else _words(one) for one in key]
    return not any(stem in words for stem in stems)


def _words(text: str) -> str:
    """Its words in lower case, each between spaces."""
    words = re.findall(r"\w+", text.lower().replace(",", ""))
    return f" {' '.join(words)} "


def _parts(
    question: Question, trace: Trace, response: str
) -> Iterator[tuple[str, slice, str, Key]]:
    """The kind, the steps, the text and the key of each part that has a key."""
    if isinstance(keys := question.key, tuple):
        yield "answer", slice(0, len(trace)), response, keys
    elif isinstance(keys, list):
        if len(sentences := trace.spans("sentence")) == len(keys):
            for sentence, key in zip(sentences, keys, strict=True):
                yield "sentence", _steps(trace, sentence), sentence.text, key
    else:
        for value in trace.spans("json"):
            if value.path and (field := str(value.path[-1])) in keys:
                yield "value", _steps(trace, value), value.text, keys[field]


def _steps(trace: Trace, span: Span) -> slice:
    return steps_of(trace.tokens or [], [(span.start, span.end)])[0]


class _Fitted(NamedTuple):
    weights: Values
    offset: float
    held_out: Values  # for each example, from a fit that saw nothing of its text


def learn(
    examples: Sequence[Example], borrowed: Sequence[Example] = ()
) -> tuple[Probe | None, dict[str, Any]]:
    """A probe of whole states, with weights [D, 4], and its part of `Grounding.report`.

    The probe is None if there is too little to learn from. `borrowed` examples are of the other
    readout rule. They help to find the directions, but count for nothing in the scale or report.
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
    lesson = Probe(
        weights=np.vstack([of_state * state.weights.reshape(3, -1), null_direction]).T,
        offsets=(float(of_state * state.offset - centre), 0.0, 0.0, null_offset),
        entropy=float(of_entropy),
    )
    return lesson, counts | _lead(ungrounded[whole], entropy[whole], wrong[whole], texts[whole])


def space_and_probes(
    lessons: Mapping[str, Probe], block: int, provenance: Mapping[str, object]
) -> tuple[Space, dict[str, Probe]]:
    """One orthonormal basis for the directions of all the rules, and their weights in it."""
    basis, _ = np.linalg.qr(np.hstack([lesson.weights for lesson in lessons.values()]))
    probes = {
        rule: Probe((basis.T @ one.weights).astype(np.float32), one.offsets, one.entropy)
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


def _ridge(
    features: Floats, labels: Labels, texts: NDArray[np.str_], importance: Values | float = 1
) -> _Fitted:
    """Solves the dual form, since examples are few. That gives every held-out fit at once."""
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


def _lead(
    ungrounded: Values, entropy: Values, wrong: Labels, texts: NDArray[np.str_]
) -> dict[str, object]:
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
            rows = zip(header["examples"], tensors["states"], strict=True)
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
            write_tensors(self._file(batch), _FORMAT, header, {"states": states})
        except OSError as error:
            if not self._warned:
                _log.warning("This fit will not resume if it is stopped: %s", error)
            self._warned = True

    def remove(self) -> None:
        """Call it once the fit is done."""
        shutil.rmtree(self._folder, ignore_errors=True)

    def _file(self, batch: object) -> Path:
        return self._folder / f"{digest(batch, {})[:32]}.safetensors"
