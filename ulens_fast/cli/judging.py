"""The commands that study scored answers: `eval`, `calibrate` and `view`."""

from __future__ import annotations

import argparse
import json
import sys
import webbrowser
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.grounding import Grounding
from ..core.policy import Policy
from ..core.reading import READOUT_RULES
from ..core.signals import SIGNALS
from ..core.space import Space
from ..evaluation.calibrating import Aim, calibration_of, shares_accepted
from ..evaluation.grading import GRADERS
from ..evaluation.labelled import read_labelled
from ..evaluation.questions import NAMED_SETS
from ..evaluation.report import report_for
from ..evaluation.settings import NAMES, Settings, read_config
from ..files.formats import write_atomically
from ..view.captions import printable
from ..view.evaluation_page import evaluation_page
from ..view.pages import is_ours, read_traces, trace_page
from ..view.report_text import (
    outcome_lines,
    policy_lines,
    report_text,
    sample_notice,
    unlabelled_advice,
)
from .options import add_lens_arguments, require_writable

if TYPE_CHECKING:
    from ..evaluation.running import Evaluation

_NOT_TYPED = object()
_BULKY = ("space", "space_sketch", "combination", "grounding")  # of a policy's fields


def add_eval_options(parser: argparse.ArgumentParser) -> None:
    """Declares the options of `eval`."""
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source(
        "--data", metavar="FILE", help=f"questions as .jsonl or .csv, or {', '.join(NAMED_SETS)}"
    )
    source(
        "--scored",
        type=Path,
        metavar="FILE",
        help="report on answers that have scores and labels already, or on a run's folder",
    )
    source("--config", metavar="FILE", help='YAML that lists models and data, or "paper"')
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FOLDER",
        help="the run's folder (default: ulens-eval/MODEL-DATA)",
    )
    add("--json", action="store_true", help="print the report as JSON")
    add("--full", action="store_true", help="print every method's metrics too")
    add_lens_arguments(parser, default_model=None)
    add("--block", help="where to fit the space, if no --space is given")
    add("--limit", metavar="N", help="ask only a random sample, which is part of any larger one")
    add(
        "--grader",
        choices=["auto", *GRADERS],
        help="how to grade (default: by each question's columns)",
    )
    add("--seeds", nargs="+", metavar="N", help="sample one answer for each seed (default: 41)")
    add("--batch-size", metavar="N", help=f"answers at a time (default: {Settings.batch_size})")
    add(
        "--max-new-tokens",
        metavar="N",
        help="the longest answer (default: 512, or 4096 with thinking)",
    )
    add(
        "--temperature",
        help="0 is greedy; this, --top-k or --top-p turns sampling on (default: the model's own)",
    )
    add("--top-k", help="sample among the best K, or all if 0 (default: the model's own)")
    add("--top-p", help="sample within this probability (default: the model's own)")
    add("--instruction", metavar="TEXT", help="what stands before each question")
    add("--system", metavar="TEXT", help="the system prompt")
    add(
        "--system-file",
        metavar="FILE",
        help="a file with the system prompt, here or in the model's repository",
    )
    add(
        "--chat-template-kwargs",
        metavar="JSON",
        help='the chat template\'s variables, such as {"enable_thinking": false}',
    )
    add(
        "--prompt-format",
        metavar="TEXT",
        help="text with {question} and {system}, in place of the chat template",
    )
    add(
        "--extra-body",
        metavar="JSON",
        help='more fields for a server, such as {"repeat_penalty": 1}',
    )
    add("--trace", action="store_true", help="keep each answer's whole trace")
    # Only what was typed may override a config file.
    parser.set_defaults(**dict.fromkeys(NAMES, _NOT_TYPED))


def evaluate(arguments: argparse.Namespace) -> None:
    """Runs `eval`."""

    def show(source: Path, report: Mapping[str, object]) -> None:
        text = printable(report_text(source, report, arguments.full))
        print(json.dumps(report) if arguments.json else text)

    if arguments.scored is not None:
        if arguments.model is not None or arguments.output is not None:
            raise ValueError(
                "--scored runs no model and makes no folder; drop --model and --output."
            )
        show(arguments.scored, report_for(arguments.scored))
        return
    failures: dict[Path, ValueError] = {}
    for evaluation in _evaluations(arguments):
        if evaluation.answer():
            try:
                show(evaluation.folder, evaluation.report())
            except ValueError as error:  # labels of one class must not hold up the other runs
                failures[evaluation.folder] = error
    if failures:
        lines = [f"{folder}: {error}" for folder, error in failures.items()]
        raise ValueError("\n".join(lines)) from next(iter(failures.values()))


def _evaluations(arguments: argparse.Namespace) -> list[Evaluation]:
    """All of them, so that every file is checked before the first model loads."""
    from ..evaluation.running import DEFAULT_FOLDER, Evaluation  # which imports torch

    typed = {name: value for name in NAMES if (value := getattr(arguments, name)) is not _NOT_TYPED}
    if arguments.config is None:
        if arguments.model is None:
            raise ValueError("--data needs a --model. For answers that have scores, use --scored.")
        return [Evaluation(arguments.model, arguments.data, Settings.of(typed), arguments.output)]
    runs = read_config(arguments.config, arguments.model, typed)
    evaluations = [Evaluation(*run, parent=arguments.output or DEFAULT_FOLDER) for run in runs]
    folders = [evaluation.folder for evaluation in evaluations]
    if len(set(folders)) < len(folders):
        raise ValueError(f"Two runs would share the folder {max(folders, key=folders.count)}.")
    return evaluations


def add_calibrate_options(parser: argparse.ArgumentParser) -> None:
    """Declares the options of `calibrate`."""
    add = parser.add_argument
    add("answers", type=Path, help="a folder made by eval, or scored answers as .jsonl or .csv")
    aim = parser.add_mutually_exclusive_group(required=True).add_argument
    aim(
        "--max-error",
        type=float,
        metavar="RATE",
        help="the share of accepted answers that may be wrong, such as 0.1",
    )
    aim("--defer", type=float, metavar="SHARE", help="the share of answers to defer, such as 0.2")
    add("--signal", choices=SIGNALS, help="what to judge by (default: score)")
    add(
        "--confidence",
        type=float,
        default=0.9,
        help="the chance that the bound holds (default: %(default)s)",
    )
    add(
        "--readout-at",
        choices=READOUT_RULES,
        help="which answers to fit on, if some were read after thinking and some without",
    )
    add(
        "--space", metavar="FILE", help="the scores' space, if it is not bundled, cached or a run's"
    )
    add(
        "--grounding",
        metavar="FILE",
        help="the scores' grounding, if it is not bundled, cached or a run's",
    )
    add("-o", "--output", type=Path, metavar="FILE", help="where to save the policy")
    add("--json", action="store_true", help="print one JSON object")


def calibrate(arguments: argparse.Namespace) -> None:
    """Runs `calibrate`."""
    output = arguments.output
    require_writable(output, "--output", arguments.answers, arguments.space, arguments.grounding)
    found = calibration_of(
        arguments.answers,
        Aim(arguments.max_error, arguments.confidence, arguments.signal, arguments.defer),
        arguments.readout_at,
        Space.load(arguments.space) if arguments.space else None,
        Grounding.load(arguments.grounding) if arguments.grounding else None,
    )
    policy, labelled = found.policy, found.policy.defer is None
    if output is not None:
        policy.save(output)

    treatment = "are counted wrong, which lowers the threshold"
    advice = [unlabelled_advice(found.unlabelled, treatment)] if found.unlabelled else []
    if found.not_sampled:
        advice.append(sample_notice(found.not_sampled))
    if arguments.json:
        fields = {name: value for name, value in policy.to_dict().items() if name not in _BULKY}
        fields["allows_forced"] = policy.allows_forced
        accepts = fields["threshold"] is not None
        for line in advice + ([] if accepts else outcome_lines(policy, found.outcome)):
            print(line, file=sys.stderr)
        counts = {"questions": found.questions, "unlabelled": found.unlabelled}
        fields |= {"not_sampled": found.not_sampled, "outcome": found.outcome._asdict()}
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
            f"{found.other_rule:,} of the other readout rule are always deferred, and do not set "
            "the threshold."
        )
    lines += [*advice, *policy_lines(policy)]
    lines.append(f"Saved to {output}" if output else "Not saved; -o FILE saves the policy.")
    print(printable("\n".join(lines + outcome_lines(policy, found.outcome))))


def add_view_options(parser: argparse.ArgumentParser) -> None:
    """Declares the options of `view`."""
    add = parser.add_argument
    add("file", type=Path, help="JSON or JSON Lines that holds traces, or a run's folder")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="where to save the page (default: beside the file, as .html)",
    )
    add("--id", nargs="+", help="show only the traces with these ids")
    add("--scored", action="store_true", help="make the page of scored answers, to label them")
    add(
        "--policy",
        type=Path,
        metavar="FILE",
        help="make that page, and show what this policy does with them",
    )
    add("--open", action="store_true", help="open the page in a browser")
    add("--json", action="store_true", help="print the page's path as JSON")


def view(arguments: argparse.Namespace) -> None:
    """Runs `view`."""
    source: Path = arguments.file
    if not source.exists():
        raise FileNotFoundError(f"There is no file or folder {source}.")
    if source.is_file() and is_ours(source):
        raise ValueError(f"{source} is a page already; open it in a browser.")
    if arguments.id and (arguments.scored or arguments.policy):
        raise ValueError("--id picks traces, and cannot go with --scored or --policy.")
    evaluation = arguments.scored or arguments.policy or (source.is_dir() and not arguments.id)
    if source.is_dir():
        default = source / ("report.html" if evaluation else "traces.html")
    else:
        default = source.with_suffix(".html")
    output: Path = arguments.output or default
    require_writable(output, "--output", source, arguments.policy)
    if output.exists() and not (arguments.output or is_ours(output)):
        raise ValueError(f"The page would overwrite {output}; choose another --output.")

    if evaluation:
        policy = Policy.load(arguments.policy) if arguments.policy else None
        page = evaluation_page(source.resolve().name, read_labelled(source), policy)
    else:
        page = trace_page(read_traces(source, arguments.id))
    write_atomically(output, page.encode())
    print(json.dumps({"page": str(output)}) if arguments.json else printable(f"Saved to {output}"))
    if arguments.open:
        webbrowser.open(output.resolve().as_uri())
