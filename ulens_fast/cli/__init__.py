"""The `ulens-fast` command."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .. import __version__

DEBUG_VARIABLE = "ULENS_FAST_DEBUG"


class Command(NamedTuple):
    """Where a command's two functions are. Their module is imported only when it is chosen."""

    module: str
    run: str
    add_options: str
    summary: str

    def declare(self, parser: argparse.ArgumentParser) -> None:
        """Gives `parser` the command's options, and the function to `run`."""
        module = importlib.import_module(f".{self.module}", __name__)
        getattr(module, self.add_options)(parser)
        parser.set_defaults(run=getattr(module, self.run))


COMMANDS = {
    "ask": Command(
        "answering",
        "ask",
        "add_ask_options",
        "Answer a question, and show how doubtful the answer is.",
    ),
    "fit": Command(
        "fit",
        "run",
        "add_options",
        "Fit a model's space, its grounding, a reference of its usual answers, or a whole J-lens.",
    ),
    "score": Command(
        "answering",
        "score",
        "add_score_options",
        "Score answers that already exist, from a JSON Lines or CSV file.",
    ),
    "eval": Command(
        "judging",
        "evaluate",
        "add_eval_options",
        "Find which signal best shows wrong answers, from a model or from a server's URL.",
    ),
    "calibrate": Command(
        "judging",
        "calibrate",
        "add_calibrate_options",
        "Find a threshold that guarantees an error rate, or that defers a share of answers.",
    ),
    "serve": Command(
        "answering",
        "serve",
        "add_serve_options",
        "Serve a GGUF file with llama-cpp-python's OpenAI server, whose options it also takes.",
    ),
    "view": Command(
        "judging",
        "view",
        "add_view_options",
        "Make a page of saved traces, or of scored answers and what a policy does with them.",
    ),
    "doctor": Command(
        "doctor", "run", "add_options", "Show the back ends and versions on this machine."
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status. An error is one line on stderr."""
    words = sys.argv[1:] if argv is None else argv
    arguments = _parser(next((word for word in words if word in COMMANDS), None)).parse_args(words)
    if isinstance(sys.stdout, io.TextIOWrapper):  # an answer may not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has seen enough, as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        from ..view.captions import printable

        message = str(error)
        if os.environ.get(DEBUG_VARIABLE, "") not in ("", "0"):
            print(printable(traceback.format_exc()), file=sys.stderr)
        elif _may_be_a_bug(error):
            message += f" (This may be a bug. {DEBUG_VARIABLE}=1 shows the traceback.)"
        print(f"ulens-fast: {printable(message)}", file=sys.stderr)
        return 1
    return 0


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ulens-fast",
        description="How likely a language model's answer is to be wrong, and what kind of doubt "
        "lies behind it.",
        epilog=f"Set {DEBUG_VARIABLE}=1 to see the traceback of an error.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        own = commands.add_parser(name, help=command.summary, description=command.summary)
        if name == chosen:
            command.declare(own)
    return parser


def _may_be_a_bug(error: Exception) -> bool:
    """False for an error of the system, and for a refusal that this package worded itself."""
    if isinstance(error, OSError):
        return False
    if type(error) is TypeError:  # the commands choose the types of what they pass
        return True
    origin = traceback.extract_tb(error.__traceback__)[-1]
    is_ours = Path(origin.filename).is_relative_to(Path(__file__).parents[1])
    return not (is_ours and (origin.line or "").startswith("raise "))
