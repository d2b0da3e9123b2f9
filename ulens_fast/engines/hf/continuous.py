"""Continuous batching: a trace for each request of a `ContinuousBatchingManager`."""

from __future__ import annotations

import collections
import contextlib
import copy
import logging
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from transformers import ContinuousBatchingManager, PreTrainedModel
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchProcessor
from transformers.generation.continuous_batching.model_runner import ModelRunner
from transformers.generation.continuous_batching.requests import (
    FutureRequestState,
    GenerationOutput,
    RequestState,
)

from ...core.flags import Causes, Processing
from ...core.reader import States
from ...core.reading import Floats
from ...core.scorer import Answer
from ...core.trace import Trace
from ...models.patch import Patch, require_attributes
from ...ops import Readout, Stage
from .model import Tap, TracedModel
from .processors import in_stages
from .teacher_forcing import teacher_force

_log = logging.getLogger("ulens_fast")


class _ReadingModel:
    """Stands in for the model in a step, and writes the step's rows to a fixed buffer.

    It runs inside whatever the engine compiles or captures, so a replayed graph writes them too.
    """

    def __init__(
        self, traced: TracedModel, tap: Tap, causes: Causes, runner: ModelRunner, rows: int
    ) -> None:
        self._model, self._reader, self._tap = traced.anatomy.model, traced.reader, tap
        self._runner, processors = runner, runner.logit_processor.logits_processor
        stages = in_stages(processors)
        self._bits = [causes.bits(cause) for cause in stages.values()]
        self._between: list[torch.Tensor] = []  # the step's scores as each later stage got them
        if len(stages) > 1:
            runner.logit_processor = copy.copy(runner.logit_processor)  # the manager's stays as is
            runner.logit_processor.logits_processor = noted = list(processors)
            for place in reversed(list(stages)[1:]):
                noted.insert(place, self._note)
        basis = self._reader.prepare(self._model.device)[0]
        with torch.inference_mode(False):
            self.buffer = basis.new_zeros(rows, self._reader.columns.width)
        self._step: tuple[torch.Tensor, States] | None = None

    def _supports_logits_to_keep(self) -> bool:
        return bool(self._model._supports_logits_to_keep())

    def __call__(self, **batch: torch.Tensor) -> object:
        output = self._model(**batch)
        self._between.clear()
        logits = output.logits[0]
        if "logits_to_keep" not in batch:
            logits = logits[batch["logits_indices"]]
        # Processors may write to float32 logits in place; other dtypes are copied for them.
        if logits.dtype is torch.float32 and self._runner.logit_processor.do_processing:
            logits = logits.clone()
        self._step = logits, self._tap.take()
        return output

    def _note(self, _: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if self._step is not None:
            self._between.append(scores.clone())
        return scores

    def sample(
        self, sample: Callable[..., None], scores: torch.Tensor, output_ids: torch.Tensor
    ) -> None:
        sample(scores, output_ids)
        step, self._step = self._step, None
        if step is not None:
            tokens = output_ids[0, : len(step[0])]
            # Even uncaptured steps allocate from the graphs' pool, where nothing may be kept.
            out = Readout(self.buffer[: len(tokens)], owns_scratch=False)
            processing = None
            if self._bits:
                processing = Processing(list(map(Stage, self._bits, [*self._between, scores[0]])))
            self._reader.read(*step, tokens, out=out, processing=processing)


class _Limits(NamedTuple):
    """What ends a request."""

    end_tokens: set[int]
    budget: int | None  # as at its first step, before any preemption has used some up


class ManagerWatcher:
    """Gives each finished `GenerationOutput` of one manager its trace, as `output.ulens`."""

    def __init__(
        self,
        manager: ContinuousBatchingManager,
        traced: TracedModel,
        tap: Tap,
        on_trace: Callable[[Trace], object],
    ) -> None:
        if manager.batch_processor is not None:
            raise NotImplementedError(
                "ulens_fast cannot read a persistent continuous-batching manager from before "
                "attach. Call model.destroy_cached_continuous_batching_manager() first."
            )
        self.manager, self._traced, self._tap, self._on_trace = manager, traced, tap, on_trace
        self._tracer = traced.tracer()  # its keys are the requests' ids
        self._limits: dict[str, _Limits] = {}  # of the requests that it has been told of
        # Asynchronous batching has two batches under way at a time.
        self._in_flight: collections.deque[tuple[list[FutureRequestState], torch.Tensor]]
        self._in_flight = collections.deque(maxlen=2)
        # The processor owns the KV cache, and must be freed when the manager drops it.
        self._processor_patches: list[weakref.ref[Patch]] = []
        builder = "_get_batch_processor"
        if not hasattr(manager, builder):
            builder = "_create_batch_processor"  # its name in transformers 5.17
        require_attributes(RequestState("probe", [0]), "_true_initial_tokens", "_eos_token_ids")
        require_attributes(traced.anatomy.model, "_supports_logits_to_keep")
        require_attributes(traced.anatomy.model.config, "_attn_implementation")
        self._patches = [
            Patch(manager, builder, self._get_processor),
            Patch(manager.output_router, "deliver_batch", self._deliver_batch),
            Patch(manager.output_router, "deliver", self._deliver_failed),
        ]

    def remove(self) -> None:
        """Takes its patches off the manager and the processor."""
        for patch in (*self._patches, *(ref() for ref in self._processor_patches)):
            if patch is not None:
                patch.remove()

    def _get_processor(
        self, get: Callable[[], ContinuousBatchProcessor]
    ) -> ContinuousBatchProcessor:
        processor = get()
        for request_id in list(self._limits):
            self._forget(request_id)
        runner = processor.model_runner
        if not isinstance(runner.compute_batch, Patch):
            # Kept on the runner, whose graphs write to its buffer even after detach.
            runner.ulens_model = _ReadingModel(
                self._traced, self._tap, self._tracer.causes, runner, processor.max_batch_tokens
            )
            patches = [
                Patch(runner, "compute_batch", lambda *args: self._compute(runner, *args)),
                Patch(runner, "_sample", runner.ulens_model.sample),
                Patch(processor.inputs_and_outputs, "prepare_batch_update", self._collect),
                Patch(processor.scheduler, "clear_cancelled_requests", self._forget_cancelled),
            ]
            self._processor_patches = [weakref.ref(patch) for patch in patches]
        return processor

    def _compute(
        self, runner: ModelRunner, compute: Callable[..., None], _: object, batch: object
    ) -> None:
        slot, io = self._tap.slot, runner.inputs_and_outputs
        slot.listening = True
        try:
            compute(runner.ulens_model, batch)
        finally:
            slot.listening = False
        host_io = io.io_pairs[io.current_pair].host_io if hasattr(io, "io_pairs") else io
        requests = host_io.requests_in_batch
        # Queued ahead of the engine's own copy of the tokens, so its wait covers this one too.
        stream = io.compute_stream
        with contextlib.nullcontext() if stream is None else stream:
            rows = runner.ulens_model.buffer[: len(requests)]
            rows = rows.to("cpu", non_blocking=stream is not None, copy=True)
        self._in_flight.append((requests, rows))

    def _collect(self, prepare: Callable[[], tuple[object, ...]]) -> tuple[object, ...]:
        update = prepare()
        for requests, rows in self._in_flight:
            if requests is update[0]:
                sampled = [future.state for future in requests if future.has_new_token]
                for state, row in zip(sampled, rows.numpy(), strict=False):
                    self._append(state, row)
        return update

    def _append(self, state: RequestState, row: Floats) -> None:
        if state.status.name not in ("PREFILLING", "DECODING"):
            return  # it finished or was preempted while this batch was under way
        # A preempted request starts again with its tokens so far added to its prompt.
        prompt = state._true_initial_tokens or len(state.initial_tokens)
        step = len(state.initial_tokens) - prompt + state.generated_len()
        children = [f"{state.request_id}__child#{i}" for i in range(state.num_children)]
        for request_id in (state.request_id, *children):
            if request_id not in self._limits:
                self._limits[request_id] = _Limits(state._eos_token_ids, state.max_new_tokens)
                self._tracer.start(request_id, ())
            self._tracer.keep(request_id, step, row)

    def _forget(self, request_id: str) -> None:
        self._limits.pop(request_id, None)
        self._tracer.discard(request_id)

    def _forget_cancelled(self, clear: Callable[[], list[RequestState]]) -> list[RequestState]:
        cancelled = clear()
        for state in cancelled:
            self._forget(state.request_id)
        return cancelled

    def _deliver_failed(
        self, deliver: Callable[[GenerationOutput], None], output: GenerationOutput
    ) -> None:
        self._forget(output.request_id)
        output.ulens = None
        deliver(output)

    def _deliver_batch(
        self, deliver: Callable[[list[GenerationOutput]], None], outputs: list[GenerationOutput]
    ) -> None:
        try:
            for output in outputs:
                output.ulens = None
            for output in outputs:
                if output.status.name == "FINISHED":
                    output.ulens = self._trace(output)
                if output.ulens is not None:
                    self._on_trace(output.ulens)
        finally:
            deliver(outputs)  # the engine has let go of these requests, so nothing else would

    def _trace(self, output: GenerationOutput) -> Trace | None:
        key, ids, tracer = output.request_id, output.generated_tokens, self._tracer
        try:
            end_tokens, budget = self._limits[key]
            ended, at_limit = ids[-1] in end_tokens, len(ids) == budget
            answer = Answer(output.prompt_ids, ids, "stop" if ended else "length", ended, at_limit)
            tracer.scorer = self._traced.scorer  # which follows the weights
            if tracer.scorer.needs_last_token_read(answer.prompt, ids):
                with _unpaged(self._traced.anatomy.model):
                    [again] = teacher_force(self._traced, [answer])
                if len(again) > len(ids):
                    tracer.keep(key, len(ids), again[-1])
            return tracer.trace(key, answer)
        except Exception:  # it costs the answer its trace, and nothing else
            _log.exception("An answer could not be scored.")
            return None
        finally:
            self._forget(key)


@contextlib.contextmanager
def _unpaged(model: PreTrainedModel) -> Iterator[None]:
    """Paged attention needs the engine's cache. Only the engine's thread, this one, runs it."""
    paged = model.config._attn_implementation
    model.set_attn_implementation(paged.removeprefix("paged|"))
    try:
        yield
    finally:
        model.set_attn_implementation(paged)
