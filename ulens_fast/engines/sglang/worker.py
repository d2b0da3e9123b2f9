"""In the scheduler's process: reading each step, and keeping its rows until an answer ends."""

from __future__ import annotations

import collections
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...core.batches import ServerStep
from ...core.flags import BAN, BUDGET, CAUSES, GRAMMAR, PENALTY, TEMPERATURE, bit_of, own_cause
from ...core.settings import Settings
from ...models.patch import Method, Patch
from ...ops.kernels import native

_temperature_of = operator.attrgetter("sampling_params.temperature")
_least_length_of = operator.attrgetter("sampling_params.min_new_tokens")
_WATERMARK, _OWN = "watermark", "the request's own processor"
_CAUSES = (*CAUSES, _WATERMARK, _OWN)

# What the front end is sent of an answer, in built-in types, which pickle several times faster: its
# prompt and tokens as int64, its step record, the most tokens allowed, whether its stop is cut off
# its text, and what the bits of its overrides stand for.
Ended = tuple[bytes, bytes, bytes, int | None, bool, Sequence[str]]


class Steps:
    """Reads what one model runner samples.

    A row is kept with the position and the id of its token. Not every row is of a token that
    counts: a prompt's chunks are sampled too, as is a step that overlaps an end or a retraction.

    Attributes:
        requests: Those of the batch that is being run.
    """

    def __init__(self, runner: Any, sampling_pipeline: Any, settings: Settings) -> None:
        """`sampling_pipeline` is SGLang's module of that name."""
        device = torch.device(
            "cpu" if runner.device == "cpu" else f"{runner.device}:{runner.gpu_id}"
        )
        config = runner.model_config
        self._reader = ServerStep(settings, device, config.dtype, config.vocab_size)
        self._width, self._log = len(settings.space.basis), native.RowLog(settings.columns.width)
        self._device = torch.get_device_module(device)
        self._on_their_way: collections.deque[tuple[Any, ...]] = collections.deque()
        self._edited: torch.Tensor | None = None
        self._ever_hot = False  # whether any request has had a temperature above 1
        self._hot = False  # whether one of this step's has
        self.requests: Sequence[Any] = ()
        Patch(runner, "sample", self._sample)
        Patch(runner.sampling_pipeline.sampler, "forward", self._draw)
        for name, fact, cause in (
            ("apply_grammar_mask", "grammar", GRAMMAR),
            ("apply_logit_bias", "logit_bias", BAN),
            ("_custom_logit_processor_stage", "custom_logit_processor", _OWN),
        ):
            Patch(sampling_pipeline, name, functools.partial(self._stage, fact, cause))
        Patch(sampling_pipeline, "_adjust_before_watermark", self._before_watermark)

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
        if prefills := not batch.forward_mode.is_decode():
            for request in requests:
                if not hasattr(request, "ulens_rows"):  # which go with SGLang's own object
                    request.ulens_rows = native.RequestRows(self._log, id(request))
        looks = not greedy and (self._ever_hot or prefills)
        self._hot = looks and max(map(_temperature_of, requests)) > 1
        self._ever_hot |= self._hot
        raw = logits if greedy and not edits else logits.clone()
        self._reader.read(raw, self._states(output.hidden_states), edits or self._hot)
        if info.facts.penalties:
            self._enter_penalties(raw, info)
        tokens = sample(output, batch, **options)

        edited, self._edited = self._edited, None
        if self._reader.wants_judging:
            temperatures = None if greedy else info.temperatures
            self._reader.judge(raw if edited is None else edited, tokens[:, None], temperatures)
        rows, lengths, chosen = self._reader.rows(tokens), batch.seq_lens, tokens
        if not rows.shape[0] == lengths.shape[0] == len(requests):  # the batch is padded
            requests = requests[: rows.shape[0]]
            rows, lengths, chosen = (part[: len(requests)] for part in (rows, lengths, chosen))
        rows = rows.to("cpu", non_blocking=True)
        tags = torch.cat([lengths, chosen]).to("cpu", non_blocking=True)
        arrived = self._device.Event()
        arrived.record()
        self._hand_out()
        self._on_their_way.append((arrived, requests, rows, tags))
        return tokens

    def _states(self, joined: torch.Tensor | None) -> Sequence[torch.Tensor]:
        if joined is None:
            return ()
        return (joined,) if joined.shape[1] == self._width else joined.split(self._width, 1)

    def _enter_penalties(self, raw: torch.Tensor, info: Any) -> None:
        """SGLang counts a least length among its penalties."""
        if any(map(_least_length_of, self.requests)):
            added, _ = info.penalties.logit_penalties()
            self._reader.enter(bit_of(BUDGET), raw)
            raw = raw if added is None else raw.masked_fill(added.isneginf(), -math.inf)
        self._reader.enter(bit_of(PENALTY), raw)

    def _stage(
        self, fact: str, cause: str, apply: Method, logits: torch.Tensor, info: Any, **options: Any
    ) -> Any:
        if getattr(info.facts, fact):
            self._reader.enter(bit_of(cause, _CAUSES), logits)
        return apply(logits, info, **options)

    def _before_watermark(
        self, adjust: Method, logits: torch.Tensor, info: Any, **options: Any
    ) -> Any:
        result = adjust(logits, info, **options)
        if self.requests and info.facts.watermark:  # it may draw the token in place of the sampler
            self._edited = logits.clone()
            self._reader.enter(bit_of(_WATERMARK, _CAUSES), logits)
        return result

    def _draw(self, draw: Method, output: Any, info: Any, *args: Any, **kwargs: Any) -> Any:
        """The logits have been edited by now, and unless all are greedy are about to be lost."""
        if self.requests and info.facts.edits_logits:
            logits = output.next_token_logits
            self._edited = logits if info.facts.all_greedy else logits.clone()
        if self._hot:
            self._reader.enter(bit_of(TEMPERATURE), output.next_token_logits)
        return draw(output, info, *args, **kwargs)

    def _hand_out(self) -> None:
        """A step's rows were copied before its tokens, so those of an ended answer have arrived."""
        while self._on_their_way and self._on_their_way[0][0].query():
            _, requests, rows, tags = self._on_their_way.popleft()
            positions, tokens = tags.numpy().reshape(2, -1)
            self._log.add(rows.numpy(), native.identities(requests), positions, tokens)

    def _answer(self, request: Any) -> Ended | None:
        if request.beam_group is not None:
            return None
        prompt, params = request.origin_input_ids_unpadded, request.sampling_params
        ids = np.asarray(request.output_ids_through_stop, np.int64)
        kept = getattr(request, "ulens_rows", None)  # one that was aborted in the queue has none
        return (
            np.asarray(prompt, np.int64).tobytes(),
            ids.tobytes(),
            b"" if kept is None else kept.record(len(request.origin_input_ids), ids),
            params.max_new_tokens,
            not params.no_stop_trim,
            _causes_of(request.custom_logit_processor),
        )


def _causes_of(serialized_processor: str | None) -> Sequence[str]:
    """`_CAUSES`, with the name of a request's own processor."""
    if not serialized_processor:
        return _CAUSES
    from sglang.srt.sampling import custom_logit_processor as known

    processor = known.CustomLogitProcessor.from_str(serialized_processor)
    if isinstance(processor, known.ThinkingBudgetLogitProcessor):
        name = BUDGET
    elif isinstance(processor, known.DisallowedTokensLogitsProcessor):
        name = BAN
    else:
        name = own_cause(processor)
    return (*_CAUSES[:-1], name)
