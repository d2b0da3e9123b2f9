"""Find the score below which answers can be accepted with a guaranteed error rate."""

from __future__ import annotations

import argparse
import decimal
import json
import math
from pathlib import Path

from ..core.policy import Policy, why_never_accepted
from ..core.trace import READOUT_RULES
from ..evaluation.labelled import read_scored
from ..evaluation.report import counts_as_wrong
from ..extras import require_extra
from ..view.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
        "-o", "--output", type=Path, metavar="FILE", help="where to save the policy"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    require_extra("eval", "scipy")
    scored = read_scored(arguments.answers)
    output = arguments.output
    if output is not None and output.exists() and output.samefile(arguments.answers):
        raise ValueError(f"--output would overwrite the answers in {output}.")
    # Answers to one question are not independent. The lowest seed is chosen without the labels.
    answers = list({answer.id: answer for answer in reversed(scored)}.values())
    questions = len(answers)
    rules = {answer.readout_at for answer in answers if why_never_accepted(answer) is None}
    if arguments.readout_at is not None:
        answers = [answer for answer in answers if answer.readout_at == arguments.readout_at]
        if not answers:
            raise ValueError(f"No answer was read at {arguments.readout_at}.")
    elif rules >= set(READOUT_RULES):
        raise ValueError(
            "Some answers were read after their thinking and some had none, and a policy serves "
            "one rule. Choose with --readout-at think_end or --readout-at prompt_end."
        )
    if all(answer.wrong is None for answer in answers):
        raise ValueError(f"None of the {len(answers)} answers has a label.")
    policy = Policy.fit(
        answers,
        [counts_as_wrong(answer) for answer in answers],
        max_error=arguments.max_error,
        confidence=arguments.confidence,
    )
    if output is not None:
        policy.save(output)

    if arguments.json:
        certified = policy.threshold > -math.inf
        print(json.dumps({"certified": certified, "questions": questions, **policy._plain()}))
        return
    lines = [
        f"{questions:,} questions, one answer each, of {len(scored):,} answers.",
        *_text(policy),
    ]
    print(printable("\n".join(lines if output is None else [*lines, f"Saved to {output}"])))


def _text(policy: Policy) -> list[str]:
    counts = policy.calibration
    promise = (
        f"at most {100 * policy.max_error:g}% wrong, with {100 * policy.confidence:g}% confidence"
    )
    lines = [
        f"{counts['usable']:,} of {counts['answers']:,} answers finished with a score and no loop; "
        f"{counts['usable_wrong']:,} of those are wrong or ungradable."
    ]
    if policy.space_id is None:
        lines.append("The answers name no space_id, so the policy cannot refuse another space.")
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
