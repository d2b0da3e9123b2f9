"""What the two measurements of host time share: the batch and the clock."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import statistics
import time
import timeit
from collections.abc import Callable, Sequence

import numpy as np
import torch
from starlette.types import Message, Send

from ulens_fast import Grounding, Space
from ulens_fast.core.choices import Reply
from ulens_fast.core.grounding import Probe
from ulens_fast.core.settings import Settings
from ulens_fast.ops import Inputs, Readout
from ulens_fast.ops.backends import KERNELS

REQUESTS, ANSWER_TOKENS, WIDTH = 256, 512, 16
IDS = [f"chatcmpl-{number:032x}-{number:08x}" for number in range(REQUESTS)]
LAST_FRAME = (
    f'data: {{"id":"{IDS[0]}","object":"chat.completion.chunk","created":0,"model":"model",'
    '"choices":[{"index":0,"delta":{"content":""},"finish_reason":"stop"}]}\n\n'
)
SETTINGS = Settings(Space(torch.eye(WIDTH, 4), list("abcd"), 0), think_end=None, references=())
_PROBE = Probe(np.eye(4, dtype=np.float32), (0.0,) * 4, 1.0)
_GROUNDING = Grounding(Space(torch.eye(WIDTH, 4), list("abcd"), 0), {"prompt_end": _PROBE}, "w", {})
GROUNDED = dataclasses.replace(SETTINGS, grounding=_GROUNDING)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LOGITS, STATES = torch.randn(2, REQUESTS, WIDTH, device=DEVICE)


ANSWER = np.random.default_rng(0).integers(0, 2000, ANSWER_TOKENS).tolist()
ENDS = REQUESTS / ANSWER_TOKENS  # in a step


def added(on: Callable[[], object], off: Callable[[], object] = lambda: None) -> float:
    """The median difference, in microseconds."""
    differences = []
    for _ in range(40):
        start = time.perf_counter()
        on()
        middle = time.perf_counter()
        off()
        differences.append(2 * middle - start - time.perf_counter())
    return 1e6 * statistics.median(differences)


def mean_time(function: Callable[[], object], calls: int) -> float:
    """In microseconds."""
    return 1e6 * timeit.timeit(function, number=calls) / calls


def arithmetic(settings: Settings) -> float:
    """What the CPU kernel spends on all rows but the first."""
    if DEVICE.type != "cpu":
        return 0
    bases, calls = [space.basis for space in settings.columns.spaces], []
    for rows in (REQUESTS, 1):
        tokens, out = (
            torch.zeros(rows, dtype=torch.int64),
            torch.empty(rows, settings.columns.width),
        )
        inputs = Inputs(LOGITS[:rows], [STATES[:rows]] * len(bases), bases, 2, tokens, tokens)
        calls.append(functools.partial(KERNELS["cpu"], inputs, Readout(out)))
    return added(*calls)


async def discard(message: object) -> None:
    pass


def run(send: Send, messages: Sequence[Message]) -> None:
    async def give() -> None:
        for message in messages:
            await send(message)

    with contextlib.suppress(StopIteration):
        give().send(None)


def streaming(ulens: object) -> dict[str, float]:
    """A frame for each request, through the plugin's ASGI layer."""

    def end() -> None:
        reply.results[0] = ulens
        reply.send(last).close()

    reply, last = Reply(discard, {}), {"type": "http.response.body", "body": LAST_FRAME.encode()}
    headers = [(b"content-type", b"text/event-stream")]
    run(reply.send, [{"type": "http.response.start", "status": 200, "headers": headers}])
    frames = [{"type": "http.response.body", "body": b"data: {}\n\n"}] * REQUESTS
    return {
        "front end: passing frames": added(
            lambda: run(reply.send, frames), lambda: run(discard, frames)
        ),
        "front end: rewriting last frames": added(end) * ENDS,
    }


Stages = tuple[dict[str, float], dict[str, float]]  # of every request, and of those that stream
