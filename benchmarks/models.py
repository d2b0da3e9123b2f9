"""Models and spaces to measure on."""

import copy

import torch
import transformers

from ulens_fast import Space, attach

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPE_7B = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
SHAPE_27B = {
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
}
SHAPE_TINY = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}


def pretrained(name=SMOL, dtype=torch.float32):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def random_model(vocabulary, shape=SHAPE_TINY, device="cpu", dtype=torch.float32, window=None):
    """It has no end-of-sequence token. With a `window`, its cache does not grow."""
    config = transformers.MistralConfig(
        vocab_size=vocabulary, sliding_window=window, eos_token_id=None, pad_token_id=0, **shape
    )
    torch.manual_seed(0)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def sharing_weights(model):
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})


def attach_random(model, further_blocks=()):
    basis = torch.linalg.qr(torch.randn(model.config.hidden_size, 4)).Q
    block = round(2 * model.config.num_hidden_layers / 3) - 1
    extra = {str(other): Space(basis, list("abcd"), other) for other in further_blocks}
    return attach(model, space=Space(basis, list("abcd"), block), think_end=7, extra=extra)


def generator(model, batch, steps, **settings):
    """A function that decodes exactly `steps` tokens for `batch` fixed prompts."""
    prompts = torch.arange(10, 10 + 16 * batch, device=model.device).view(batch, 16) % 200 + 8
    settings = {"max_new_tokens": steps, "do_sample": False, "eos_token_id": None, **settings}
    return lambda: model.generate(prompts, attention_mask=torch.ones_like(prompts), **settings)
