"""A tiny Llama that says what its prompt's last character tells it to, in every engine.

Each token has one likely successor, so a thinking, a loop or an empty answer comes about with
nothing forced. The blocks add enough to the state to make it depend on the context.
"""

import itertools

import tokenizers
import torch
import transformers as tf

from tests.support import tiny

WIDTH, DEPTH = 128, 5
SCRIPTS = {
    "1": "<think>hm</think>Yes<eos>",
    "2": "No, OK<eos>",
    "3": "<eos>",
    "4": "lal",  # and so on
    "5": "QRS<eos>",  # with much doubt
}
POISON = "!"  # a prompt that ends in it has NaN logits at its first step, and at no other


def tokenizer():
    """As `tiny`'s, with the one merge that llama.cpp insists on, and a chat that is its text."""
    alphabet = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ZZ"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [("Z", "Z")])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<pad>", "<eos>"])
    backend.add_tokens(["<think>", "</think>"])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        eos_token="<eos>",
        chat_template="{{ messages[-1].content }}",
    )


def successors():
    """Token -> the one that follows it."""
    encode = tokenizer().encode
    pairs = (itertools.pairwise(encode(start + text)) for start, text in SCRIPTS.items())
    return dict(itertools.chain.from_iterable(pairs))


def head_for(following, embeddings):
    """[V, D]. It gives `following[token]` a logit of about 9 for a state along that token's."""
    head = 0.05 * torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(1))
    for token, successor in following.items():
        head[successor] += 9.5 / WIDTH * embeddings[token]
    return head


@torch.no_grad()
def model(kind=tf.LlamaConfig):
    words = tokenizer()
    config = kind(
        vocab_size=len(words),
        hidden_size=WIDTH,
        intermediate_size=64,
        num_hidden_layers=DEPTH,
        num_attention_heads=2,
        num_key_value_heads=2,
        max_position_embeddings=256,
        tie_word_embeddings=False,
        initializer_range=0.03,
        bos_token_id=None,
        pad_token_id=None,
        eos_token_id=words.eos_token_id,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        made = tf.AutoModelForCausalLM.from_config(config).eval()
        embeddings = made.model.embed_tokens.weight.normal_()
    # The first coordinate is the poison's alone, and the last block overflows on it. The second is
    # every token's, and keeps the poison from being drawn.
    embeddings[:, :2] = torch.tensor([0, 2])
    made.lm_head.weight.copy_(head_for(successors(), embeddings))
    made.lm_head.weight[words.encode("QRS")] /= 1.8
    embeddings[words.encode(POISON), 0], made.lm_head.weight[words.encode(POISON), 1] = 1, -10
    for block in made.model.layers:
        block.self_attn.o_proj.weight[0] = block.mlp.down_proj.weight[0] = 0
    block.mlp.gate_proj.weight[:, 0] = block.mlp.up_proj.weight[:, 0] = 1e30
    return made


def spaces():
    """The one that is scored, and a further one at another block."""
    return tiny.space(WIDTH, 1), tiny.space(WIDTH, 2, seed=2, names=("up", "down"))
