"""Drafters for the scripted model, which are right some of the time."""

import json

import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from tests.support import scripted
from tests.support.subjects import scripted_llama

WIDTH = scripted.WIDTH
EAGLE_LAYERS = [1, 3, 4]  # one of them is the further space's too, and the scored one lies between


def _idle_block(prefix, inputs, queries=WIDTH):
    """One that adds nothing to its state."""
    shapes = {
        "self_attn.q_proj": (queries, inputs),
        **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (WIDTH, inputs)),
        "self_attn.o_proj": (WIDTH, WIDTH),
        **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (64, WIDTH)),
        "mlp.down_proj": (WIDTH, 64),
    }
    return {f"{prefix}.{name}.weight": torch.zeros(shape) for name, shape in shapes.items()}


def eagle3(subject):
    """vLLM's settings for one that looks two tokens ahead of the first state that it is given."""
    model, following = scripted.model(), scripted.successors()
    after_next = {a: following[b] for a, b in following.items() if b in following}
    norms = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
    weights = {
        "fc.weight": -torch.eye(WIDTH, 3 * WIDTH),  # so that the last state would not do as well
        **_idle_block("midlayer", 2 * WIDTH),
        **{
            f"{name}.weight": torch.ones(WIDTH)
            for name in ("norm", *(f"midlayer.{n}" for n in norms))
        },
        "lm_head.weight": scripted.head_for(after_next, -model.model.embed_tokens.weight.detach()),
    }
    config = model.config.to_dict() | {
        "architectures": ["Eagle3LlamaForCausalLM"],
        "num_hidden_layers": 1,
        "draft_vocab_size": model.config.vocab_size,
        "eagle_aux_hidden_state_layer_ids": EAGLE_LAYERS,
    }
    (folder := subject.folder / "eagle3").mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")
    return {"method": "eagle3", "model": str(folder), "num_speculative_tokens": 2}


def qwen35_with_mtp(folder):
    """A subject with a multi-token head, which goes by the last token and the model's own head."""

    def config(**options):
        layers = ["full_attention"] * scripted.DEPTH
        return tf.Qwen3_5TextConfig(**options, head_dim=WIDTH // 2, layer_types=layers)

    subject = scripted_llama(folder, scripted.model(config))
    norms = ["norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding"]
    norms += [f"layers.0.{name}_layernorm" for name in ("input", "post_attention")]
    weights = load_file(file := folder / "model" / "model.safetensors") | {
        "mtp.fc.weight": torch.eye(WIDTH, 2 * WIDTH),
        **_idle_block("mtp.layers.0", WIDTH, queries=2 * WIDTH),
        **{f"mtp.{name}.weight": torch.zeros(WIDTH) for name in norms},
        **{f"mtp.layers.0.self_attn.{n}_norm.weight": torch.zeros(WIDTH // 2) for n in "qk"},
    }
    save_file({name: weight.clone() for name, weight in weights.items()}, file)
    config = json.loads((file := folder / "model" / "config.json").read_text())
    file.write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))
    return subject
