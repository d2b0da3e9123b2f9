"""`attach`, `Lens.score` and `Space.fit` on each architecture and way of loading."""

import peft
import pytest
import torch
import transformers as tf

from tests.support import oracle, tiny
from tests.support.decoding import INPUTS, ONE, PROMPTS, check
from tests.support.tiny import with_adapters
from ulens_fast import Space, UnsupportedModelError, attach

ONE_PLUS_WEIGHT = ("qwen3.5", "gemma3")
SHORT_CORPUS = ["The river bends north.", "Seven ships left it"]


def fit(model, **options):
    options = {"words": tiny.WORDS, "corpus": SHORT_CORPUS, "exact": True, **options}
    return Space.fit(model, tiny.tokenizer(), **options)


def brute_force(model, gain, block=tiny.BLOCK, **options):
    return oracle.basis(model, tiny.tokenizer(), tiny.WORDS, SHORT_CORPUS, block, gain, **options)


def assert_reads(model, reference=None):
    with attach(model, tiny.tokenizer(), space=tiny.space()) as lens:
        script = tiny.forced("a</think>bcdefg", "abcdefg</think>", prompt_length=9)
        model.generate(**INPUTS, **script, max_new_tokens=8)
        scored = lens.score(PROMPTS, [trace.token_ids for trace in lens.last])
    for trace, prompt, marker in zip(lens.last + scored, PROMPTS * 2, [1, 7] * 2, strict=True):
        oracle.assert_teacher_forced(trace, reference or model, lens.space, prompt, marker)


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_generate_and_score(name):
    model = tiny.model(name)
    check(model, INPUTS, suppress_tokens=[tiny.MARKER, tiny.IMAGE])
    assert_reads(model)


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_exact_fit_equals_the_full_jacobian(name):
    model = tiny.model(name)
    layer_norm = name in ("gpt2", "bloom")
    weight = (model.transformer.ln_f if layer_norm else model.get_decoder().norm).weight
    gain = 1 + weight if name.startswith(ONE_PLUS_WEIGHT) else weight
    space = fit(model)
    assert space.block == tiny.BLOCK
    assert oracle.lowest_cosine(space, brute_force(model, gain, centred=layer_norm)) > 0.99999


@pytest.mark.parametrize("block", [0, tiny.DEPTH - 1])
def test_the_first_and_the_last_block(model, block):
    want = brute_force(model, model.model.norm.weight, block)
    space = fit(model, block=block)
    assert oracle.lowest_cosine(space, want) > 0.99999
    with attach(model, space=space, think_end=None) as lens:
        model.generate(**ONE, max_new_tokens=3)
    oracle.assert_teacher_forced(lens.last[0], model, space, oracle.unpadded(ONE)[0])


def test_an_image_in_the_prompt():
    model = tiny.model("gemma3-multimodal")
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    prompt = [5, *[tiny.IMAGE] * 4, 6]
    inputs = {"input_ids": torch.tensor([prompt]), "pixel_values": torch.randn(1, 3, 8, 8)}
    with attach(model, tiny.tokenizer(), space=tiny.space()) as lens:
        model.generate(**inputs, **tiny.forced("ab</think>", prompt_length=6), max_new_tokens=3)
        [trace] = lens.last
        with pytest.raises(NotImplementedError, match=r"beam search .* with pixel_values"):
            model.generate(**inputs, num_beams=2, max_new_tokens=3)
    oracle.assert_teacher_forced(
        trace, model, lens.space, prompt, 2, pixel_values=inputs["pixel_values"]
    )


@pytest.mark.filterwarnings("ignore:.*embedding")
def test_a_lora_adapter_even_on_the_head(model):
    adapted = with_adapters(model, ("q_proj", "down_proj", "lm_head"))
    assert_reads(adapted)
    space = fit(adapted)
    merged = adapted.merge_and_unload()
    assert oracle.lowest_cosine(space, brute_force(merged, merged.model.norm.weight)) > 0.99999


def test_activated_lora_is_refused(model):
    config = peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[1])
    with pytest.raises(UnsupportedModelError, match="activated LoRA"):
        attach(peft.get_peft_model(model, config), tiny.tokenizer(), space=tiny.space())


def test_prompt_learning_is_refused(model):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(UnsupportedModelError, match="prompt learning"):
        attach(peft.get_peft_model(model, config), tiny.tokenizer(), space=tiny.space())
    attach(model, tiny.tokenizer(), space=tiny.space())
    with pytest.raises(UnsupportedModelError, match="prompt learning"):
        peft.get_peft_model(model, config).generate(**ONE, max_new_tokens=1)


@pytest.mark.parametrize(
    "offloaded",
    [
        ["lm_head", "model.layers.2", "model.norm"],
        ["model.embed_tokens", "model.layers.0", "model.layers.3"],
    ],
)
def test_offloaded_weights(model, offloaded, tmp_path):
    model.save_pretrained(tmp_path / "model")
    parts = ["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"]
    parts += [f"model.layers.{i}" for i in range(tiny.DEPTH)]
    loaded = tf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model",
        device_map={part: "disk" if part in offloaded else "cpu" for part in parts},
        offload_folder=tmp_path / "offload",
    )
    assert any(weight.is_meta for weight in loaded.parameters())
    assert_reads(loaded, reference=model)
    space = fit(loaded)
    assert oracle.lowest_cosine(space, brute_force(model, model.model.norm.weight)) > 0.99999
    assert fit(model).provenance["key"] == space.provenance["key"]


class IntegerHead(torch.nn.Module):
    def __init__(self, head, backward):
        super().__init__()
        self.scale = head.weight.detach().abs().amax(1, keepdim=True) / 127
        self.register_buffer("weight", (head.weight.detach() / self.scale).round().to(torch.int8))
        self.backward = backward

    def forward(self, x):
        return (x if self.backward else x.detach()) @ (self.weight * self.scale).T


def test_an_integer_head_is_dequantized(model):
    head = model.lm_head = IntegerHead(model.lm_head, backward=True)
    want = brute_force(model, model.model.norm.weight, unembedding=head.weight * head.scale)
    assert oracle.lowest_cosine(fit(model), want) > 0.99999


def test_a_model_with_no_backward_is_pointed_to_a_saved_space(model):
    model.lm_head = IntegerHead(model.lm_head, backward=False)
    with pytest.raises(UnsupportedModelError, match=r"released lens.*Space\.load"):
        fit(model)
    assert_reads(model)


def test_a_backward_that_cannot_be_vectorized(model):
    class ThroughNumpy(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, gradient: torch.from_numpy(gradient.numpy()))

    want = brute_force(model, model.model.norm.weight)
    model.model.layers[3].mlp.register_forward_hook(lambda _m, _a, out: ThroughNumpy.apply(out))
    assert oracle.lowest_cosine(fit(model), want) > 0.99999


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), "not Linear"),
        (lambda: "openai-community/gpt2", "not str"),
        (lambda: tiny.model("gemma3", use_bidirectional_attention=True), "both directions"),
        (lambda: tiny.model().model, "LlamaModel has no language-model head"),
        (
            lambda: tf.T5ForConditionalGeneration(
                tf.T5Config(vocab_size=9, d_model=8, d_ff=8, d_kv=4, num_layers=1)
            ),
            "T5ForConditionalGeneration is an encoder-decoder",
        ),
    ],
)
def test_unsupported_models_are_named(make, message):
    with pytest.raises(UnsupportedModelError, match=message):
        attach(make(), tiny.tokenizer())


def test_a_projection_between_norm_and_head_is_refused():
    config = tf.OPTConfig(**tiny._COMMON, ffn_dim=8, word_embed_proj_dim=16)
    with pytest.raises(UnsupportedModelError, match="one norm"):
        fit(tf.OPTForCausalLM(config))
