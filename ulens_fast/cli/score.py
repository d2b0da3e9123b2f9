"""Score answers that already exist, from a JSON Lines file."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from tqdm.auto import tqdm

from ..core.marker import find_marker
from ..engines.hf.answers import check_answer
from ..models.anatomy import Anatomy
from ..models.batches import BATCH_TOKENS
from ..models.transcripts import read_transcripts
from .options import add_lens_arguments, load_tokenizer, load_with_lens, positive, think_end

# Results come out in the file's order, so answers are sorted by length this many batches at a time.
_BATCHES_PER_GROUP = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, help='each line has "prompt" and "response", or chat "messages"'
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
    parser.add_argument("--trace", action="store_true", help="add each whole trace")
    parser.add_argument("--json", action="store_true", help="the output is JSON Lines either way")


def run(arguments: argparse.Namespace) -> None:
    tokenizer = load_tokenizer(arguments)
    marker = find_marker(think_end(arguments), tokenizer, len(tokenizer))
    transcripts = read_transcripts(arguments.file, tokenizer, marker, arguments.raw)
    model, lens = load_with_lens(arguments, tokenizer, arguments.deepconf)
    anatomy = Anatomy.of(model)
    answers = [
        check_answer(anatomy, tokenizer, t.prompt, t.response, t.finish_reason, f"line {t.line}")
        for t in transcripts
    ]

    sizes = [len(answer.prompt) + len(answer.response) for answer in answers]
    with tqdm(desc="Scoring", total=sum(sizes), unit="token") as bar:
        start = tokens = 0
        for end, size in enumerate(sizes, 1):
            tokens += size
            if tokens < _BATCHES_PER_GROUP * arguments.batch_tokens and end < len(sizes):
                continue
            group = answers[start:end]
            traces = lens.score(
                [answer.prompt for answer in group],
                [answer.response for answer in group],
                [answer.finish_reason for answer in group],
                batch_tokens=arguments.batch_tokens,
            )
            for transcript, trace in zip(transcripts[start:end], traces, strict=True):
                record = {"line": transcript.line, "id": transcript.id, **trace.summary()}
                if arguments.trace:
                    record["trace"] = trace.to_dict()
                tqdm.write(json.dumps(record))
            sys.stdout.flush()
            bar.update(tokens)
            start, tokens = end, 0
