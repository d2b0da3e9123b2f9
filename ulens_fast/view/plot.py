"""A trace as a matplotlib figure."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..core.reading import Floats
from ..core.trace import Trace
from ..extras import require_extra
from .captions import COLOURS, printable

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_DASHES = ("-", "--", ":", "-.")


def plot_trace(trace: Trace, ax: Axes | None, smoothing: int) -> Axes:
    """See `Trace.plot`."""
    if not isinstance(smoothing, (int, np.integer)) or smoothing < 1:
        raise ValueError(f"smoothing must be a whole number from 1, not {smoothing!r:.60}.")
    if ax is None:
        require_extra("plot", "matplotlib")
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(7, 3), layout="constrained")[1]

    tokens, shares = np.arange(len(trace)), trace.token_shares
    handles: list[Artist] = []
    for kind, name in enumerate(trace.names):
        lap, place = divmod(kind, len(COLOURS))
        line = _smoothed(shares[:, kind], smoothing)
        handles += ax.plot(tokens, line, _DASHES[lap], color=COLOURS[place], label=_plain(name))
    behind, entropy = ax.twinx(), _smoothed(trace.entropy, smoothing)
    handles.append(
        behind.fill_between(tokens, entropy, color="0.5", alpha=0.2, linewidth=0, label="entropy")
    )
    if trace.thinking_steps:
        end = trace.thinking_steps - 1
        handles.append(ax.axvline(end, color="0.4", ls="--", linewidth=1, label="end of thinking"))
    if trace.flags:
        ax.set_title(f"Flagged: {_plain(', '.join(trace.flags))}", loc="left", fontsize="small")
    ax.set(xlabel="generated token", ylabel="share", xlim=(0, max(1, len(trace) - 1)))
    ax.set_ylim(bottom=0)
    behind.set_ylim(bottom=0)
    behind.set_ylabel("entropy (nats)")
    labels = [str(handle.get_label()) for handle in handles]
    below: dict[str, Any] = {
        "loc": "upper center",
        "bbox_to_anchor": (0.5, 0),
        "borderaxespad": 4.5,
    }
    ax.legend(handles, labels, ncols=3, frameon=False, fontsize="small", **below)
    ax.figure.sca(ax)
    return ax


def _smoothed(values: Floats, width: int) -> NDArray[np.float64]:
    """The mean of the finite values among the `width` around each. A NaN stays a gap."""
    finite = np.isfinite(values)
    first = np.arange(len(values)) - width // 2
    low, high = first.clip(0), (first + width).clip(max=len(values))
    sums = np.append(0, np.where(finite, values, 0).cumsum(dtype=np.float64))
    counts = np.append(0, finite.cumsum())
    return np.where(finite, (sums[high] - sums[low]) / (counts[high] - counts[low]).clip(1), np.nan)


def _plain(text: str) -> str:
    return printable(text).replace("$", r"\$")  # or it would be read as mathematics
