"""Answering many prompts, for an evaluation or the fit of a grounding.

`generate` computes a finished row until its whole batch is done, and thinking lengths are
heavy-tailed. Here a row leaves its batch, and is handed over, as soon as it ends. Nothing is
padded: the batch reads as much as its shortest prompt holds, and the longer prompts are fed the
rest of their tokens while the others already answer.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import random
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from transformers import Cache, DynamicCache, GenerationConfig
from transformers.cache_utils import DynamicLayer

from ...core.flags import BAN, PENALTY, TEMPERATURE, Processing, bit_of
from ...core.reader import States
from ...core.reading import Floats
from ...core.scorer import Answer
from ...core.trace import Trace
from ...core.tracer import Tracer
from ...models.anatomy import Anatomy, BlockOutput, UnsupportedModelError, state_of
from ...models.passes import evaluating, up_to
from ...models.shared_starts import shared_start
from ...ops import Stage
from .model import TracedModel

_TOP_K_OF_GENERATE = 50
_MOST_PACKED = 2560  # tokens after the start; each costs every row attention
_SHARED = -1
_GO_BY_THE_CACHE = ("doge", "llama4_text")  # their attention depends on how many tokens it holds
# After a shared start, a recurrent state takes one token at a time. So many steps are worth that.
_MOST_SINGLE_STEPS = 64


@dataclass(frozen=True)
class Sampling:
    """A `temperature` of 0 is greedy, and a `top_k` of 0 is no limit."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    suppress_tokens: tuple[int, ...] = ()

    @classmethod
    def of(
        cls,
        config: GenerationConfig,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
    ) -> Sampling:
        """What `generate` takes from a generation config. Any value given turns sampling on."""

        def setting(name: str, given: Any, default: Any) -> Any:
            return next(v for v in (given, getattr(config, name, None), default) if v is not None)

        samples = config.do_sample or any(v is not None for v in (temperature, top_k, top_p))
        return cls(
            temperature=setting("temperature", temperature, 1.0) if samples else 0.0,
            top_k=setting("top_k", top_k, _TOP_K_OF_GENERATE),
            top_p=setting("top_p", top_p, 1.0),
            min_p=setting("min_p", None, 0.0),
            repetition_penalty=setting("repetition_penalty", None, 1.0),
            suppress_tokens=tuple(setting("suppress_tokens", None, ())),
        )

    def processed(
        self, logits: torch.Tensor, history: torch.Tensor
    ) -> tuple[torch.Tensor, list[Stage]]:
        """The float32 scores [B, V] for `choose`, and the stages that may override the model.

        Args:
            logits: [B, V], raw.
            history: [B, T], the ids so far.
        """
        scores, stages = logits.float(), []
        if self.repetition_penalty != 1:
            penalty = transformers.RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty))
            scores = penalty(history.to(scores.device), scores)
            stages.append(Stage(bit_of(PENALTY), scores))
        if self.suppress_tokens:
            ban = transformers.SuppressTokensLogitsProcessor(self.suppress_tokens, scores.device)
            scores = ban(history, scores)
            stages.append(Stage(bit_of(BAN), scores))
        if self.temperature > 1:
            stages.append(Stage(bit_of(TEMPERATURE), scores))
        return scores, stages

    def choose(self, scores: torch.Tensor, uniforms: Sequence[float]) -> torch.Tensor:
        """A token [B] for `processed` scores [B, V] and a draw from [0, 1) for each row."""
        if not self.temperature:
            return scores.argmax(1)
        # Cutting to the top k first spares top-p a sort of the whole vocabulary.
        scores, ids = scores.topk(min(self.top_k or scores.shape[1], scores.shape[1]))
        scores = scores / self.temperature
        if self.top_p < 1:
            scores = transformers.TopPLogitsWarper(self.top_p)(None, scores)
        if self.min_p:
            scores = transformers.MinPLogitsWarper(self.min_p)(None, scores)
        below = scores.softmax(1).cumsum(1)
        draws = below.new_tensor(uniforms)[:, None] * below[:, -1:]
        return ids.gather(1, (below < draws).sum(1, keepdim=True))[:, 0]


class Stacked:
    """How a batch goes through any model: each answer has a row, and so a copy of the start.

    Attributes:
        cache: The model's, or None before the first pass.
    """

    def __init__(self, start: Cache | None, rows: int) -> None:
        self.cache = copy.deepcopy(start)
        if start is not None:
            self.keep([0] * rows)

    def inputs(self, ids: torch.Tensor) -> dict[str, object]:
        """The model's arguments for the next tokens [B, N] of each answer."""
        return {"input_ids": ids, "logits_to_keep": 1}

    def last(self, values: torch.Tensor) -> torch.Tensor:
        """[B, ...], at each answer's last token, from the values of that pass."""
        return values[:, -1]

    def keep(self, rows: Sequence[int]) -> None:
        """Goes on with these answers alone."""
        assert self.cache is not None
        self.cache.reorder_cache(torch.tensor(rows))


class Packed:
    """As `Stacked`, but all the answers follow the start in one row, and a mask keeps them apart.

    The start's keys and values are then stored and read once, and not once for each answer.
    """

    def __init__(self, start: Cache, rows: int, anatomy: Anatomy) -> None:
        self.cache: Cache | None = copy.deepcopy(start)
        self._position = start.get_seq_length()
        self._dtype, self._rows = anatomy.model.dtype, torch.arange(rows, device=anatomy.device)
        self._owners = self._rows.new_full([self._position], _SHARED)  # of each cached token

    @staticmethod
    def suits(start: Cache, tokens: int, anatomy: Anatomy) -> bool:
        """Whether the model's attention is plain, and so many `tokens` after the start are few."""
        config = anatomy.model.config.get_text_config()
        return (
            tokens <= _MOST_PACKED
            and anatomy.model.is_backend_compatible()
            and config._attn_implementation in ("sdpa", "eager")
            and config.model_type not in _GO_BY_THE_CACHE
            and all(type(layer) is DynamicLayer for layer in start.layers)
        )

    def inputs(self, ids: torch.Tensor) -> dict[str, object]:
        """The tokens go by position, so those that end the answers come last."""
        rows, count = ids.shape
        positions = torch.arange(count, device=ids.device).repeat_interleave(rows) + self._position
        new, cached = self._rows.repeat(count), len(self._owners)
        self._owners, self._position = torch.cat([self._owners, new]), self._position + count
        seen = ((self._owners == new[:, None]) | (self._owners == _SHARED)).tril(cached)
        mask = torch.zeros_like(seen, dtype=self._dtype)
        return {
            "input_ids": ids.T.reshape(1, -1),
            "logits_to_keep": rows,
            "position_ids": positions[None],
            "attention_mask": mask.masked_fill(~seen, torch.finfo(self._dtype).min)[None, None],
        }

    def last(self, values: torch.Tensor) -> torch.Tensor:
        """As in `Stacked`."""
        return values[0, -len(self._rows) :]

    def keep(self, rows: Sequence[int]) -> None:
        """The tokens of the others stay in the cache, unseen."""
        self._rows = self._rows[list(rows)]


Layout = Stacked | Packed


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
        traced: TracedModel,
        sampling: Sampling,
        end_tokens: Collection[int],
        on_tokens: Callable[[int], object] = lambda count: None,
        keeps_all_states: bool = False,
    ) -> None:
        """`on_tokens` is told how many tokens each step has generated.

        A reply has the state that the score reads, or with `keeps_all_states` that of every step.
        """
        self.forward_tokens, self._keeps_all_states = 0, keeps_all_states
        self._start: tuple[list[int], Cache | None] = [], None  # the shared ids, and their cache
        self._seconds_to_share = 0.0  # spent on those, and not yet counted in a reply
        self._traced, self._sampling = traced, sampling
        self._end_tokens, self._on_tokens = end_tokens, on_tokens
        anatomy, states = traced.anatomy, dict[int, torch.Tensor]()

        def keep(block: int, _: object, output: BlockOutput) -> BlockOutput:
            states[block] = self._layout.last(state_of(output)).clone()
            return output

        watchers = {module: functools.partial(keep, b) for b, module in traced.blocks.items()}
        with evaluating(anatomy.model):  # its copies of modules keep the mode that they have now
            self._run, self._states = up_to(anatomy, anatomy.model, watchers), states
        self._can_trim = "logits_to_keep" in inspect.signature(anatomy.model.forward).parameters
        self._layout: Layout  # of the pass that is running

    def answer(self, requests: Sequence[Request], batch_size: int) -> Iterator[Reply]:
        """Yields each request's reply as it ends."""
        with evaluating(self._traced.anatomy.model), self.sharing([r.prompt for r in requests]):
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
            with torch.no_grad(), evaluating(self._traced.anatomy.model):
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
        tracer = self._traced.tracer()
        for row in rows:
            tracer.start(row.index, row.request.prompt)
        history = torch.tensor([row.request.prompt[:first_read] for row in rows])
        while True:
            logits, states = self._forward(history[:, cached:], layout)
            cached = history.shape[1]
            tokens, done = self._step(tracer, rows, history, logits, states)
            history = torch.cat([history, torch.tensor(tokens)[:, None]], dim=1)
            share = (time.perf_counter() - started) / len(rows)
            for row, is_done in zip(rows, done, strict=True):
                row.seconds += share
                if is_done:
                    yield self._reply(tracer, row)
            started = time.perf_counter()
            if all(done):
                return
            if any(done):
                kept = [place for place, is_done in enumerate(done) if not is_done]
                rows, history = [rows[place] for place in kept], history[kept]
                layout.keep(kept)

    def _beginning(self, rows: list[_Row]) -> tuple[Layout, int, int]:
        """The batch's layout, the tokens that a row has in it, and those after the first pass."""
        (shared, cache), anatomy = self._start, self._traced.anatomy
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
        anatomy, name = self._traced.anatomy, self._traced.anatomy.cache_name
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
        self,
        tracer: Tracer,
        rows: list[_Row],
        history: torch.Tensor,
        logits: torch.Tensor,
        states: States,
    ) -> tuple[list[int], list[bool]]:
        """Records the step. Returns each row's next input, and whether it is done."""
        position, scorer = history.shape[1], tracer.scorer
        answering = [position >= len(row.request.prompt) for row in rows]
        draws = [row.draws.random() if on else 0 for row, on in zip(rows, answering, strict=True)]
        scores, stages = self._sampling.processed(logits, history)
        chosen = self._sampling.choose(scores, draws)
        keys = [row.index if on else None for row, on in zip(rows, answering, strict=True)]
        processing = None
        if stages:
            temperatures = scores.new_full((len(rows), 1), self._sampling.temperature or 1)
            processing = Processing(stages, temperatures)
        tracer.read(keys, logits, states, chosen, processing)

        tokens, done = chosen.tolist(), [False] * len(rows)
        for place, row in enumerate(rows):
            prompt = row.request.prompt
            if not answering[place]:
                tokens[place] = prompt[position]
                continue
            if self._keeps_all_states or not row.ids or scorer.thinking.just_ended(prompt, row.ids):
                state = states[scorer.space.block][place]
                row.states[len(row.ids)] = state.float().cpu().numpy().copy()
            if row.finish_reason is not None:  # this step only read a marker that ended the answer
                done[place] = True
                continue
            row.ids.append(tokens[place])
            if tokens[place] in self._end_tokens:
                row.finish_reason = "stop"
            elif len(row.ids) == row.request.max_new_tokens:
                row.finish_reason = "length"
            if row.finish_reason is not None:
                done[place] = not scorer.needs_last_token_read(prompt, row.ids)
        self._on_tokens(sum(answering))
        return tokens, done

    def _reply(self, tracer: Tracer, row: _Row) -> Reply:
        assert row.finish_reason is not None
        request = row.request
        at_limit = len(row.ids) == request.max_new_tokens
        ended = row.finish_reason == "stop"
        answer = Answer(request.prompt, row.ids, row.finish_reason, ended, at_limit)
        return Reply(row.index, tracer.trace(row.index, answer), row.states, row.seconds)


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
