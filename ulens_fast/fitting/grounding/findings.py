"""What a grounding's fit found, in words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .regression import FEWEST_OF_A_CLASS

_ANSWERS = {"prompt_end": "Without thinking", "think_end": "After a thinking"}


def is_a_clear_gain(found: Mapping[str, Any]) -> bool:
    """Whether one rule's part of `Grounding.report` shows a lead over entropy."""
    return "auroc" in found and found["lead_interval"][0] > 0


def finding(rule: str, found: Mapping[str, Any]) -> str:
    """A few sentences on one rule's part of `Grounding.report`."""
    counts = (
        f"{_ANSWERS[rule]}, the model gave {found['right']} right answers and {found['wrong']} "
        f"wrong ones, in {found['forward_tokens']:,} forward tokens."
    )
    if "auroc" not in found:
        return (
            f"{counts} That is too little to learn from, which takes {FEWEST_OF_A_CLASS} of each, "
            "so such answers cannot be given an `ungrounded`."
        )
    ours, theirs = 100 * found["auroc"], 100 * found["entropy_auroc"]
    low, high = (100 * bound for bound in found["lead_interval"])
    lead = (
        f"{counts} Cross-validated, `ungrounded` has an AUROC of {ours:.1f} and entropy "
        f"{theirs:.1f}: a lead of {ours - theirs:+.1f} [{low:+.1f}, {high:+.1f}]."
    )
    if is_a_clear_gain(found):
        return lead
    return f"{lead} That is no clear gain, so test it on your own answers before you rely on it."
