"""What a report comes to: the best signal, how sure that is, and the policy to fit next.

The controls do not compete, and "combined" must lead by a point, since a policy spends half its
labels on it. The best signal beats guessing by Mann and Whitney's test at 2.5% over the number of
signals tried, with ten right and ten wrong answers at least. The policy is for the lowest listed
error rate that accepts a quarter of the answers, or else the most that any does. Where none accepts
any, or there are no labels, it is `--defer 0.2`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import Any

from ..core.calibration import Labels, Values
from ..core.signals import COMBINED, SIGNALS
from .bootstrap import CONFIDENCE, compare
from .calibrating import calibration_set, policy_for, rules_of, shares_accepted
from .labelled import LabelledAnswer

_CONTROLS = ("random_basis", "random_cone")
_COMBINED_MUST_LEAD_BY = 0.01  # since a policy spends half its labels on learning it
_FEWEST_OF_A_CLASS = 10  # with fewer right or wrong answers, the bootstrap's intervals collapse
_WORTH_ACCEPTING, _DEFERRED = 0.25, 0.2


def best_signal(
    scores: Mapping[str, Values], wrong: Labels, questions: Sequence[str], raw: Mapping[str, Any]
) -> dict[str, Any]:
    """The verdict on methods whose `raw` metrics are known. report.py lists its keys."""
    merits = {
        name: found["auroc"]["value"] - _COMBINED_MUST_LEAD_BY * (name == COMBINED)
        for name, found in raw.items()
        if name not in _CONTROLS
    }
    ranked = sorted(merits, key=lambda name: -round(merits[name], 9))
    paired = compare({name: scores[name] for name in ranked}, wrong, questions)
    best, *others = (paired[name]["auroc"] for name in ranked)
    return {
        "best": ranked[0],
        "auroc": best["value"],
        "interval": best["interval"],
        "beats_chance": _beats_chance(best["value"], wrong, len(set(questions)), len(ranked)),
        "leads": {
            name: {"lead": found["lead"], "lead_interval": found["lead_interval"]}
            for name, found in zip(ranked[1:], others, strict=True)
        },
    }


def _beats_chance(auroc: float, wrong: Labels, questions: int, tried: int) -> bool:
    """Mann and Whitney's test, for the best of `tried` signals. A question counts once."""
    errors, rights = questions * wrong.mean(), questions * (1 - wrong.mean())
    if min(errors, rights) < _FEWEST_OF_A_CLASS:
        return False
    by_luck = NormalDist(0.5, math.sqrt((questions + 1) / (12 * errors * rights)))
    return by_luck.cdf(auroc) > 1 - (1 - CONFIDENCE) / 2 / tried


def next_policy(answers: Sequence[LabelledAnswer], ranked: Sequence[str]) -> dict[str, Any] | None:
    """The options of a `calibrate` that accepts something, or None if no answer can be judged.

    Args:
        answers: All those of the report.
        ranked: Its methods, the best first. It is empty if there are no labels.
    """
    rules = Counter(rules_of(answers))
    if not rules:
        return None
    rule = {"readout_at": rules.most_common(1)[0][0]} if len(rules) > 1 else {}
    signals = [name for name in ("score" if n == "ulens" else n for n in ranked) if name in SIGNALS]
    # The signal is chosen on the answers that will certify it. With the usual 10% of risk shared
    # among all that might have been chosen, the bound still holds with 90% confidence.
    aim = {"confidence": math.ceil(1000 - 100 / len(signals)) / 1000} if len(signals) > 1 else {}
    for signal in signals:
        try:
            chosen = calibration_set(answers, rule.get("readout_at"))
            shares = shares_accepted(policy_for(chosen, max_error=0.5, signal=signal, **aim))
        except ValueError:  # such as for a combined signal that cannot be learned here
            continue
        enough = min(_WORTH_ACCEPTING, max(shares.values()))
        if enough:
            rate = next(rate for rate, share in shares.items() if share >= enough)
            return {**_named(answers, signal), "max_error": rate, **aim, **rule}
        if signal != COMBINED:
            return {**_named(answers, signal), "defer": _DEFERRED, **rule}
    return {"defer": _DEFERRED, **rule}


def _named(answers: Sequence[LabelledAnswer], signal: str) -> dict[str, str]:
    """Naming a bare column "score" would claim that it is the U-lens."""
    return {} if signal == "score" and not all(a.is_ours for a in answers) else {"signal": signal}
