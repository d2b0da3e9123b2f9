"""A step's readouts on their way to the front end: one message, whatever the size of the batch.

vLLM's messages have no field for a plugin. The readouts ride in a free-form field of the step's
first output, whose own value is put back before vLLM looks at it.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from vllm.v1.outputs import ModelRunnerOutput

from ...trace import Floats

_CARGO = "ulens_fast"
_vllm_fields = operator.attrgetter(*(field.name for field in dataclasses.fields(ModelRunnerOutput)))


@dataclasses.dataclass
class ReadOutput(ModelRunnerOutput):
    """Request i's rows begin at first_rows[i]. Under speculation it has one for each draft too."""

    readouts: Any = None
    first_rows: Any = None


def with_readouts(output: Any, readouts: Floats, first_rows: Any) -> ReadOutput:
    """In the worker."""
    read = ReadOutput(*_vllm_fields(output))
    read.readouts, read.first_rows = readouts, first_rows
    return read


def send(step: Any, outputs_by_client: Mapping[int, Any]) -> None:
    """In the scheduler, which has decided what each front end is told of this step."""
    if not isinstance(step, ReadOutput):
        return
    rows, row_size = step.readouts.tobytes(), step.readouts.shape[1] * step.readouts.itemsize
    start_of = dict(zip(step.req_ids, (step.first_rows * row_size).tolist(), strict=False)).get
    for message in outputs_by_client.values():
        if outputs := message.outputs:
            starts = [start_of(output.request_id, 0) for output in outputs]
            cargo = rows, row_size, starts, outputs[0].ec_transfer_params
            outputs[0].ec_transfer_params = {_CARGO: cargo}


class Receiver:
    """In the front end, which takes a step's outputs a slice at a time."""

    def __init__(self) -> None:
        self._step: tuple[bytes, int, Sequence[int]] | None = None

    def deliver(self, outputs: Sequence[Any], first: int, states: Mapping[str, Any]) -> None:
        """Appends a row for each new token to the `ulens_rows` of its request's state."""
        if not first:
            self._step = None
            if outputs and (cargo := (outputs[0].ec_transfer_params or {}).get(_CARGO)):
                self._step, outputs[0].ec_transfer_params = tuple(cargo[:3]), cargo[3]
        if self._step is None:
            return
        rows, row_size, starts = self._step
        state_of = states.get
        for output, start in zip(outputs, starts[first:], strict=False):
            if (state := state_of(output.request_id)) is not None:
                state.ulens_rows += rows[start : start + row_size * len(output.new_token_ids)]
        if first + len(outputs) == len(starts):
            self._step = None
