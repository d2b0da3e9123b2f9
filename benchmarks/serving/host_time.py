"""Host time that each plugin adds to a step of 256 requests: python -m benchmarks.serving.host_time

It needs vLLM, and not SGLang. Each stage runs with the plugin and without, and the engines take
turns. The model is left out, and so is the kernel's arithmetic, which on a GPU is not the host's.
With no GPU, the launch is the CPU kernel's, after the checks that a GPU's gets. It exits with 1 if
a total of vLLM's is over 150 microseconds, or one of SGLang's is over vLLM's.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence

import numpy as np
import torch

from . import host_time_sglang, host_time_vllm
from .timing import GROUNDED, SETTINGS, Stages

ROUNDS, TARGET = 60, 150


def totals_of(engine: str, rounds: Sequence[Stages]) -> np.ndarray:
    """Prints each stage's median. Returns each round's total without streaming and with, [R, 2]."""
    totals = np.cumsum([[sum(part.values()) for part in one] for one in rounds], 1)
    stages = [every | streamed for every, streamed in rounds]
    medians = {name: np.median([one[name] for one in stages]) for name in stages[0]}
    medians["total"], medians["total if every request streams"] = np.median(totals, 0)
    for name, microseconds in medians.items():
        print(f"{engine:18}{name:45}{microseconds:6.0f} us")
    return totals


def main() -> int:
    torch.set_num_threads(1)
    engines = {"vLLM": host_time_vllm, "SGLang": host_time_sglang}
    ways = [(name, settings) for name in engines for settings in (SETTINGS, GROUNDED)]
    rounds = [[engines[name].stages(settings) for name, settings in ways] for _ in range(ROUNDS)]
    titles = [name + (", grounded" if settings.grounding else "") for name, settings in ways]
    vllm, vllm_grounded, sglang, sglang_grounded = map(totals_of, titles, zip(*rounds, strict=True))
    for name, more in zip(engines, (vllm_grounded / vllm, sglang_grounded / sglang), strict=True):
        whole, streamed = np.median(more, 0) - 1
        print(f"A grounding adds {whole:.1%} to {name}'s time, or {streamed:.1%} if all stream.")
    ratios = np.median(sglang / vllm, 0)  # within a round, since the machine's speed drifts
    print(f"SGLang takes {ratios[0]:.2f} of vLLM's time, or {ratios[1]:.2f} if all stream.")
    return int(np.median(vllm, 0).max() > TARGET or ratios.max() > 1)


if __name__ == "__main__":
    sys.exit(main())
