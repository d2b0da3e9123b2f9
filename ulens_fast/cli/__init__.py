"""The `ulens-fast` command."""

from __future__ import annotations

import argparse
import io
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from .. import __version__
from ..view.captions import printable
from . import answering, doctor, fit, judging

DEBUG_VARIABLE = "ULENS_FAST_DEBUG"
# Each command's name -> what runs it, and what declares its options.
COMMANDS = {
    "ask": (answering.ask, answering.add_ask_options),
    "fit": (fit.run, fit.add_options),
    "score": (answering.score, answering.add_score_options),
    "eval": (judging.evaluate, judging.add_eval_options),
    "calibrate": (judging.calibrate, judging.add_calibrate_options),
    "serve": (answering.serve, answering.add_serve_options),
    "view": (judging.view, judging.add_view_options),
    "doctor": (doctor.run, doctor.add_options),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status. An error is one line on stderr."""
    arguments = _parser().parse_args(argv)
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
        message = str(error)
        if os.environ.get(DEBUG_VARIABLE, "") not in ("", "0"):
            print(printable(traceback.format_exc()), file=sys.stderr)
        elif _may_be_a_bug(error):
            message += f" (This may be a bug. {DEBUG_VARIABLE}=1 shows the traceback.)"
        print(f"ulens-fast: {printable(message)}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ulens-fast",
        description="How likely a language model's answer is to be wrong, and what kind of doubt "
        "lies behind it.",
        epilog=f"Set {DEBUG_VARIABLE}=1 to see the traceback of an error.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, (run, add_options) in COMMANDS.items():
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        add_options(command)
        command.set_defaults(run=run)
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
