"""Turning a blocking `generate` into an iterator of tokens."""

from __future__ import annotations

import contextlib
import dataclasses
import queue
import sys
import threading
from collections.abc import Callable, Generator
from dataclasses import dataclass

import torch

from ...core.trace import Rule, Trace, shares_of
from ...models.tokenizer import TokenTexts
from ...ops.result import ALIGNMENT, CONE, ENTROPY
from .recorder import Recorder

OnToken = Callable[[Recorder, torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class StreamedToken:
    """A token with the readings of the step that produced it. The last one carries the `trace`."""

    token_id: int
    text: str | None
    entropy: float
    cone: float
    shares: dict[str, float]
    extra: dict[str, dict[str, float]]  # each further space's alignments
    trace: Trace | None = None


def stream(
    generate: Callable[[OnToken], list[Trace]],
    rule: Rule,
    device: torch.device,
    on_finish: Callable[[list[Trace]], None],
) -> Generator[StreamedToken, None, None]:
    """Runs `generate` on a thread that takes each step only when the next token is asked for."""
    events: queue.SimpleQueue[StreamedToken | BaseException] = queue.SimpleQueue()
    go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()
    texts = None if rule.tokenizer is None else TokenTexts(rule.tokenizer)
    final: list[StreamedToken] = []
    traces: list[Trace] = []

    def on_token(recorder: Recorder, tokens: torch.Tensor, done: torch.Tensor) -> torch.Tensor:
        if len(tokens) != 1:
            raise ValueError(f"Lens.stream follows one sequence, not {len(tokens)}.")
        if final:  # a deferred stop check runs one step more, which is then dropped
            return torch.ones_like(done)
        token_id, last, row = int(tokens), bool(done), recorder.latest(1)[0, 0].cpu().numpy()
        further = rule.extra_readings(recorder.latest_extra()) if rule.extra else {}
        token = StreamedToken(
            token_id=token_id,
            text=None if texts is None else texts.next(token_id, last),
            entropy=float(row[ENTROPY]),
            cone=float(row[CONE]),
            shares=dict(zip(rule.space.names, shares_of(row[ALIGNMENT:]).tolist(), strict=True)),
            extra={
                label: dict(zip(reading.names, reading.alignment[0].tolist(), strict=True))
                for label, reading in further.items()
            },
        )
        if not last:
            events.put(token)
            if go_on.get():
                return done
        final.append(token)
        return torch.ones_like(done)

    # These settings belong to a thread, so the caller's are carried over.
    inference = torch.is_inference_mode_enabled()
    autocast: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
    if torch.is_autocast_enabled(device.type):
        autocast = torch.autocast(device.type, torch.get_autocast_dtype(device.type))

    def work() -> None:
        try:
            with torch.inference_mode(inference), autocast:
                traces.extend(generate(on_token))
            events.put(dataclasses.replace(final[0], trace=traces[0]))
        except BaseException as error:
            events.put(error)

    worker = threading.Thread(target=work, name="ulens_fast.stream", daemon=True)
    worker.start()
    try:
        while isinstance(event := events.get(), StreamedToken) and event.trace is None:
            yield event
            go_on.put(True)
    finally:
        go_on.put(False)
        if not sys.is_finalizing():  # at exit the worker can no longer run
            worker.join()
        if traces:
            on_finish(traces)
    if isinstance(event, BaseException):
        raise event
    yield event
