"""The `LLM` class in this process, and what is refused at start-up."""

import asyncio
import copy
import dataclasses
import gc
import shutil
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support import FIXTURES, tiny
from tests.support.vllm.server import IN_PROCESS as OPTIONS
from ulens_fast import Policy, Reference, Space
from ulens_fast.core import reader
from ulens_fast.core.batches import ServerStep
from ulens_fast.core.choices import peek_body
from ulens_fast.core.summary import Summary
from ulens_fast.engines.parts import SelfCheckError
from ulens_fast.engines.vllm import PARTS, front_end, hooks, worker
from ulens_fast.engines.vllm.front_end import FrontEnd
from ulens_fast.engines.vllm.settings import settings_of
from ulens_fast.models.anatomy import Anatomy
from ulens_fast.models.identity import identity_of

POISON = tiny.ids("!")[0]


@pytest.fixture(scope="module")
def llm(qwen):
    """Its weights make NaN of any prompt that holds "!"."""
    from vllm import LLM

    folder = shutil.copytree(qwen.name, qwen.folder / "poisoned")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][POISON] = torch.nan
    save_file(weights, folder / "model.safetensors")
    own = {"additional_config": {"ulens": {"space": qwen.space}}, "logits_processors": [reverse()]}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        yield LLM(str(folder), **own, **OPTIONS)


def reverse():
    """An operator's processor, for batches in which every request asks for it."""
    from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor

    class Reverse(LogitsProcessor):
        wanted = False

        def add_request(self, req_idx, sampling_params):
            self.wanted = "reverse" in (sampling_params.extra_args or {})
            return self.wanted

        def apply(self, logits, ctx):
            return -logits if self.wanted else logits

    return Reverse


def generate(llm, prompts, **options):
    from vllm import SamplingParams

    options = {"max_tokens": 5, "seed": 0, "logit_bias": {POISON: -100}, **options}
    return llm.generate(prompts, SamplingParams(**options), use_tqdm=False)


def check(qwen, request):
    poisoned = AutoModelForCausalLM.from_pretrained(qwen.folder / "poisoned")
    weights, prompt = identity_of(Anatomy.of(poisoned)).weights, request.prompt_token_ids
    for answer in request.outputs:
        qwen.check(answer.ulens, prompt, answer.token_ids, answer.finish_reason, weights)


def test_each_output_has_its_score_and_a_step_is_one_pass(llm, qwen, monkeypatch):
    launches, launch = [], reader.read_step

    def counted(inputs, *args, **kwargs):
        launches.append("tail" if inputs.only_tail else len(inputs.logits))
        return launch(inputs, *args, **kwargs)

    monkeypatch.setattr(reader, "read_step", counted)
    requests = generate(llm, ["One", "Two"], n=2, ignore_eos=True, extra_args={"ulens_steps": True})
    assert launches == [4, "tail", "tail"] * 5  # the last two judge the ban on POISON
    for request in requests:
        check(qwen, request)
        assert [len(answer.ulens["steps"]["entropy"]) for answer in request.outputs] == [5, 5]


def test_nothing_is_kept_once_a_request_has_ended(llm):
    from vllm import SamplingParams

    engine = llm.llm_engine
    gc.disable()  # what only a collection would free counts as kept
    try:
        for name in ("ends", "aborted"):
            engine.add_request(name, {"prompt_token_ids": [1, 2]}, SamplingParams(max_tokens=4))
        states = list(map(weakref.ref, engine.output_processor.request_states.values()))
        engine.step(), engine.step()
        assert all(state().ulens_rows.record(1, [0]) for state in states)
        engine.abort_request(["aborted"])
        while engine.has_unfinished_requests():
            engine.step()
        assert [state() for state in states] == [None, None]
    finally:
        gc.enable()


def test_outputs_that_pile_up_for_a_slow_reader_keep_their_score(llm):
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind
    from vllm.v1.engine.output_processor import RequestOutputCollector

    engine, delta = llm.llm_engine, RequestOutputKind.DELTA
    options = {"max_tokens": 2, "temperature": 0, "logit_bias": {POISON: -100}}
    name = engine.add_request("slow", "One", SamplingParams(**options, output_kind=delta))
    queue = engine.output_processor.request_states[name].queue = RequestOutputCollector(delta, name)
    while engine.has_unfinished_requests():
        engine.step()
    [piled_up], [want] = queue.get_nowait().outputs, generate(llm, ["One"], **options)[0].outputs
    assert piled_up.token_ids == want.token_ids
    assert piled_up.ulens == want.ulens


def test_a_failing_kernel_costs_only_the_score(llm, qwen, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("out of memory")

    [want] = generate(llm, ["One"])
    with monkeypatch.context() as patch:
        patch.setattr(reader, "read_step", fail)
        [failed] = generate(llm, ["One"])
    assert failed.outputs[0].token_ids == want.outputs[0].token_ids
    assert failed.outputs[0].ulens["score"] is None
    check(qwen, *generate(llm, ["One"]))


def test_a_malformed_option_is_refused_before_it_reaches_the_engine(llm):
    with pytest.raises(Exception, match="ulens_steps must be true or false"):
        generate(llm, ["One"], extra_args={"ulens_steps": 2})
    assert not llm.llm_engine.has_unfinished_requests()


def test_nan_spoils_only_its_own_score(llm, qwen):
    poisoned, sound = generate(llm, ["No!", "Yes"], temperature=0, max_tokens=1)
    assert poisoned.outputs[0].ulens["score"] is None
    assert set(poisoned.outputs[0].ulens["readout_shares"].values()) == {None}
    check(qwen, sound)


def configure(qwen, entry, key="ulens", **options):
    from vllm import EngineArgs

    arguments = EngineArgs(qwen.name, additional_config={key: entry}, **OPTIONS | options)
    return arguments.create_engine_config()


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (tiny.space(width=64), "width 64, but the model has 32"),
        (tiny.space(block=4), "block 4, but the model has 4 blocks"),
        (Space(tiny.space().basis, list("abcd"), 1, {"architecture": "llama"}), "llama"),
        (Space(tiny.space().basis[:, :1], ["a"], 1), "two directions"),
    ],
)
def test_a_space_for_another_model_is_refused(qwen, tmp_path, space, message):
    space.save(tmp_path / "space")
    with pytest.raises(ValueError, match=message):
        configure(qwen, {"space": str(tmp_path / "space")})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {
                "speculative_config": {
                    "method": "draft_model",
                    "num_speculative_tokens": 2,
                    "rejection_sample_method": "synthetic",
                    "synthetic_acceptance_length": 2,
                }
            },
            "synthetic rejection sampling",
        ),
        (
            {
                "speculative_config": {
                    "method": "suffix",
                    "num_speculative_tokens": 2,
                }
            },
            "suffix speculation",
        ),
        ({"kv_sharing_fast_prefill": True}, "--kv-sharing-fast-prefill"),
        ({"runner": "pooling"}, "does not generate text"),
        ({"scheduler_cls": "collections.Counter"}, "--scheduler-cls"),
        ({"key": "ULens"}, "not 'ULens'"),
    ],
)
def test_a_setting_that_cannot_be_served_is_refused(qwen, options, message):
    options.get("speculative_config", {})["model"] = qwen.name
    with pytest.raises(ValueError, match=message):
        configure(qwen, {"space": qwen.space}, **options)


def test_a_mistake_in_the_entry_is_refused(qwen, tmp_path):
    Policy.fit([Summary(score=1.0, has_nan=False, space_id="x")], [0], max_error=0.1).save(
        tmp_path / "p"
    )
    for signal in (None, "deepconf"):
        Policy.fit([1.0], defer=0.2, signal=signal).save(tmp_path / str(signal))
    for entry, message in [
        ({"space": qwen.space, "policy": str(tmp_path / "None")}, "unnamed numbers"),
        (qwen.space, "must be like"),
        ({"space": "missing"}, "no space file"),
        ({"space": qwen.space, "polcy": "p"}, "not 'polcy'"),
        ({"space": qwen.space, "policy": str(tmp_path / "p")}, "fitted through space x"),
        ({"policy": str(tmp_path / "p")}, "does not carry its space"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            configure(qwen, entry)
    config = configure(qwen, {"space": qwen.space, "policy": str(tmp_path / "deepconf")})
    assert settings_of(config).deepconf and settings_of(config, judges=False).deepconf


def test_a_reference_is_given_or_else_is_the_models_own(qwen, smol, tmp_path):
    def references(subject, **entry):
        config = configure(subject, {"space": subject.space, **entry})
        (started := FrontEnd(settings_of(config), config, subject.tokenizer)).start()
        return started._reporter.scorer.references

    tiny.space().save(tmp_path / "space")
    given = {"space": str(tmp_path / "space"), "reference": str(FIXTURES / "reference-v1.json")}
    assert references(qwen, **given) == [Reference.load(given["reference"])]
    with pytest.raises(ValueError, match="space_id"):
        references(qwen, reference=given["reference"])
    assert [known.provenance["model"] for known in references(smol)] == [smol.name]
    assert references(smol, reference=None) == references(qwen) == []


def test_a_marker_that_cannot_be_found_is_refused_before_the_engine_starts(qwen, smol):
    from vllm import LLM

    unknown = {"ulens": {"space": qwen.space, "think_end": ""}}
    with pytest.raises(ValueError, match="unknown to the tokenizer"):
        LLM(qwen.name, additional_config=unknown, **OPTIONS)
    parser = {"structured_outputs_config": {"reasoning_parser": "granite"}}
    with pytest.raises(ValueError, match="expects thinking"):
        LLM(smol.name, additional_config={"ulens": {"space": smol.space}}, **OPTIONS, **parser)


def test_a_changed_part_or_the_rust_front_end_is_refused_only_if_the_plugin_is_asked_for(qwen):
    import vllm
    from vllm.v1.engine.output_processor import OutputProcessor

    for owner, name, value, message in [
        (
            OutputProcessor,
            "add_request",
            lambda self, req: 0,
            "add_request has no argument request",
        ),
        (vllm.envs, "VLLM_USE_RUST_FRONTEND", True, "Rust front end"),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, value)
            assert "ulens" not in configure(qwen, 1, key="other").parallel_config.worker_cls
            with pytest.raises((ValueError, NotImplementedError), match=message):
                configure(qwen, {"space": qwen.space})


def test_each_part_is_checked_in_some_process_and_is_as_listed():
    checked = (*hooks.IN_FRONT_END, *hooks.IN_SERVER, *hooks.IN_WORKER, hooks.BATCH_RUNNER)
    assert all(part.path.startswith(checked) for part in PARTS.values())
    assert [part.fault() for part in PARTS.values()] == [None] * len(PARTS)


def test_an_operators_own_worker_and_scheduler_are_kept(qwen, monkeypatch):
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.worker.cpu_worker import CPUWorker

    class Local(Scheduler):
        pass

    own = SimpleNamespace(Worker=type("Worker", (CPUWorker,), {}), Scheduler=Local)
    monkeypatch.setitem(sys.modules, "own", own)
    for scheduler in ("own.Scheduler", Local):
        chosen = {"worker_cls": "own.Worker", "scheduler_cls": scheduler}
        config = dataclasses.replace(configure(qwen, {"space": qwen.space}, **chosen))
        made = resolve_obj_by_qualname(config.parallel_config.worker_cls)
        assert made.__bases__ == (hooks.ReadingWorker, own.Worker)
        made = config.scheduler_config.get_scheduler_cls()
        assert made.__bases__ == (hooks.SendingScheduler, Local)


def test_a_line_of_the_batch_runner_is_scored(llm):
    from vllm.entrypoints.launchers.run_batch import BatchRequestInput
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionResponseChoice

    async def answer():
        answers.extend(generate(llm, ["One"], allowed_token_ids=tiny.ids("a"))[0].outputs)
        return SimpleNamespace(response=SimpleNamespace(body=SimpleNamespace(choices=[choice])))

    answers, said = [], {"role": "assistant", "content": "a"}
    choice = ChatCompletionResponseChoice(index=0, message=said)
    line = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions"}
    asyncio.run(front_end.score_line(answer, BatchRequestInput(**line, body={"messages": [said]})))
    assert choice.model_dump()["ulens"] == answers[0].ulens
    assert answers[0].ulens["score"] > 0


def test_the_batch_runner_gives_no_trace_of_a_thinking_that_is_hidden(llm, monkeypatch):
    from vllm.entrypoints.launchers.run_batch import BatchRequestInput
    from vllm.exceptions import VLLMValidationError

    async def answer():
        generate(llm, ["One"], extra_args={"ulens_trace": True})

    reporter = llm.llm_engine.ulens_front_end._reporter
    monkeypatch.setattr(
        reporter, "settings", dataclasses.replace(reporter.settings, allow_traces=True)
    )
    body = {"messages": [{"role": "user", "content": "a"}], "include_reasoning": False}
    line = BatchRequestInput(custom_id="1", method="POST", url="/v1/chat/completions", body=body)
    with pytest.raises(VLLMValidationError, match="include_reasoning"):
        asyncio.run(front_end.score_line(answer, line))


@pytest.mark.parametrize("sent", [b'\xef\xbb\xbf{"n": 2}', b'{"n": 2, "user": "\\ud83d"}'])
def test_the_layer_reads_any_body_that_the_server_does(sent):
    async def receive():
        return {"body": sent}

    assert asyncio.run(peek_body(receive))[0]["n"] == 2


def test_the_self_checks_let_adapters_and_sampling_masks_through(qwen, monkeypatch):
    from vllm import LLM

    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    own = {"enable_lora": True, "return_sampling_mask": True, "logprobs_mode": "processed_logprobs"}
    llm = LLM(qwen.name, additional_config={"ulens": {"space": qwen.space}}, **own, **OPTIONS)
    [request] = generate(llm, ["One"], top_k=3, logit_bias=None)
    [answer] = request.outputs
    qwen.check(answer.ulens, request.prompt_token_ids, answer.token_ids, answer.finish_reason)


def worker_of(llm):
    return llm.llm_engine.model_executor.driver_worker.worker


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("next block", "state that it gives for block 1 is not its output"),
        ("no residual", "state that it gives for block 1 is not its output"),
        ("scaled logits", "not that of its raw logits"),
        ("other positions", "not that of its raw logits and its states"),
        ("unseen bias", "bias that overrode the model went unnoticed"),
        ("no hook", "left no row"),
    ],
)
def test_the_workers_self_check_refuses_wrong_readings(llm, monkeypatch, fault, message):
    runner, tap = worker_of(llm).model_runner, worker_of(llm)._ulens_tap
    decoder, read, bias = runner.model.model, tap._steps.read, runner.sampler.logits_processors[0]
    add = decoder._maybe_add_hidden_state
    broken = {
        "next block": (decoder, "aux_hidden_state_layers", (3,)),
        "no residual": (decoder, "_maybe_add_hidden_state", lambda *given: add(*given[:3], None)),
        "scaled logits": (tap._steps, "read", lambda logits, *rest: read(logits / 0.7, *rest)),
        "other positions": (tap._steps, "read", lambda a, b, *rest: read(a, [b[0].flip(0)], *rest)),
        "unseen bias": (bias, "apply", bias.apply.__wrapped__),
        "no hook": (runner, "sample", runner.sample.__wrapped__),
    }
    monkeypatch.setattr(*broken[fault])
    torch.manual_seed(0)  # which draws no token that makes NaN
    with pytest.raises(NotImplementedError, match=f"vLLM 0.*check of the readings, .*{message}"):
        worker_of(llm).compile_or_warm_up_model()


def test_the_front_ends_self_check_refuses_rows_that_do_not_arrive(llm, monkeypatch):
    engine = llm.llm_engine
    engine.ulens_front_end.check_arrival(engine)
    monkeypatch.setattr(front_end, "receive_rows", lambda *_: None)
    with pytest.raises(SelfCheckError, match="did not reach its answer"):
        engine.ulens_front_end.check_arrival(engine)
    assert not engine.has_unfinished_requests()


def test_a_model_that_cannot_return_the_state_is_refused(llm):
    parallel = SimpleNamespace(pipeline_parallel_size=1, tensor_parallel_size=1)
    with pytest.raises(ValueError, match="Linear cannot give ulens_fast a block's state"):
        worker.require_readable(torch.nn.Linear(1, 1), parallel)
    settings = settings_of(llm.llm_engine.vllm_config)
    reader = ServerStep(settings, torch.device("cpu"), torch.float32, 8)
    for shapes in ([(4, 32)], [(8, 16)], [(8, 2, 32)], []):
        with pytest.raises(RuntimeError, match="1 states of width 32 for each of 8 tokens"):
            reader.require_states(list(map(torch.zeros, shapes)), 8)


def test_a_new_space_in_the_same_file_is_compiled_anew(qwen, tmp_path):
    keys = []
    for block in (1, 1, 2):
        tiny.space(block=block).save(tmp_path / "space")
        keys.append(configure(qwen, {"space": str(tmp_path / "space")}).compile_factors())
    assert keys[0] == keys[1] != keys[2]


def flags_of(llm, prompt="One", **options):
    return [answer.ulens["flags"] for answer in generate(llm, [prompt], **options)[0].outputs]


@pytest.mark.parametrize(
    "sampling", [{"temperature": 0}, {"top_k": 3}, {"temperature": 1}], ids=str
)
def test_forced_is_judged_by_what_happened_at_the_step(llm, sampling):
    [first] = generate(llm, ["One"], temperature=0, max_tokens=1)[0].outputs[0].token_ids
    options = {**sampling, "max_tokens": 2, "ignore_eos": True}
    assert flags_of(llm, **options) == [[]]  # under a bias against a token that it never wanted
    assert flags_of(llm, **options, logit_bias=None) == [[]]
    assert flags_of(llm, **options, logit_bias={first: -100, POISON: -100}) == [["forced"]]
    assert flags_of(llm, **options, allowed_token_ids=tiny.ids("#")) == [["forced"]]


def test_one_requests_override_does_not_flag_its_neighbours(llm):
    from vllm import SamplingParams

    forced = {"allowed_token_ids": tiny.ids("#")}
    each = [{"temperature": 1, "seed": 1, "top_k": 20}, forced, {"temperature": 0}, forced]
    params = [SamplingParams(max_tokens=3, ignore_eos=True, **options) for options in each]
    requests = llm.generate(["One"] * 4, params, use_tqdm=False)
    assert [r.outputs[0].ulens["flags"] for r in requests] == [[], ["forced"], [], ["forced"]]


def test_each_request_of_a_batch_names_its_own_causes(llm):
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    grammar = {"structured_outputs": StructuredOutputsParams(regex="#+")}
    each = [{}, {"allowed_token_ids": tiny.ids("#")}, grammar, {"bad_words": ["#"]}]
    common = {"max_tokens": 1, "temperature": 0, "repetition_penalty": 1.0001}
    requests = llm.generate(["One"] * 4, [SamplingParams(**common, **one) for one in each])
    assert [r.outputs[0].ulens["overrides"] for r in requests] == [[], ["ban"], ["grammar"], []]
    [own] = generate(llm, ["One"], **common, logit_bias=None, extra_args={"reverse": 1})
    assert own.outputs[0].ulens["overrides"] == ["Reverse"]


def test_weights_that_are_sent_to_the_workers_are_another_model(llm, qwen, monkeypatch):
    def weights_after(method, **kwargs):
        llm.collective_rpc(method, kwargs=kwargs)
        return generate(llm, ["One"], max_tokens=1)[0].outputs[0].ulens["weights"]

    monkeypatch.setattr(llm.llm_engine.engine_core, "collective_rpc", lambda *_: None)
    first = weights_after("get_model_inspection")
    assert weights_after("update_weights").startswith("unknown")
    assert weights_after("reload_weights") == first
    assert weights_after("reload_weights", weights_path=qwen.name) == qwen.weights
    assert weights_after("reload_weights") == qwen.weights != first
    assert weights_after("reload_weights", weights_path=str(qwen.folder / "poisoned")) == first


def test_a_high_temperature_is_judged_too(llm):
    assert ["forced"] in flags_of(llm, temperature=2, n=4, ignore_eos=True, logit_bias=None)


def test_the_prompt_counts_towards_the_flags(llm):
    say = {"allowed_token_ids": tiny.ids("a"), "max_tokens": 2}
    assert flags_of(llm, "<think>", **say) == [["forced", "unclosed_thinking"]]
    assert flags_of(llm, "Hi<pad><pad>", **say) == [["forced", "padded"]]
    assert flags_of(llm, **say, stop=["aa"]) == [["empty", "forced"]]


def test_a_policy_alone_is_enough_and_takes_a_refit_of_its_space(qwen, tmp_path):
    Policy.fit([qwen.trace([1], tiny.ids("a<eos>"))], [0], max_error=0.1).save(tmp_path / "p")
    space = qwen.lens.space
    assert settings_of(configure(qwen, {"policy": str(tmp_path / "p")})).space.id == space.id
    Space(space.basis + 1e-6, space.names, space.block).save(tmp_path / "refit")
    both = {"policy": str(tmp_path / "p"), "space": str(tmp_path / "refit")}
    assert settings_of(configure(qwen, both)).space.id != space.id


def test_a_drafter_is_given_its_own_states_and_no_others(llm, monkeypatch):
    from vllm.v1.worker.gpu.model_runner import ExecuteModelState

    told, runner = [], copy.copy(worker_of(llm).model_runner)
    monkeypatch.setattr(runner.model, "set_aux_hidden_state_layers", told.append)
    config = SimpleNamespace(eagle_aux_hidden_state_layer_ids=[1, 3, 4])
    runner.speculative_config = SimpleNamespace(
        draft_model_config=SimpleNamespace(hf_config=config)
    )
    assert worker.ask_for_states(runner, [1, 2], True) == ([0, 1, 2, 3], [0, 2, 3])
    assert told == [(1, 2, 3, 4)]

    tap, runner.speculator = copy.copy(worker_of(llm)._ulens_tap), object()
    tap._runner, tap._count, tap._ours, tap._theirs = runner, 4, [1, 2], [0, 2, 3]
    blank = ExecuteModelState(*[None] * len(ExecuteModelState._fields))
    for states, ours, theirs in [("1234", ["2", "3"], ["1", "3", "4"]), ("234", [], None)]:
        runner.execute_model_state = blank._replace(aux_hidden_states=list(states))
        tap._forward(lambda: None, False)
        assert (tap._states, runner.execute_model_state.aux_hidden_states) == (ours, theirs)


def test_a_row_bears_its_requests_key_unless_its_prefill_goes_on():
    batch = SimpleNamespace(
        idx_mapping_np=np.array([2, 0, 1]),  # decoding with two drafts; resuming; a last chunk
        has_prefill=True,
        num_computed_prefill_tokens_np=np.array([9, 32, 32]),
        num_scheduled_tokens=np.array([3, 8, 8]),
        prefill_len_np=np.array([9, 41, 40]),
        num_draft_tokens=2,
        cu_num_logits_np=np.array([0, 3, 4, 5]),
    )
    assert worker._keys_of_rows(np.array([11, 13, 15]), batch).tolist() == [15, 15, 15, 0, 13]


def test_a_greedy_request_that_kept_its_top_k_is_read_raw(llm, qwen):
    from vllm import SamplingParams

    params = SamplingParams(top_k=2, max_tokens=3)
    params.temperature = 0  # too late for vLLM to drop top_k
    check(qwen, *llm.generate(["One"], params, use_tqdm=False))
