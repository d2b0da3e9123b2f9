"""Score answers that already exist, from a JSON Lines or CSV file."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from tqdm.auto import tqdm

from ..core.reading import BATCH_TOKENS
from ..core.spans import FORMS
from ..core.thinking import find_marker
from ..evaluation.rescoring import COPIED_COLUMNS, scored_records
from ..files.tables import read_rows
from ..models.loading import is_gguf
from ..models.transcripts import LOG_COLUMNS, read_transcripts, report_omissions
from .options import add_lens_arguments, positive, require_positional, tokenizer_of, traced_model_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    parser.add_argument(
        "file", nargs="?", help='each row has "prompt" and "response", or chat "messages"'
    )
    add_lens_arguments(parser)
    parser.add_argument(
        "--raw", action="store_true", help="use prompts as they are, without the chat template"
    )
    parser.add_argument(
        "--batch-tokens",
        type=positive,
        default=BATCH_TOKENS,
        metavar="N",
        help="tokens in one forward pass (default: %(default)s)",
    )
    parser.add_argument("--deepconf", action="store_true", help="add the DeepConf baseline")
    parser.add_argument("--spans", choices=FORMS, help="add the readings of each such part")
    parser.add_argument("--trace", action="store_true", help="add each whole trace")
    parser.add_argument("--json", action="store_true", help="the output is JSON Lines either way")


def run(arguments: argparse.Namespace) -> None:
    """Carries the command out, and prints its result."""
    file = Path(require_positional(arguments, "file"))
    if is_gguf(arguments.model):
        raise ValueError("llama.cpp scores only its own answers; give score the original model.")
    tokenizer, think_end = tokenizer_of(arguments), arguments.think_end
    marker = find_marker(think_end, tokenizer, len(tokenizer))
    rows = read_rows(file, LOG_COLUMNS)
    transcripts = read_transcripts(rows, tokenizer, marker, arguments.raw)
    report_omissions(transcripts, COPIED_COLUMNS)
    scored = traced_model_of(arguments, tokenizer, arguments.deepconf)
    added = arguments.trace, arguments.spans
    for record in scored_records(scored, transcripts, arguments.batch_tokens, *added):
        tqdm.write(json.dumps(record))
        sys.stdout.flush()
