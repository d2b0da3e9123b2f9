"""In the scheduler's process: reading each step, and keeping its rows until an answer ends."""

from __future__ import annotations

import collections
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...core.finish_reasons import finish_reason_of
from ...core.reading import Floats
from ...core.rule import Answer
from ...core.serving.batches import BatchReader
from ...core.serving.settings import Settings
from ...models.patch import Method, Patch

_rows_of = operator.attrgetter("ulens_rows")
_temperature_of = operator.attrgetter("sampling_params.temperature")
_reason_of = operator.attrgetter("finished_reason")


class Ended(NamedTuple):
    """What the front end is sent of an answer."""

    answer: Answer
    rows: bytes


class Steps:
    """Reads what one model runner samples.

    A row ends with the position and the id of its token. Not every row is of a token that counts:
    a prompt's chunks are sampled too, and so is a step that overlaps an end or a retraction.

    Attributes:
        requests: Those of the batch that is being run.
    """

    def __init__(self, runner: Any, settings: Settings) -> None:
        device = torch.device(
            "cpu" if runner.device == "cpu" else f"{runner.device}:{runner.gpu_id}"
        )
        config = runner.model_config
        self._reader = BatchReader(settings, device, config.dtype, config.vocab_size)
        self._width, self._columns = len(settings.space.basis), settings.columns.width + 2
        self._device = torch.get_device_module(device)
        self._on_their_way: collections.deque[tuple[Any, Sequence[Any], Any]] = collections.deque()
        self._edited: torch.Tensor | None = None
        self.requests: Sequence[Any] = ()
        Patch(runner, "sample", self._sample)
        Patch(runner.sampling_pipeline.sampler, "forward", self._draw)

    def ended(self, requests: Sequence[Any]) -> list[Ended | None] | None:
        """For each of a message's requests, its answer if that has ended. None if none has."""
        if not any(reasons := list(map(_reason_of, requests))):
            return None
        self._hand_out()
        return [reason and self._answer(one) for one, reason in zip(requests, reasons, strict=True)]

    def _sample(self, sample: Method, output: Any, batch: Any, **options: Any) -> Any:
        if not (requests := self.requests):  # as the server warms up, or on an idle rank
            return sample(output, batch, **options)
        info, logits = batch.sampling_info, output.materialize_logits()
        edits, greedy = info.facts.edits_logits, info.facts.all_greedy
        hot = not greedy and max(map(_temperature_of, requests)) > 1
        raw = logits if greedy and not edits else logits.clone()
        states = () if output.hidden_states is None else output.hidden_states.split(self._width, 1)
        self._reader.read(raw, states, edits or hot)
        tokens = sample(output, batch, **options)

        chosen, edited, self._edited = tokens[:, None], self._edited, None
        if self._reader.wants_judging:
            temperatures = None if greedy else info.temperatures
            self._reader.judge(raw if edited is None else edited, chosen, temperatures)
        positions = batch.seq_lens[: len(chosen), None]
        rows = torch.cat([self._reader.rows(chosen), positions, chosen], 1)
        rows, arrived = rows.to("cpu", non_blocking=True), self._device.Event()
        arrived.record()
        self._hand_out()
        self._on_their_way.append((arrived, requests, rows))
        return tokens

    def _draw(self, draw: Method, output: Any, info: Any, *args: Any, **kwargs: Any) -> Any:
        """The logits have been edited by now, and unless all are greedy are about to be lost."""
        if self.requests and info.facts.edits_logits:
            logits = output.next_token_logits
            self._edited = logits if info.facts.all_greedy else logits.clone()
        return draw(output, info, *args, **kwargs)

    def _hand_out(self) -> None:
        """A step's rows were copied before its tokens, so those of an ended answer have arrived."""
        while self._on_their_way and self._on_their_way[0][0].query():
            _, requests, rows = self._on_their_way.popleft()
            each = rows.numpy().view(f"V{4 * self._columns}").ravel().tolist()  # as bytes
            collections.deque(map(operator.iadd, map(_rows_of, requests), each), maxlen=0)

    def _answer(self, request: Any) -> Ended | None:
        if request.beam_group is not None:
            return None
        ids, params = request.output_ids_through_stop, request.sampling_params
        reason = request.finished_reason.to_json()
        answer = Answer(
            prompt=request.origin_input_ids_unpadded,
            token_ids=ids,
            finish_reason=finish_reason_of(reason["type"]) or "unknown",
            end_token=isinstance(reason.get("matched"), int),
            at_limit=len(ids) == params.max_new_tokens,
            stop_strings=() if params.no_stop_trim else params.stop_strs or (),
        )
        rows = np.frombuffer(request.ulens_rows, np.float32).reshape(-1, self._columns)
        return Ended(answer, rows_of_answer(rows, len(request.origin_input_ids), ids).tobytes())


def rows_of_answer(rows: Floats, prompt_tokens: int, token_ids: Sequence[int]) -> Floats:
    """The step record of these tokens, from all of a request's rows. It is short if one is lost."""
    ids, steps = np.asarray(token_ids), rows[:, -2].astype(np.int64) - prompt_tokens
    [places] = ((steps >= 0) & (steps < len(ids))).nonzero()
    places = places[rows[places, -1] == ids[steps[places]]]
    # A step that was run twice was thrown away the first time.
    _, last = np.unique(steps[places][::-1], return_index=True)
    return rows[places[::-1][last], :-2]
