"""Answering many prompts, for evaluation.

`generate` computes a finished row until its whole batch is done, and thinking lengths are
heavy-tailed. Here a row leaves its batch, and is handed over, as soon as it ends. Nothing is
padded: the batch reads as much as its shortest prompt holds, and the longer prompts are fed the
rest of their tokens while the others already answer.
"""

from __future__ import annotations

import inspect
import random
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ...core.trace import Floats, Steps, Trace
from ...models.anatomy import UnsupportedModelError
from ...ops.reference import top_logit_mean
from .reader import Reader
from .roomy_cache import make_roomy
from .sampling import Sampling

# A step's row is its `Readout.values`, and then these.
_TOKEN_LOGIT, _TOP_LOGITS = -2, -1


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    seed: str
    max_new_tokens: int


@dataclass(frozen=True)
class Reply:
    index: int  # of its request
    trace: Trace
    state: Floats  # [D], the one that the score reads
    seconds: float  # its share of the time that its batch took


@dataclass
class _Row:
    index: int
    request: Request
    draws: random.Random
    ids: list[int] = field(default_factory=list)
    steps: bytearray = field(default_factory=bytearray)
    states: list[Floats] = field(default_factory=list)  # at step 0, and after the first marker
    finish_reason: str | None = None
    seconds: float = 0.0


@dataclass(frozen=True)
class BulkDecoder:
    reader: Reader
    sampling: Sampling
    end_tokens: Collection[int]
    on_tokens: Callable[[int], object] = lambda count: None

    def answer(self, requests: Sequence[Request], batch_size: int) -> Iterator[Reply]:
        """Yields each request's reply as it ends."""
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
            make_roomy(cache)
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
                kept = _fill_gaps(done)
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

    def _forward(self, ids: torch.Tensor, cache: Any) -> tuple[torch.Tensor, torch.Tensor, Any]:
        """The last position's logits [B, V] and states [B, D], and the cache."""
        anatomy, tap = self.reader.anatomy, self.reader.tap
        name = anatomy.cache_name
        options = {name: cache}
        if "logits_to_keep" in inspect.signature(anatomy.model.forward).parameters:
            options["logits_to_keep"] = 1
        tap.slot.listening = True
        try:
            output = anatomy.model(input_ids=ids.to(anatomy.device), use_cache=True, **options)
        finally:
            tap.slot.listening = False
        if not hasattr(output.get(name), "reorder_cache"):
            raise UnsupportedModelError(
                f"{type(anatomy.model).__name__} keeps no standard cache, which eval needs. "
                "Generate with attach, and report on the labelled traces with eval --scored."
            )
        return output.logits[:, -1], tap.take(), output[name]

    def _step(
        self, rows: list[_Row], history: torch.Tensor, logits: torch.Tensor, states: torch.Tensor
    ) -> tuple[list[int], list[bool]]:
        """Records the step. Returns each row's next input, and whether it is done."""
        position, rule = history.shape[1], self.reader.rule
        answering = [position >= len(row.request.prompt) for row in rows]
        draws = [row.draws.random() if on else 0 for row, on in zip(rows, answering, strict=True)]
        chosen = self.sampling.choose(logits, history, draws)
        extras = torch.stack([logits.gather(1, chosen[:, None])[:, 0], top_logit_mean(logits)], 1)
        readout = self.reader.read(logits, {rule.space.block: states})
        steps = torch.cat([readout.values, extras], 1).float().cpu()
        marker = [] if rule.marker is None else list(rule.marker.ids)

        tokens, done = chosen.tolist(), [False] * len(rows)
        for place, row in enumerate(rows):
            if not answering[place]:
                tokens[place] = row.request.prompt[position]
                continue
            row.steps += steps[place].numpy().tobytes()
            if not row.ids or (
                len(row.states) < 2 and marker and row.ids[-len(marker) :] == marker
            ):
                row.states.append(states[place].float().cpu().numpy().copy())
            if row.finish_reason is not None:  # this step only read a marker that ended the answer
                done[place] = True
                continue
            row.ids.append(tokens[place])
            if tokens[place] in self.end_tokens:
                row.finish_reason = "stop"
            elif len(row.ids) == row.request.max_new_tokens:
                row.finish_reason = "length"
            done[place] = row.finish_reason is not None and not rule.needs_last_token_read(row.ids)
        self.on_tokens(sum(answering))
        return tokens, done

    def _reply(self, row: _Row) -> Reply:
        assert row.finish_reason is not None
        count = len(row.ids)
        read = count + self.reader.rule.needs_last_token_read(row.ids)
        steps = np.frombuffer(row.steps, np.float32).reshape(read, -1)
        trace = self.reader.rule.trace(
            Steps(
                token_ids=row.ids,
                readouts=steps[:, :_TOKEN_LOGIT],
                token_logits=steps[:count, _TOKEN_LOGIT],
                top_logits=steps[:count, _TOP_LOGITS],
            ),
            row.finish_reason,
        )
        return Reply(row.index, trace, row.states[bool(trace.thinking_steps)], row.seconds)


def _fill_gaps(done: list[bool]) -> list[int]:
    """The rows that go on. The last of them take the places of those that are done."""
    live = [place for place, is_done in enumerate(done) if not is_done]
    last = reversed(live)
    return [next(last) if done[place] else place for place in range(len(live))]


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
