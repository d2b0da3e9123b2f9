"""The plugin under vLLM's CUDA graphs: its scores, its tokens and its syncs.

Each engine has a process to itself, and runs its scheduler and worker there. Its batches then
depend on no timing, so two engines take the same steps.
"""

import multiprocessing
import os
import random
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from tests.support import oracle
from ulens_fast import Space

from . import subjects
from .stage import REAL, report, require_memory, skip
from .timing import counting_replays
from .vllm_setup import prepare

_VARIABLES = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Not "error": the plugin would catch that, and a sync would show only as null scores.
    "VLLM_GPU_SYNC_CHECK": "warn",
    "TRITON_F32_DEFAULT": "ieee",  # or attention in float32 rounds to TF32
}
_SYNC_WARNINGS = ("called a synchronizing CUDA operation", "may be silently synchronous")
# Prompts of over 32 tokens are read in chunks.
_OPTIONS = {"max_model_len": 256, "max_num_seqs": 24, "max_num_batched_tokens": 32, "seed": 0}
_OPTIONS |= {"kv_cache_memory_bytes": 2**26}
_ON_A_GPU = {"gpu_memory_utilization": 0.05}
_ON_A_CPU = {"enforce_eager": True, "block_size": 32, "kernel_config": {"enable_jit_warmup": False}}
_SAMPLING = (
    {"temperature": 0},
    {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
    {"temperature": 0, "repetition_penalty": 1.3, "logit_bias": {7: 2.0}},
    {"temperature": 1.5},
)


@dataclass
class Served:
    prompts: list
    tokens: list
    ulens: list
    syncs: int
    replays: int


def compare():
    folder, space = prepare("scored")
    require_memory(4)
    os.environ.update(_VARIABLES)
    model = subjects.model("scored", "cpu", torch.float32)
    model.save_pretrained(folder)
    plugin = {"additional_config": {"ulens": {"space": space, "think_end": None}}}

    for dtype in ("float32", "bfloat16") if REAL else ("float32",):
        on = _serve_apart(folder, dtype=dtype, **plugin)
        error = largest_error(on, model, Space.load(space))
        figure = f"{error:.1e}, over {sum(map(len, on.tokens))} steps and {on.replays} replays"
        report(f"vllm-{dtype}-scores", error, figure)

        off = _serve_apart(folder, dtype=dtype)
        changed = _differing(on, off)
        figure = f"{changed} of {len(on.tokens)}"
        if changed:
            again = _differing(off, _serve_apart(folder, dtype=dtype))
            figure += f"; between two runs without it, {again} differ"
        report(f"vllm-{dtype}-tokens", changed, figure)
        if dtype == "float32":
            report("vllm-syncs", on.syncs - off.syncs, f"{on.syncs} with it, {off.syncs} without")
    for claim in () if REAL else ("scores", "tokens"):
        skip(f"vllm-bfloat16-{claim}", "a rehearsal has time for one dtype")


def _differing(one, other):
    return sum(a != b for a, b in zip(one.tokens, other.tokens, strict=True))


def largest_error(served, model, space):
    """Absolute for a step's readings, and relative for the score. A null gives NaN."""
    errors = []
    for prompt, tokens, ulens in zip(served.prompts, served.tokens, served.ulens, strict=True):
        if ulens is None or ulens["score"] is None:
            return np.nan
        want = oracle.steps(model, space, prompt, tokens)
        for name in ("entropy", "alignment", "cone"):
            errors.append(abs(np.array(ulens["steps"][name], float) - want[name][:-1]).max())
        errors.append(abs(ulens["score"] / (want["cone"][0] * want["entropy"][:-1].mean()) - 1))
    return np.max(errors)


def _serve_apart(folder, **options):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_serve, folder, options).result()


def _serve(folder, options):
    os.environ["VLLM_CACHE_ROOT"] += f"/{os.getpid()}"  # so that each compiles for itself
    from vllm import LLM, SamplingParams

    if REAL and options["dtype"] == "float32":  # which FlashAttention does not take
        options["attention_backend"] = "TRITON_ATTN"
    llm = LLM(folder, **_OPTIONS, **(_ON_A_GPU if REAL else _ON_A_CPU), **options)
    steps = {"ulens_steps": True} if "additional_config" in options else None
    draw, longest = random.Random(0), 48 if REAL else 4
    prefix = draw.choices(range(2, 4096), k=40)

    def generate(count):
        """The outputs and the syncs. Answers end at different steps, so batches get padded."""
        prompts = [prefix * (n % 2) + draw.choices(range(2, 4096), k=1 + n) for n in range(count)]
        params = [
            SamplingParams(
                max_tokens=draw.randint(2, longest), seed=n, extra_args=steps, **_SAMPLING[n % 4]
            )
            for n in range(count)
        ]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            outputs = llm.generate(
                [{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False
            )
        return outputs, sum(text in str(w.message) for w in caught for text in _SYNC_WARNINGS)

    outputs, _ = generate(4 if REAL else 1)  # what happens only once is not a step's sync
    with counting_replays() as replays:
        more, syncs = generate(44 if REAL else 4)
    assert replays.called or not REAL, "vLLM replayed no CUDA graph."

    llm.apply_model(lambda model: model.logits_processor.register_forward_hook(_planted_sync))
    planted, noticed = generate(1)
    assert noticed >= len(planted[0].outputs[0].token_ids), "A planted sync was not counted."

    answers = [output.outputs[0] for output in outputs + more]
    return Served(
        [output.prompt_token_ids for output in outputs + more],
        [list(answer.token_ids) for answer in answers],
        [getattr(answer, "ulens", None) for answer in answers],
        syncs,
        replays.call_count,
    )


def _planted_sync(_module, _inputs, logits):
    logits[0, 0].item()
    if not REAL:
        warnings.warn(_SYNC_WARNINGS[0], stacklevel=1)
