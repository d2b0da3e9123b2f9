"""Models in the shapes of real ones, and a tokenizer for them that needs no download."""

import tokenizers
import torch
import transformers as tf

from ulens_fast import Space
from ulens_fast.fitting.corpus import read_corpus
from ulens_fast.fitting.words import read_words

from .. import models
from .stage import REAL

_SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)


def _shape(*sizes, **more):
    return dict(zip(_SIZES, sizes, strict=True), **more)


def _linear_attention(key_heads, value_heads, head_size):
    sizes = {"num_key_heads": key_heads, "num_value_heads": value_heads}
    sizes |= {"key_head_dim": head_size, "value_head_dim": head_size}
    return {f"linear_{name}": size for name, size in sizes.items()}


_TINY = _shape(4096, 64, 4, 2, 2, 32, intermediate_size=64)
# Name: the architecture, its real shape, and its shape in a rehearsal.
SHAPES = {
    "dense": ("mistral", {"vocab_size": 248_320, "sliding_window": None, **models.SHAPE_7B}, _TINY),
    "hybrid": (
        "qwen3_5_text",
        _shape(248_320, 5120, 64, 24, 4, 256, intermediate_size=17_408)
        | _linear_attention(16, 48, 128),
        _TINY | _linear_attention(1, 2, 8) | {"full_attention_interval": 3},
    ),
    "experts": (
        "qwen3_moe",
        _shape(151_936, 2048, 48, 32, 4, 128, moe_intermediate_size=768, num_experts=128),
        _TINY | {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2},
    ),
    "served": ("qwen3", _shape(151_936, 4096, 36, 32, 8, 128, intermediate_size=12_288), _TINY),
    # Its weights are large, so that its steps differ far more than the error that is allowed.
    "scored": (
        "qwen3",
        _shape(151_936, 256, 4, 4, 2, 64, intermediate_size=512, initializer_range=0.2),
        _TINY | {"initializer_range": 0.2},
    ),
}


def config(name):
    kind, real, tiny = SHAPES[name]
    no_end = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    return tf.AutoConfig.for_model(kind, **(real if REAL else tiny), **no_end)


def model(name, device, dtype):
    torch.manual_seed(0)
    with torch.device(device):
        return tf.AutoModelForCausalLM.from_config(config(name), dtype=dtype).eval()


def space(config, below=0):
    """Random directions at the default block, or `below` it."""
    drawn = torch.randn(config.hidden_size, 4, generator=torch.Generator().manual_seed(below))
    block = round(2 * config.num_hidden_layers / 3) - 1 - below
    return Space(torch.linalg.qr(drawn).Q, list("abcd"), block)


def tokenizer(size):
    """A token for each default word, and for each word of the corpus while there is room."""
    splitter = tokenizers.pre_tokenizers.Whitespace()
    words = [
        word for sides in read_words(None).values() for side in sides.values() for word in side
    ]
    words += [word for text in read_corpus(None) for word, _ in splitter.pre_tokenize_str(text)]
    words = list(dict.fromkeys(["<pad>", "<unk>", *words, *(f"w{n}" for n in range(size))]))[:size]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>")
    )
    backend.pre_tokenizer = splitter
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", unk_token="<unk>"
    )
