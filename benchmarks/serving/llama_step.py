"""What `attach` adds to a step of llama.cpp: python -m benchmarks.serving.llama_step GGUF SPACE

Three copies of the model stream the same greedy answer, a token each in turn: one plain, one read
through layer inputs, and one through the callback. It exits with 1 if a lens adds over 1%.
"""

from __future__ import annotations

import argparse
import itertools
import sys
import time
from typing import Any
from unittest import mock

import llama_cpp
import numpy as np

import ulens_fast
from ulens_fast.engines.llama_cpp import tap

PROMPT, TOKENS, TARGET = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10,", 64, 0.01


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf")
    parser.add_argument("space")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--answers", type=int, default=48)
    given = parser.parse_args()
    models: dict[str, Any] = {
        name: llama_cpp.Llama(given.gguf, n_threads=given.threads, verbose=False)
        for name in ("plain", "layer input", "callback")
    }
    ulens_fast.attach(models["layer input"], space=given.space)
    with mock.patch.object(tap, "LAYER_INPUT", ()):
        ulens_fast.attach(models["callback"], space=given.space)

    times: dict[str, list[float]] = {name: [] for name in models}
    orders = itertools.cycle(itertools.permutations(models))
    for _ in range(given.answers):
        options = {"max_tokens": TOKENS, "temperature": 0, "stream": True}
        streams = {name: llm.create_completion(PROMPT, **options) for name, llm in models.items()}
        for step in range(TOKENS):
            texts = set()
            for name in next(orders):
                start = time.perf_counter()
                texts.add(next(streams[name])["choices"][0]["text"])
                times[name] += [time.perf_counter() - start] * (step > 0)  # not the prompt's
            assert len(texts) == 1
        assert all(len(list(stream)) <= 2 for stream in streams.values())

    plain, shares = np.array(times.pop("plain")), []
    print(f"A plain step takes {np.median(plain) * 1e3:.1f} ms.")
    for name, taken in times.items():
        extra = np.array(taken) - plain
        resampled = np.random.default_rng(0).choice(extra, (1000, len(extra)))
        low, high = np.quantile(np.median(resampled, 1), [0.025, 0.975]) / np.median(plain)
        shares.append(np.median(extra) / np.median(plain))
        print(
            f"{name}: {np.median(extra) * 1e6:+.0f} us, {shares[-1]:.2%} ({low:.2%} to {high:.2%})"
        )
    return int(max(shares) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
