"""A trace as a matplotlib figure."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.reading import Floats
from ..core.trace import Trace
from ..extras import require_extra
from .captions import COLOURS, colour_of, printable

_DASHES = ("-", "--", ":", "-.")


def plot_trace(trace: Trace, ax: Any, smoothing: int) -> Any:
    """See `Trace.plot`."""
    if not isinstance(smoothing, (int, np.integer)) or smoothing < 1:
        raise ValueError(f"smoothing must be a whole number from 1, not {smoothing!r:.60}.")
    if ax is None:
        require_extra("plot", "matplotlib")
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(7, 3), layout="constrained")[1]

    tokens, shares = np.arange(len(trace)), trace.token_shares
    handles = []
    for kind, name in enumerate(trace.names):
        style = {"color": colour_of(kind), "linestyle": _DASHES[kind // len(COLOURS)]}
        handles += ax.plot(
            tokens, smoothed(shares[:, kind], smoothing), label=_plain(name), **style
        )
    behind, entropy = ax.twinx(), smoothed(trace.entropy, smoothing)
    handles.append(
        behind.fill_between(tokens, entropy, color="0.5", alpha=0.2, linewidth=0, label="entropy")
    )
    if trace.thinking_steps:
        style = {"color": "0.4", "linestyle": "--", "label": "end of thinking"}
        handles.append(ax.axvline(trace.thinking_steps - 1, linewidth=1, **style))
    if trace.flags:
        ax.set_title(f"Flagged: {_plain(', '.join(trace.flags))}", loc="left", fontsize="small")
    ax.set(xlabel="generated token", ylabel="share", xlim=(0, max(1, len(trace) - 1)))
    ax.set_ylim(bottom=0)
    behind.set_ylim(bottom=0)
    behind.set_ylabel("entropy (nats)")
    labels = [handle.get_label() for handle in handles]
    place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": 4.5}
    ax.legend(handles, labels, ncols=3, frameon=False, fontsize="small", **place)
    ax.figure.sca(ax)
    return ax


def smoothed(values: Floats, width: int) -> NDArray[np.float64]:
    """The mean of the finite values among the `width` around each. A NaN stays a gap."""
    finite = np.isfinite(values)
    first = np.arange(len(values)) - width // 2
    low, high = first.clip(0), (first + width).clip(max=len(values))
    sums, counts = (
        np.concatenate([[0], np.cumsum(parts, dtype=np.float64)])
        for parts in (np.where(finite, values, 0), finite)
    )
    return np.where(finite, (sums[high] - sums[low]) / (counts[high] - counts[low]).clip(1), np.nan)


def _plain(text: str) -> str:
    return printable(text).replace("$", r"\$")  # or it would be read as mathematics
