"""In the worker: reading each step, checking the readings, and sending them to the front end.

The model returns the blocks' states through the output that feeds EAGLE-3, which compiled graphs
and pipeline stages already carry. One launch reads the whole batch, and its rows are copied to the
host without blocking, ahead of the copy that vLLM already waits for.

vLLM's messages have no field for a plugin. The rows ride in a free-form field of the step's first
output, whose own value is put back before vLLM looks at it. Each bears its request's key and its
position, so that nothing on their way runs for each request.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import operator
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from vllm import SamplingParams
from vllm.v1.outputs import ModelRunnerOutput

from ...core.batches import ServerStep
from ...core.flags import BAN, BUDGET, GRAMMAR, PENALTY, TEMPERATURE, bit_of, own_cause
from ...core.reader import Columns, Reader
from ...core.settings import Settings
from ...ops.kernels import native
from ..parts import Proceed, SelfCheckError
from . import PARTS
from .settings import causes_of

if TYPE_CHECKING:
    from vllm.config import ParallelConfig
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs
    from vllm.v1.worker.gpu.async_utils import AsyncOutput
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsContext, LogitsProcessor
    from vllm.v1.worker.gpu.sample.output import SamplerOutput

_CAUSE_OF_CLASS = {
    "LogitBiasState": BAN,  # also allowed tokens, and a least length
    "BadWordsState": BAN,
    "PenaltiesState": PENALTY,
    "ThinkingBudgetState": BUDGET,
}
# Each of these blocks returns two tensors, whose sum the next norm forms, and which is its state.
# The models of the first four lack the EAGLE-3 interface.
_HOOKED = ("Gemma3DecoderLayer", "Glm4DecoderLayer", "Glm4MoeDecoderLayer", "MixtralDecoderLayer")
_SUMMED = (*_HOOKED, "LlamaDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer")
# What these return for a drafter is derived from a block's output, and is not that output.
_DERIVED_STATE = ("vllm.models.deepseek_v4.", "vllm.models.deepseek_v41.", "vllm.models.kimi_k3.")
# Under tensor parallelism, no rank of these is sure to hold the whole state.
_SPLIT_STATE = ("vllm.models.deepseek_v32.", "vllm.models.hy_v4.", "vllm.models.qwen3_5.xpu.")

_CARGO = "ulens_fast"
_vllm_fields = operator.attrgetter(*(field.name for field in dataclasses.fields(ModelRunnerOutput)))


def ask_for_states(
    runner: GPUModelRunner, blocks: Sequence[int], drafts: bool
) -> tuple[list[int], list[int]]:
    """Has the loaded model return the states of `blocks`, and those that a drafter `drafts` from.

    Returns the blocks of all the states, in their order, and the drafter's.
    """
    from vllm.model_executor.models.interfaces import supports_eagle3

    model, drafters = runner.model, []
    require_readable(model, runner.parallel_config, drafts)
    if drafts:
        named = pkgutil.resolve_name(PARTS["draft_layers"].path)(runner.speculative_config)
        layers = named or model.get_eagle3_default_aux_hidden_state_layers()
        drafters = sorted({layer - 1 for layer in layers})  # vLLM counts by a block's input
    every = sorted({*blocks, *drafters})
    runner.use_aux_hidden_state_outputs = True
    if not supports_eagle3(model):
        _hook_blocks(model, [_hookable(model)[block] for block in every])
        return every, drafters
    model.set_aux_hidden_state_layers(tuple(block + 1 for block in every))
    if runner.pp_handler is not None:
        runner.pp_handler.configure_aux_hidden_state_relay(model)
    return every, drafters


def require_readable(model: nn.Module, parallel: ParallelConfig, drafts: bool = False) -> None:
    """Raises for a loaded model whose states would be missing or wrong."""
    from vllm.model_executor.models.interfaces import get_eagle_decoder, supports_eagle3

    sources = {type(module).__module__ for module in model.modules()}
    hooked = not supports_eagle3(model)
    relays = getattr(get_eagle_decoder(model), "supports_aux_hidden_states_over_pp", False)
    if (hooked and not _hookable(model)) or any(n.startswith(_DERIVED_STATE) for n in sources):
        when = ""
    elif parallel.pipeline_parallel_size > 1 and (hooked or not relays):
        when = " under pipeline parallelism"
    elif parallel.tensor_parallel_size > 1 and any(n.startswith(_SPLIT_STATE) for n in sources):
        when = " under tensor parallelism"
    elif hooked and parallel.use_ubatching:  # whose threads would share the hooks' lists
        when = " under micro-batching"
    elif hooked and drafts:
        when = " beside a drafter that needs states too"
    else:
        return
    raise ValueError(
        f"vLLM's {type(model).__name__} cannot give ulens_fast a block's state{when}; "
        "try --model-impl transformers."
    )


def _hookable(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ in _HOOKED]


def _hook_blocks(model: nn.Module, blocks: Sequence[nn.Module]) -> None:
    """Makes a model return its blocks' states as one with the EAGLE-3 interface does.

    A block's hook is traced with the model, so that its sum is an output of the compiled graph.
    The model's hook runs outside that graph, but within the capture of a full CUDA graph.
    """
    kept: list[list[Tensor]] = [[] for _ in blocks]
    for block, states in zip(blocks, kept, strict=True):
        vars(block)["ulens_states"] = states
        block.register_forward_hook(_keep_state)
    model.register_forward_hook(lambda _, __, hidden: (hidden, [states.pop() for states in kept]))


def _keep_state(block: nn.Module, _: object, output: tuple[Tensor, Tensor]) -> None:
    # The list is reached from the block, as a graph that is loaded from the cache can reach it too.
    block.ulens_states.append(output[0] + output[1])  # type: ignore[operator, union-attr]


class Tap:
    """Reads the steps of the runner that samples, whose model returns `every` block's state."""

    def __init__(
        self, runner: GPUModelRunner, settings: Settings, every: list[int], drafters: list[int]
    ) -> None:
        self._runner, self._settings, self._count = runner, settings, len(every)
        self._ours = [every.index(block) for block in settings.blocks]
        self._theirs = [every.index(block) for block in drafters]
        self._steps = ServerStep(settings, runner.device, runner.dtype, runner.vocab_size)
        self._always_masked = 0 if runner.masked_token_ids is None else bit_of(BAN)
        self._checking = False
        # These three live for one step.
        self._states: list[Tensor] = []
        self._step: tuple[InputBatch, int] | None = None  # with the bits of what masks it in place
        self._cargo: tuple[np.ndarray, ...] = ()

        stages = [*runner.sampler.logits_processors, runner.sampler.thinking_budget_state]
        # By request slot: its key, its temperature above 1, and whether each stage applies to it.
        self._keys = np.zeros(runner.max_num_reqs, np.int64)
        self._hot, self._overridden = np.zeros((2, runner.max_num_reqs), bool)
        self._applies = np.zeros((len(stages), runner.max_num_reqs), bool)
        causes = causes_of(runner.vllm_config)
        for stage, applies in zip(stages, self._applies, strict=True):
            name = own_cause(stage)
            self._watch(stage, bit_of(_CAUSE_OF_CLASS.get(name, name), causes), applies)
        PARTS["forward"].wrap(self._forward, runner)
        PARTS["step"].wrap(self._sample_step, runner)
        PARTS["logits"].wrap(self._read_logits, runner.model_state)
        PARTS["sample"].wrap(self._judge_sampled, runner.sampler)
        if runner.rejection_sampler is not None:
            PARTS["verify"].wrap(self._judge_verified, runner.rejection_sampler)

    def load(self, pending: AsyncOutput) -> None:
        """Has the rows of the step that was just sampled ride on its output."""
        if self._cargo:
            if not hasattr(pending, "model_runner_output"):  # wrapped to wait for KV checksums
                pending = pending.output
            pending.model_runner_output = with_rows(pending.model_runner_output, *self._cargo)
            self._cargo = ()

    def _forward(self, proceed: Proceed, dummy_run: bool) -> object:
        """Takes our states from the model's output, and leaves a drafter its own and no others."""
        output, runner = proceed(), self._runner
        if (state := runner.execute_model_state) is not None:
            states = state.aux_hidden_states
            whole = len(states) == self._count  # with any missing, nothing shows which is which
            wanted = whole and (self._checking or not dummy_run)
            self._states = [states[place] for place in self._ours] if wanted else []
            if runner.speculator is not None:
                theirs = [states[place] for place in self._theirs] if whole else []
                runner.execute_model_state = state._replace(aux_hidden_states=theirs or None)
        return output

    def _sample_step(
        self, proceed: Callable[[], tuple[SamplerOutput, ...]], batch: InputBatch, grammar: object
    ) -> object:
        self._step = batch, self._always_masked if grammar is None else bit_of(GRAMMAR)
        try:
            sampled = proceed()
        finally:
            self._step, self._states = None, []
        chosen = sampled[0].sampled_token_ids
        chosen = _by_row(chosen, batch.expanded_local_pos) if batch.num_draft_tokens else chosen
        rows = self._steps.rows(chosen.select(1, 0))
        # Only the device knows them, since the host runs ahead of the drafts' verdicts.
        positions = batch.positions.index_select(0, batch.logits_indices)
        # The copies are only queued, ahead of the place in the stream that vLLM will wait for.
        self._cargo = (
            rows.to("cpu", non_blocking=True).numpy(),
            _keys_of_rows(self._keys, batch),
            positions.to("cpu", torch.int64, non_blocking=True).numpy(),
        )
        return sampled

    def _read_logits(self, proceed: Callable[[], Tensor]) -> Tensor:
        logits = proceed()  # raw: a grammar masks them in place, but not the token that is chosen
        if self._step is not None:
            batch, mask = self._step
            may_override = bool(
                mask or np.count_nonzero(self._overridden.take(batch.idx_mapping_np))
            )
            among = batch.num_tokens, batch.logits_indices
            self._steps.read(logits, self._states, may_override, among, mask)
        return logits

    def _watch(self, stage: LogitsProcessor, bits: int, applies: np.ndarray) -> None:
        """An operator's own stage may name its arguments as it likes, so they go by position."""
        add_request, apply, steps = stage.add_request, stage.apply, self._steps
        is_last = stage is self._runner.sampler.thinking_budget_state  # the temperature follows it

        def add_watched(req_idx: int, sampling_params: SamplingParams) -> bool:
            applies[req_idx] = wanted = add_request(req_idx, sampling_params)
            self._note_request(req_idx, sampling_params, is_last)
            return wanted

        def apply_watched(logits: Tensor, ctx: LogitsContext) -> Tensor | None:
            if applies[ctx.idx_mapping_np].any():
                steps.enter(bits, logits)
            processed = apply(logits, ctx)
            if is_last and steps.wants_judging and self._hot[ctx.idx_mapping_np].any():
                steps.enter(bit_of(TEMPERATURE), logits)
            return processed

        PARTS["stage_request"].replace(add_watched, stage)
        PARTS["stage_apply"].replace(apply_watched, stage)

    def _note_request(self, slot: int, params: SamplingParams, with_key: bool) -> None:
        # For a greedy request vLLM makes no copy, and would cut the tail of the raw logits.
        cuts = params.temperature == 0 and (params.top_k > 0 or params.top_p < 1)
        self._hot[slot] = hot = params.temperature > 1
        self._overridden[slot] = hot or cuts or True in self._applies[:, slot].tolist()
        if with_key:  # a slot has no request while vLLM warms up
            self._keys[slot] = key_of(self._runner.req_states.index_to_req_id.get(slot, ""))

    def _judge_sampled(self, proceed: Callable[[], tuple[Tensor, Tensor]]) -> object:
        chosen, processed = result = proceed()
        if self._steps.wants_judging:
            self._steps.judge(processed, chosen[:, None])
        return result

    def _judge_verified(self, proceed: Callable[[], tuple[Tensor, ...]], places: Tensor) -> object:
        processed, chosen, _ = result = proceed()
        if self._steps.wants_judging:
            self._steps.judge(processed, _by_row(chosen, places))
        return result

    def check_states(self) -> None:
        """Compares the states of an eager pass with what its blocks themselves returned in it.

        Blocks differ in what they return. One that is not in `_SUMMED` fails only if its state is
        none of what it returned, and is another block's output.
        """
        runner = self._runner
        depth = runner.model_config.hf_text_config.num_hidden_layers
        returned: dict[int, tuple[bool, list[Tensor]]] = {}  # whether it is known, and its terms

        def note(number: int, block: nn.Module, _: object, output: object) -> None:
            parts = output[:2] if isinstance(output, tuple) else [output]
            tensors = [part.squeeze(0).clone() for part in parts if isinstance(part, Tensor)]
            if terms := [tensor for tensor in tensors if tensor.shape == tensors[0].shape]:
                returned[number] = type(block).__name__ in _SUMMED, terms

        with contextlib.ExitStack() as undo:
            for name, blocks in runner.model.named_modules():
                if name.endswith(".layers") and len(list(blocks.children())) == depth:
                    for number, block in enumerate(blocks.children()):
                        undo.enter_context(block.register_forward_hook(partial(note, number)))
            undo.callback(setattr, self, "_checking", False)
            self._checking = True
            tokens = eager_pass(runner)
        states, self._states = self._states, []
        self._steps.require_states(states, tokens)

        outputs = {number: torch.stack(terms).sum(0) for number, (_, terms) in returned.items()}
        for number, state in zip(self._settings.blocks, states, strict=True):
            if number not in returned or _is_among(state, [outputs[number]]):
                continue  # an earlier pipeline stage has the block, or the state is right
            is_known, terms = returned[number]
            if is_known or (_is_among(state, outputs.values()) and not _is_among(state, terms)):
                raise SelfCheckError(
                    f"the state that it gives for block {number} is not its output"
                )

    def check_rows(self) -> None:
        """Samples a made-up step, plainly and under a bias, and also reads its row directly."""
        from vllm.v1.worker.gpu.input_batch import InputBatch

        runner, settings = self._runner, self._settings
        tokens, draw = min(4, runner.max_num_tokens), torch.Generator().manual_seed(0)
        shape = 1 + len(settings.blocks), tokens, len(settings.space.basis)
        hidden, *states = torch.randn(shape, generator=draw).to(runner.device, runner.dtype)
        last = {block: state[-1:] for block, state in zip(settings.blocks, states, strict=True)}
        raw = runner.model.compute_logits(hidden[-1:])
        compared = np.r_[Columns.entropy, Columns.cone, Columns.logit_max, Columns.token_logit]
        for bias in (None, {int(raw[0].float().median(0).indices): 100.0}):
            runner.sampler.add_request(0, SamplingParams(temperature=0, logit_bias=bias))
            runner.sampler.apply_staged_writes()
            self._states = states
            batch = InputBatch.make_dummy(1, tokens, runner.input_buffers)
            chosen = runner.sample(hidden.clone(), batch, None)[0].sampled_token_ids[:, 0]
            direct = Reader(settings.columns, settings.backend).read(raw, last, chosen)
            want = direct.cpu().numpy()[0]  # which also waits for the copy of the step's own row
            cargo, self._cargo = self._cargo, ()
            if not cargo:
                raise SelfCheckError("a step left no row")
            got = cargo[0][0]
            if not np.allclose(got[compared], want[compared], 0.05, 0.05, equal_nan=True):
                raise SelfCheckError("a step's row is not that of its raw logits and its states")
            was_moved = want[Columns.token_logit] < want[Columns.logit_max] - 0.5
            if bias and was_moved and not got[Columns.overrides]:
                raise SelfCheckError("a bias that overrode the model went unnoticed")


def eager_pass(runner: GPUModelRunner) -> int:
    """Runs some random tokens as vLLM does to profile, but uncompiled. Returns how many.

    Every rank must take part.
    """
    from vllm.config import CompilationMode, set_current_vllm_config
    from vllm.model_executor.layers.attention import Attention

    tokens = min(4, runner.max_num_tokens)
    with set_current_vllm_config(runner.vllm_config), contextlib.ExitStack() as undo:
        if runner.compilation_config.mode == CompilationMode.STOCK_TORCH_COMPILE:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        for module in runner.model.modules():
            if vars(module).get("do_not_compile") is False:
                undo.callback(setattr, module, "do_not_compile", False)
                module.do_not_compile = True
            if isinstance(module, Attention):  # which is skipped, and may leave garbage
                undo.enter_context(module.register_forward_hook(lambda _, __, out: out.zero_()))
        runner._dummy_run(
            tokens,
            skip_attn=True,
            skip_eplb=True,
            is_profile=True,
            randomize_inputs=True,
            num_active_loras=0,  # or their kernels would write this many rows in `check_rows` too
        )
    return tokens


def _is_among(state: Tensor, others: Iterable[Tensor]) -> bool:
    """Within the rounding of one sum in bfloat16."""
    alike = (other.float() for other in others if other.shape == state.shape)
    return any(torch.allclose(state.float(), other, 0.02, 1e-4, True) for other in alike)


def _keys_of_rows(by_slot: np.ndarray, batch: InputBatch) -> np.ndarray:
    """A prefill that has chunks to come is sampled too, and that row is nobody's."""
    keys = by_slot.take(batch.idx_mapping_np)
    if batch.has_prefill:
        read = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens
        keys[read < batch.prefill_len_np] = 0
    return keys.repeat(np.diff(batch.cu_num_logits_np)) if batch.num_draft_tokens else keys


def _by_row(chosen: Tensor, places: Tensor) -> Tensor:
    """Under speculation a request has a row for each draft, and `places` [B] counts them from 0.

    This turns each request's tokens [requests, drafts + 1] into those of the rows, [B, 1].
    """
    return chosen[(places == 0).cumsum(0) - 1, places.long()][:, None]


def key_of(request_id: str) -> int:
    """The same in every process, and never 0, which is the key of no request."""
    digest = hashlib.blake2b(request_id.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True) | 1


class _Cargo(tuple[np.ndarray, ...]):
    """The rows, their keys, and the positions of the tokens that they have read."""

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return tuple, (tuple(map(bytes, self)),)  # which pickle several times faster than arrays


@dataclasses.dataclass
class OutputWithRows(ModelRunnerOutput):
    """A step's output, from the worker to the scheduler."""

    cargo: Sequence[np.ndarray] = ()


def with_rows(output: ModelRunnerOutput, *cargo: np.ndarray) -> OutputWithRows:
    """In the worker, where the copies to these arrays may still be under way."""
    result = OutputWithRows(*_vllm_fields(output))
    result.cargo = _Cargo(cargo)
    return result


def send_rows(step: ModelRunnerOutput, outputs_by_client: Mapping[int, EngineCoreOutputs]) -> None:
    """In the scheduler. A front end that gets no token from a step needs none of its rows."""
    if isinstance(step, OutputWithRows):
        cargo = tuple(map(bytes, step.cargo))
        for message in outputs_by_client.values():
            if outputs := message.outputs:
                outputs[0].ec_transfer_params = {_CARGO: (cargo, outputs[0].ec_transfer_params)}


def receive_rows(outputs: Sequence[EngineCoreOutput], log: native.RowLog) -> None:
    """In the front end, which takes a step's outputs a slice at a time."""
    if outputs and (sent := (outputs[0].ec_transfer_params or {}).get(_CARGO)):
        (rows, keys, positions), outputs[0].ec_transfer_params = sent
        keys, positions = np.frombuffer(keys, np.int64), np.frombuffer(positions, np.int64)
        log.add(np.frombuffer(rows, np.float32), keys, positions, None)
