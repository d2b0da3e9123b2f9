"""Fit a space for any words, or take it from a J-lens, or fit a whole J-lens."""

from __future__ import annotations

import argparse
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..core.space import Space
from ..fitting.corpus import PROMPT_TOKENS, tokenize_corpus
from ..fitting.jacobian.files import LensFile, require_lens_name
from ..fitting.jacobian.lens import JacobianLens
from ..fitting.words import Words, read_words, tokenize_words
from ..launcher import this_process
from ..models.anatomy import Anatomy
from ..view.text import printable
from .options import add_model_arguments, block_list, model_of, require_writable, tokenizer_of

_LISTED_WORDS, _LISTED_PAIRS = 12, 10
# An option, and the options of which it needs one or can have none.
_NEEDS = {"blocks": ["save_lens"], "r_lens": ["save_lens"], "gain": ["lens", "save_lens"]}
_EXCLUDES = {"lens": ["corpus", "exact", "save_lens"], "save_lens": ["exact"]}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    add_model_arguments(parser)
    add = parser.add_argument
    add("-o", "--output", type=Path, metavar="FILE", help="save the space, as .safetensors")
    add("--words", metavar="FILE", help='YAML or JSON: name -> anchors and poles; or "emotions"')
    add("--corpus", metavar="FILE", help='.txt lines, or .jsonl with a "text" field')
    add("--block", type=int, help="zero-based; default: two thirds of the way up")
    add("--exact", action="store_true", help="every word through every passage")
    add("--lens", metavar="SOURCE", help="a J-lens to take the space from: a file or hf://...")
    add("--gain", choices=["applied", "stored"], help="the final norm's, with a lens")
    add("--save-lens", type=Path, metavar="FILE", help="fit a whole J-lens, and save it as .pt")
    add("--blocks", type=block_list, metavar="A-B,C", help="of that lens; default: --block")
    add("--r-lens", action="store_true", help="make that lens an R-lens")
    add("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    """Carries the command out, and prints its result."""
    _check_options(arguments)
    tokenizer = tokenizer_of(arguments)
    # A mistake in a file should show before a large model has loaded.
    words = read_words(arguments.words)
    wants_space = not arguments.save_lens or arguments.output or arguments.words
    if wants_space:
        tokenize_words(words, tokenizer)
    tokenize_corpus(arguments.corpus, tokenizer, PROMPT_TOKENS)
    if arguments.lens:
        LensFile.open(arguments.lens)

    model, lens, block = model_of(arguments), arguments.lens, arguments.block
    result: dict[str, Any] = {}
    lines = []
    if arguments.save_lens:
        lens = _fit_lens(arguments, model, tokenizer, bool(wants_space))
        if this_process().rank:
            return
        lens.save(arguments.save_lens)
        result = {"lens_blocks": lens.blocks, "prompts": lens.n_prompts, **lens.provenance}
        lines = [f"Lens of blocks {list(lens.blocks)} saved to {arguments.save_lens}"]
    if wants_space:
        if lens:
            gain = arguments.gain or "applied"
            space = Space.from_lens(lens, model, tokenizer, words=words, block=block, gain=gain)
        else:
            corpus, exact = arguments.corpus, arguments.exact
            space = Space.fit(
                model, tokenizer, words=words, corpus=corpus, block=block, exact=exact
            )
        result |= {"space_id": space.id, "names": space.names, "block": space.block}
        result |= space.provenance
        lines += _report(space, words)
        if arguments.output is not None:
            space.save(arguments.output)
            lines.append(f"Saved to {arguments.output}")
    print(json.dumps(result) if arguments.json else printable("\n".join(lines)))


def _check_options(arguments: argparse.Namespace) -> None:
    def flags(names: list[str]) -> str:
        return " or ".join(f"--{name.replace('_', '-')}" for name in names)

    given = {name for name, value in vars(arguments).items() if value}
    for name, others in _NEEDS.items():
        if name in given and given.isdisjoint(others):
            raise ValueError(f"{flags([name])} needs {flags(others)}.")
    for name, others in _EXCLUDES.items():
        if name in given and not given.isdisjoint(others):
            raise ValueError(f"{flags([name])} cannot go with {flags(others)}.")
    inputs = arguments.model, arguments.words, arguments.corpus
    require_writable(arguments.output, "--output", *inputs)
    require_writable(arguments.save_lens, "--save-lens", *inputs)
    if arguments.save_lens:
        require_lens_name(arguments.save_lens)
    lens = arguments.save_lens or arguments.lens
    if lens and arguments.output and Path(lens).resolve() == arguments.output.resolve():
        raise ValueError(f"--output would overwrite the lens {lens}.")


def _fit_lens(
    arguments: argparse.Namespace, model: Any, tokenizer: Any, wants_space: bool
) -> JacobianLens:
    block = Anatomy.of(model).readout_block(arguments.block)
    blocks = arguments.blocks or [block]
    if wants_space and block not in blocks and (len(blocks) > 1 or arguments.block is not None):
        raise ValueError(f"The space's block, {block}, is not among --blocks; set --block.")
    return JacobianLens.fit(
        model, tokenizer, blocks=blocks, corpus=arguments.corpus, r_lens=arguments.r_lens
    )


def _report(space: Space, words: Words) -> Iterator[str]:
    made = space.provenance
    dropped = set(made["dropped_words"])
    passages = f" on {made['prompts']} passages" if made["prompts"] else ""
    yield f"Space {space.id}: {', '.join(space.names)}"
    yield f"Block {space.block} of {made['depth']}, {made['estimator']} fit{passages}."
    for name, sides in words.items():
        kept = [f"{len(set(side) - dropped)} of {len(side)} {key}" for key, side in sides.items()]
        lost = [word for side in sides.values() for word in side if word in dropped]
        yield f"  {name}: {' and '.join(kept)} are single tokens."
        if lost:
            more = f" and {len(lost) - _LISTED_WORDS} more" * (len(lost) > _LISTED_WORDS)
            yield f"    Dropped: {', '.join(lost[:_LISTED_WORDS])}{more}"
    if len(space.names) > 1 and "cosines" in made:
        yield "Angles between the categories before they were made orthogonal (90 is unrelated):"
        pairs = itertools.combinations(range(len(space.names)), 2)
        for i, j in sorted(pairs, key=lambda p: -abs(made["cosines"][p[0]][p[1]]))[:_LISTED_PAIRS]:
            degrees = math.degrees(math.acos(made["cosines"][i][j]))
            yield f"  {degrees:3.0f} degrees  {space.names[i]}, {space.names[j]}"
