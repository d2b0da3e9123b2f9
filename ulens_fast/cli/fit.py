"""Fit a space for a model, cache it, and optionally save it to a file."""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path

from .. import Space
from ..spaces.corpus import PROMPT_TOKENS, tokenize_corpus
from ..spaces.words import tokenize_words
from .loading import add_model_arguments, load_model, load_tokenizer
from .text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="a .safetensors file")
    parser.add_argument("--words", metavar="FILE", help="JSON: name -> anchors and poles")
    parser.add_argument(
        "--corpus", metavar="FILE", help='.txt lines, or .jsonl with a "text" field'
    )
    parser.add_argument("--block", type=int, help="zero-based; default: two thirds of the way up")
    parser.add_argument("--exact", action="store_true", help="every word through every passage")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    output = arguments.output
    if output is not None and (output.is_dir() or not os.access(output.parent, os.W_OK)):
        raise ValueError(f"--output must be a file in a folder that can be written to: {output}")
    tokenizer = load_tokenizer(arguments)
    # A mistake in a file should show before a large model has loaded.
    tokenize_words(arguments.words, tokenizer)
    tokenize_corpus(arguments.corpus, tokenizer, PROMPT_TOKENS)
    space = Space.fit(
        load_model(arguments),
        tokenizer,
        words=arguments.words,
        corpus=arguments.corpus,
        block=arguments.block,
        exact=arguments.exact,
    )
    if output is not None:
        space.save(output)

    made = space.provenance
    if arguments.json:
        print(
            json.dumps({"space_id": space.id, "names": space.names, "block": space.block, **made})
        )
        return
    report = (
        f"Space {space.id}: {', '.join(space.names)}\n"
        f"Block {space.block} of {made['depth']}, {made['estimator']} fit on {made['prompts']} "
        f"passages and {made['word_tokens']} words ({len(made['dropped_words'])} more are not "
        "single tokens)."
    )
    print(printable(report if output is None else f"{report}\nSaved to {output}"))
