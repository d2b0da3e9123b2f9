"""Models to serve, each with a transformers lens that says what its scores should be."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support import tiny
from ulens_fast import Lens, attach


@dataclass
class Subject:
    name: str
    lens: Lens
    folder: Path

    @property
    def space(self):
        return str(self.folder / "space.safetensors")

    def trace(self, prompt, response, finish_reason=None):
        return self.lens.score([list(prompt)], [list(response)], [finish_reason])[0]

    def check(self, ulens, prompt, response, finish_reason):
        """Returns the teacher-forced trace."""
        want = self.trace(prompt, response, finish_reason)
        assert len(want) == len(response)
        for name in ("score", "mean_entropy", "readout_cone", "readout_shares"):
            assert ulens[name] == pytest.approx(getattr(want, name), rel=1e-3), name
        for name in ("readout_at", "dominant", "thinking_steps", "finish_reason", "space_id"):
            assert ulens[name] == getattr(want, name), name
        assert ulens["peak_alignment"] == pytest.approx(want.peak_alignment, abs=1e-4)
        judged = not ulens["flags"]  # a teacher-forced pass cannot see that an answer was forced
        assert ulens["percentile"] == pytest.approx(want.percentile if judged else None, abs=0.02)
        assert ulens["kinds"] == pytest.approx(want.kinds if judged else None, abs=0.05)
        assert ulens["shares"] == ulens["readout_shares"]
        for name, value in ulens["baselines"].items():
            assert value == pytest.approx(want.baselines[name], rel=1e-3), name
        return want


def smol_lm(folder):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    lens = attach(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32))
    lens.space.save(folder / "space.safetensors")
    return Subject(name, lens, folder)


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
    return Subject(str(folder / "model"), lens, folder)
