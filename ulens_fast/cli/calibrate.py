"""Find the score below which answers can be accepted with a guaranteed error rate."""

from __future__ import annotations

import argparse
import decimal
import json
import math
import sys
from pathlib import Path

from ..core.policy import Policy
from ..core.space import Space
from ..core.trace import READOUT_RULES
from ..evaluation.calibrating import calibrate
from ..view.report_text import unlabelled_advice
from ..view.text import printable
from .options import require_writable

_BULKY = ("space", "space_sketch")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    parser.add_argument(
        "answers", type=Path, help="a folder made by eval, or scored and labelled .jsonl or .csv"
    )
    parser.add_argument(
        "--max-error",
        type=float,
        required=True,
        metavar="RATE",
        help="the share of accepted answers that may be wrong, such as 0.1",
    )
    parser.add_argument("--confidence", type=float, default=0.9, help="default: %(default)s")
    parser.add_argument(
        "--readout-at",
        choices=READOUT_RULES,
        help="which answers to fit on, if some were read after thinking and some without",
    )
    parser.add_argument(
        "--space", metavar="FILE", help="the scores' space, if it is not bundled, cached or a run's"
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="where to save the policy"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    """Carries the command out, and prints its result."""
    output = arguments.output
    require_writable(output, "--output", arguments.answers, arguments.space)
    space = arguments.space and Space.load(arguments.space)
    bound = arguments.max_error, arguments.confidence
    found = calibrate(arguments.answers, *bound, arguments.readout_at, space)
    if output is not None:
        found.policy.save(output)

    treatment = "are counted wrong, which lowers the threshold"
    advice = [unlabelled_advice(found.unlabelled, treatment)] * bool(found.unlabelled)
    if arguments.json:
        print(*advice, end="\n" * len(advice), file=sys.stderr)
        fields = {n: v for n, v in found.policy.to_dict().items() if n not in _BULKY}
        counts = {"questions": found.questions, "unlabelled": found.unlabelled}
        print(json.dumps({"certified": fields["threshold"] is not None, **counts, **fields}))
        return
    lines = [f"{found.questions:,} questions, one answer each, of {found.answers:,} answers."]
    lines += [*advice, *_text(found.policy), *[f"Saved to {output}"] * (output is not None)]
    print(printable("\n".join(lines)))


def _text(policy: Policy) -> list[str]:
    counts = policy.calibration
    promise = (
        f"at most {100 * policy.max_error:g}% wrong, with {100 * policy.confidence:g}% confidence"
    )
    lines = [
        f"{counts['usable']:,} of {counts['answers']:,} answers can be judged by their score; "
        f"{counts['usable_wrong']:,} of those are wrong or have no label."
    ]
    if left_out := ", ".join(f"{why} {count:,}" for why, count in counts["left_out"].items()):
        lines.append(f"Left out, and always deferred: {left_out}.")
    if policy.allows_forced:
        lines.append(f"{counts['forced']:,} were forced, so such answers are judged like the rest.")
    if policy.space_id is None:
        lines.append("The answers name no space_id, so the policy cannot refuse another space.")
    elif policy.space is None:
        lines.append(
            f"Space {policy.space_id} is not at hand. Give --space for the policy to carry."
        )
    if policy.threshold > -math.inf:
        # Rounding up would take in scores that were not certified.
        shown = decimal.Context(6, decimal.ROUND_FLOOR).create_decimal(policy.threshold)
        return [
            *lines,
            f"Accept scores up to {shown}: {promise}.",
            f"Here that accepts {counts['accepted']:,} answers "
            f"({counts['accepted'] / counts['answers']:.0%}), of which "
            f"{counts['accepted_wrong']:,} are wrong.",
        ]
    lowest = math.ceil(1000 * counts["lowest_max_error"]) / 1000
    advice = (
        f"These answers support --max-error {lowest:g}" if lowest < 1 else "No bound is in reach"
    )
    return [
        *lines,
        f"Nothing can be certified as {promise}, so the policy defers every answer.",
        f"{advice}; more answers give tighter bounds.",
    ]
