"""Measure how well the score finds a model's wrong answers to your questions."""

from __future__ import annotations

import argparse
import json
import os
import re
from pathlib import Path
from typing import Any

from ..evaluation.config_file import read_protocol
from ..evaluation.graders import GRADERS
from ..evaluation.named_sets import NAMED_SETS
from ..evaluation.questions import Question, read_questions
from ..evaluation.run_folder import Run
from ..evaluation.running import answer, describe
from ..extras import require_extra
from ..files.text import parse_json
from ..view.text import printable
from .options import add_lens_arguments, bounded, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    _add_run_arguments(parser)
    # Only what was typed may override a config file, so defaults are filled in later.
    parser.set_defaults(**dict.fromkeys(vars(_run_parser().parse_args([]))))


def _run_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    _add_run_arguments(parser)
    return parser


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """The options that a config file can set too."""
    add_lens_arguments(parser, default_model=None)
    add = parser.add_argument
    add("--block", type=int, help="where to fit the space, if no --space is given")
    add("--limit", type=positive, metavar="N", help="a fixed random sample of the questions")
    add("--grader", choices=["auto", *GRADERS], default="auto", help="default: by the fields")
    add("--seeds", type=int, nargs="+", default=[41], metavar="N", help="an answer for each")
    add("--batch-size", type=positive, default=16, metavar="N", help="default: 16")
    add("--max-new-tokens", type=positive, metavar="N", help="default: 512, or 4096 with thinking")
    add("--temperature", type=bounded(float, 0, 100), help="0 is greedy (default: the model's own)")
    add("--top-k", type=bounded(int, 0, 2**31), help="0 is no limit (default: the model's own)")
    add("--top-p", type=bounded(float, 0, 1), help="default: the model's own")
    add("--instruction", metavar="TEXT", help="what stands before each question")
    system = parser.add_mutually_exclusive_group().add_argument
    system("--system", metavar="TEXT", help="the system prompt")
    system(
        "--system-file", metavar="FILE", help="the same, from a file here or in the model's repo"
    )
    add(
        "--chat-template-kwargs",
        type=_json_object,
        default={},
        metavar="JSON",
        help="such as '{\"enable_thinking\": false}'",
    )
    add(
        "--prompt-format",
        type=_prompt_format,
        metavar="TEXT",
        help="with {question} and {system}, in place of the chat template",
    )
    add("--trace", action="store_true", help="keep each answer's whole trace")


def run(arguments: argparse.Namespace) -> None:
    require_extra("eval", "scipy", "sklearn")
    if arguments.scored is not None:
        if arguments.model is not None or arguments.output is not None:
            raise ValueError(
                "--scored runs no model and makes no folder; drop --model and --output."
            )
        _report(arguments.scored, arguments.json)
        return
    # Every file is checked before the first model loads.
    jobs = [(job, _questions(job)) for job in _jobs(arguments)]
    folders = [job.output for job, _ in jobs]
    if len(set(folders)) < len(folders):
        raise ValueError(f"Two runs would share the folder {max(folders, key=folders.count)}.")
    failures = []
    for job, questions in jobs:
        stored = Run(job.output)
        if not int(os.environ.get("RANK", 0)):
            describe(questions, stored)
        if answer(job, questions, stored):
            try:
                report = _report(job.output, arguments.json)
            except ValueError as error:  # labels of one class must not hold up the other runs
                failures.append(f"{job.output}: {error}")
            else:
                (job.output / "report.json").write_text(json.dumps(report, indent=1) + "\n")
    if failures:
        raise ValueError("\n".join(failures))


def _jobs(arguments: argparse.Namespace) -> list[argparse.Namespace]:
    """The options of each run."""
    typed = {name: value for name, value in vars(arguments).items() if value is not None}
    if arguments.config is None:
        if arguments.model is None:
            raise ValueError("--data needs a --model. For answers that have scores, use --scored.")
        job = _run_parser().parse_args([], argparse.Namespace(**typed))
        job.output = arguments.output or _folder(Path("ulens-eval"), job)
        return [job]
    jobs = read_protocol(arguments.config, _run_parser(), typed)
    for job in jobs:
        job.output = _folder(arguments.output or Path("ulens-eval"), job)
    return jobs


def _folder(parent: Path, job: argparse.Namespace) -> Path:
    return parent / re.sub(r"[^\w.-]", "_", f"{Path(job.model).name}-{Path(job.data).stem}")


def _questions(job: argparse.Namespace) -> list[Question]:
    if len(set(job.seeds)) < len(job.seeds):
        raise ValueError(f"The seeds {job.seeds} hold one twice.")
    if job.space and job.block is not None:
        raise ValueError("A space has a block of its own; give --space or --block, not both.")
    if job.data.lower() in NAMED_SETS:
        require_extra("eval", "datasets")
    questions = read_questions(job.data, job.grader, job.limit)
    if any(question.grader == "math" for question in questions):
        require_extra("eval", "math_verify")
    return questions


def _report(source: Path, as_json: bool) -> dict[str, Any]:
    from ..evaluation.labelled import read_scored
    from ..evaluation.report import report_on
    from ..view.report_text import report_text

    report = report_on(read_scored(source))
    if source.is_dir():
        report["settings"] = Run(source).header["settings"]
    print(json.dumps(report) if as_json else printable(f"{source}\n{report_text(report)}"))
    return report


def _json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := parse_json(text, "it"), dict):
        raise argparse.ArgumentTypeError(f"must be a JSON object, not {text!r:.60}")
    return value


def _prompt_format(text: str) -> str:
    if text.count("{question}") != 1:
        raise argparse.ArgumentTypeError(f"must hold {{question}} once, not {text!r:.60}")
    return text
