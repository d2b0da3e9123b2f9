"""Checkpoints from compressed-tensors and bitsandbytes are fitted rightly or refused."""

import functools
from pathlib import Path

import bitsandbytes as bnb
import compressed_tensors as ct
import pytest
import torch
import transformers as tf
from compressed_tensors import quantization

from tests.support import oracle, tiny
from tests.support.fits import fit
from ulens_fast import Space, UnsupportedModelError, attach
from ulens_fast.core.identity import why_differ
from ulens_fast.models.anatomy import Anatomy
from ulens_fast.models.identity import identity_of
from ulens_fast.models.loading import identity_of_checkpoint

CORPUS, PROMPT = ["The river bends north."], [5, 6, 7]
FORMS = ["FP8_DYNAMIC", "W4A16", "4bit", "8bit"]


def plain():
    # bitsandbytes needs whole blocks of 64 in each row.
    return tiny.model(hidden_size=64, intermediate_size=64, head_dim=32, initializer_range=0.1)


def save_compressed(model, preset, folder):
    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size:
        scheme.weights.group_size = 16
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            groups = module.weight.detach().view(*module.weight_scale.shape, -1)
            module.weight_scale.data = groups.abs().amax(-1) / (7 if preset == "W4A16" else 448)
    compressor = ct.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    plain().save_pretrained(root / "plain")
    for preset in FORMS[:2]:
        save_compressed(plain(), preset, root / preset)

    def loaded(form, **options):
        if form.endswith("bit"):
            config = tf.BitsAndBytesConfig(**{f"load_in_{form}": True})
            form, options = "plain", {"quantization_config": config, "device_map": "cpu"}
        return tf.AutoModelForCausalLM.from_pretrained(root / form, **options)

    return loaded


def generate(model):
    model.generate(torch.tensor([PROMPT]), max_new_tokens=2)
    return model


def generate_under_inference_mode(model):
    with torch.inference_mode():
        return generate(model)


HISTORIES = {
    "fresh": lambda model: model,
    "generated": generate,
    "inference mode": generate_under_inference_mode,
}


@functools.cache
def basis_of_plain(weights):
    """The oracle's basis for a plain model with these (path, float32 bytes) for its layers."""
    dense = plain()
    for path, values in weights:
        weight = dense.get_submodule(path).weight
        weight.data = torch.frombuffer(bytearray(values), dtype=torch.float32).view(weight.shape)
    gain = dense.model.norm.weight
    return oracle.basis(dense, tiny.tokenizer(), tiny.WORDS, CORPUS, tiny.BLOCK, gain)


def assert_right(model, cosine=0.9999):
    """Against a plain model with the weights that the quantized layers really apply."""
    space, dense = fit(model, corpus=CORPUS, exact=True), plain()
    with torch.inference_mode():
        applied = {
            path: model.get_submodule(path)(torch.eye(layer.in_features)).T
            for path, layer in dense.named_modules()
            if isinstance(layer, torch.nn.Linear)
        }
    weights = tuple((path, weight.numpy().tobytes()) for path, weight in applied.items())
    assert oracle.lowest_cosine(space, basis_of_plain(weights)) > cosine


@pytest.mark.parametrize("history", HISTORIES)
def test_fp8_activations_are_refused(load, history):
    with pytest.raises(UnsupportedModelError, match=r"missing or wrong.*dequantize=True"):
        fit(HISTORIES[history](load("FP8_DYNAMIC")))


def test_the_remedies_for_fp8_work(load):
    model = generate(load("FP8_DYNAMIC"))
    assert_right(model.apply(quantization.disable_quantization))
    model = load("FP8_DYNAMIC", quantization_config=tf.CompressedTensorsConfig(dequantize=True))
    if hasattr(model.model.layers[0].mlp.up_proj, "quantization_scheme"):  # older transformers
        model.apply(quantization.disable_quantization)
    assert_right(model)


@pytest.mark.parametrize("history", HISTORIES)
def test_packed_four_bit_weights_are_right(load, history):
    assert_right(HISTORIES[history](load("W4A16")))


def test_a_model_that_was_compressed_in_memory(tmp_path):
    model = plain()
    save_compressed(model, "W4A16", tmp_path)
    assert_right(model)


@pytest.mark.parametrize("history", ["fresh", "generated"])
@pytest.mark.parametrize("form", ["4bit", "8bit"])
def test_bitsandbytes_is_right(load, form, history):
    model = load(form)
    for module in model.modules():
        if isinstance(module, bnb.nn.Linear4bit):
            module.support_avx512bf16_for_cpu = False  # as on a GPU, or another CPU
    assert_right(HISTORIES[history](model), 0.999)


@pytest.mark.parametrize("form", ["W4A16", "8bit"])
def test_a_checkpoint_loaded_under_inference_mode(load, form):
    with torch.inference_mode():
        model = load(form)
    assert_right(model, 0.999)


@pytest.mark.parametrize("history", ["fresh", "generated"])
def test_the_four_bit_kernel_with_no_backward_is_refused(load, history):
    model = load("4bit")
    if not model.model.layers[0].mlp.up_proj.support_avx512bf16_for_cpu:
        pytest.skip("bitsandbytes uses that kernel only on a CPU with AVX512-BF16")
    with pytest.raises(UnsupportedModelError, match=r"model\.dequantize\(\)"):
        fit(HISTORIES[history](model))
    assert_right(load("4bit").dequantize())


@pytest.mark.parametrize("first", ["score", "read", "generate"])
@pytest.mark.parametrize("form", FORMS)
def test_a_fresh_checkpoint_is_read_as_one_that_has_run(load, form, first):
    def readings(model):
        with attach(model, tiny.tokenizer(), space=tiny.space(64)) as lens:
            if first == "generate":
                generate(model)
                return lens.last[0].alignment.tolist()
            [result] = lens.read([PROMPT]) if first == "read" else lens.score([PROMPT], [[8, 9]])
            return result.alignment.tolist()

    assert readings(load(form)) == readings(generate(load(form)))


@pytest.mark.parametrize("form", FORMS)
def test_the_first_forward_pass_is_no_change_of_weights(load, form, monkeypatch):
    monkeypatch.setattr(Space, "fit", lambda *_: tiny.space(64))  # as from a warm cache
    model = load(form)
    with attach(model, tiny.tokenizer()):
        generate(generate(model))
        model.model.norm.weight.data *= 2
        with pytest.raises(RuntimeError, match="have changed"):
            generate(model)


def test_a_fresh_checkpoint_whose_blocks_hold_tensors_of_their_own(tmp_path):
    """compressed-tensors wraps such a block's `forward`, and cannot wrap a patch."""
    save_compressed(tiny.model("gemma4"), "FP8_DYNAMIC", tmp_path)
    model = tf.AutoModelForCausalLM.from_pretrained(tmp_path)
    with attach(model, tiny.tokenizer(), space=tiny.space()) as lens:
        generate(model)
    assert len(lens.last[0]) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", FORMS[:2])
def test_a_compressed_checkpoint_is_one_model_in_memory_and_in_its_files(load, form, dtype):
    model = load(form, dtype=dtype)
    anatomy = Anatomy.of(model)
    loaded = identity_of(anatomy)
    folder = Path(model.name_or_path)
    stored = identity_of_checkpoint(form, folder, anatomy.depth, loaded.quantization)
    assert why_differ(loaded, stored) is None
    generate(model)
    assert why_differ(identity_of(anatomy), stored) is None
