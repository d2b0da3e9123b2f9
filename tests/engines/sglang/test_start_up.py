"""What is refused before any request."""

import asyncio
import dataclasses
import math
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.support import scripted, tiny
from tests.support.sglang.server import serve, variables_for
from tests.support.subjects import everything, retrained_copy
from ulens_fast.core.settings import Settings
from ulens_fast.engines.sglang import front_end, hooks, worker


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"polcy": "p"}, [], "ULENS_FAST_SERVE takes space, .* not 'polcy'"),
        ({}, ["--speculative-algorithm", "NGRAM"], "cannot serve with speculation"),
    ],
)
def test_a_bad_setting_stops_the_server_by_name(llama, settings, options, message):
    with (
        pytest.raises(RuntimeError, match=message),
        serve(llama, {"space": llama.space, **settings}, *options),
    ):
        pass


def test_a_policy_of_other_weights_stops_the_server(llama):
    retrained = dataclasses.replace(llama, name=str(retrained_copy(llama)))
    with pytest.raises(RuntimeError, match="its weights are"), serve(retrained, everything(llama)):
        pass


def test_sglang_is_not_touched_unless_the_plugin_is_asked_for(monkeypatch):
    monkeypatch.setitem(sys.modules, "sglang", None)
    hooks.register()


# In a process of its own, since the stand-ins that SGLang's server needs must come first.
OTHER_RELEASE = """
import sglang
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.sampling import sampling_pipeline
from ulens_fast.engines.sglang import hooks

sglang.__version__ = "7.0.0"
hooks.register()
print("Its version is no obstacle.")
del sampling_pipeline._adjust_after_watermark
TokenizerManager._handle_abort_req = lambda self, renamed: None
hooks.register()
"""


def test_a_release_is_judged_by_its_parts_and_not_by_its_version(llama):
    variables = {**os.environ, **variables_for({"space": llama.space})}
    command = [sys.executable, "-c", OTHER_RELEASE]
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert "Its version is no obstacle." in done.stdout, done.stderr
    faults = r"7\.0\.0: it has no \S+_adjust_after_watermark; its \S+ has no argument recv_obj\."
    assert done.returncode == 1 and re.search(faults, done.stderr)


def test_the_self_check_comes_before_the_operators_own_warm_ups(llama):
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.server_args import ServerArgs

    given, stepped = ServerArgs(model_path=llama.name, warmups="voice_chat"), []
    hooks.set_flags(Settings(tiny.space()), given, stepped.append)
    assert (resolving_view(given).warmups, len(stepped)) == ("ulens,voice_chat", 1)


# As a release might be that keeps a function and its signature, and no longer calls it there.
MOVED_BIAS = """
def register():
    from sglang.srt.sampling import logit_bias, sampling_pipeline

    def adjust(logits, info, *, observer=None):
        state = observer and observer.before_grammar(logits, info)
        logit_bias.apply_logit_bias(logits, info)
        return state

    sampling_pipeline._adjust_before_watermark = adjust
"""


def test_a_part_that_has_stopped_working_stops_the_server_by_name(llama, tmp_path):
    (tmp_path / "moved.py").write_text(MOVED_BIAS)
    (about := tmp_path / "moved-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: moved\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[sglang.srt.plugins]\nmoved = moved:register\n")
    with (
        pytest.raises(RuntimeError, match="self-check, a bias did not show in apply_logit_bias"),
        serve(llama, {"space": llama.space}, "--dtype", "bfloat16", packages=[tmp_path]),
    ):
        pass


def self_check(ulens, logprob):
    async def generate_request(asked, request):
        yield {"meta_info": {"ulens": ulens, "output_token_logprobs": [(logprob, 5, None)] * 2}}

    manager = SimpleNamespace(
        model_config=SimpleNamespace(vocab_size=100),
        preferred_sampling_params={"top_k": 3},
        generate_request=generate_request,
    )
    asyncio.run(front_end.check_readings("null", manager))
    assert manager.preferred_sampling_params == {"top_k": 3}


def test_the_self_check_refuses_wrong_readings_but_not_rounding_or_placeholder_weights():
    def ulens(nll, overrides=("ban",)):
        return {"baselines": {"mean_nll": nll}, "overrides": overrides}

    self_check(ulens(2.01), -2.0)
    for logprob in (-math.log(100), math.nan):
        self_check(ulens(None, ()), logprob)
    for wrong, part in [
        (None, "update_request_meta_info"),
        (ulens(None), "forward_observer"),
        (ulens(2.2), "sampling_observer"),
    ]:
        with pytest.raises(RuntimeError, match=part):
            self_check(wrong, -2.0)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"pp_size": 2}, "pipeline"),
        ({"disaggregation_mode": "decode"}, "disaggregation"),
        ({"enable_return_hidden_states": True}, "hidden states"),
        ({"dllm_algorithm": "LowConfidence"}, "diffusion"),
        ({"grpc_mode": True}, "grpc"),
    ],
)
def test_a_flag_that_cannot_be_served_is_refused(llama, option, message):
    from sglang.srt.server_args import ServerArgs

    with pytest.raises(ValueError, match=message):
        hooks.set_flags(Settings(tiny.space()), ServerArgs(model_path=llama.name, **option), print)


@pytest.mark.parametrize(
    ("space", "message"),
    [(tiny.space(), "width 32"), (tiny.space(scripted.WIDTH, scripted.DEPTH - 1), "last block")],
)
def test_a_space_that_cannot_be_read_is_refused(space, message):
    text = scripted.model().config
    config = SimpleNamespace(is_generation=True, is_encoder_decoder=False, hf_text_config=text)
    with pytest.raises(ValueError, match=message):
        hooks.require_servable(config, Settings(space))


def test_a_model_that_counts_layers_by_their_input_is_put_right_or_refused():
    from sglang.srt.models.deepseek_v2 import DeepseekV2ForCausalLM

    model = DeepseekV2ForCausalLM.__new__(DeepseekV2ForCausalLM)
    torch.nn.Module.__init__(model)
    model.model, model.pp_group = torch.nn.Module(), SimpleNamespace(is_last_rank=True)
    for blocks in ([1, 5], [7]):
        model.set_eagle3_layers_to_capture(blocks)
        worker.require_captured(model, blocks)
        assert model.model.layers_to_capture == [block + 1 for block in blocks]
    for unread in (model, model.model):
        with pytest.raises(ValueError, match="counts its layers in a way"):
            worker.require_captured(unread, [0] if unread is model else [8])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"enable_two_batch_overlap": True}, "two-batch"),
        ({"enable_layernorm_sp": True}, "layernorm-sp"),
        ({"tp_size": 2, "attn_cp_size": 2}, "context parallelism"),
        ({"tp_size": 4, "attn_dp_size": 2, "moe_a2a_backend": "deepep"}, "moe-a2a"),
    ],
)
def test_states_that_are_split_among_ranks_are_refused(llama, option, message):
    from sglang.srt.server_args import ServerArgs

    whole = {"tp_size": 4, "attn_dp_size": 4, "moe_a2a_backend": "deepep"}
    hooks.require_whole_states(ServerArgs(model_path=llama.name, **whole))
    with pytest.raises(ValueError, match=message):
        hooks.require_whole_states(ServerArgs(model_path=llama.name, **option))


def test_gemma_3_is_refused_since_its_state_lacks_the_residual():
    from sglang.srt.models.gemma3_causal import Gemma3TextModel

    model = Gemma3TextModel.__new__(Gemma3TextModel)
    torch.nn.Module.__init__(model)
    model.layers_to_capture = [3]
    with pytest.raises(ValueError, match="Gemma3TextModel cannot give"):
        worker.require_captured(model, [2])
