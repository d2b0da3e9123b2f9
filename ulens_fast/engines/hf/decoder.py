"""Answering many prompts, for evaluation.

`generate` computes a finished row until its whole batch is done, and thinking lengths are
heavy-tailed. Here a row leaves its batch, and is handed over, as soon as it ends. Nothing is
padded: the batch reads as much as its shortest prompt holds, and the longer prompts are fed the
rest of their tokens while the others already answer.
"""

from __future__ import annotations

import functools
import inspect
import random
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...core.overrides import overriding
from ...core.reading import Floats
from ...core.rule import Answer
from ...core.steps import Columns, States, shortfall
from ...core.trace import Trace
from ...models.anatomy import UnsupportedModelError, state_of
from ...models.passes import evaluating, up_to
from .sampling import Sampling
from .scored_model import ScoredModel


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
    state: Floats  # [D], the one that the score reads
    seconds: float  # its share of the time that its batch took


@dataclass
class _Row:
    index: int
    request: Request
    draws: random.Random
    ids: list[int] = field(default_factory=list)
    record: bytearray = field(default_factory=bytearray)
    states: dict[int, Floats] = field(default_factory=dict)  # by step: 0, and after a marker
    finish_reason: str | None = None
    seconds: float = 0.0


class Decoder:
    """Decodes with a loop of its own. The model needs no lens, and is never steered."""

    def __init__(
        self,
        scored: ScoredModel,
        sampling: Sampling,
        end_tokens: Collection[int],
        on_tokens: Callable[[int], object] = lambda count: None,
    ) -> None:
        """`on_tokens` is told how many tokens each step has generated."""
        self._scored, self._sampling = scored, sampling
        self._end_tokens, self._on_tokens = end_tokens, on_tokens
        anatomy, states = scored.anatomy, dict[int, torch.Tensor]()

        def keep(block: int, _: Any, output: Any) -> Any:
            states[block] = state_of(output)[:, -1].clone()
            return output

        watchers = {module: functools.partial(keep, b) for b, module in scored.blocks.items()}
        with evaluating(anatomy.model):  # its copies of modules keep the mode that they have now
            self._run, self._states = up_to(anatomy, anatomy.model, watchers), states
        can_trim = "logits_to_keep" in inspect.signature(anatomy.model.forward).parameters
        self._options = {"logits_to_keep": 1} if can_trim else {}

    def answer(self, requests: Sequence[Request], batch_size: int) -> Iterator[Reply]:
        """Yields each request's reply as it ends."""
        with evaluating(self._scored.anatomy.model):
            for batch in _batches(requests, batch_size):
                rows = [_Row(i, requests[i], random.Random(requests[i].seed)) for i in batch]
                yield from self._decode(rows)

    @torch.no_grad()
    def _decode(self, rows: list[_Row]) -> Iterator[Reply]:
        started = time.perf_counter()
        shortest = min(len(row.request.prompt) for row in rows)
        history = torch.tensor([row.request.prompt[:shortest] for row in rows])
        cache, cached = self._read_shared_start(rows, history)
        while True:
            logits, states, cache = self._forward(history[:, cached:], cache)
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
                cache.reorder_cache(torch.tensor(kept))

    def _read_shared_start(self, rows: list[_Row], history: torch.Tensor) -> tuple[Any, int]:
        """Reads the system prompt and instruction once. Returns the cache and its length."""
        shared = int((history[:, :-1] == history[:1, :-1]).all(0).cumprod(0).sum())
        if len(rows) == 1 or not shared:
            return None, 0
        *_, cache = self._forward(history[:1, :shared], None)
        if any(cache.is_linear):  # a recurrent state may take only one token at a time
            return None, 0
        cache.reorder_cache(torch.zeros(len(rows), dtype=torch.long))
        return cache, shared

    def _forward(self, ids: torch.Tensor, cache: Any) -> tuple[torch.Tensor, States, Any]:
        """The last position's logits [B, V] and states [B, D], and the cache."""
        anatomy, name = self._scored.anatomy, self._scored.anatomy.cache_name
        options = {name: cache, **self._options}
        output = self._run(input_ids=ids.to(anatomy.device), use_cache=True, **options)
        if not hasattr(output.get(name), "reorder_cache"):
            raise UnsupportedModelError(
                f"{type(anatomy.model).__name__} keeps no standard cache, which eval needs. "
                "Generate with attach, and report on the labelled traces with eval --scored."
            )
        return output.logits[:, -1], self._states, output[name]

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
            if not row.ids or rule.thinking.just_ended(prompt, row.ids):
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
        return Reply(row.index, trace, row.states[trace.thinking_steps], row.seconds)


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
