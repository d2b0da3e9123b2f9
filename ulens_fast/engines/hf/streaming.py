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

from ...core.reading import by_name, shares_of
from ...core.rule import Rule
from ...core.spans import token_doubts
from ...core.token_texts import TokenTexts, decode
from ...core.trace import Trace
from .recorder import Recorder

OnToken = Callable[[Recorder, torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class StreamedToken:
    """A token with the readings of the step that produced it.

    Attributes:
        token_id: Its id.
        text: What it adds to the answer, fit to show: "" for a special token, other than the tags
            around a thinking. It is None without a tokenizer.
        entropy: Of the step's raw logits, in nats.
        doubt: As a `Span` of this token alone has it.
        cone: Of the step's state.
        shares: Name -> share, of that state.
        extra: Label -> name -> alignment, for each further space.
        trace: The whole answer's, on the last token only.
    """

    token_id: int
    text: str | None
    entropy: float
    doubt: float
    cone: float
    shares: dict[str, float]
    extra: dict[str, dict[str, float]]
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
        at, further = rule.columns, zip(rule.extra.items(), rule.columns.further, strict=True)
        token = StreamedToken(
            token_id=token_id,
            text=None if texts is None else _shown(rule, token_id, texts.next(token_id, last)),
            entropy=float(row[at.entropy]),
            doubt=float(token_doubts(row[at.entropy], row[at.token_logit] - row[at.logsumexp])),
            cone=float(row[at.cone]),
            shares=by_name(rule.space.names, shares_of(row[at.alignment])),
            extra={label: by_name(space.names, row[part]) for (label, space), part in further},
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


def _shown(rule: Rule, token_id: int, text: str) -> str:
    if decode(rule.tokenizer, [token_id], special=False):
        return text
    special = decode(rule.tokenizer, [token_id])
    return text if rule.thinking.is_tag(special) else text.removesuffix(special)
