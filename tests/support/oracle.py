"""The method, written slowly and without the package, as the source of expected values."""

import copy
import functools

import numpy as np
import pytest
import torch

from tests.support.readout_cases import softplus, unit


def blocks_of(model):
    return next(
        module
        for path, module in model.named_modules()
        if path.endswith(("model.layers", "transformer.h")) and "vision" not in path
    )


def _state(output):
    return output[0] if isinstance(output, tuple) else output


def steps(model, space, prompt, response, **inputs):
    """Readings of one unpadded, uncached pass, for len(response) + 1 steps."""
    states = []
    hook = blocks_of(model)[space.block].register_forward_hook(
        lambda _module, _args, output: states.append(_state(output))
    )
    with hook, torch.no_grad(), torch.compiler.set_stance("force_eager"):
        ids = torch.tensor([[*prompt, *response]], device=model.device)
        logits = model(input_ids=ids, use_cache=False, **inputs).logits
    first = len(prompt) - 1
    log_p = logits[0, first:].double().log_softmax(-1).cpu().numpy()
    basis = space.basis.double().numpy()
    alignment = np.array([basis.T @ unit(h) for h in states[0][0, first:].double().cpu().numpy()])
    strengths = np.array([softplus(a) for a in alignment])
    return {
        "log_p": log_p,
        "entropy": -(np.exp(log_p) * log_p).sum(1),
        "logprob": log_p[np.arange(len(response)), response],
        "alignment": alignment,
        "cone": np.linalg.norm(strengths, axis=1),
        "shares": strengths / strengths.sum(1, keepdims=True),
    }


def assert_teacher_forced(trace, model, space, prompt, marker_at=None, tolerance=2e-4, **inputs):
    """`marker_at` is the index of the marker's last token, if the answer has thinking."""
    want = steps(model, space, prompt, trace.token_ids.tolist(), **inputs)
    for name in ("entropy", "logprob", "alignment", "cone", "shares"):
        np.testing.assert_allclose(
            getattr(trace, name), want[name][: len(trace)], tolerance, tolerance, err_msg=name
        )
    if marker_at is None:
        readout, mean = 0, want["entropy"][:-1].mean()
    else:
        readout, mean = marker_at + 1, want["entropy"][: marker_at + 1].mean()
    assert trace.readout_at == ("prompt_end" if marker_at is None else "think_end")
    assert trace.score == pytest.approx(want["cone"][readout] * mean, rel=tolerance)
    shares = dict(zip(space.names, want["shares"][readout], strict=True))
    assert trace.readout_shares == pytest.approx(shares, abs=tolerance)
    alignment = np.sort(want["alignment"][: readout or -1], 0)[-3:].mean(0)
    assert [*trace.peak_alignment.values()] == pytest.approx(alignment.tolist(), abs=tolerance)


def unpadded(inputs):
    masks = inputs["attention_mask"].bool()
    return [ids[mask].tolist() for ids, mask in zip(inputs["input_ids"], masks, strict=True)]


def jacobian(model, block, prompt):
    """The J-lens of one prompt [D, D], from every entry of the full Jacobian."""
    blocks, ids = blocks_of(model), torch.tensor([prompt])
    counted = slice(16, len(prompt) - 1)

    def last_states(nudge):
        def add(_module, _args, output):
            nudged = _state(output) + nudge
            return (nudged, *output[1:]) if isinstance(output, tuple) else nudged

        seen = []
        with (
            blocks[block].register_forward_hook(add),
            blocks[-1].register_forward_hook(lambda _m, _a, output: seen.append(_state(output))),
        ):
            model(input_ids=ids, use_cache=False)
        return seen[0][0, counted]

    width = model.config.get_text_config().hidden_size
    full = torch.autograd.functional.jacobian(last_states, torch.zeros(len(prompt), width))
    return full[:, :, counted].double().sum(0).mean(1)  # [target, D, source, D]


def with_r_rules(model):
    """A copy of a Llama, Qwen3 or Gemma 3 whose forward code holds the R-lens's stop-gradients."""
    model = copy.deepcopy(model)
    gemma = "gemma" in model.config.model_type

    def norm(module, x):
        scale = (x.square().mean(-1, keepdim=True) + model.config.rms_norm_eps).rsqrt()
        return x * scale.detach() * (module.weight + gemma)

    def mlp(module, x):
        z = module.gate_proj(x)
        tanh_gate = (1 + torch.tanh((2 / np.pi) ** 0.5 * (z + 0.044715 * z**3))) / 2
        product = z * (tanh_gate if gemma else z.sigmoid()).detach() * module.up_proj(x)
        return module.down_proj(product / 2 + product.detach() / 2)

    for block in blocks_of(model):
        block.mlp.forward = functools.partial(mlp, block.mlp)
        for name, child in block.named_children():
            if name.endswith("layernorm"):
                child.forward = functools.partial(norm, child)
    return model


def lens(model, block, tokenizer, corpus):
    prompts = [tokenizer.encode(text)[:128] for text in corpus]
    return torch.stack([jacobian(model, block, p) for p in prompts if len(p) >= 18]).mean(0)


def states(model, block, ids):
    """The block's output [T, D] over one unpadded text."""
    seen = []
    hook = blocks_of(model)[block].register_forward_hook(lambda _m, _a, y: seen.append(_state(y)))
    with hook, torch.no_grad():
        model(input_ids=torch.tensor([ids]), use_cache=False)
    return seen[0][0].double()


def steered(model, spaces, alphas, positions):
    """A copy of the model that adds alpha |h| u at these positions of an uncached pass."""
    model = copy.deepcopy(model)

    def add(space, _module, _args, output):
        state = _state(output).clone()
        for position in filter(lambda p: p < state.shape[1], positions):
            length = state[:, position].norm(dim=1, keepdim=True)
            for name, alpha in alphas.items():
                state[:, position] += alpha * length * space.basis[:, space.names.index(name)]
        return (state, *output[1:]) if isinstance(output, tuple) else state

    for space in spaces:
        blocks_of(model)[space.block].register_forward_hook(functools.partial(add, space))
    return model


def basis(model, tokenizer, words, corpus, block, gain, centred=False, unembedding=None):
    matrix = lens(model, block, tokenizer, corpus)
    if unembedding is None:
        unembedding = model.get_output_embeddings().weight

    def side(listed):
        directions = []
        for word in listed:
            single = [t for t in map(tokenizer.encode, (" " + word, word)) if len(t) == 1]
            if single:
                v = (unembedding[single[0][0]] * gain).detach().double()
                directions.append(unit(((v - v.mean() if centred else v) @ matrix).numpy()))
        return np.mean(directions, axis=0)

    return orthonormal([side(c["anchors"]) - side(c["poles"]) for c in words.values()])


def orthonormal(directions):
    b = np.array([unit(direction) for direction in directions]).T
    values, vectors = np.linalg.eigh(b.T @ b)
    return b @ vectors @ np.diag(values**-0.5) @ vectors.T


def lowest_cosine(space, other):
    return (space.basis.numpy() * np.asarray(other)).sum(0).min()


def attributes(model):
    """Everything on a model's modules that attaching could leave behind."""
    return {
        path: (
            {name: id(value) for name, value in vars(module).items() if callable(value)},
            [copy.copy(value) for name, value in vars(module).items() if name.endswith("_hooks")],
        )
        for path, module in model.named_modules()
    }
