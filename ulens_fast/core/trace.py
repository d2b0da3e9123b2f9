"""`Trace`, and the rule that turns an answer's steps into its score."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..models.tokenizer import token_texts
from ..ops import result as column
from .loops import is_looping
from .marker import Marker
from .reading import Floats, Reading, shares_of
from .space import Space

FINISH_REASONS = ("stop", "length", "aborted", "unknown")
READOUT_RULES = ("think_end", "prompt_end")
FORMAT = "ulens_fast.trace"
FORMAT_VERSION = 1
SMOOTHING = 10  # tokens, in pictures

# OpenAI's and vLLM's names, beside our own.
_FINISH_REASONS = {
    **{reason: reason for reason in FINISH_REASONS},
    "tool_calls": "stop",
    "function_call": "stop",
    "abort": "aborted",
    "content_filter": "aborted",
}
# An opening tag and white space never take more tokens than this.
_LONGEST_EMPTY_THINKING = 256
# With no tokenizer to show its text, an empty thinking is known by being short and near-certain.
_BLANK_STEPS, _BLANK_ENTROPY = 8, 0.25
_SEAM = 6  # tokens on each side of the end of the prompt


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """The readings of one answer. Step i is the forward pass that produced token i."""

    token_ids: NDArray[np.int64]  # [T]
    entropy: Floats  # [T], in nats
    logprob: Floats  # [T], of the chosen token under the raw logits
    cone: Floats  # [T]
    alignment: Floats  # [T, K]
    self_certainty: Floats  # [T], sum of log p / V + log V
    top_logprob: Floats | None  # [T], mean of the top 20, if it was asked for
    names: tuple[str, ...]
    thinking_steps: int  # up to and including the marker; 0 if the answer has no thinking
    readout_cone: float
    readout_alignment: Floats  # [K]
    finish_reason: str
    space_id: str
    extra: Mapping[str, Reading] = field(default_factory=dict)  # further spaces, by step
    _texts: Callable[[], list[str]] | None = field(default=None)

    @property
    def readout_at(self) -> str:
        """Which state the score reads: "think_end" or "prompt_end"."""
        return "think_end" if self.thinking_steps else "prompt_end"

    @cached_property
    def mean_entropy(self) -> float:
        """Over the thinking, or over every step if there is none."""
        return _mean(self.entropy[: self.thinking_steps or None])

    @property
    def score(self) -> float:
        """Higher means more likely wrong. It ranks answers; it is not a probability."""
        return self.readout_cone * self.mean_entropy

    @property
    def readout_shares(self) -> dict[str, float]:
        return dict(zip(self.names, shares_of(self.readout_alignment).tolist(), strict=True))

    @property
    def dominant(self) -> str | None:
        """The leading kind. None at "prompt_end", where shares mostly reflect the chat template."""
        if not self.thinking_steps or math.isnan(self.readout_cone):
            return None
        return self.names[int(self.readout_alignment.argmax())]

    @cached_property
    def looping(self) -> bool:
        """Whether the answer repeats itself, which makes its score far too low."""
        return is_looping(self.token_ids, self.thinking_steps)

    @cached_property
    def shares(self) -> Floats:
        """[T, K], of the state that produced each token."""
        return shares_of(self.alignment)

    @property
    def token_shares(self) -> Floats:
        """[T, K], of the state that has read each token. The last row is NaN."""
        return np.concatenate([self.shares[1:], np.full_like(self.shares[:1], np.nan)])

    @cached_property
    def tokens(self) -> list[str] | None:
        """Each token's text, or None without a tokenizer. The pieces join up to the answer."""
        return None if self._texts is None else self._texts()

    @property
    def baselines(self) -> dict[str, float]:
        """Rival single-pass scores over the whole answer. Higher means more likely wrong."""
        values = {
            "length": float(len(self)),
            "thinking_length": float(self.thinking_steps),
            "msp": -math.exp(self.logprob[0]),
            "predictive_entropy": _mean(self.entropy),
            "max_entropy": float(self.entropy.max()),
            "mean_nll": -_mean(self.logprob),
            "self_certainty": _mean(self.self_certainty),
        }
        if self.top_logprob is not None:
            values["deepconf"] = _mean(self.top_logprob)
        return values

    def __len__(self) -> int:
        return len(self.token_ids)

    def __repr__(self) -> str:
        return (
            f"Trace(score={self.score:.4g}, readout_at={self.readout_at!r}, "
            f"dominant={self.dominant!r}, steps={len(self)}, finish_reason={self.finish_reason!r})"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_dict, (self.to_dict(),)  # so that no tokenizer is copied along

    def summary(self) -> dict[str, Any]:
        """What concerns the answer as a whole, in the plain values of `to_dict`."""
        return {name: plain_values(getattr(self, name)) for name in _SUMMARY}

    def to_dict(self) -> dict[str, Any]:
        """Plain values that make strict JSON. NaN becomes None, and -inf the text "-inf"."""
        plain = {name: plain_values(getattr(self, name)) for name in (*_STORED, "tokens")}
        if self.extra:
            plain["extra"] = {
                label: {name: plain_values(getattr(reading, name)) for name in _OF_A_READING}
                for label, reading in self.extra.items()
            }
        return {"format": FORMAT, "version": FORMAT_VERSION, **self.summary(), **plain}

    def to_html(self, title: str = "") -> str:
        """One page that needs no network: tokens coloured by their leading kind, and charts."""
        from ..view.trace_page import trace_page

        return trace_page([(title, self)])

    def _repr_html_(self) -> str:
        from ..view.page import framed

        return framed(self.to_html())

    def plot(self, ax: Any = None, *, smoothing: int = SMOOTHING) -> Any:
        """Draws the shares and entropy, averaged over `smoothing` tokens, and returns the axes."""
        from ..view.plot import plot_trace

        return plot_trace(self, ax, smoothing)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Trace:
        if not isinstance(data, Mapping) or data.get("format") != FORMAT:
            raise ValueError(f'This is not a saved trace: its "format" is not {FORMAT!r}.')
        if not isinstance(data.get("version"), int):
            raise ValueError("The saved trace is damaged: it has no version number.")
        if data["version"] != FORMAT_VERSION:
            raise ValueError(
                f"The trace has format version {data.get('version')!r}, and this release reads "
                f"version {FORMAT_VERSION}; upgrade ulens_fast."
            )
        try:
            return _read_trace(data)
        except KeyError as error:
            raise ValueError(f"The saved trace is damaged: it has no {error}.") from None
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"The saved trace is damaged: {error}.") from None


_SUMMARY = (
    "score",
    "mean_entropy",
    "readout_at",
    "readout_cone",
    "readout_shares",
    "dominant",
    "thinking_steps",
    "finish_reason",
    "looping",
    "space_id",
    "baselines",
)
_STORED = tuple(entry.name for entry in fields(Trace) if entry.name not in ("extra", "_texts"))
_OF_A_READING = tuple(entry.name for entry in fields(Reading))


def finish_reason_of(given: Any) -> str | None:
    """One of `FINISH_REASONS` for what a server or a file says, or None if it says nothing."""
    if given in (None, ""):
        return None
    if (reason := _FINISH_REASONS.get(str(given).strip().lower())) is None:
        raise ValueError(f"finish_reason must be one of {FINISH_REASONS}, not {given!r:.60}.")
    return reason


@dataclass(frozen=True)
class Steps:
    """What an engine read for one answer of T tokens.

    `readouts` has a row of `Readout.values` for each step, and may have one more: the step that
    read the last token. `Rule.needs_last_token_read` says when the score depends on that.
    """

    token_ids: Sequence[int]
    readouts: Floats  # [T or T + 1, 6 + K]
    token_logits: Floats  # [T]
    top_logits: Floats | None = None  # [T]
    extra: Floats | None = None  # [T or more, sum of K], the further spaces' alignments


@dataclass(frozen=True)
class Rule:
    """The scoring rule for one space and marker. Every engine makes its traces here."""

    space: Space
    marker: Marker | None
    tokenizer: Any = None
    extra: Mapping[str, Space] = field(default_factory=dict)

    def thinking_steps(self, token_ids: Sequence[int]) -> int:
        """The steps up to the end of the first marker; 0 without one, or with nothing before it."""
        if self.marker is None or (start := self.marker.start_in(token_ids)) is None:
            return 0
        return 0 if self._is_empty(token_ids[:start], self.marker) else start + len(self.marker.ids)

    def has_opened_thinking(self, prompt: list[int], token_ids: list[int]) -> bool:
        """By the answer's first tokens or by the template, which may have closed it again."""
        if self.marker is None:
            return False
        seam = self.tokenizer.decode(prompt[-_SEAM:] + token_ids[:_SEAM])
        unclosed = seam.rpartition(self.tokenizer.decode(list(self.marker.ids)))[2]
        return any(tag in unclosed for tag in self.marker.framing[:1])

    def response(self, prompt: list[int], token_ids: list[int]) -> str:
        """The text after any thinking. It is empty if a thinking was opened and never closed."""
        if self.marker is not None and (start := self.marker.start_in(token_ids)) is not None:
            token_ids = token_ids[start + len(self.marker.ids) :]
        elif self.has_opened_thinking(prompt, token_ids):
            return ""
        return str(self.tokenizer.decode(token_ids, skip_special_tokens=True).strip())

    def needs_last_token_read(self, token_ids: Sequence[int]) -> bool:
        return self.thinking_steps(token_ids) == len(token_ids)

    def trace(self, steps: Steps, finish_reason: str) -> Trace:
        """If the state that the score needs was not read, the score is NaN."""
        ids = np.array(steps.token_ids, dtype=np.int64)
        rows = steps.readouts[: len(ids)]
        thinking = self.thinking_steps(steps.token_ids)
        unreadable = self.tokenizer is None and 0 < thinking <= _BLANK_STEPS
        if unreadable and _mean(rows[:thinking, column.ENTROPY]) < _BLANK_ENTROPY:
            thinking = 0
        # Step `thinking` is the one that has read the marker, or step 0.
        was_read = thinking < len(steps.readouts)
        readout = steps.readouts[thinking] if was_read else np.full_like(rows[0], np.nan)
        logsumexp, count = rows[:, column.LOGSUMEXP], rows[:, column.LOGIT_COUNT]
        with np.errstate(all="ignore"):  # a row of NaN or of -inf gives NaN, as it should
            return Trace(
                token_ids=ids,
                entropy=rows[:, column.ENTROPY].copy(),
                logprob=np.minimum(steps.token_logits - logsumexp, 0),
                cone=rows[:, column.CONE].copy(),
                alignment=rows[:, column.ALIGNMENT :].copy(),
                self_certainty=rows[:, column.LOGIT_SUM] / count - logsumexp + np.log(count),
                top_logprob=None if steps.top_logits is None else steps.top_logits - logsumexp,
                names=self.space.names,
                thinking_steps=thinking,
                readout_cone=float(readout[column.CONE]),
                readout_alignment=readout[column.ALIGNMENT :].copy(),
                finish_reason=finish_reason,
                space_id=self.space.id,
                extra={} if steps.extra is None else self.extra_readings(steps.extra[: len(ids)]),
                _texts=None
                if self.tokenizer is None
                else partial(token_texts, self.tokenizer, ids),
            )

    def extra_readings(self, alignments: Floats) -> dict[str, Reading]:
        """Splits [T, sum of K] among the further spaces."""
        readings, start = {}, 0
        for label, space in self.extra.items():
            end = start + len(space.names)
            readings[label] = Reading(space.names, space.id, alignments[:, start:end].copy())
            start = end
        return readings

    def _is_empty(self, thinking: Sequence[int], marker: Marker) -> bool:
        if self.tokenizer is None or len(thinking) > _LONGEST_EMPTY_THINKING:
            return not len(thinking)
        text = "".join(self.tokenizer.decode(list(thinking), skip_special_tokens=False).split())
        for tag in marker.framing:
            text = text.replace("".join(tag.split()), "", 1)
        return not text


def _mean(values: Floats) -> float:
    return float(values.sum(dtype=np.float64)) / len(values)


def plain_values(value: Any) -> Any:
    """For strict JSON: arrays become lists, NaN None, and an infinity its text."""
    if isinstance(value, np.ndarray):
        if np.isfinite(value).all():
            return value.tolist()
        value = value.tolist()
    if isinstance(value, dict):
        return {key: plain_values(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain_values(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def _read_trace(data: Mapping[str, Any]) -> Trace:
    def floats(name: str, *shape: int, of: Mapping[str, Any] = data) -> Floats:
        values = np.array(of[name], dtype=np.float32)
        if values.shape != shape:
            raise ValueError(f"{name} has shape {values.shape}, not {shape}")
        return values

    def texts(name: str, size: int, of: Mapping[str, Any] = data) -> list[str]:
        values = of[name]
        if not isinstance(values, list) or [type(value) for value in values] != [str] * size:
            raise ValueError(f"{name} is not a list of {size} strings")
        return list(values)

    def reading(saved: Mapping[str, Any]) -> Reading:
        names = texts("names", len(saved["names"]), saved)
        if not 1 <= len(names) <= column.MAX_DIRECTIONS or len(set(names)) < len(names):
            raise ValueError(f"names is {names!r:.80}")
        alignment = floats("alignment", steps, len(names), of=saved)
        return Reading(tuple(names), str(saved["space_id"]), alignment)

    ids = np.array(data["token_ids"])
    if ids.ndim != 1 or ids.dtype.kind != "i":
        raise ValueError("token_ids is not a list of integers")
    steps, directions, thinking = len(ids), len(data["names"]), data["thinking_steps"]
    if not isinstance(thinking, int) or not 0 <= thinking <= steps:
        raise ValueError(f"thinking_steps is {thinking!r} for {steps} steps")
    if data["finish_reason"] not in FINISH_REASONS:
        raise ValueError(f"finish_reason is {data['finish_reason']!r}")
    main = reading(data)
    return Trace(
        token_ids=ids.astype(np.int64),
        entropy=floats("entropy", steps),
        logprob=floats("logprob", steps),
        cone=floats("cone", steps),
        alignment=main.alignment,
        self_certainty=floats("self_certainty", steps),
        top_logprob=None if data["top_logprob"] is None else floats("top_logprob", steps),
        names=main.names,
        thinking_steps=thinking,
        readout_cone=float(floats("readout_cone")),
        readout_alignment=floats("readout_alignment", directions),
        finish_reason=data["finish_reason"],
        space_id=main.space_id,
        extra={str(label): reading(saved) for label, saved in dict(data.get("extra", {})).items()},
        _texts=None if data["tokens"] is None else texts("tokens", steps).copy,
    )
