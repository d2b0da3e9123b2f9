"""Find a threshold that guarantees an error rate, or with no labels one that defers a share."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from ..core.grounding import Grounding
from ..core.reading import READOUT_RULES
from ..core.signals import SIGNALS
from ..core.space import Space
from ..evaluation.calibrating import calibrate, shares_accepted
from ..view.captions import printable
from ..view.report_text import outcome_lines, policy_lines, unlabelled_advice
from .options import require_writable

_BULKY = ("space", "space_sketch", "combination", "grounding")
_AIM = ("max_error", "confidence", "defer", "signal")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    parser.add_argument(
        "answers", type=Path, help="a folder made by eval, or scored answers as .jsonl or .csv"
    )
    aim = parser.add_mutually_exclusive_group(required=True)
    aim.add_argument(
        "--max-error",
        type=float,
        metavar="RATE",
        help="the share of accepted answers that may be wrong, such as 0.1",
    )
    aim.add_argument(
        "--defer", type=float, metavar="SHARE", help="the share of answers to defer, such as 0.2"
    )
    parser.add_argument("--signal", choices=SIGNALS, help="what to judge by (default: score)")
    parser.add_argument("--confidence", type=float, default=0.9, help="default: %(default)s")
    parser.add_argument(
        "--readout-at",
        choices=READOUT_RULES,
        help="which answers to fit on, if some were read after thinking and some without",
    )
    parser.add_argument(
        "--space", metavar="FILE", help="the scores' space, if it is not bundled, cached or a run's"
    )
    parser.add_argument("--grounding", metavar="FILE", help="likewise, that behind `ungrounded`")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="where to save the policy"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    """Carries the command out, and prints its result."""
    output = arguments.output
    require_writable(output, "--output", arguments.answers, arguments.space, arguments.grounding)
    space = arguments.space and Space.load(arguments.space)
    grounding = arguments.grounding and Grounding.load(arguments.grounding)
    aim = {name: getattr(arguments, name) for name in _AIM}
    found = calibrate(arguments.answers, arguments.readout_at, space, grounding, **aim)
    policy, labelled = found.policy, found.policy.defer is None
    if output is not None:
        policy.save(output)

    treatment = "are counted wrong, which lowers the threshold"
    advice = [unlabelled_advice(found.unlabelled, treatment)] * bool(found.unlabelled)
    if arguments.json:
        fields = {name: value for name, value in policy.to_dict().items() if name not in _BULKY}
        fields["allows_forced"] = policy.allows_forced
        accepts = fields["threshold"] is not None
        for line in advice + ([] if accepts else outcome_lines(policy)):
            print(line, file=sys.stderr)
        counts = {"questions": found.questions, "unlabelled": found.unlabelled}
        shares = {"shares_accepted": shares_accepted(policy) if labelled else None}
        print(json.dumps({"certified": accepts and labelled, **counts, **shares, **fields}))
        return
    lines = [f"{found.answers:,} answers to {found.questions:,} questions."]
    if found.sampled_again:
        lines.append(f"{found.sampled_again:,} are further seeds, and are not counted below.")
    if labelled and found.answers - found.sampled_again > found.questions:
        lines.append(
            "Some questions repeat. The bound holds whether they are popular or were sampled again."
        )
    if found.other_rule:
        lines.append(
            f"{found.other_rule:,} of the other readout rule are always deferred, and not counted "
            "below."
        )
    lines += [*advice, *policy_lines(policy), *[f"Saved to {output}"] * (output is not None)]
    print(printable("\n".join(lines + outcome_lines(policy))))
