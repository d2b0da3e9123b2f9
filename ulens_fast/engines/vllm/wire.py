"""A step's rows on their way to the front end: one message, whatever the size of the batch.

vLLM's messages have no field for a plugin. The rows ride in a free-form field of the step's
first output, whose own value is put back before vLLM looks at it. What is done here for each
request is done at every step, so it is left to loops in C where it can be.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import operator
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from vllm.v1.outputs import ModelRunnerOutput

from ...core.reading import Floats

_CARGO = "ulens_fast"
_vllm_fields = operator.attrgetter(*(field.name for field in dataclasses.fields(ModelRunnerOutput)))
_id_of, _rows_of = operator.attrgetter("request_id"), operator.attrgetter("ulens_rows")


@dataclasses.dataclass
class OutputWithRows(ModelRunnerOutput):
    """Under speculation a request has a row for each draft too, and `first_rows` says where."""

    rows: Any = None
    first_rows: Any = None


def with_rows(output: Any, rows: Floats, first_rows: Any) -> OutputWithRows:
    """In the worker."""
    result = OutputWithRows(*_vllm_fields(output))
    result.rows = rows
    result.first_rows = None if len(rows) == len(result.req_ids) else first_rows
    return result


def send(step: Any, outputs_by_client: Mapping[int, Any]) -> None:
    """In the scheduler, which has decided which of the step's tokens each front end gets."""
    if not isinstance(step, OutputWithRows):
        return
    rows = step.rows.view(f"V{4 * step.rows.shape[1]}").ravel().tolist()  # as bytes
    places = rows if step.first_rows is None else step.first_rows.tolist()
    of = dict(zip(step.req_ids, places, strict=False))
    for message in outputs_by_client.values():
        if not (outputs := message.outputs):
            continue
        if step.first_rows is None:
            kept = [of.get(o.request_id, b"") if o.new_token_ids else b"" for o in outputs]
        else:
            spans = ((of.get(o.request_id, 0), len(o.new_token_ids)) for o in outputs)
            kept = [b"".join(rows[first : first + count]) for first, count in spans]
        outputs[0].ec_transfer_params = {_CARGO: (kept, outputs[0].ec_transfer_params)}


class Receiver:
    """In the front end, which takes a step's outputs a slice at a time."""

    def __init__(self) -> None:
        self._undelivered: list[bytes] = []

    def deliver(self, outputs: Sequence[Any], states: Mapping[str, Any]) -> None:
        """Appends a row for each new token to the `ulens_rows` of its request's state."""
        if outputs and (cargo := (outputs[0].ec_transfer_params or {}).get(_CARGO)):
            self._undelivered, outputs[0].ec_transfer_params = cargo
        aborted = itertools.repeat(SimpleNamespace(ulens_rows=bytearray()))
        buffers = map(_rows_of, map(states.get, map(_id_of, outputs), aborted))
        collections.deque(map(operator.iadd, buffers, self._undelivered), maxlen=0)
        self._undelivered = self._undelivered[len(outputs) :]
