"""A policy that has just been fitted, as text."""

from __future__ import annotations

import decimal
import math
from collections.abc import Iterator

from ..core.policy import Policy
from ..core.signals import reads_grounding
from ..evaluation.calibrating import share_of, shares_accepted


def policy_lines(policy: Policy) -> Iterator[str]:
    """What it was fitted on, and with labels, what could be accepted at several error rates."""
    counts = policy.calibration
    judged = counts["usable"] + counts["trained"]
    yield f"{judged:,} of {counts['answers']:,} answers can be judged by their signal."
    if left_out := ", ".join(f"{why} {count:,}" for why, count in counts["left_out"].items()):
        yield f"Left out, and always deferred: {left_out}."
    if counts["trained"]:
        yield f"The combined signal learned from {counts['trained']:,}, and the rest certify it."
    if overridden := ", ".join(f"{why} {n:,}" for why, n in counts["overridden"].items()):
        yield f"Overridden, and judged like the rest: {overridden}."
    if policy.signal is None:
        yield (
            "Nothing shows whose score this is, so the policy takes plain numbers and no trace. "
            "If it is the U-lens score, add --signal score."
        )
    elif policy.space_id is None:
        yield "The answers name no space_id, so the policy cannot refuse another space."
    elif policy.space is None:
        yield f"Space {policy.space_id} is not at hand. Give --space for the policy to carry."
    if reads_grounding(policy.signal, policy.combination) and policy.grounding is None:
        yield "The answers' grounding is not at hand. Give --grounding for the policy to carry."
    if policy.defer is None:
        yield f"{counts['usable_wrong']:,} of {counts['usable']:,} are wrong or have no label."
        shares = shares_accepted(policy)
        yield "\n  At most wrong" + "".join(f"{f'{100 * rate:.3g}%':>7}" for rate in shares)
        yield "  Accepted     " + "".join(f"{share:7.0%}" for share in shares.values()) + "\n"


def outcome_lines(policy: Policy) -> list[str]:
    """What it will do. One that defers every answer says so last."""
    counts = policy.calibration
    if policy.max_error is None or policy.confidence is None:
        promise = "with no labels, that promises no error rate"
    else:
        rate, confidence = 100 * policy.max_error, 100 * policy.confidence
        promise = f"at most {rate:g}% wrong, with {confidence:g}% confidence"
    if policy.threshold > -math.inf:
        # Rounding up would take in values that were not certified.
        shown = decimal.Context(6, decimal.ROUND_FLOOR).create_decimal(policy.threshold)
        values = "scores" if policy.signal in (None, "score") else policy.signal
        share = share_of(policy, counts["accepted"])
        here = f"Here that accepts {share:.0%} of the answers"
        if policy.defer is None:
            here += (
                f"; {counts['accepted_wrong']:,} of the {counts['accepted']:,} checked are wrong"
            )
        elif counts["accepted"] == counts["usable"]:
            here += ", which is all that can be judged: the signal defers none of these"
        return [f"Accept {values} up to {shown}: {promise}.", f"{here}."]
    if policy.defer is not None:
        return ["No threshold comes nearer to that share, so the policy defers every answer."]
    lowest = math.ceil(1000 * counts["lowest_max_error"]) / 1000
    reach = (
        f"These answers support --max-error {lowest:g}" if lowest < 1 else "No bound is in reach"
    )
    return [
        f"{reach}; more answers, or a better --signal, give tighter bounds.",
        f"Nothing can be certified as {promise}, so the policy defers every answer.",
    ]
