"""Finding the prompts that begin alike, so that a model reads their start only once."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

# A start takes a pass of its own, and splits the batches. That is worth about so many tokens.
_COST_OF_A_START = 128
_LARGEST_GROUP = 256  # which keeps the search linear


def shared_start(prompts: Sequence[Sequence[int]]) -> list[int]:
    """The tokens with which all the prompts begin. Each keeps its last token for itself."""
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    return [ids[0] for ids in itertools.takewhile(lambda ids: len(set(ids)) == 1, columns)]


def sharing_groups(prompts: dict[int, Sequence[int]]) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the start and the keys of each group, in the grouping that saves the most tokens.

    A prompt that gains nothing by a group is in none.
    """
    keys = sorted(prompts, key=lambda key: list(prompts[key]))  # so that each group is a run
    ordered = [prompts[key] for key in keys]
    with_next = np.array([len(shared_start(pair)) for pair in itertools.pairwise(ordered)], int)
    # Of the first n prompts: the most that they can save, and the size of their last group.
    saved, size = np.zeros(len(keys) + 1, int), np.ones(len(keys) + 1, int)
    for n in range(2, len(keys) + 1):
        sizes = np.arange(2, min(n, _LARGEST_GROUP) + 1)
        shared = np.minimum.accumulate(with_next[n - sizes])
        totals = saved[n - sizes] + (sizes - 1) * shared - _COST_OF_A_START
        saved[n] = saved[n - 1]
        if totals.max() > saved[n]:
            saved[n], size[n] = totals.max(), sizes[totals.argmax()]
    end = len(keys)
    while end:
        first = end - size[end]
        if size[end] > 1:
            yield shared_start([ordered[first], ordered[end - 1]]), keys[first:end]
        end = first
