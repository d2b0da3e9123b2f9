"""Options that several commands share."""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path

from ..core.reference import AUTO
from ..evaluation.run_folder import is_part_of_a_run
from ..evaluation.settings import DTYPES, NAMES, Settings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_MODELS = "a Hub name, a folder or a .gguf file"


def add_model_arguments(
    parser: argparse.ArgumentParser, default_model: str | None = DEFAULT_MODEL, about: str = _MODELS
) -> None:
    """Adds the options that say which model to load, and how. `about` is the help on --model."""
    default = " (default: %(default)s)" if default_model else ""
    parser.add_argument("--model", default=default_model, help=f"{about}{default}")
    parser.add_argument("--revision", help="a branch, tag or commit of the model on the Hub")
    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        default="auto",
        help="the precision (default: bfloat16 where the hardware computes in it; or else float16 "
        "to answer and score on a GPU, and float32 otherwise)",
    )
    parser.add_argument(
        "--device",
        help='where to run, or "auto" to use all GPUs (default: any accelerator, or cpu)',
    )


def add_lens_arguments(
    parser: argparse.ArgumentParser, default_model: str | None = DEFAULT_MODEL, about: str = _MODELS
) -> None:
    """Adds those, and the options that say how it is read."""
    add_model_arguments(parser, default_model, about)
    parser.add_argument("--space", metavar="FILE", help="a space saved by `ulens-fast fit`")
    parser.add_argument(
        "--reference",
        default=AUTO,
        metavar="FILE",
        help='what gives the percentile, or "none" (default: the bundled or cached one)',
    )
    add_grounding_argument(parser, "add `ungrounded`, for prompts that hold their sources")
    add_marker_argument(parser)


def add_grounding_argument(parser: argparse.ArgumentParser, purpose: str) -> None:
    """Adds --grounding, whose value is False, True or a file."""
    parser.add_argument(
        "--grounding",
        nargs="?",
        const=True,
        default=False,
        metavar="FILE",
        help=f"{purpose} (default FILE: the model's own grounding, fitted once if need be)",
    )


def require_positional(arguments: argparse.Namespace, name: str) -> str:
    """The command's one positional argument, which a bare --grounding before it will have taken."""
    given, taken = getattr(arguments, name), arguments.grounding
    if given is None and isinstance(taken, str) and not taken.endswith(".safetensors"):
        given, arguments.grounding = taken, True
    if given is None:
        raise ValueError(f"The {name} is missing; --help shows where it goes.")
    return str(given)


def add_marker_argument(parser: argparse.ArgumentParser) -> None:
    """Adds --think-end."""
    parser.add_argument(
        "--think-end",
        default="auto",
        metavar="TEXT",
        help='the marker that ends the thinking, or "none" (default: ask the tokenizer)',
    )


def positive(text: str) -> int:
    """Parses a whole number from 1."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


def inclusive_range(text: str) -> range:
    """Parses "12" or "12-20", with both ends in the range."""
    if not (ends := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", text.strip())):
        raise argparse.ArgumentTypeError(f"must be like 12 or 12-20, not {text!r:.60}")
    if not (numbers := range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
        raise argparse.ArgumentTypeError(f"must run upwards, not {text}")
    return numbers


def block_list(text: str) -> list[int]:
    """Parses ranges with commas between them."""
    # Far past any model's depth, and so refused by name once the model is known.
    return [block for part in text.split(",") for block in inclusive_range(part)[:10_000]]


def require_writable(path: Path | None, option: str, *inputs: str | Path | bool | None) -> None:
    """Refuses an output that cannot be written, or that would destroy an input or a run."""
    if path is None:
        return
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"{option} must be a file in a folder that can be written to: {path}")
    if is_part_of_a_run(path):
        raise ValueError(f"{option} would overwrite {path}, which is part of an evaluation run.")
    if not path.exists():
        return
    read = {Path(name).resolve() for name in inputs if name and not isinstance(name, bool)}
    # In a model's folder, a file that this package wrote may be written again.
    if path.resolve() in read or (path.parent.resolve() in read and not _is_ours(path)):
        raise ValueError(f"{option} would overwrite {path}, which this command reads.")


def _is_ours(path: Path) -> bool:
    with path.open("rb") as file:
        return b"ulens_fast" in file.read(2**16)


def settings_of(arguments: argparse.Namespace, **changed: object) -> Settings:
    """Takes the options that say how the model is opened and asked, and opens their files."""
    given = {name: value for name, value in vars(arguments).items() if name in NAMES}
    return Settings.of(given | changed)
