"""Make a page from saved traces, or from an evaluation run."""

from __future__ import annotations

import argparse
import json
import webbrowser
from pathlib import Path

from ..extras import require_extra
from ..files.formats import write_atomically
from ..view.captions import printable
from ..view.pages import is_ours
from .options import require_writable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    add = parser.add_argument
    add("file", type=Path, help="JSON or JSON Lines that holds traces, or a run's folder")
    add(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="default: beside the file, as .html, if no other is there",
    )
    which = parser.add_mutually_exclusive_group().add_argument
    which("--id", nargs="+", help="show only the traces with these ids")
    which("--scored", action="store_true", help="make the evaluation page from scored records")
    add("--open", action="store_true", help="open the page in a browser")
    add("--json", action="store_true", help="print the page's path as JSON")


def run(arguments: argparse.Namespace) -> None:
    """Carries the command out, and prints its result."""
    source: Path = arguments.file
    if not source.exists():
        raise FileNotFoundError(f"There is no file or folder {source}.")
    if source.is_file() and is_ours(source):
        raise ValueError(f"{source} is a page already; open it in a browser.")
    evaluation = arguments.scored or (source.is_dir() and not arguments.id)
    if source.is_dir():
        default = source / ("report.html" if evaluation else "traces.html")
    else:
        default = source.with_suffix(".html")
    output: Path = arguments.output or default
    require_writable(output, "--output", source)
    if output.exists() and not (arguments.output or is_ours(output)):
        raise ValueError(f"The page would overwrite {output}; choose another --output.")

    if evaluation:
        require_extra("eval", "scipy", "sklearn")
        from ..evaluation.labelled import read_labelled
        from ..view.evaluation_page import evaluation_page

        page = evaluation_page(source.resolve().name, read_labelled(source))
    else:
        from ..view.pages import read_traces, trace_page

        page = trace_page(read_traces(source, arguments.id))
    write_atomically(output, page.encode())
    print(json.dumps({"page": str(output)}) if arguments.json else printable(f"Saved to {output}"))
    if arguments.open:
        webbrowser.open(output.resolve().as_uri())
