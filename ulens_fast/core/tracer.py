"""`Tracer`, which every decoder feeds: it reads each step, keeps the rows, and scores an answer."""

from __future__ import annotations

import dataclasses
import operator
import os
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from ..ops import Readout, Stage
from ..ops.arguments import DTYPE_CODES, check_addressable
from .flags import Causes, Processing, finish_reason_of
from .identity import UNKNOWN_WEIGHTS, Identity
from .reader import Reader, States
from .reading import Floats
from .reference import AUTO, ReferenceLike
from .scorer import Answer, Keywords, Scorer
from .space import SpaceLike
from .thinking import MarkerLike, Tokenizer, decode
from .trace import Trace

if TYPE_CHECKING:
    from .grounding import GroundingLike
    from .policy import PolicyLike

_FIRST_STEPS = 8  # for which a series has room
_VIEWS_AT_ONCE = 64  # which is far quicker than cutting one in each step


class Series:
    """A tensor for each step, in one buffer that grows.

    Keeping a small tensor from each step instead would split the free blocks that the logits
    reuse, and the heap would grow.
    """

    def __init__(self, like: torch.Tensor, *shape: int) -> None:
        """A step has this shape, and the dtype and device of `like`."""
        self.count, self._shape = 0, shape
        self._grow(like, _FIRST_STEPS)

    def _grow(self, earlier: torch.Tensor, room: int) -> None:
        with torch.inference_mode(False):  # so that a step in either mode may write to it
            self._buffer: torch.Tensor = earlier.new_empty(room, *self._shape)
        if self.count:
            self._buffer[: self.count] = earlier
        self._views: list[torch.Tensor] = []  # of the next few steps, the nearest last

    def advance(self) -> torch.Tensor:
        """Makes room for a step, and returns it."""
        if not self._views:
            if self.count == len(self._buffer):
                self._grow(self._buffer, 4 * self.count)
            self._views = [*reversed(self._buffer[self.count :][:_VIEWS_AT_ONCE].unbind())]
        self.count += 1
        return self._views.pop()

    def append(self, step: torch.Tensor) -> None:
        """Copies a step in."""
        self.advance().copy_(step)

    def steps(self) -> torch.Tensor:
        """All of them, along a first dimension."""
        return self._buffer[: self.count]


@dataclass
class _Kept:
    """What has reached the host of an answer that is under way."""

    prompt: Sequence[int]
    token_ids: list[int] = field(default_factory=list)
    rows: bytearray = field(default_factory=bytearray)


@dataclass
class _Run:
    """Steps in a row with the same keys, which are still on the device."""

    keys: tuple[Hashable, ...]
    answers: list[_Kept | None]
    rows: Series
    tokens: Series | None = None


class Tracer:
    """Makes traces for a decoder of your own. Each answer has a key, which is any hashable value.

    Call `start` for an answer, `step` after each forward pass, and `finish` once it has ended.
    No step but the first waits for the device. Use a tracer on one thread and one stream, and
    outside any CUDA graph or compiled function.

    Args:
        space: A `Space` or its file, such as `ulens-fast fit` writes. By default the `policy`'s.
        tokenizer: The model's. With `think_end` as ids or None, none is needed.
        checkpoint: The folder or Hub name of the weights that you run, if you run them unchanged.
            It lets the tracer find their reference and grounding, and a policy know its model.
            Without it, the traces' `weights` are "unknown".
        think_end: As in `attach`, as are the other keywords. A tracer fits no grounding.

    Attributes:
        scorer: The half that turns an ended answer's rows into its trace.
        reader: The half that turns a step's tensors into rows.
        causes: The names of whatever has processed the logits so far.

    Example:
        tracer.start("first", prompt_ids)
        tracer.step(["first"], logits, {block: states}, tokens)  # for each token
        trace = tracer.finish("first")
    """

    def __init__(
        self,
        space: SpaceLike | None = None,
        tokenizer: Tokenizer | None = None,
        *,
        checkpoint: str | os.PathLike[str] | None = None,
        think_end: MarkerLike = "auto",
        reference: ReferenceLike = AUTO,
        grounding: GroundingLike = None,
        policy: PolicyLike = None,
        backend: str = "auto",
        on_trace: Callable[[Trace], object] | None = None,
        deepconf: bool = False,
        extra: Mapping[str, SpaceLike] | None = None,
    ) -> None:
        keywords = Keywords(
            space=space,
            reference=reference,
            grounding=grounding,
            policy=policy,
            think_end=think_end,
            backend=backend,
            deepconf=deepconf,
            extra=extra,
        )
        if checkpoint is None:
            scorer = Scorer.of(keywords.opened(), tokenizer, sys.maxsize)
            scorer = scorer.for_model(Identity(UNKNOWN_WEIGHTS), lambda space, model: ())
        else:
            from ..fitting.checkpoint import scorer_of_checkpoint

            scorer = scorer_of_checkpoint(os.fspath(checkpoint), keywords, tokenizer)
        self._begin(scorer, Reader(scorer.columns, backend), on_trace)

    @classmethod
    def of(cls, scorer: Scorer, reader: Reader) -> Tracer:
        """Joins two halves, which the package's engines make once and share."""
        tracer = cls.__new__(cls)
        tracer._begin(scorer, reader, None)
        return tracer

    def _begin(
        self, scorer: Scorer, reader: Reader, on_trace: Callable[[Trace], object] | None
    ) -> None:
        self.scorer, self.reader, self.causes = scorer, reader, Causes()
        self._on_trace = checked_callback(on_trace)
        self._answers: dict[Hashable, _Kept] = {}
        self._runs: list[_Run] = []
        self._current: _Run | None = None  # the last of them, while it may go on
        self._out: Readout  # that run's, whose GPU scratch is freed when the next run begins

    @property
    def blocks(self) -> list[int]:
        """The blocks whose output `step` needs, counted from zero."""
        return self.scorer.options.blocks

    def start(self, key: Hashable, prompt_ids: Sequence[int] | torch.Tensor) -> None:
        """Begins an answer to a prompt, whose ids are given without padding."""
        if key is None or key in self._answers:
            raise ValueError(f"An answer needs a key that is not None or in use, not {key!r:.60}.")
        ids = prompt_ids.tolist() if hasattr(prompt_ids, "tolist") else prompt_ids
        try:
            self._answers[key] = _Kept(list(map(operator.index, ids)))
        except TypeError:
            raise ValueError(
                f"prompt_ids must be the ids of one prompt, and not a batch or a text: {ids!r:.60}."
            ) from None

    def step(
        self,
        keys: Sequence[Hashable],
        logits: torch.Tensor,
        states: States,
        tokens: torch.Tensor,
        processed: Sequence[tuple[str, torch.Tensor]] = (),
    ) -> None:
        """Reads one token of each of B answers. You may reuse the tensors afterwards.

        Args:
            keys: Whose each row is, or None for a row that is nobody's. They may differ each time.
            logits: [B, V], as the model returned them, before any mask, penalty or temperature.
            states: Block -> its output [B, D] at the positions of those logits, for all `blocks`.
            tokens: [B], the ids that were chosen.
            processed: If more than plain sampling applies, each stage's name and the scores [B, V]
                that it left, in order. `Trace.overrides` lists the usual names.
        """
        _require("logits", logits, (len(keys), "V"), DTYPE_CODES)
        _require("tokens", tokens, (len(keys),), (torch.int32, torch.int64))
        if not isinstance(states, Mapping) or not states.keys() >= self.reader.widths.keys():
            raise ValueError(f"states must map each of the blocks {self.blocks} to its output.")
        for block, width in self.reader.widths.items():
            _require(f"states[{block}]", states[block], (len(keys), width), DTYPE_CODES)
        stages = []
        for name, scores in processed:
            if not isinstance(name, str):
                raise TypeError(f"processed must hold (name, scores) pairs, not {name!r:.60}.")
            _require(f"The scores of {name!r}", scores, logits.shape, DTYPE_CODES)
            stages.append(Stage(self.causes.bits(name), scores))
        if len(keys) == 0:
            return
        processing = Processing(stages) if stages else None
        self.read(keys, logits, states, tokens, processing)
        run = self._runs[-1]
        if run.tokens is None:
            run.tokens = Series(tokens, len(tokens))
        run.tokens.append(tokens)

    def finish(
        self, key: Hashable, finish_reason: str = "stop", *, stop_strings: Collection[str] = ()
    ) -> Trace:
        """Scores an answer, and forgets it. Any steps after its first end token do not count.

        Args:
            key: The answer's.
            finish_reason: "stop", "length" or "aborted", or any engine's word for one of those.
            stop_strings: The texts at which you stop, and which are no part of an answer.
        """
        self._collect()
        kept = self._kept(key)
        if not (ids := kept.token_ids):
            raise ValueError(f"The answer {key!r:.60} has had no step; discard it instead.")
        reason, tokenizer = finish_reason_of(finish_reason) or "unknown", self.scorer.tokenizer
        ends = self.scorer.padding.closers
        if end := next((place for place, token in enumerate(ids, 1) if token in ends), 0):
            ids, reason = ids[:end], "stop"
        may_be_end = tokenizer is None or not decode(tokenizer, ids[-1:], special=False)
        end_token = bool(end) or (reason == "stop" and may_be_end)
        stops = [stop_strings] if isinstance(stop_strings, str) else stop_strings
        return self.trace(key, Answer(kept.prompt, ids, reason, end_token, stop_strings=stops))

    def discard(self, key: Hashable) -> None:
        """Forgets an answer without scoring it. A key that is not in use is ignored."""
        self._answers.pop(key, None)
        self._current = None
        self._runs = [run for run in self._runs if any(key in self._answers for key in run.keys)]

    # The package's engines know their tokens and endings, and so use the methods below.

    def read(
        self,
        keys: Sequence[Hashable],
        logits: torch.Tensor,
        states: States,
        ids: torch.Tensor,
        processing: Processing | None = None,
    ) -> None:
        """As `step`, with nothing checked. `logits` and `ids` are as `Reader.read` takes them."""
        run, keys = self._current, tuple(keys)
        if run is None or keys != run.keys:
            run = self._new_run(keys, logits)
        self._out.values = rows = run.rows.advance()
        try:
            self.reader.read(logits, states, ids, None, self._out, processing)
        except Exception as error:
            self.reader.give_up(error, rows)

    def keep(self, key: Hashable, step: int, row: Floats) -> None:
        """Takes a row that was read elsewhere. It replaces any from that step on."""
        self._answers[key].rows[step * row.nbytes :] = row.tobytes()

    def recent(self) -> torch.Tensor:
        """The rows [steps, B, width] since the keys last changed, on the device."""
        return self._runs[-1].rows.steps()

    def record(self, key: Hashable) -> Floats:
        """An answer's rows so far, [steps, width]. It waits for the device."""
        self._collect()
        return self.scorer.columns.unpack(bytes(self._kept(key).rows))

    def trace(self, key: Hashable, answer: Answer) -> Trace:
        """As `finish`, for an answer that the engine describes itself."""
        record = self.record(key)
        self.discard(key)
        trace = self.scorer.trace(dataclasses.replace(answer, causes=self.causes), record)
        self._on_trace(trace)
        return trace

    def _kept(self, key: Hashable) -> _Kept:
        if key not in self._answers:
            raise ValueError(f"The answer {key!r:.60} was never started, or has been finished.")
        return self._answers[key]

    def _new_run(self, keys: tuple[Hashable, ...], logits: torch.Tensor) -> _Run:
        named = [key for key in keys if key is not None]
        if len(set(named)) < len(named):
            raise ValueError(f"A step has one row for each answer, but its keys are {keys!r:.80}.")
        answers = [None if key is None else self._kept(key) for key in keys]
        basis = self.reader.prepare(logits.device)[0]
        rows = Series(basis, len(keys), self.reader.columns.width)
        self._current = _Run(keys, answers, rows)
        self._runs.append(self._current)
        self._out = Readout(rows.steps())
        return self._current

    def _collect(self) -> None:
        """Brings every run to the host, and hands each answer its part."""
        for run in self._runs:
            rows = run.rows.steps().cpu().numpy()
            tokens = None if run.tokens is None else run.tokens.steps().T.tolist()
            for place, answer in enumerate(run.answers):
                if answer is not None:
                    answer.rows += rows[:, place].tobytes()
                    answer.token_ids += tokens[place] if tokens else []
        self._runs, self._current = [], None


def _require(
    name: str, given: object, shape: Sequence[int | str], dtypes: Collection[torch.dtype]
) -> None:
    """A size that is given as a letter may be any but 0."""
    if not isinstance(given, torch.Tensor) or given.dtype not in dtypes:
        seen = getattr(given, "dtype", type(given).__name__)
        raise TypeError(f"{name} must be a tensor of {' or '.join(map(str, dtypes))}, not {seen}.")
    sizes = zip(shape, given.shape, strict=False)
    fits = all(size > 0 if isinstance(wanted, str) else size == wanted for wanted, size in sizes)
    if given.ndim != len(shape) or not fits:
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{wanted}], not {list(given.shape)}.")
    if given.numel():
        check_addressable(given)
    if given.is_neg():
        raise TypeError(f"{name} is a negated view of another tensor; call resolve_neg() on it.")


def checked_callback(on_trace: Callable[[Trace], object] | None) -> Callable[[Trace], object]:
    """The option `on_trace`, or a function that does nothing in place of None."""
    if on_trace is not None and not callable(on_trace):
        raise TypeError(f"on_trace must be a function, not {type(on_trace).__name__}.")
    return (lambda trace: None) if on_trace is None else on_trace
