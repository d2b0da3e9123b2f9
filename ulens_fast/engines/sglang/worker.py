"""In the scheduler's process: reading each step, and keeping its rows until an answer ends.

One launch reads the whole batch: once it is sampled, or before if more than plain sampling applies.
The sampler writes over the logits, so unless the step is plainly greedy they are copied first. A
step's rows are copied to the host without blocking, and nothing ever waits for them. They are not a
`HostAuxiliaryOutput`, for which SGLang would build an object for each request in each step.
"""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from ...core.batches import ServerStep
from ...core.flags import BAN, BUDGET, CAUSES, GRAMMAR, PENALTY, TEMPERATURE, bit_of, own_cause
from ...core.settings import Settings
from ...ops.kernels import native
from ..parts import Proceed

if TYPE_CHECKING:
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.managers.schedule_batch import Req, ScheduleBatch
    from sglang.srt.managers.scheduler_components.output_streamer import SchedulerOutputStreamer
    from sglang.srt.model_executor.model_runner import ForwardBatch, ModelRunner
    from sglang.srt.models.llama import LlamaForCausalLM
    from sglang.srt.sampling.sampling_batch_info import SamplingBatchInfo

KEY = "ulens"
_HOST = torch.device("cpu")
_temperature_of = operator.attrgetter("sampling_params.temperature")
_least_length_of = operator.attrgetter("sampling_params.min_new_tokens")
_WATERMARK, _OWN = "watermark", "the request's own processor"
_CAUSES = (*CAUSES, _WATERMARK, _OWN)
# These count a layer by its input, unless the first is layer 1. The others count by its output.
_BY_INPUT = ("sglang.srt.models.deepseek_v2", "sglang.srt.models.glm4_moe_lite")
# This returns what the block's last part adds to the state, and not the state.
_WITHOUT_RESIDUAL = "sglang.srt.models.gemma3_causal"

# What the front end is sent of an answer, in built-in types, which pickle several times faster: its
# prompt and tokens as int64, its step record, the most tokens allowed, whether its stop is cut off
# its text, and what the bits of its overrides stand for.
Ended = tuple[bytes, bytes, bytes, int | None, bool, Sequence[str]]
# A step on its way to the host: the event of its arrival, its requests, its rows, and their tags.
_Copied = tuple[torch.Event, list["Req"], torch.Tensor, torch.Tensor]


class Steps:
    """A model runner's `ForwardObserver` and `SamplingObserver`. A step meets the methods in order.

    A row is kept with the position and the id of its token. Not every row is of a token that
    counts: a prompt's chunks are sampled too, as is a step that overlaps an end or a retraction.
    """

    def __init__(self, runner: ModelRunner, settings: Settings) -> None:
        device = _HOST if runner.device == "cpu" else torch.device(runner.device, runner.gpu_id)
        config = runner.model_config
        self._reader = ServerStep(settings, device, torch.float32, config.vocab_size)
        self._width, self._log = len(settings.space.basis), native.RowLog(settings.columns.width)
        self._device = torch.get_device_module(device)
        self._on_their_way: collections.deque[_Copied] = collections.deque()
        self._forward: tuple[list[Req], ForwardBatch, LogitsProcessorOutput] | None = None
        self._info: SamplingBatchInfo | None = None  # of a step that is to be judged
        self._edited: torch.Tensor | None = None  # the scores that its tokens are drawn from
        self._ever_hot = False  # whether any request has had a temperature above 1
        self._hot = False  # whether one of this step's has

    def after_forward(
        self, batch: ScheduleBatch, inputs: ForwardBatch, output: LogitsProcessorOutput, **_: object
    ) -> None:
        """Notes a step, which may never be sampled. If it is, that is before a graph's next run."""
        self._forward = (list(batch.reqs), inputs, output) if batch.reqs else None

    def is_active(self, info: SamplingBatchInfo) -> bool:
        """Takes the raw logits. SGLang asks this just before it applies the penalties."""
        if self._forward is None:  # as the server warms up, or on an idle rank
            return False
        requests, inputs, output = self._forward
        edits, greedy = info.facts.edits_logits, info.facts.all_greedy
        # Every request comes through a prefill, so most servers never need to look while decoding.
        if prefills := not inputs.forward_mode.is_decode():
            for request in requests:
                if not hasattr(request, "ulens_rows"):  # which go with SGLang's own object
                    request.ulens_rows = native.RequestRows(self._log, id(request))
        looks = not greedy and (self._ever_hot or prefills)
        self._hot = looks and max(map(_temperature_of, requests)) > 1
        self._ever_hot |= self._hot
        logits, joined = output.next_token_logits, output.hidden_states
        raw = logits if greedy and not edits else logits.clone()
        self._reader.read(raw, self._states(joined), edits or self._hot)
        if self._reader.wants_judging:
            self._info, self._edited = info, raw
        if info.facts.penalties:
            if any(map(_least_length_of, requests)):  # which SGLang counts among its penalties
                added, _ = info.penalties.logit_penalties()
                self._enter(BUDGET, raw)
                raw = raw if added is None else raw.masked_fill(added.isneginf(), -math.inf)
            self._enter(PENALTY, raw)
        return True

    def before_grammar(self, logits: torch.Tensor, info: SamplingBatchInfo) -> object:
        """Returns the step, which SGLang hands on to `after_sample`."""
        if info.facts.grammar:
            self._enter(GRAMMAR, logits)
        return self._forward

    def around_bias(self, proceed: Proceed, logits: torch.Tensor) -> None:
        """Any watermark comes next, and may draw the token in place of the sampler."""
        if self._info is not None and self._info.facts.logit_bias:
            self._enter(BAN, logits)
        proceed()
        if self._info is not None and self._info.facts.watermark:
            self._edited = logits.clone()
            self._enter(_WATERMARK, logits)

    def around_last_stages(self, proceed: Proceed, logits: torch.Tensor) -> object:
        """The sampler comes next, and writes over the logits unless all rows are greedy."""
        if self._info is None:
            return proceed()
        if self._info.facts.custom_logit_processor:
            self._enter(_OWN, logits)
        result = proceed()
        if self._info.facts.edits_logits:
            self._edited = logits if self._info.facts.all_greedy else logits.clone()
        if self._hot:
            self._enter(TEMPERATURE, logits)
        return result

    def after_sample(self, step: tuple[list[Req], ForwardBatch, object], ids: torch.Tensor) -> None:
        """Sends the step's rows on their way to the host."""
        requests, lengths = step[0], step[1].seq_lens
        if self._info is not None and self._reader.wants_judging:
            assert self._edited is not None
            temperatures = None if self._info.facts.all_greedy else self._info.temperatures
            self._reader.judge(self._edited, ids[:, None], temperatures)
        self._forward = self._info = self._edited = None
        rows = self._reader.rows(ids)
        if not rows.shape[0] == lengths.shape[0] == len(requests):  # the batch is padded
            requests = requests[: rows.shape[0]]
            rows, lengths, ids = (part[: len(requests)] for part in (rows, lengths, ids))
        rows = rows.to(_HOST, non_blocking=True)
        tags = torch.cat([lengths, ids]).to(_HOST, non_blocking=True)
        arrived = self._device.Event()
        arrived.record()
        self._hand_out()
        self._on_their_way.append((arrived, requests, rows, tags))

    def ended(self, requests: list[Req]) -> dict[str, list[Ended | None]]:
        """What a message about these requests carries: the answer of each that has ended."""
        finished = [request for request in requests if request.finished_reason is not None]
        if not finished:
            return {}
        self._hand_out()
        answers: list[Ended | None] = [None] * len(requests)
        for request in finished:
            if request.beam_group is None:
                answers[requests.index(request)] = _answer(request)
        return {KEY: answers}

    def _enter(self, cause: str, scores: torch.Tensor) -> None:
        self._reader.enter(bit_of(cause, _CAUSES), scores)

    def _states(self, joined: torch.Tensor | None) -> Sequence[torch.Tensor]:
        if joined is None:
            return ()
        return (joined,) if joined.shape[1] == self._width else joined.split(self._width, 1)

    def _hand_out(self) -> None:
        """A step's rows were copied before its tokens, so those of an ended answer have arrived."""
        while self._on_their_way and self._on_their_way[0][0].query():
            _, requests, rows, tags = self._on_their_way.popleft()
            both, count = tags.numpy(), len(requests)
            self._log.add(rows.numpy(), native.identities(requests), both[:count], both[count:])


def streamer_class(steps: Steps, proceed: Callable[[], type]) -> type[SchedulerOutputStreamer]:
    """Extends the scheduler's streamer, so that an answer's rows ride on its last message."""
    base: type[SchedulerOutputStreamer] = proceed()

    class Streamer(base):
        has_additional_customized_info = True

        def build_additional_customized_info(self, reqs: list[Req]) -> dict[str, object]:
            return {**super().build_additional_customized_info(reqs), **steps.ended(reqs)}

    return Streamer


def require_captured(model: LlamaForCausalLM, blocks: list[int]) -> None:
    """Raises unless a model with Llama's EAGLE-3 interface will return these blocks' outputs."""
    inputs, sources = [b + 1 for b in blocks], {type(part).__module__ for part in model.modules()}
    if _WITHOUT_RESIDUAL in sources:
        raise ValueError(f"SGLang's {type(model).__name__} cannot give ulens_fast a block's state.")

    def captured() -> bool:
        lists = [getattr(module, "layers_to_capture", None) for module in model.modules()]
        return {tuple(layers) for layers in lists if layers} == {tuple(inputs)}

    if not captured() and not sources.isdisjoint(_BY_INPUT):
        model.set_eagle3_layers_to_capture(inputs)
    if not captured():
        raise ValueError(
            f"SGLang's {type(model).__name__} counts its layers in a way that ulens_fast does not "
            f"know, so nothing shows that it would return the output of block {blocks[0]}."
        )


def _answer(request: Req) -> Ended:
    ids = np.asarray(request.output_ids_through_stop, np.int64)
    kept = getattr(request, "ulens_rows", None)  # one that was aborted in the queue has none
    return (
        np.asarray(request.origin_input_ids_unpadded, np.int64).tobytes(),
        ids.tobytes(),
        b"" if kept is None else kept.record(len(request.origin_input_ids), ids),
        request.sampling_params.max_new_tokens,
        not request.sampling_params.no_stop_trim,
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
