"""Answering many prompts, for an evaluation or the fit of a grounding.

`generate` computes a finished row until its whole batch is done, and thinking lengths are
heavy-tailed. Here a row leaves its batch, and is handed over, as soon as it ends. Nothing is
padded: the batch reads as much as its shortest prompt holds, and the longer prompts are fed the
rest of their tokens while the others already answer.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import random
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DynamicCache

from ...core.overrides import overriding
from ...core.reading import Floats
from ...core.rule import Answer
from ...core.steps import Columns, States, shortfall
from ...core.trace import Trace
from ...models.anatomy import UnsupportedModelError, state_of
from ...models.passes import evaluating, up_to
from .layouts import Layout, Packed, Stacked
from .sampling import Sampling
from .scored_model import ScoredModel

# After a shared start, a recurrent state takes one token at a time. So many steps are worth that.
_MOST_SINGLE_STEPS = 64


@dataclass(frozen=True)
class Request:
    """A prompt to answer. Its `seed` starts a random stream of its own."""

    prompt: list[int]
    seed: str
    max_new_tokens: int


@dataclass(frozen=True)
class Reply:
    """The answer to the request of that `index`."""

    index: int
    trace: Trace
    states: dict[int, Floats]  # step -> [D], for the steps whose state was kept
    seconds: float  # its share of the time that its batch took

    @property
    def state(self) -> Floats:
        """[D], the one that the score reads."""
        return self.states[self.trace.thinking_steps]


@dataclass
class _Row:
    index: int
    request: Request
    draws: random.Random
    ids: list[int] = field(default_factory=list)
    record: bytearray = field(default_factory=bytearray)
    states: dict[int, Floats] = field(default_factory=dict)  # by step
    finish_reason: str | None = None
    seconds: float = 0.0


class Decoder:
    """Decodes with a loop of its own. The model needs no lens, and is never steered.

    Attributes:
        forward_tokens: How many tokens have gone through the model.
    """

    def __init__(
        self,
        scored: ScoredModel,
        sampling: Sampling,
        end_tokens: Collection[int],
        on_tokens: Callable[[int], object] = lambda count: None,
        keeps_all_states: bool = False,
    ) -> None:
        """`on_tokens` is told how many tokens each step has generated.

        A reply has the state that the score reads, or with `keeps_all_states` that of every step.
        """
        self.forward_tokens, self._keeps_all_states = 0, keeps_all_states
        self._start: tuple[list[int], Any] = [], None  # the ids that are shared, and their cache
        self._seconds_to_share = 0.0  # spent on those, and not yet counted in a reply
        self._scored, self._sampling = scored, sampling
        self._end_tokens, self._on_tokens = end_tokens, on_tokens
        anatomy, states = scored.anatomy, dict[int, torch.Tensor]()

        def keep(block: int, _: Any, output: Any) -> Any:
            states[block] = self._layout.last(state_of(output)).clone()
            return output

        watchers = {module: functools.partial(keep, b) for b, module in scored.blocks.items()}
        with evaluating(anatomy.model):  # its copies of modules keep the mode that they have now
            self._run, self._states = up_to(anatomy, anatomy.model, watchers), states
        self._can_trim = "logits_to_keep" in inspect.signature(anatomy.model.forward).parameters
        self._layout: Layout  # of the pass that is running

    def answer(self, requests: Sequence[Request], batch_size: int) -> Iterator[Reply]:
        """Yields each request's reply as it ends."""
        with evaluating(self._scored.anatomy.model), self.sharing([r.prompt for r in requests]):
            for batch in _batches(requests, batch_size):
                rows = [_Row(i, requests[i], random.Random(requests[i].seed)) for i in batch]
                with self.sharing([row.request.prompt for row in rows]):
                    yield from self._decode(rows)

    @contextlib.contextmanager
    def sharing(self, prompts: Sequence[list[int]]) -> Iterator[None]:
        """Within it, the start that these prompts share is read once. Ask it no other prompts."""
        outer = known, cache = self._start
        shared = shared_start(prompts)
        is_recurrent = cache is not None and any(cache.is_linear)
        least_gain = _MOST_SINGLE_STEPS // 2 if is_recurrent else 0
        if len(prompts) > 1 and len(shared) - len(known) > least_gain:
            if is_recurrent:
                known, cache = [], None
            layout, started = Stacked(cache, 1), time.perf_counter()
            with torch.no_grad(), evaluating(self._scored.anatomy.model):
                self._forward(torch.tensor([shared[len(known) :]]), layout)
            self._seconds_to_share += time.perf_counter() - started
            if type(layout.cache) is DynamicCache:  # another may hold more than it reorders
                self._start = shared, layout.cache
        try:
            yield
        finally:
            self._start = outer

    @torch.no_grad()
    def _decode(self, rows: list[_Row]) -> Iterator[Reply]:
        started, self._seconds_to_share = time.perf_counter() - self._seconds_to_share, 0.0
        layout, cached, first_read = self._beginning(rows)
        history = torch.tensor([row.request.prompt[:first_read] for row in rows])
        while True:
            logits, states = self._forward(history[:, cached:], layout)
            cached = history.shape[1]
            tokens, done = self._step(rows, history, logits, states)
            history = torch.cat([history, torch.tensor(tokens)[:, None]], dim=1)
            share = (time.perf_counter() - started) / len(rows)
            for row, is_done in zip(rows, done, strict=True):
                row.seconds += share
                if is_done:
                    yield self._reply(row)
            started = time.perf_counter()
            if all(done):
                return
            if any(done):
                kept = [place for place, is_done in enumerate(done) if not is_done]
                rows, history = [rows[place] for place in kept], history[kept]
                layout.keep(kept)

    def _beginning(self, rows: list[_Row]) -> tuple[Layout, int, int]:
        """The batch's layout, the tokens that a row has in it, and those after the first pass."""
        (shared, cache), anatomy = self._start, self._scored.anatomy
        first_read = min(len(row.request.prompt) for row in rows)
        if first_read > anatomy.rescales_after:  # the start alone would get other rotations
            return Stacked(None, len(rows)), 0, first_read
        if cache is not None and any(cache.is_linear):
            if first_read - len(shared) > _MOST_SINGLE_STEPS:
                return Stacked(None, len(rows)), 0, first_read
            first_read = len(shared) + 1
        own = sum(len(r.request.prompt) - len(shared) + r.request.max_new_tokens for r in rows)
        if cache is not None and Packed.suits(cache, own, anatomy):
            return Packed(cache, len(rows), anatomy), len(shared), first_read
        return Stacked(cache, len(rows)), len(shared), first_read

    def _forward(self, ids: torch.Tensor, layout: Layout) -> tuple[torch.Tensor, States]:
        """The logits [B, V] and states [B, D] after the last of each row's `ids`."""
        anatomy, name = self._scored.anatomy, self._scored.anatomy.cache_name
        self._layout, inputs = layout, layout.inputs(ids.to(anatomy.device))
        if not self._can_trim:
            del inputs["logits_to_keep"]
        self.forward_tokens += ids.numel()
        output = self._run(**inputs, **{name: layout.cache}, use_cache=True)
        if not hasattr(output.get(name), "reorder_cache"):
            raise UnsupportedModelError(
                f"{type(anatomy.model).__name__} keeps no standard cache, which eval and the fit "
                "of a grounding need. To evaluate it, generate with attach, and report on the "
                "labelled traces with eval --scored."
            )
        layout.cache = output[name]
        return layout.last(output.logits), self._states

    def _step(
        self, rows: list[_Row], history: torch.Tensor, logits: torch.Tensor, states: States
    ) -> tuple[list[int], list[bool]]:
        """Records the step. Returns each row's next input, and whether it is done."""
        position, rule, reader = history.shape[1], self._scored.rule, self._scored.reader
        answering = [position >= len(row.request.prompt) for row in rows]
        draws = [row.draws.random() if on else 0 for row, on in zip(rows, answering, strict=True)]
        scores, stages = self._sampling.processed(logits, history)
        chosen = self._sampling.choose(scores, draws)
        read = reader.read(logits, states, chosen)
        if stages:
            first, temperature = logits.argmax(1, keepdim=True), self._sampling.temperature or 1
            read[:, Columns.overrides, None] = overriding(
                shortfall(read), first, stages, chosen[:, None], temperature
            )
        recorded = read.cpu().numpy()

        tokens, done = chosen.tolist(), [False] * len(rows)
        for place, row in enumerate(rows):
            prompt = row.request.prompt
            if not answering[place]:
                tokens[place] = prompt[position]
                continue
            row.record += recorded[place].tobytes()
            if self._keeps_all_states or not row.ids or rule.thinking.just_ended(prompt, row.ids):
                state = states[rule.space.block][place]
                row.states[len(row.ids)] = state.float().cpu().numpy().copy()
            if row.finish_reason is not None:  # this step only read a marker that ended the answer
                done[place] = True
                continue
            row.ids.append(tokens[place])
            if tokens[place] in self._end_tokens:
                row.finish_reason = "stop"
            elif len(row.ids) == row.request.max_new_tokens:
                row.finish_reason = "length"
            done[place] = bool(row.finish_reason) and not rule.needs_last_token_read(
                prompt, row.ids
            )
        self._on_tokens(sum(answering))
        return tokens, done

    def _reply(self, row: _Row) -> Reply:
        assert row.finish_reason is not None
        rule, request = self._scored.rule, row.request
        at_limit = len(row.ids) == request.max_new_tokens
        ended = row.finish_reason == "stop"
        answer = Answer(request.prompt, row.ids, row.finish_reason, ended, at_limit)
        trace = rule.trace(answer, rule.columns.unpack(row.record))
        return Reply(row.index, trace, row.states, row.seconds)


def shared_start(prompts: Sequence[list[int]]) -> list[int]:
    """The tokens with which all the prompts begin. Each keeps its last token for itself."""
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    return [ids[0] for ids in itertools.takewhile(lambda ids: len(set(ids)) == 1, columns)]


def _batches(requests: Sequence[Request], batch_size: int) -> Iterator[list[int]]:
    """Longest prompts first, so that a lack of memory shows at once."""
    batch: list[int] = []
    for index in sorted(range(len(requests)), key=lambda i: -len(requests[i].prompt)):
        request = requests[index]
        # Each token by which prompts differ costs the batch a step.
        spread = len(requests[batch[0]].prompt) - len(request.prompt) if batch else 0
        if len(batch) == batch_size or spread > max(16, request.max_new_tokens // 8):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
