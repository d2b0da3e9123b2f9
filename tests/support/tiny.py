"""Tiny random models of many architectures, and a byte-level tokenizer for them."""

import functools

import tokenizers
import torch
import transformers as tf

from ulens_fast import Space

SPECIAL = ["<pad>", "<eos>", "<end>", "<think>", "</think>"]
PAD, EOS, END, THINK, MARKER = range(256, 261)
VOCABULARY, WIDTH, DEPTH, BLOCK = 272, 32, 4, 2
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<eos>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
WORDS = {
    "first": {"anchors": ["a", "b", "c", "several"], "poles": ["d", "e"]},
    "second": {"anchors": ["f", "g"], "poles": ["h", "i", "j", "g"]},
    "third": {"anchors": ["k"], "poles": ["l", "a"]},
}
CORPUS = [
    "The river bends north here.",
    "too short",
    "Seven ships left the harbour at dawn.",
    "Boil the rice for ten minutes.",
]


@functools.cache
def tokenizer(special=tuple(SPECIAL), template=TEMPLATE, pieces=()):
    """`pieces` are further ordinary tokens, which only a model's own choice can give."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    alphabet += [piece.replace("\n", "Ċ").replace(" ", "Ġ") for piece in pieces]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(special[:3]))
    backend.add_tokens(list(special[3:]))
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="<eos>",
        padding_side="left",
        chat_template=template,
    )


def ids(text):
    return tokenizer().encode(text)


def batch(*texts):
    return dict(tokenizer()(list(texts), padding=True, return_tensors="pt"))


_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 2,
    "pad_token_id": PAD,
    "eos_token_id": EOS,
    "bos_token_id": None,
    "initializer_range": 0.2,
}
_GATED = {**_COMMON, "intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
_SLIDING = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"] * 2}
_QWEN35 = {
    **_GATED,
    "layer_types": ["linear_attention", "full_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_GEMMA4 = {
    **_GATED,
    **_SLIDING,
    "global_head_dim": 16,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 8,
    "num_kv_shared_layers": 2,
}
# As deep and as wide as the text tower, so that neither can tell them apart.
_VISION = {
    "hidden_size": WIDTH,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
IMAGE = 270

CONFIGS = {
    "llama": lambda: tf.LlamaConfig(**_GATED),
    "mistral": lambda: tf.MistralConfig(**_GATED, sliding_window=6),
    "qwen3": lambda: tf.Qwen3Config(**_GATED),
    "qwen3.5": lambda: tf.Qwen3_5TextConfig(**_QWEN35),
    "qwen3.5-multimodal": lambda: tf.Qwen3_5Config(
        text_config=_QWEN35,
        vision_config={
            "depth": DEPTH,
            "hidden_size": WIDTH,
            "num_heads": 2,
            "intermediate_size": 8,
        },
    ),
    "gemma3": lambda: tf.Gemma3TextConfig(**_GATED, **_SLIDING, final_logit_softcapping=3.0),
    "gemma3-multimodal": lambda: tf.Gemma3Config(
        text_config={**_GATED, **_SLIDING},
        vision_config={**_VISION, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
    ),
    "gemma4": lambda: tf.Gemma4TextConfig(**_GEMMA4),
    "gemma4-multimodal": lambda: tf.Gemma4Config(
        text_config=_GEMMA4,
        vision_config={
            **_VISION,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "position_embedding_size": 8,
        },
    ),
    "mixtral": lambda: tf.MixtralConfig(**_GATED, num_local_experts=4),
    "gpt-oss": lambda: tf.GptOssConfig(
        **_GATED, **_SLIDING, num_local_experts=4, num_experts_per_tok=2
    ),
    "granite": lambda: tf.GraniteConfig(**_GATED, logits_scaling=3.0),
    "gpt2": lambda: tf.GPT2Config(**_COMMON, n_positions=64),
    "bloom": lambda: tf.BloomConfig(**_COMMON),
}


def model(name="llama", seed=0, **changes):
    config = CONFIGS[name]()
    config.update(changes)
    auto = tf.AutoModelForImageTextToText if "multimodal" in name else tf.AutoModelForCausalLM
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        made = auto.from_config(config).eval()
        for path, weight in made.named_parameters():
            if "norm" in path or "ln_" in path:
                weight.add_(0.3 * torch.randn_like(weight))
    made.generation_config.update(pad_token_id=PAD, eos_token_id=EOS)
    return made


def space(width=WIDTH, block=BLOCK, seed=1, names=("north", "east", "south", "west")):
    drawn = torch.randn(width, len(names), generator=torch.Generator().manual_seed(seed))
    return Space(torch.linalg.qr(drawn).Q, names, block)


def forced(*scripts, prompt_length):
    """`generate` arguments under which row i begins with the text scripts[i]."""
    rows = [ids(script) for script in scripts]

    def force(input_ids, scores):
        step = input_ids.shape[1] - prompt_length
        for row, row_scores in enumerate(scores):
            script = rows[row * len(rows) // len(scores)]
            if step < len(script):
                row_scores.fill_(-1e4)[script[step]] = 0
        return scores

    return {"logits_processor": [force]}


def with_adapters(model, targets=("q_proj", "down_proj")):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=list(targets), init_lora_weights=False
    )
    adapted = peft.get_peft_model(model, config)
    adapted.add_adapter("other", config)
    return adapted.eval()
