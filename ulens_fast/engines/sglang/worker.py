"""In the scheduler's process: reading each step, and keeping its rows until an answer ends."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...core.reading import Floats
from ...core.serving.batches import BatchReader
from ...core.serving.settings import Settings
from ...models.patch import Method, Patch

_rows_of = operator.attrgetter("ulens_rows")
_temperature_of = operator.attrgetter("sampling_params.temperature")


# What the front end is sent of an answer, in built-in types, which pickle several times faster: its
# prompt and tokens as int64, its step record, the most tokens allowed, and its stop strings.
Ended = tuple[bytes, bytes, bytes, int | None, Sequence[str]]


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
        self._row_type = np.dtype(f"V{4 * self._columns}")
        self._device = torch.get_device_module(device)
        self._on_their_way: collections.deque[tuple[Any, Sequence[Any], Any]] = collections.deque()
        self._edited: torch.Tensor | None = None
        self._ever_hot = False  # whether any request has had a temperature above 1
        self.requests: Sequence[Any] = ()
        Patch(runner, "sample", self._sample)
        Patch(runner.sampling_pipeline.sampler, "forward", self._draw)

    def ended(self, requests: Sequence[Any], reasons: Sequence[Any]) -> list[Ended | None]:
        """For each of a message's requests, its answer if it has a finish reason."""
        self._hand_out()
        answers: list[Ended | None] = [None] * len(requests)
        for place in itertools.compress(itertools.count(), reasons):
            answers[place] = self._answer(requests[place])
        return answers

    def _sample(self, sample: Method, output: Any, batch: Any, **options: Any) -> Any:
        if not (requests := self.requests):  # as the server warms up, or on an idle rank
            return sample(output, batch, **options)
        info, logits = batch.sampling_info, output.materialize_logits()
        edits, greedy = info.facts.edits_logits, info.facts.all_greedy
        # Every request comes through a prefill, so most servers never need to look while decoding.
        looks = not greedy and (self._ever_hot or not batch.forward_mode.is_decode())
        hot = looks and max(map(_temperature_of, requests)) > 1
        self._ever_hot |= hot
        raw = logits if greedy and not edits else logits.clone()
        self._reader.read(raw, self._states(output.hidden_states), edits or hot)
        tokens = sample(output, batch, **options)

        chosen, edited, self._edited = tokens.unsqueeze(1), self._edited, None
        if self._reader.wants_judging:
            temperatures = None if greedy else info.temperatures
            self._reader.judge(raw if edited is None else edited, chosen, temperatures)
        read = self._reader.rows(chosen)
        positions = batch.seq_lens.narrow(0, 0, read.shape[0]).unsqueeze(1)
        rows = torch.cat([read, positions, chosen], 1).to("cpu", non_blocking=True)
        arrived = self._device.Event()
        arrived.record()
        self._hand_out()
        self._on_their_way.append((arrived, requests, rows))
        return tokens

    def _states(self, joined: torch.Tensor | None) -> Sequence[torch.Tensor]:
        if joined is None:
            return ()
        return (joined,) if joined.shape[1] == self._width else joined.split(self._width, 1)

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
            each = rows.numpy().view(self._row_type).ravel().tolist()  # as bytes
            collections.deque(map(list.append, map(_rows_of, requests), each), maxlen=0)

    def _answer(self, request: Any) -> Ended | None:
        if request.beam_group is not None:
            return None
        prompt, params = request.origin_input_ids_unpadded, request.sampling_params
        ids = np.asarray(request.output_ids_through_stop, np.int64)
        rows = np.frombuffer(b"".join(request.ulens_rows), np.float32).reshape(-1, self._columns)
        return (
            np.asarray(prompt, np.int64).tobytes(),
            ids.tobytes(),
            rows_of_answer(rows, len(request.origin_input_ids), ids).tobytes(),
            params.max_new_tokens,
            () if params.no_stop_trim else params.stop_strs or (),
        )


def rows_of_answer(rows: Floats, prompt_tokens: int, ids: NDArray[np.int64]) -> Floats:
    """The step record of these tokens, from all of a request's rows. It is short if one is lost."""
    steps = rows[:, -2].astype(np.int64) - prompt_tokens
    [places] = ((steps >= 0) & (steps < len(ids))).nonzero()
    places = places[rows[places, -1] == ids[steps[places]]]
    latest = np.full(len(ids), -1)
    latest[steps[places]] = places  # a step that was run twice was thrown away the first time
    return rows.take(latest[latest >= 0], 0)[:, :-2].copy()  # which makes `tobytes` far faster
