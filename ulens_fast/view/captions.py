"""What every picture of a trace shares: the kinds' colours, and the words about its score."""

from __future__ import annotations

from ..core.flags import FLAGS
from ..core.trace import Trace

# Chosen to stay apart under the three kinds of dichromacy, on white and on black. The first four
# are the farthest apart. Beyond eight, they repeat with another line style.
COLOURS = ("#0078f0", "#c38700", "#c32d4b", "#785a96", "#e1784b", "#9687e1", "#b487a5", "#a54b00")


def colour_of(kind: int) -> str:
    """The colour of the direction with this index."""
    return COLOURS[kind % len(COLOURS)]


def answer_shares(trace: Trace) -> dict[str, float]:
    """At the readout if the model thought, since those at the prompt's end say little."""
    if trace.readout_at == "think_end":
        return trace.readout_shares
    return dict(zip(trace.names, trace.shares.mean(0).tolist(), strict=True))


def standing_line(trace: Trace) -> str:
    """The percentile, and after a thinking the kind of doubt. A view opens with it."""
    if trace.percentile is None or trace.kinds is None:
        if trace.flags or trace.has_nan:
            return "No percentile, since the score does not describe this answer."
        return "No percentile without a reference; `ulens-fast fit --reference` makes one."
    line = f"As a whole, more doubtful than {trace.percentile:.0%} of this model's usual answers."
    if (kind := trace.dominant) is not None:
        return f"{line} Kind of doubt: {kind}, {trace.kinds[kind]:.1f} deviations above the usual."
    return line + " No kind of doubt stands out." * bool(trace.thinking_steps)


def score_line(trace: Trace) -> str:
    """The score with its two factors, and any `ungrounded`, as sentences."""
    steps = f"{trace.thinking_steps} thinking" if trace.thinking_steps else len(trace)
    return (
        f"Score {trace.score:.2f} = cone {trace.readout_cone:.2f} x mean entropy "
        f"{trace.mean_entropy:.2f} over {steps} steps. Higher means more likely wrong."
    ) + _on_the_sources(trace)


def _on_the_sources(trace: Trace) -> str:
    if trace.ungrounded is None:
        return ""
    rank = trace.ungrounded_percentile
    usual = "" if rank is None else f", above {rank:.0%} of the usual answers"
    return (
        f" Ungrounded {trace.ungrounded:+.1f}{usual}. Higher means that the prompt's sources less "
        "likely support it."
    )


def where_shares_are(trace: Trace) -> str:
    """Where `answer_shares` took them, in words."""
    return "where the thinking ends" if trace.thinking_steps else "averaged over the answer"


def warnings_about(trace: Trace) -> list[str]:
    """What a reader must know before trusting the score: a cut-off, and each flag."""
    cut_off = ["The answer was cut off before its end."]
    flagged = [f"Flagged {flag}: {FLAGS.get(flag, 'see the manual.')}" for flag in trace.flags]
    return cut_off * (trace.finish_reason in ("length", "aborted")) + flagged
