"""Models without vLLM's EAGLE-3 interface, whose blocks are hooked, in this process."""

import pkgutil
from types import SimpleNamespace

import pytest
import torch
import transformers as tf

from tests.support import tiny
from tests.support.subjects import Subject
from tests.support.vllm.server import IN_PROCESS
from ulens_fast import attach
from ulens_fast.engines.vllm.worker import require_readable

SIZES = {
    "vocab_size": len(tiny.tokenizer()),
    "hidden_size": tiny.WIDTH,
    "num_hidden_layers": tiny.DEPTH,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "pad_token_id": tiny.PAD,
    "eos_token_id": tiny.EOS,
    "initializer_range": 0.2,
}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
CONFIGS = {
    "gemma3": lambda: tf.Gemma3TextConfig(
        **SIZES, sliding_window=6, layer_types=["sliding_attention", "full_attention"] * 2
    ),
    "glm4": lambda: tf.Glm4Config(**SIZES),
    "glm4_moe": lambda: tf.Glm4MoeConfig(**SIZES, **EXPERTS),
    "mixtral": lambda: tf.MixtralConfig(**SIZES, num_local_experts=4),
}
PROMPTS = ["A prompt that is long enough to be read in two chunks.", "Hi"]


@pytest.mark.parametrize("name", CONFIGS)
def test_scores_are_those_of_the_transformers_lens(name, tmp_path, monkeypatch):
    from vllm import LLM, ModelRegistry, SamplingParams
    from vllm.model_executor.models.interfaces import supports_eagle3

    monkeypatch.setitem(tiny.CONFIGS, name, CONFIGS[name])
    model, tokenizer, folder = tiny.model(name), tiny.tokenizer(), tmp_path / "model"
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    tiny.space(block=1).save(space := tmp_path / "space.safetensors")
    subject = Subject(str(folder), attach(model, tokenizer, space=space), tmp_path, tokenizer)

    # Given the class itself, vLLM starts no process to inspect it.
    [architecture] = model.config.architectures
    served = pkgutil.resolve_name(f"vllm.model_executor.models.{name}:{architecture}")
    ModelRegistry.register_model(architecture, served)

    compiled = name == "gemma3"  # by Dynamo, without Inductor
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1")
    options = IN_PROCESS | {"enforce_eager": not compiled}
    llm = LLM(subject.name, additional_config={"ulens": {"space": subject.space}}, **options)
    for request in llm.generate(PROMPTS, SamplingParams(max_tokens=3, temperature=0)):
        [answer] = request.outputs
        subject.check(
            answer.ulens, request.prompt_token_ids, answer.token_ids, answer.finish_reason
        )

    [served] = llm.apply_model(lambda served: served)
    assert not supports_eagle3(served)
    assert getattr(served.model, "compiled", False) == compiled
    alone = {"pipeline_parallel_size": 1, "tensor_parallel_size": 1, "use_ubatching": False}
    for change, drafts, message in [
        ({"pipeline_parallel_size": 2}, False, "pipeline parallelism"),
        ({"use_ubatching": True}, False, "micro-batching"),
        ({}, True, "a drafter"),
    ]:
        with pytest.raises(ValueError, match=f"{type(served).__name__} cannot .* {message}"):
            require_readable(served, SimpleNamespace(**alone | change), drafts)
    llm.llm_engine.engine_core.shutdown()
    torch.compiler.reset()
