"""Models to serve, each with a transformers lens that says what its scores should be."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import scripted, tiny
from tests.support.groundings import random_grounding
from ulens_fast import Lens, Policy, attach
from ulens_fast.core.summary import Summary


@dataclass
class Subject:
    name: str
    lens: Lens
    folder: Path
    tokenizer: object

    @property
    def space(self):
        return str(self.folder / "space.safetensors")

    @property
    def weights(self):
        return self.trace([1], [1]).weights

    def policy(self, limit):
        """Saves one that accepts scores up to about `limit`, and returns it with its file."""
        scores = np.linspace(0, 2 * limit, 400)
        known = {"space_id": self.lens.space.id, "readout_at": "prompt_end", "quantization": "none"}
        known["weights"] = self.weights
        answers = [Summary(score=score, has_nan=False, **known) for score in scores]
        fitted = Policy.fit(answers, scores > limit, max_error=0.1)
        fitted.save(self.folder / "policy.json")
        return fitted, str(self.folder / "policy.json")

    def prompt(self, text, chat):
        if not chat:
            return self.tokenizer.encode(text)
        messages = [{"role": "user", "content": text}]
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    def trace(self, prompt, response, finish_reason=None):
        return self.lens.score([list(prompt)], [list(response)], [finish_reason])[0]

    def check(self, ulens, prompt, response, finish_reason, weights=None):
        """Returns the teacher-forced trace. `weights` names those of an edited copy."""
        want = self.trace(prompt, response, finish_reason)
        assert len(want) == len(response)
        for name in ("score", "mean_entropy", "readout_cone", "readout_shares"):
            assert ulens[name] == pytest.approx(getattr(want, name), rel=1e-3), name
        for name in ("readout_at", "dominant", "thinking_steps", "finish_reason", "space_id"):
            assert ulens[name] == getattr(want, name), name
        assert ulens["peak_alignment"] == pytest.approx(want.peak_alignment, abs=1e-4)
        assert ulens["ungrounded"] == pytest.approx(want.summary()["ungrounded"], abs=2e-3)
        judged = not ulens["flags"]  # a teacher-forced pass cannot see that an answer was forced
        assert ulens["percentile"] == pytest.approx(want.percentile if judged else None, abs=0.02)
        assert ulens["kinds"] == pytest.approx(want.kinds if judged else None, abs=0.05)
        assert "shares" not in ulens
        assert ulens["quantization"] == "none"
        assert ulens["weights"].partition("-")[0] == (weights or want.weights).partition("-")[0]
        assert ulens["baselines"].keys() == want.baselines.keys()
        for name, value in ulens["baselines"].items():
            assert value == pytest.approx(want.baselines[name], rel=1e-3), name
        return want


def smol_lm(folder):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    lens = attach(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
    lens.space.save(folder / "space.safetensors")
    return Subject(name, lens, folder, AutoTokenizer.from_pretrained(name))


def tiny_qwen3(folder):
    """vLLM has a class of its own for Qwen3, which fuses the residual into the next norm."""
    model = tiny.model(
        "qwen3", head_dim=32, num_key_value_heads=2, vocab_size=len(tiny.tokenizer())
    )
    model.save_pretrained(folder / "model")
    tiny.tokenizer().save_pretrained(folder / "model")
    # In the first half, so that a pipeline has to pass the state on.
    tiny.space(block=1).save(folder / "space.safetensors")
    lens = attach(model, tiny.tokenizer(), space=folder / "space.safetensors")
    return Subject(str(folder / "model"), lens, folder, tiny.tokenizer())


def scripted_llama(folder, model=None):
    """With DeepConf, a further space and a grounding, as `everything` has a server give them."""
    model, tokenizer, (space, further) = (
        model or scripted.model(),
        scripted.tokenizer(),
        scripted.spaces(),
    )
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    space.provenance["model"] = str(folder / "model")
    space.save(folder / "space.safetensors")
    further.save(folder / "further.safetensors")
    (grounding := random_grounding(model, space.block)).save(folder / "grounding.safetensors")
    options = {"deepconf": True, "extra": {"more": further}, "grounding": grounding}
    lens = attach(model, tokenizer, space=space, **options)
    return Subject(str(folder / "model"), lens, folder, tokenizer)


def retrained_copy(subject):
    """The folder of `scripted_llama`'s model after a little training of one matrix."""
    model, folder = scripted.model(), subject.folder / "retrained" / "model"
    weight = model.model.layers[2].self_attn.v_proj.weight.data
    weight += 0.003 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(folder)
    subject.tokenizer.save_pretrained(folder)
    return folder


def everything(subject):
    """A server's settings for `scripted_llama`. The policy accepts a script that is sure."""
    sure, unsure = (
        subject.trace(subject.prompt(p, False), subject.prompt(scripted.SCRIPTS[p], False)).score
        for p in "25"
    )
    return {
        "space": subject.space,
        "policy": subject.policy((sure + unsure) / 2)[1],
        "grounding": str(subject.folder / "grounding.safetensors"),
        "deepconf": True,
        "allow_traces": True,
        "extra": {"more": str(subject.folder / "further.safetensors")},
    }
