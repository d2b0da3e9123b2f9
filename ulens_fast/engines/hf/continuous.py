"""Continuous batching: a trace for each request of a `ContinuousBatchingManager`."""

from __future__ import annotations

import collections
import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ...core.trace import Floats, Steps, Trace
from ...ops import Readout
from ...ops.reference import top_logit_mean
from ...ops.result import ALIGNMENT
from ..patch import Patch
from .reader import Reader
from .teacher_forcing import teacher_force

# A step's row is its `Readout.values`, the further spaces' alignments, and then these.
_TOKEN_LOGIT, _TOP_LOGITS = -2, -1


def _columns(reader: Reader) -> tuple[int, int]:
    """Where a row's `Readout.values` end, and where it does."""
    readout = ALIGNMENT + len(reader.rule.space.names)
    return readout, readout + reader.extra_columns + 2


class _ReadingModel:
    """Stands in for the model in a step, and writes the step's rows to a fixed buffer.

    It runs inside whatever the engine compiles or captures, so a replayed graph writes them too.
    """

    def __init__(self, reader: Reader, runner: Any, rows: int) -> None:
        self._reader, self._runner = reader, runner
        device, (self._readout, columns) = reader.anatomy.model.device, _columns(reader)
        reader.basis_on(device)  # the copy to the device must not be captured
        with torch.inference_mode(False):
            self.buffer = torch.zeros(rows, columns, dtype=torch.float32, device=device)
        self._logits: torch.Tensor | None = None

    def _supports_logits_to_keep(self) -> bool:
        return bool(self._reader.anatomy.model._supports_logits_to_keep())

    def __call__(self, **batch: Any) -> Any:
        output = self._reader.anatomy.model(**batch)
        logits = output.logits[0]
        if "logits_to_keep" not in batch:
            logits = logits[batch["logits_indices"]]
        rows = self.buffer[: len(logits)]
        # Even uncaptured steps allocate from the graphs' pool, where nothing may be kept.
        out = Readout(rows.new_empty(len(rows), self._readout), owns_scratch=False)
        states = self._reader.take()
        rows[:, : self._readout] = self._reader.read(logits, states, out).values
        if self._reader.extra_columns:
            rows[:, self._readout : _TOKEN_LOGIT] = self._reader.read_extra(logits, states)
        if self._reader.deepconf:
            rows[:, _TOP_LOGITS] = top_logit_mean(logits)
        # Processors may write to float32 logits in place; other dtypes are copied for them.
        shared = logits.dtype is torch.float32 and self._runner.logit_processor.do_processing
        self._logits = logits.clone() if shared else logits
        return output

    def sample(self, sample: Callable[..., None], scores: Any, output_ids: torch.Tensor) -> None:
        sample(scores, output_ids)
        logits, self._logits = self._logits, None
        if logits is not None:
            tokens = output_ids[0, : len(logits), None].long()
            self.buffer[: len(logits), _TOKEN_LOGIT] = logits.gather(1, tokens)[:, 0]


@dataclass
class _Request:
    end_tokens: set[int]
    rows: bytearray = field(default_factory=bytearray)


class ManagerWatcher:
    """Gives each finished `GenerationOutput` of one manager its trace, as `output.ulens`."""

    def __init__(self, manager: Any, reader: Reader, on_trace: Callable[[Trace], object]) -> None:
        if manager.batch_processor is not None:
            raise NotImplementedError(
                "ulens_fast cannot read a persistent continuous-batching manager from before "
                "attach. Call model.destroy_cached_continuous_batching_manager() first."
            )
        self._manager, self._reader, self._on_trace = manager, reader, on_trace
        self._requests: dict[str, _Request] = {}
        # Asynchronous batching has two batches under way at a time.
        self._in_flight: collections.deque[tuple[list[Any], torch.Tensor]]
        self._in_flight = collections.deque(maxlen=2)
        # The processor owns the KV cache, and must be freed when the manager drops it.
        self._processor_patches: list[weakref.ref[Patch]] = []
        builder = "_get_batch_processor"
        if not hasattr(manager, builder):
            builder = "_create_batch_processor"  # its name in transformers 5.17
        self._patches = [
            Patch(manager, builder, self._get_processor),
            Patch(manager.output_router, "deliver_batch", self._deliver_batch),
            Patch(manager.output_router, "deliver", self._deliver_failed),
        ]

    def watches(self, manager: Any) -> bool:
        return manager is self._manager

    def remove(self) -> None:
        for patch in (*self._patches, *(ref() for ref in self._processor_patches)):
            if patch is not None:
                patch.remove()

    def _get_processor(self, get: Callable[[], Any]) -> Any:
        processor = get()
        self._requests.clear()
        runner = processor.model_runner
        if not isinstance(runner.compute_batch, Patch):
            # Kept on the runner, whose graphs write to its buffer even after detach.
            runner.ulens_model = _ReadingModel(self._reader, runner, processor.max_batch_tokens)
            patches = [
                Patch(runner, "compute_batch", lambda *args: self._compute(runner, *args)),
                Patch(runner, "_sample", runner.ulens_model.sample),
                Patch(processor.inputs_and_outputs, "prepare_batch_update", self._collect),
                Patch(processor.scheduler, "clear_cancelled_requests", self._forget_cancelled),
            ]
            self._processor_patches = [weakref.ref(patch) for patch in patches]
        return processor

    def _compute(self, runner: Any, compute: Callable[..., None], _: Any, batch: Any) -> None:
        slot, io = self._reader.tap.slot, runner.inputs_and_outputs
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
            request = self._requests.setdefault(request_id, _Request(state._eos_token_ids))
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
        reader, ids = self._reader, output.generated_tokens
        request = self._requests.pop(output.request_id)
        if reader.rule.needs_last_token_read(ids):
            with _unpaged(reader.anatomy.model):
                [(_, steps)] = teacher_force(reader, [output.prompt_ids], [ids])
        else:
            readout, columns = _columns(reader)
            rows = np.frombuffer(request.rows, np.float32).reshape(len(ids), columns)
            top = rows[:, _TOP_LOGITS] if reader.deepconf else None
            extra = rows[:, readout:_TOKEN_LOGIT]
            steps = Steps(ids, rows[:, :readout], rows[:, _TOKEN_LOGIT], top, extra)
        return reader.rule.trace(steps, "stop" if ids[-1] in request.end_tokens else "length")


@contextlib.contextmanager
def _unpaged(model: Any) -> Iterator[None]:
    """Paged attention needs the engine's cache. Only the engine's thread, this one, runs it."""
    paged = model.config._attn_implementation
    model.set_attn_implementation(paged.removeprefix("paged|"))
    try:
        yield
    finally:
        model.set_attn_implementation(paged)
