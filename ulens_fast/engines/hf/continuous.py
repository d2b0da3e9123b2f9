"""Continuous batching: a trace for each request of a `ContinuousBatchingManager`."""

from __future__ import annotations

import collections
import contextlib
import copy
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ...core.overrides import CAUSES, Stage, bit_of, overriding
from ...core.reading import Floats
from ...core.rule import Answer
from ...core.steps import Columns, States, shortfall
from ...core.trace import Trace
from ...models.patch import Patch, require_parts
from ...ops import Readout
from .processors import all_causes, in_stages
from .scored_model import ScoredModel
from .tap import Tap
from .teacher_forcing import teacher_force


class _ReadingModel:
    """Stands in for the model in a step, and writes the step's rows to a fixed buffer.

    It runs inside whatever the engine compiles or captures, so a replayed graph writes them too.
    """

    def __init__(self, scored: ScoredModel, tap: Tap, runner: Any, rows: int) -> None:
        self._model, self._reader, self._tap = scored.anatomy.model, scored.reader, tap
        self._runner, processors = runner, runner.logit_processor.logits_processor
        stages = in_stages(processors)
        self.causes = all_causes(stages)
        self._bits = [bit_of(cause, self.causes) for cause in stages.values()]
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

    def __call__(self, **batch: Any) -> Any:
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

    def sample(self, sample: Callable[..., None], scores: Any, output_ids: torch.Tensor) -> None:
        sample(scores, output_ids)
        step, self._step = self._step, None
        if step is not None:
            logits, tokens = step[0], output_ids[0, : len(step[0])]
            # Even uncaptured steps allocate from the graphs' pool, where nothing may be kept.
            out = Readout(self.buffer[: len(tokens)], owns_scratch=False)
            rows = self._reader.read(*step, tokens, out=out)
            if self._bits:
                first, chosen = logits.argmax(1, keepdim=True), tokens[:, None].long()
                stages = list(map(Stage, self._bits, [*self._between, scores[0]]))
                rows[:, Columns.overrides, None] = overriding(
                    shortfall(rows), first, stages, chosen
                )


@dataclass
class _Request:
    end_tokens: set[int]
    budget: int | None  # as at its first step, before any preemption has used some up
    rows: bytearray = field(default_factory=bytearray)


class ManagerWatcher:
    """Gives each finished `GenerationOutput` of one manager its trace, as `output.ulens`."""

    def __init__(
        self, manager: Any, scored: ScoredModel, tap: Tap, on_trace: Callable[[Trace], object]
    ) -> None:
        if manager.batch_processor is not None:
            raise NotImplementedError(
                "ulens_fast cannot read a persistent continuous-batching manager from before "
                "attach. Call model.destroy_cached_continuous_batching_manager() first."
            )
        self._manager, self._scored, self._tap, self._on_trace = manager, scored, tap, on_trace
        self._requests: dict[str, _Request] = {}
        self._causes: Sequence[str] = CAUSES
        # Asynchronous batching has two batches under way at a time.
        self._in_flight: collections.deque[tuple[list[Any], torch.Tensor]]
        self._in_flight = collections.deque(maxlen=2)
        # The processor owns the KV cache, and must be freed when the manager drops it.
        self._processor_patches: list[weakref.ref[Patch]] = []
        builder = "_get_batch_processor"
        if not hasattr(manager, builder):
            builder = "_create_batch_processor"  # its name in transformers 5.17
        from transformers.generation.continuous_batching.requests import RequestState

        require_parts(RequestState("probe", [0]), "_true_initial_tokens", "_eos_token_ids")
        require_parts(scored.anatomy.model, "_supports_logits_to_keep")
        require_parts(scored.anatomy.model.config, "_attn_implementation")
        self._patches = [
            Patch(manager, builder, self._get_processor),
            Patch(manager.output_router, "deliver_batch", self._deliver_batch),
            Patch(manager.output_router, "deliver", self._deliver_failed),
        ]

    def watches(self, manager: Any) -> bool:
        """Whether this is its manager."""
        return manager is self._manager

    def remove(self) -> None:
        """Takes its patches off the manager and the processor."""
        for patch in (*self._patches, *(ref() for ref in self._processor_patches)):
            if patch is not None:
                patch.remove()

    def _get_processor(self, get: Callable[[], Any]) -> Any:
        processor = get()
        self._requests.clear()
        runner = processor.model_runner
        if not isinstance(runner.compute_batch, Patch):
            # Kept on the runner, whose graphs write to its buffer even after detach.
            runner.ulens_model = _ReadingModel(
                self._scored, self._tap, runner, processor.max_batch_tokens
            )
            self._causes = runner.ulens_model.causes
            patches = [
                Patch(runner, "compute_batch", lambda *args: self._compute(runner, *args)),
                Patch(runner, "_sample", runner.ulens_model.sample),
                Patch(processor.inputs_and_outputs, "prepare_batch_update", self._collect),
                Patch(processor.scheduler, "clear_cancelled_requests", self._forget_cancelled),
            ]
            self._processor_patches = [weakref.ref(patch) for patch in patches]
        return processor

    def _compute(self, runner: Any, compute: Callable[..., None], _: Any, batch: Any) -> None:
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

    def _collect(self, prepare: Callable[[], Any]) -> Any:
        update = prepare()
        for requests, rows in self._in_flight:
            if requests is update[0]:
                sampled = [future.state for future in requests if future.has_new_token]
                for state, row in zip(sampled, rows.numpy(), strict=False):
                    self._append(state, row)
        return update

    def _append(self, state: Any, row: Floats) -> None:
        if state.status.name not in ("PREFILLING", "DECODING"):
            return  # it finished or was preempted while this batch was under way
        # A preempted request starts again with its tokens so far added to its prompt.
        prompt = state._true_initial_tokens or len(state.initial_tokens)
        step = len(state.initial_tokens) - prompt + state.generated_len()
        children = [f"{state.request_id}__child#{i}" for i in range(state.num_children)]
        for request_id in (state.request_id, *children):
            request = self._requests.setdefault(
                request_id, _Request(state._eos_token_ids, state.max_new_tokens)
            )
            request.rows[step * row.nbytes :] = row.tobytes()

    def _forget_cancelled(self, clear: Callable[[], list[Any]]) -> list[Any]:
        cancelled = clear()
        for state in cancelled:
            self._requests.pop(state.request_id, None)
        return cancelled

    def _deliver_failed(self, deliver: Callable[[Any], None], output: Any) -> None:
        self._requests.pop(output.request_id, None)
        output.ulens = None
        deliver(output)

    def _deliver_batch(self, deliver: Callable[[list[Any]], None], outputs: list[Any]) -> None:
        try:
            for output in outputs:
                output.ulens = None
            for output in outputs:
                if output.status.name == "FINISHED":
                    output.ulens = self._trace(output)
                    self._on_trace(output.ulens)
        finally:
            deliver(outputs)  # the engine has let go of these requests, so nothing else would

    def _trace(self, output: Any) -> Trace:
        rule, ids = self._scored.rule, output.generated_tokens
        request = self._requests.pop(output.request_id)
        ended, at_limit = ids[-1] in request.end_tokens, len(ids) == request.budget
        reason = "stop" if ended else "length"
        answer = Answer(output.prompt_ids, ids, reason, ended, at_limit, causes=self._causes)
        record = rule.columns.unpack(request.rows)[: len(ids)]
        if rule.needs_last_token_read(answer.prompt, ids):
            with _unpaged(self._scored.anatomy.model):
                [(_, again)] = teacher_force(self._scored, [answer])
            record = np.concatenate([record, again[len(ids) :]])
        return rule.trace(answer, record)


@contextlib.contextmanager
def _unpaged(model: Any) -> Iterator[None]:
    """Paged attention needs the engine's cache. Only the engine's thread, this one, runs it."""
    paged = model.config._attn_implementation
    model.set_attn_implementation(paged.removeprefix("paged|"))
    try:
        yield
    finally:
        model.set_attn_implementation(paged)
