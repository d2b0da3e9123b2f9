"""Recognising an answer that repeats itself.

A model is nearly certain of text that it copies, so a loop pulls mean entropy towards zero and
makes the worst answers look like the safest. An answer loops if either holds:

- A passage of up to 256 tokens stands four times back to back, over at least 32 tokens.
- Runs of 8 tokens that have already appeared twice cover half of the answer or of its thinking, and
  at least 12 tokens.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]

# An exact loop, wherever it stands: copies of one passage, back to back.
_COPIES, _SHORTEST_LOOP, _LONGEST_PASSAGE = 4, 32, 256
# A loop with variations, such as a counter: phrases said for the third time fill half the text.
_PHRASE, _FEWEST_STALE = 8, 12
_HASH = np.full(_PHRASE, 0x5851F42D4C957F2D, dtype=np.int64).cumprod()


def is_looping(token_ids: Ids, thinking_steps: int, texts: Callable[[], list[str] | None]) -> bool:
    """Whether an answer's tokens [T], or those of its thinking alone, repeat themselves."""
    stale = _stale(token_ids)
    if np.count_nonzero(stale) < _FEWEST_STALE:
        return False
    if any(p.sum() >= max(_FEWEST_STALE, len(p) / 2) for p in (stale, stale[:thinking_steps])):
        return True
    # An exact loop is stale from its third copy on, which bounds its period.
    longest = max(map(len, stale.tobytes().split(b"\0")))
    return any(
        b"\1" * (max(_COPIES * period, _SHORTEST_LOOP) - period)
        in (token_ids[period:] == token_ids[:-period]).tobytes()
        for period in range(1, min(_LONGEST_PASSAGE, longest // 2) + 1)
    )


def _stale(ids: Ids) -> NDArray[np.bool_]:
    """Which tokens [T] belong to a phrase that has already appeared twice."""
    stale = np.zeros(len(ids), dtype=bool)
    if len(ids) >= _PHRASE:
        phrases = np.correlate(ids, _HASH)  # it wraps around, as a hash should
        ranked = np.sort(phrases)  # many times faster than a stable sort, which few answers need
        if not np.count_nonzero(ranked[2:] == ranked[:-2]):
            return stale
        order = np.argsort(phrases, kind="stable")
        starts = order[2:][phrases[order[2:]] == phrases[order[:-2]]]
        stale[starts[:, None] + np.arange(_PHRASE)] = True
    return stale
