"""Find which signal best shows wrong answers, from a model or from a server's URL."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from ..evaluation.grading.graders import GRADERS
from ..evaluation.questions import NAMED_SETS
from ..evaluation.report import report_for
from ..evaluation.running import DEFAULT_FOLDER, Evaluation
from ..evaluation.settings import NAMES, Settings, read_config
from ..view.captions import printable
from ..view.report_text import report_text
from .options import add_lens_arguments

_NOT_TYPED = object()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--data", metavar="FILE", help=f"questions as .jsonl or .csv, or {', '.join(NAMED_SETS)}"
    )
    source.add_argument(
        "--scored",
        type=Path,
        metavar="FILE",
        help="report on answers that have scores and labels already, or on a run's folder",
    )
    source.add_argument(
        "--config", metavar="FILE", help='YAML that lists models and data, or "paper"'
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FOLDER", help="default: ulens-eval/MODEL-DATA"
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("--full", action="store_true", help="print every method's metrics too")
    add_lens_arguments(parser, default_model=None)
    add = parser.add_argument
    add("--block", help="where to fit the space, if no --space is given")
    add("--limit", metavar="N", help="a fixed random sample; a smaller is part of a larger")
    add("--grader", choices=["auto", *GRADERS], help="default: by the fields")
    add("--seeds", nargs="+", metavar="N", help="an answer for each (default: 41)")
    add("--batch-size", metavar="N", help=f"answers at a time (default: {Settings.batch_size})")
    add("--max-new-tokens", metavar="N", help="default: 512, or 4096 with thinking")
    add(
        "--temperature",
        help="0 is greedy; this, --top-k or --top-p turns sampling on (default: the model's own)",
    )
    add("--top-k", help="0 is no limit (default: the model's own)")
    add("--top-p", help="default: the model's own")
    add("--instruction", metavar="TEXT", help="what stands before each question")
    add("--system", metavar="TEXT", help="the system prompt")
    add("--system-file", metavar="FILE", help="the same, from a file here or in the model's repo")
    add("--chat-template-kwargs", metavar="JSON", help='such as {"enable_thinking": false}')
    add("--prompt-format", metavar="TEXT", help="with {question} and {system}, as the template")
    add("--extra-body", metavar="JSON", help='more for a server, such as {"repeat_penalty": 1}')
    add("--trace", action="store_true", help="keep each answer's whole trace")
    # Only what was typed may override a config file.
    parser.set_defaults(**dict.fromkeys(NAMES, _NOT_TYPED))


def run(arguments: argparse.Namespace) -> None:
    """Carries the command out, and prints its result."""

    def show(source: Path, report: dict[str, Any]) -> None:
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
