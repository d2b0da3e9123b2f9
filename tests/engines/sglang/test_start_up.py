"""What is refused before any request."""

import dataclasses
import json
from types import SimpleNamespace

import pytest
import torch

from tests.support import scripted, tiny
from tests.support.sglang.server import serve
from tests.support.subjects import everything, retrained_copy
from ulens_fast.core.settings import Settings
from ulens_fast.engines.sglang import arguments, hooks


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


def test_another_version_is_refused_only_if_the_plugin_is_asked_for(llama, monkeypatch):
    monkeypatch.setattr("sglang.__version__", "1.1.0")
    hooks.register()
    monkeypatch.setenv("ULENS_FAST_SERVE", json.dumps({"space": llama.space}))
    with pytest.raises(SystemExit, match=r"not 1\.1\.0"):
        hooks.register()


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
        arguments.arrange(ServerArgs(model_path=llama.name, **option), Settings(tiny.space()))


@pytest.mark.parametrize(
    ("space", "message"),
    [(tiny.space(), "width 32"), (tiny.space(scripted.WIDTH, scripted.DEPTH - 1), "last block")],
)
def test_a_space_that_cannot_be_read_is_refused(space, message):
    text = scripted.model().config
    config = SimpleNamespace(is_generation=True, is_encoder_decoder=False, hf_text_config=text)
    with pytest.raises(ValueError, match=message):
        arguments.require_servable(config, Settings(space))


def test_a_model_that_counts_layers_by_their_input_is_put_right_or_refused():
    from sglang.srt.models.deepseek_v2 import DeepseekV2ForCausalLM

    model = DeepseekV2ForCausalLM.__new__(DeepseekV2ForCausalLM)
    torch.nn.Module.__init__(model)
    model.model, model.pp_group = torch.nn.Module(), SimpleNamespace(is_last_rank=True)
    for blocks in ([1, 5], [7]):
        model.set_eagle3_layers_to_capture(blocks)
        arguments.require_captured(model, blocks)
        assert model.model.layers_to_capture == [block + 1 for block in blocks]
    for unread in (model, model.model):
        with pytest.raises(ValueError, match="counts its layers in a way"):
            arguments.require_captured(unread, [0] if unread is model else [8])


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
    arguments.require_whole_states(ServerArgs(model_path=llama.name, **whole))
    with pytest.raises(ValueError, match=message):
        arguments.require_whole_states(ServerArgs(model_path=llama.name, **option))


def test_gemma_3_is_refused_since_its_state_lacks_the_residual():
    from sglang.srt.models.gemma3_causal import Gemma3TextModel

    model = Gemma3TextModel.__new__(Gemma3TextModel)
    torch.nn.Module.__init__(model)
    model.layers_to_capture = [3]
    with pytest.raises(ValueError, match="Gemma3TextModel cannot give"):
        arguments.require_captured(model, [2])
