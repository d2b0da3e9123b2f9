"""In the worker: where a step's logits, states and tokens are taken from vLLM's model runner."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...core.batches import ServerStep
from ...core.flags import BAN, BUDGET, GRAMMAR, PENALTY, TEMPERATURE, bit_of, own_cause
from ...models.patch import Method, Patch
from . import refusals
from .settings import causes_of, settings_of

Chooser = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]

_CAUSE_OF_CLASS = {
    "LogitBiasState": BAN,  # also allowed tokens, and a least length
    "BadWordsState": BAN,
    "PenaltiesState": PENALTY,
    "ThinkingBudgetState": BUDGET,
}


def start_worker(worker: Any, config: Any, build: Callable[[], None]) -> None:
    """`build` is the worker's own constructor."""
    build()

    def init_device(original: Method) -> None:
        original()
        runner = worker.model_runner
        if not hasattr(runner, "_init_runtime_state"):
            raise ValueError(f"ulens_fast cannot read vLLM's {type(runner).__name__}.")
        # Some models can be told their layers only once, so vLLM is kept from doing it first.
        drafts_from_states, runner.use_aux_hidden_state_outputs = (
            runner.use_aux_hidden_state_outputs,
            False,
        )
        Patch(runner, "_init_runtime_state", functools.partial(_tap, runner, drafts_from_states))

    Patch(worker, "init_device", init_device)


def _tap(runner: Any, drafts_from_states: bool, init_runtime_state: Method, **options: Any) -> None:
    """Runs once the weights are loaded, before anything is compiled or captured."""
    settings = settings_of(runner.vllm_config, judges=False)
    refusals.require_readable(runner.model, runner.parallel_config)
    drafters = _layers_of_drafter(runner) if drafts_from_states else []
    ours = ask_for_states(runner, [block + 1 for block in settings.blocks], drafters)
    init_runtime_state(**options)
    if not runner.is_last_pp_rank:
        return
    steps = ServerStep(settings, runner.device, runner.dtype, runner.vocab_size)

    def first_pass(execute_model: Method, *args: Any, **kwargs: Any) -> Any:
        once.remove()
        output = execute_model(*args, **kwargs)
        if kwargs.get("dummy_run") and (state := runner.execute_model_state):  # still starting up
            steps.require_states(ours(state.aux_hidden_states), state.input_batch.num_tokens)
        return output

    once = Patch(runner, "execute_model", first_pass)
    read_steps(runner, steps, ours)


def _layers_of_drafter(runner: Any) -> list[int]:
    from vllm.v1.worker.gpu.spec_decode.eagle import eagle3_utils

    named = eagle3_utils.get_eagle3_aux_layers_from_config(runner.speculative_config)
    return sorted(set(named or runner.model.get_eagle3_default_aux_hidden_state_layers()))


def ask_for_states(runner: Any, layers: list[int], drafters: list[int]) -> Chooser:
    """Has the model return our layers' inputs and the drafter's. The result picks ours from all."""
    model, every = runner.model, sorted({*layers, *drafters})
    model.set_aux_hidden_state_layers(tuple(every))
    runner.use_aux_hidden_state_outputs = True
    if runner.pp_handler is not None:
        runner.pp_handler.configure_aux_hidden_state_relay(model)

    def chooser(wanted: list[int]) -> Chooser:
        places = list(map(every.index, wanted))
        # With any missing, nothing shows which is which.
        return lambda states: [states[p] for p in places] if len(states) == len(every) else []

    if runner.speculator is not None:
        theirs, name = chooser(drafters), "aux_hidden_states"
        place = list(inspect.signature(runner.speculator.propose).parameters).index(name)

        def propose(original: Method, *args: Any, **kwargs: Any) -> Any:
            if name in kwargs:
                return original(*args, **{**kwargs, name: theirs(kwargs[name]) or None})
            return original(
                *args[:place], theirs(args[place]) or None, *args[place + 1 :], **kwargs
            )

        Patch(runner.speculator, "propose", propose)
    return chooser(layers)


def read_steps(runner: Any, steps: ServerStep, ours: Chooser) -> None:
    """Has each step's rows ride on the runner's output."""
    from .wire import key_of, with_rows

    step: dict[str, Any] = {}  # lives for one call of sample_tokens
    overridden = _watch_sampler(runner, steps)
    keys = np.zeros(len(overridden), np.int64)  # by request slot
    always_masked = 0 if runner.masked_token_ids is None else bit_of(BAN)

    def add_request(original: Method, req_id: str, *args: Any, **kwargs: Any) -> None:
        original(req_id, *args, **kwargs)
        keys[runner.req_states.req_id_to_index[req_id]] = key_of(req_id)

    def compute_sample_logits(original: Method, hidden_states: Any) -> Any:
        # Raw. A grammar masks them in place, but not the token that gets chosen.
        logits = original(hidden_states)
        if step:
            batch = step["batch"]
            may_override = bool(step["mask"] or np.count_nonzero(overridden[batch.idx_mapping_np]))
            among = batch.num_tokens, batch.logits_indices
            steps.read(logits, ours(step["states"]), may_override, among, step["mask"])
        return logits

    def sample(original: Method, *args: Any) -> Any:
        sampled = original(*args)
        if step:
            chosen, batch = sampled[0].sampled_token_ids, step["batch"]
            chosen = _by_row(chosen, batch.expanded_local_pos) if batch.num_draft_tokens else chosen
            rows = steps.rows(chosen.select(1, 0))
            # Only the device knows them, since the host runs ahead of the drafts' verdicts.
            positions = batch.positions.index_select(0, batch.logits_indices)
            # The copies are only queued, ahead of the place in the stream that vLLM will wait for.
            step["cargo"] = (
                rows.to("cpu", non_blocking=True).numpy(),
                _keys_of_rows(keys, batch),
                positions.to("cpu", torch.int64, non_blocking=True).numpy(),
            )
        return sampled

    def sample_tokens(original: Method, grammar_output: Any) -> Any:
        if (state := runner.execute_model_state) is None:
            return original(grammar_output)
        mask = always_masked if grammar_output is None else bit_of(GRAMMAR)
        step.update(states=state.aux_hidden_states, batch=state.input_batch, mask=mask)
        try:
            output = pending = original(grammar_output)
            if not hasattr(pending, "model_runner_output"):  # wrapped to wait for KV checksums
                pending = pending.output
            pending.model_runner_output = with_rows(pending.model_runner_output, *step["cargo"])
            return output
        finally:
            step.clear()

    Patch(runner.model_state, "compute_sample_logits", compute_sample_logits)
    Patch(runner, "sample", sample)
    Patch(runner, "sample_tokens", sample_tokens)
    Patch(runner.req_states, "add_request", add_request)


def _keys_of_rows(by_slot: Any, batch: Any) -> Any:
    """A prefill that has chunks to come is sampled too, and that row is nobody's."""
    keys = by_slot[batch.idx_mapping_np]
    if batch.has_prefill:
        read = batch.num_computed_prefill_tokens_np + batch.num_scheduled_tokens
        keys[read < batch.prefill_len_np] = 0
    return keys.repeat(np.diff(batch.cu_num_logits_np)) if batch.num_draft_tokens else keys


def _watch_sampler(runner: Any, steps: ServerStep) -> Any:
    """Shows `steps` what was sampled. Returns, by request slot, whether more than plain sampling
    applies: a bias, penalty, ban, thinking budget, temperature above 1 or operator's processor.
    """
    sampler, causes = runner.sampler, causes_of(runner.vllm_config)
    overridden, hot = np.zeros((2, len(sampler.may_mask_logits)), bool)

    def add_request(original: Method, slot: int, params: Any) -> None:
        # For a greedy request vLLM makes no copy, and would cut the tail of the raw logits.
        cuts = params.temperature == 0 and (params.top_k > 0 or params.top_p < 1)
        hot[slot] = params.temperature > 1
        overridden[slot] = hot[slot] or cuts
        original(slot, params)

    def watch(stage: Any) -> None:
        name = own_cause(stage)
        bits, applies = bit_of(_CAUSE_OF_CLASS.get(name, name), causes), np.zeros_like(overridden)

        def add_to_stage(original: Method, slot: int, params: Any) -> Any:
            applies[slot] = wanted = original(slot, params)
            overridden[slot] |= applies[slot]
            return wanted

        def apply(original: Method, logits: torch.Tensor, context: Any) -> Any:
            if applies[context.idx_mapping_np].any():
                steps.enter(bits, logits)
            return original(logits, context)

        Patch(stage, "add_request", add_to_stage)
        Patch(stage, "apply", apply)

    def apply_temperature(original: Method, logits: torch.Tensor, rows: Any, slots: Any) -> None:
        if steps.wants_judging and hot[slots].any():
            steps.enter(bit_of(TEMPERATURE), logits)
        original(logits, rows, slots)

    def sample(original: Method, *args: Any, **kwargs: Any) -> Any:
        chosen, processed = result = original(*args, **kwargs)
        if steps.wants_judging:
            steps.judge(processed, chosen[:, None])
        return result

    def verify(original: Method, *args: Any) -> Any:
        processed, chosen, _ = result = original(*args)
        if steps.wants_judging:
            steps.judge(processed, _by_row(chosen, args[-2]))
        return result

    Patch(sampler, "add_request", add_request)
    for stage in (*sampler.logits_processors, sampler.thinking_budget_state):
        watch(stage)
    Patch(sampler.sampling_states, "apply_temperature", apply_temperature)
    Patch(sampler, "sample", sample)
    if runner.rejection_sampler is not None:
        Patch(runner.rejection_sampler, "_verify", verify)
    return overridden


def _by_row(chosen: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Under speculation a request has a row for each draft, and `places` [B] counts them from 0.

    This turns each request's tokens [requests, drafts + 1] into those of the rows, [B, 1].
    """
    return chosen[(places == 0).cumsum(0) - 1, places.long()][:, None]
