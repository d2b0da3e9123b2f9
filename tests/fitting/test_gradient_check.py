"""A fit refuses a wrong gradient wherever it is, and never a true one."""

import pytest
import torch
import transformers as tf

from tests.support import FIXTURES, oracle, released, tiny
from tests.support.fits import fit, uncached
from ulens_fast import JacobianLens, Space, UnsupportedModelError, attach, suggest_words
from ulens_fast.files.formats import Format, write_tensors
from ulens_fast.fitting.gradient_check import require_true_gradient
from ulens_fast.models.anatomy import Anatomy
from ulens_fast.models.passes import backward_passes

REFUSAL = "is missing or wrong"


class Backward(torch.autograd.Function):
    """Passes a tensor on as it is, and its gradient back through `change`."""

    @staticmethod
    def forward(context, x, change):
        context.change = change
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return context.change(gradient), None


FAULTS = {
    "detached": torch.Tensor.detach,
    "rounded": lambda y: (y * 64).round() / 64,
    "too small": lambda y: Backward.apply(y, lambda g: 0.7 * g),
    "too large": lambda y: Backward.apply(y, lambda g: 1.5 * g),
    "shuffled": lambda y: Backward.apply(y, lambda g: g.roll(1, -1)),
    "added to": lambda y: Backward.apply(y, lambda g: g + g.roll(1, -1)),
}


def spoil(module, fault=torch.Tensor.detach):
    def hook(_module, _args, y):
        return (fault(y[0]), *y[1:]) if isinstance(y, tuple) else fault(y)

    return module.register_forward_hook(hook)


def check(model, block=tiny.BLOCK):
    with backward_passes(model, ""):
        require_true_gradient(Anatomy.of(model), block, tiny.ids(tiny.CORPUS[2]))


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_a_sound_model_passes_in_every_dtype(name):
    for seed, dtype in enumerate([torch.bfloat16, torch.float16, torch.float32]):
        check(tiny.model(name, seed).to(dtype), block=tiny.BLOCK if seed else 0)


def test_experts_that_change_at_the_slightest_step_pass():
    check(tiny.model("mixtral", num_local_experts=64, num_experts_per_tok=8).bfloat16())


def test_huge_activations_and_branches_lost_in_rounding_pass():
    model = tiny.model("gpt2")
    model.transformer.h[0].mlp.c_proj.bias.data[3] = 3000
    model.transformer.h[2].attn.c_proj.weight.data.zero_()
    check(model.bfloat16(), block=0)


def test_rounding_with_the_gradient_passed_straight_through_passes(model):
    def rounded(y):
        return y + (y.to(torch.float8_e4m3fn).to(y.dtype) - y).detach()

    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            spoil(module, rounded)
    check(model)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("llama", "model.layers.3.mlp"),
        ("llama", "model.layers.3.self_attn.k_proj"),
        ("gpt2", "transformer.h.3.attn"),
        ("gpt-oss", "model.layers.3.mlp.experts"),
        ("llama", "lm_head"),
    ],
)
def test_one_wrong_module_is_refused_by_name(name, path, fault):
    model = tiny.model(name).bfloat16()
    spoil(model.get_submodule(path), FAULTS[fault])
    named = "(head|backward pass)" if path == "lm_head" else f"{path} .* {REFUSAL}"
    with pytest.raises(UnsupportedModelError, match=f"{named}.* unquantized copy"):
        fit(model)


def test_an_activation_with_the_gradient_passed_straight_through_is_refused():
    model = tiny.model(hidden_act="relu")
    model.model.layers[3].mlp.act_fn.forward = lambda z: z + (z.relu() - z).detach()
    with pytest.raises(UnsupportedModelError, match="act_fn"):
        check(model)


def test_a_whole_block_with_a_wrong_backward_is_refused(model):
    spoil(model.model.layers[2], FAULTS["too small"])
    check(model, block=2)  # no fit from here passes through it
    with pytest.raises(UnsupportedModelError, match=r"layers\.2 "):
        Space.fit_blocks(model, tiny.tokenizer(), [1, 2], words=tiny.WORDS, corpus=tiny.CORPUS)


@pytest.mark.parametrize(
    "branch",
    [
        lambda block, x: block.mlp(block.post_attention_layernorm(x.detach())),
        lambda block, x: block.mlp(block.post_attention_layernorm(x)).detach(),
        torch.no_grad()(lambda block, x: block.mlp(block.post_attention_layernorm(x))),
    ],
)
def test_a_faint_branch_that_the_block_itself_cuts_off_is_refused(model, branch):
    block = model.model.layers[3]

    def forward(x, **kwargs):
        x = x + block.self_attn(hidden_states=block.input_layernorm(x), **kwargs)[0]
        return x + 0.01 * branch(block, x)

    block.forward = forward
    with pytest.raises(UnsupportedModelError, match=REFUSAL):
        check(model)


def test_a_compiled_block_is_checked_without_being_compiled(model):
    model.model.layers[3].compile(backend=lambda *_: pytest.fail("compiled"))
    spoil(model.model.layers[3].mlp)
    with pytest.raises(UnsupportedModelError, match=r"3\.mlp "):
        check(model)


def test_an_offloaded_module_is_checked(model, tmp_path):
    model.save_pretrained(tmp_path / "model")
    places = {"model": "disk", "lm_head": "cpu"}
    loaded = tf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=places, offload_folder=tmp_path / "offload"
    )
    check(loaded)
    spoil(loaded.model.layers[3].mlp.up_proj, FAULTS["too small"])
    with pytest.raises(UnsupportedModelError, match="up_proj"):
        check(loaded)


@pytest.mark.parametrize(
    "use",
    [
        lambda model, _: fit(model, exact=True),
        lambda *given: JacobianLens.fit(*given, corpus=tiny.CORPUS),
        lambda *given: JacobianLens.fit(*given, corpus=tiny.CORPUS, r_lens=True),
        lambda *given: suggest_words({"x": [("glad", "sad")]}, *given, corpus=tiny.CORPUS),
    ],
)
def test_every_user_of_the_backward_pass_refuses_and_leaves_no_hook(model, use):
    attention = model.model.layers[3].self_attn
    attention.forward = torch.no_grad()(attention.forward)
    before = oracle.attributes(model)
    with pytest.raises(UnsupportedModelError, match=REFUSAL), torch.inference_mode():
        use(model, tiny.tokenizer())
    assert oracle.attributes(model) == before


def test_a_space_from_a_lens_refuses_a_wrong_head(model):
    spoil(model.lm_head, FAULTS["shuffled"])
    lens = JacobianLens({tiny.BLOCK: torch.eye(tiny.WIDTH)})
    with pytest.raises(UnsupportedModelError, match=f"head .* {REFUSAL}"):
        Space.from_lens(lens, model, tiny.tokenizer(), words=tiny.WORDS)


@pytest.fixture
def unchecked(cache):
    """A wrong space, cached for `released.model()` by a release that checked no gradient."""
    [entry] = (FIXTURES / "cache-0.7").glob("*.safetensors")
    provenance = Space.load(entry).provenance
    del provenance["gradient_checked"]
    cache.mkdir()
    wrong = Space(torch.eye(tiny.WIDTH, 3), list(tiny.WORDS), tiny.BLOCK, provenance)
    wrong.save(cache / entry.name)
    return wrong


def test_an_entry_whose_gradient_was_never_checked_is_not_served(unchecked):
    assert fit(released.model()).id == uncached(released.model()).id != unchecked.id


def test_such_an_entry_does_not_serve_a_model_that_fails(unchecked):
    model = released.model()
    with spoil(model.model.layers[3].mlp), pytest.raises(UnsupportedModelError, match=REFUSAL):
        fit(model)


def test_a_checkpoint_from_before_the_check_is_not_resumed(model, cache):
    want = uncached(model, full=True)
    cache.mkdir()
    sums = {"words": torch.eye(tiny.WIDTH, dtype=torch.float64)[None, :12]}
    path = cache / f"{want.provenance['key']}.partial"
    write_tensors(path, Format("checkpoint", 2), {"words": 12}, sums)
    assert fit(model, full=True).id == want.id


def test_a_model_that_is_refused_can_be_read_with_the_space_of_a_sound_copy(model):
    space = uncached(model)
    spoil(model.model.layers[3].mlp)
    with attach(model, tiny.tokenizer(), space=space) as lens:
        [trace] = lens.score([[1, 2]], [[3, 4]])
    oracle.assert_teacher_forced(trace, model, space, [1, 2])
