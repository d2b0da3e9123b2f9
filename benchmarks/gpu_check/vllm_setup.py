"""What the two vLLM stages share: the environment, and a model's folder."""

import os
from importlib import metadata
from pathlib import Path

from ..serving.launch import VLLM_OFFLINE
from . import subjects
from .stage import REAL, give_up

_ON_A_CPU = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}


def prepare(name):
    """Returns the model's folder and its space's file. Call it before vLLM is imported."""
    try:
        metadata.version("vllm")
    except metadata.PackageNotFoundError:
        give_up("vLLM is not installed")
    os.environ.update(VLLM_OFFLINE, VLLM_CACHE_ROOT=os.path.abspath("vllm-cache"))
    os.environ.pop("VLLM_PLUGINS", None)
    if not REAL:
        os.environ.update(_ON_A_CPU)
        (info := Path("cpu_standins-0.dist-info")).mkdir(exist_ok=True)
        (info / "METADATA").write_text("Name: cpu_standins\nVersion: 0\n")
        (info / "entry_points.txt").write_text(
            "[vllm.general_plugins]\ncpu_standins = tests.support.vllm.cpu_standins:register\n"
        )

    folder, config = os.path.abspath(name), subjects.config(name)
    config.architectures = ["Qwen3ForCausalLM"]
    config.save_pretrained(folder)
    subjects.tokenizer(config.vocab_size).save_pretrained(folder)
    subjects.space(config).save(f"{folder}.space")
    return folder, f"{folder}.space"
