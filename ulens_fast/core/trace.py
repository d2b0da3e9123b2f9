"""`Trace`: the readings of one answer, and `Span`: those of a part of it."""

from __future__ import annotations

import html
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ..files.formats import Fields, plain_values
from .flags import why_unranked
from .loops import is_looping
from .reading import (
    BASELINES,
    NO_REFERENCE,
    AnswerReading,
    Decision,
    Floats,
    Standing,
    by_name,
    mean,
    peaks_of,
    shares_of,
)
from .space import Sketch, Space

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from .grounding import Grounding, GroundingReading

SMOOTHING = 10  # tokens, in pictures
HEAD = 128  # the tokens of an answer in which JSON or a tool call is looked for

SUMMARY = (
    "percentile",
    "why_no_percentile",
    "dominant",
    "kinds",
    "score",
    "ungrounded",
    "ungrounded_percentile",
    "mean_entropy",
    "readout_at",
    "readout_cone",
    "readout_shares",
    "peak_alignment",
    "thinking_steps",
    "finish_reason",
    "flags",
    "overrides",
    "looping",
    "space_id",
    "grounding_id",
    "weights",
    "quantization",
    "baselines",
)
DECISION = ("decision", "defer_reason", "error_probability")  # what a policy adds to that


@dataclass(frozen=True)
class Span:
    """A part of an answer.

    Attributes:
        path: A JSON value's keys and indices, up to the first 100. None for any other span.
            A tool call in tags or in Python's syntax has ("name",) and ("arguments", key).
        text: `"".join(trace.tokens)[start:end]`. A JSON string has its escapes, and no quotes.
        doubt: The largest entropy among its tokens, in nats. A very unlikely token, such as a
            forced one, counts by half its -log p, where that is larger.
            The first token of a sentence counts half, unless there are only six or fewer.
            It is infinite where a reading is NaN, and throughout a "padded" answer.
        start: Its first character.
        end: The character after its last.
        shares: Name -> share, in the state that produced its most doubtful token.
        ungrounded: As `Trace.ungrounded`, over its own steps. For a `null`, higher means that the
            sources more likely do give a value. It is None without a grounding.
    """

    path: tuple[str | int, ...] | None
    text: str
    doubt: float
    start: int
    end: int
    shares: dict[str, float] = field(repr=False)
    ungrounded: float | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """The readings of one answer of T tokens. Step i is the forward pass that produced token i.

    Attributes:
        token_ids: [T], up to and including the first end-of-sequence token.
        entropy: [T], of each step's raw logits, in nats.
        logprob: [T], of the chosen token under the raw logits.
        cone: [T], how far each step's state points along all the directions at once.
        alignment: [T, K], the cosine of each step's state with each direction.
        self_certainty: [T], the mean of log p over the vocabulary, plus log V.
        top_logprob: [T], the mean of the 20 largest log p. It is None without `deepconf=True`.
        names: The K directions.
        thinking_steps: The steps up to and including the marker, or 0 without a thinking.
        readout_cone: The cone of the one state that the score reads.
        readout_alignment: [K], the alignment of that state.
        finish_reason: "stop" for an end token or a stop string; "length"; "aborted" for any other
            criterion, `max_time` or an abandoned stream; or "unknown".
        space_id: The `id` of the space that was read.
        flags: The reasons why the score does not describe this answer, sorted: "empty", "forced",
            "looping", "padded", "prefilled_thinking", "steered" and "unclosed_thinking".
        overrides: What overrode the model at some step, sorted: "ban" (a bias too), "budget",
            "grammar", "penalty", "temperature", or the name of a processor of your own. Any of
            them but "penalty" gives the flag "forced".
        extra: Label -> the reading of each further space.
        space: The space that was read. It is None once the trace has been through `to_dict`.
        grounding: The grounding that was read, if any. It too is None after `to_dict`.
        weights: The name of the model's weights, which is made from a sample of them. It is None
            in a trace that was saved without it.
        quantization: The model's quantization, such as "none", "awq-4bit" or "gguf-Q8_0-8.50bpw".
            It too may be None.

    Example:
        trace = lens.last[0]
        print(trace.text if trace.decision else f"Held back: {trace.decision.reason}")
    """

    token_ids: NDArray[np.int64]
    entropy: Floats
    logprob: Floats
    cone: Floats
    alignment: Floats
    self_certainty: Floats
    top_logprob: Floats | None
    names: tuple[str, ...]
    thinking_steps: int
    readout_cone: float
    readout_alignment: Floats
    finish_reason: str
    space_id: str
    flags: tuple[str, ...] = ()
    overrides: tuple[str, ...] = ()
    extra: Mapping[str, AnswerReading] = field(default_factory=dict)
    space: Space | None = None
    weights: str | None = None
    quantization: str | None = None
    grounding: Grounding | None = None
    _grounded: GroundingReading | None = None
    _sketch: Sketch | None = None
    _texts: Callable[[], list[str]] | None = None
    # The first token after all thinking, and the answer's characters in the token before it.
    _answer_start: tuple[int, int] | None = None
    _hidden_tail: int = 0  # characters that the engine cuts off the text, such as a stop string
    # Each of these is as it was saved, or else is worked out when it is first asked for.
    _standing: Standing | Callable[[Trace], Standing] = NO_REFERENCE
    _decision: Decision | Callable[[Trace], Decision] | None = None
    _text: str | Callable[[], str] | None = None
    _head: Callable[[], str] | None = None  # quicker than `tokens`, for the answer's first `HEAD`

    def __post_init__(self) -> None:
        # A loop shows in the tokens alone, so it is seen in a trace from any source.
        flags = set(self.flags)
        if is_looping(self.token_ids, self.thinking_steps, lambda: self.tokens):
            flags.add("looping")
        object.__setattr__(self, "flags", tuple(sorted(flags)))

    @cached_property
    def text(self) -> str | None:
        """The answer as a client would get it, with no thinking, special token or stop string.

        It is None without a tokenizer, and in a trace that was saved without it.
        """
        return self._text() if callable(self._text) else self._text

    @cached_property
    def decision(self) -> Decision | None:
        """What the policy that was given to `attach` makes of it, or None if there was none."""
        return self._decision(self) if callable(self._decision) else self._decision

    @property
    def percentile(self) -> float | None:
        """The share of the model's usual answers that score lower, from 0 to 1.

        Where it is None, so are `kinds` and `dominant`, and `why_no_percentile` gives the reason.
        """
        return self._stands.percentile

    @property
    def why_no_percentile(self) -> str | None:
        """If `percentile` is None, a sentence or two that say why, and what to do about it."""
        if self.percentile is not None:
            return None
        return why_unranked(self.flags, self.has_nan) or self._stands.why_no_percentile

    @property
    def kinds(self) -> dict[str, float] | None:
        """Name -> how far `peak_alignment` stands above the usual, in standard deviations."""
        return self._stands.kinds

    @property
    def dominant(self) -> str | None:
        """The kind of doubt that stands out, if one does. Only a thinking shows it."""
        return self._stands.dominant

    @property
    def ungrounded_percentile(self) -> float | None:
        """As `percentile`, for `ungrounded`. Its reference must have had the same grounding."""
        return self._stands.ungrounded_percentile

    @cached_property
    def _stands(self) -> Standing:
        return self._standing(self) if callable(self._standing) else self._standing

    @property
    def score(self) -> float:
        """Higher means more likely wrong. It ranks answers; it is not a probability.

        A NaN or +inf logit in a step that counts makes it NaN.
        """
        return self.readout_cone * self.mean_entropy

    @cached_property
    def ungrounded(self) -> float | None:
        """Higher means that the prompt's sources less likely support the answer.

        It ranks answers to prompts that hold their sources; it is not a probability. It is None
        without a grounding for this readout rule, and NaN where nothing can be judged, as after a
        thinking that never ended.
        """
        return None if self._grounded is None else self._grounded.of_answer(self.entropy)

    @property
    def grounding_id(self) -> str | None:
        """The `id` of the grounding behind `ungrounded`, or None."""
        return None if self._grounded is None else self._grounded.grounding_id

    @cached_property
    def mean_entropy(self) -> float:
        """The mean entropy over the thinking, or over every step if there is none."""
        return mean(self.entropy[: self.thinking_steps or None])

    @property
    def readout_at(self) -> str:
        """Which state the score reads: "think_end" or "prompt_end"."""
        return "think_end" if self.thinking_steps else "prompt_end"

    @property
    def readout_shares(self) -> dict[str, float]:
        """Name -> that direction's share of the doubt, at the readout. They add up to 1."""
        return by_name(self.names, shares_of(self.readout_alignment))

    @cached_property
    def peak_alignment(self) -> dict[str, float]:
        """Name -> the mean of its three largest alignments, among the steps of `mean_entropy`."""
        return by_name(self.names, peaks_of(self.alignment[: self.thinking_steps or None]))

    @property
    def looping(self) -> bool:
        """Whether the answer repeats itself, which makes its score far too low."""
        return "looping" in self.flags

    @property
    def has_nan(self) -> bool:
        """Whether the score, or any step's entropy, is not a number."""
        return not math.isfinite(self.score + mean(self.entropy))

    @property
    def space_sketch(self) -> Sketch | None:
        """What a policy knows the trace's space by, even after a refit."""
        return self._sketch if self.space is None else self.space.sketch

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
        """Each token's text, or None without a tokenizer. The pieces join up to the answer.

        A character that is split over several tokens goes to the last of them.
        """
        return None if self._texts is None else self._texts()

    def spans(self, by: str | Iterable[tuple[int, int]] = "sentence") -> list[Span]:
        """The parts of the answer, in order, each with its doubt. Look at `flags` too.

        Args:
            by: "sentence", "word" or "json", which cover the answer after any thinking, or
                (start, end) pairs of characters in `"".join(trace.tokens)`. "json" gives each
                value that holds no other, in any JSON or tool call that the answer has, even if
                cut off. If any value might be missed, it gives none.
                A thinking that never ended has no answer, unless it ended in a tool call.

        Raises:
            ValueError: If the trace was made with no tokenizer, or a range is not in the text.

        Example:
            suspect = [span.path for span in trace.spans("json") if span.doubt > 1.5]
        """
        from .spans import located_spans

        return [span for span, _ in located_spans(self, by)]

    @property
    def baselines(self) -> dict[str, float]:
        """Name -> a rival single-pass score of the whole answer. Higher means more likely wrong."""
        return {
            name: baseline.value(series)
            for name, baseline in BASELINES.items()
            if (series := getattr(self, baseline.reads)) is not None
        }

    @property
    def signals(self) -> dict[str, float]:
        """Name -> each single number that a policy can use, the baselines included."""
        signals = {"score": self.score, "cone": self.readout_cone, "entropy": self.mean_entropy}
        if self.ungrounded is not None:
            signals["ungrounded"] = self.ungrounded
        return signals | self.baselines

    def __len__(self) -> int:
        return len(self.token_ids)

    def __repr__(self) -> str:
        percentile = f"None, why_no_percentile={self.why_no_percentile!r}"
        if self.percentile is not None:
            percentile = f"{round(self.percentile, 2)}"
        decision = "" if self.decision is None else f"decision={self.decision}, "
        ungrounded = "" if self.ungrounded is None else f"ungrounded={self.ungrounded:.3g}, "
        return (
            f"Trace({decision}score={self.score:.4g}, {ungrounded}percentile={percentile}, "
            f"dominant={self.dominant!r}, readout_at={self.readout_at!r}, steps={len(self)}, "
            f"finish_reason={self.finish_reason!r}, flags={self.flags})"
        )

    def __getstate__(self) -> dict[str, object]:
        # With these at hand, no tokenizer or policy is copied along.
        texts = None if self.tokens is None else self.tokens.copy
        known = {"_texts": texts, "_text": self.text, "_head": None, "_decision": self.decision}
        return vars(self) | known

    def summary(self) -> Fields:
        """What concerns the answer as a whole, in the plain values of `to_dict`."""
        summary = {name: plain_values(getattr(self, name)) for name in SUMMARY}
        if self.decision is not None:
            word = "accept" if self.decision else "defer"
            summary.update(zip(DECISION, (word, *self.decision[1:]), strict=True))
        return summary

    def to_dict(self) -> Fields:
        """Plain values that make strict JSON. NaN becomes None, and -inf the text "-inf"."""
        from .saved_trace import saved_form

        return saved_form(self)

    @classmethod
    def from_dict(cls, data: Mapping[str, object]) -> Trace:
        """Opens what `to_dict` gave, in any release. Raises ValueError if it is damaged."""
        from .saved_trace import fields_from

        return cls(**fields_from(data))

    def to_html(self, title: str = "") -> str:
        """One page that needs no network: tokens shaded by their doubt, and charts."""
        from ..view.pages import trace_page

        return trace_page([(title, self)])

    def _repr_html_(self) -> str:
        """Shows the page in a notebook, within a sandbox."""
        style = "width: 100%; height: 680px; border: 0; resize: vertical"
        frame = f'<iframe title="Trace" sandbox="allow-scripts" style="{style}"'
        return f'{frame} srcdoc="{html.escape(self.to_html())}"></iframe>'

    def plot(self, ax: Axes | None = None, *, smoothing: int = SMOOTHING) -> Axes:
        """Draws the shares with matplotlib, and returns their axes. Entropy is on a twin.

        Args:
            ax: The axes to draw on. By default, those of a new figure.
            smoothing: How many tokens each point is the mean of.
        """
        from ..view.plot import plot_trace

        return plot_trace(self, ax, smoothing)
