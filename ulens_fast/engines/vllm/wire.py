"""A step's rows on their way to the front end: one message, whatever the size of the batch.

vLLM's messages have no field for a plugin. The rows ride in a free-form field of the step's
first output, whose own value is put back before vLLM looks at it. Each bears its request's key and
its position, so that nothing here runs for each request.
"""

from __future__ import annotations

import dataclasses
import hashlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from vllm.v1.outputs import ModelRunnerOutput

from ...ops.kernels import native

_CARGO = "ulens_fast"
_vllm_fields = operator.attrgetter(*(field.name for field in dataclasses.fields(ModelRunnerOutput)))


def key_of(request_id: str) -> int:
    """The same in every process, and never 0, which is the key of no request."""
    digest = hashlib.blake2b(request_id.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True) | 1


class _Cargo(tuple[Any, ...]):
    """The rows, their keys, and the positions of the tokens that they have read."""

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(map(bytes, self)),)  # which pickle several times faster than arrays


@dataclasses.dataclass
class OutputWithRows(ModelRunnerOutput):
    """A step's output, from the worker to the scheduler."""

    cargo: Sequence[Any] = ()


def with_rows(output: Any, *cargo: Any) -> OutputWithRows:
    """In the worker, where the copies to these arrays may still be under way."""
    result = OutputWithRows(*_vllm_fields(output))
    result.cargo = _Cargo(cargo)
    return result


def send(step: Any, outputs_by_client: Mapping[int, Any]) -> None:
    """In the scheduler. A front end that gets no token from a step needs none of its rows."""
    if isinstance(step, OutputWithRows):
        cargo = tuple(map(bytes, step.cargo))
        for message in outputs_by_client.values():
            if outputs := message.outputs:
                outputs[0].ec_transfer_params = {_CARGO: (cargo, outputs[0].ec_transfer_params)}


def receive(outputs: Sequence[Any], log: native.RowLog) -> None:
    """In the front end, which takes a step's outputs a slice at a time."""
    if outputs and (sent := (outputs[0].ec_transfer_params or {}).get(_CARGO)):
        (rows, *tags), outputs[0].ec_transfer_params = sent
        keys, positions = (np.frombuffer(tag, np.int64) for tag in tags)
        log.add(np.frombuffer(rows, np.float32), keys, positions, None)
