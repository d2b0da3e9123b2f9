"""The `fit` command."""

from __future__ import annotations

import argparse
import itertools
import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ..core.grounding import Grounding
from ..core.reference import Reference
from ..core.space import Space
from ..engines.llama_cpp.loading import require_gguf_options
from ..evaluation.opening import LlamaModel, TransformersModel
from ..evaluation.usual_answers import DEFAULT_LIMIT, EVERYDAY, UsualAnswers
from ..fitting.corpus import PROMPT_TOKENS, tokenize_corpus
from ..fitting.fit import ENOUGH
from ..fitting.grounding import finding
from ..fitting.jacobian import JacobianLens, LensFile, require_lens_name
from ..fitting.stored import cache_reference, writable_cache
from ..fitting.words import Words, read_words, tokenize_words
from ..models.loading import is_gguf, this_process
from ..view.captions import printable
from .options import (
    add_grounding_argument,
    add_marker_argument,
    add_model_arguments,
    block_list,
    positive,
    require_writable,
    settings_of,
)

_LISTED_WORDS, _LISTED_PAIRS = 12, 10
_INPUTS = ("model", "words", "corpus", "reference", "grounding")
# An option, and the options of which it needs one or can have none.
_NEEDS = {"blocks": ["save_lens"], "r_lens": ["save_lens"], "gain": ["lens", "save_lens"]}
_NEEDS |= {name: ["reference"] for name in ("save_reference", "limit", "max_new_tokens")}
_NEEDS |= {"space": ["reference", "grounding"], "save_grounding": ["grounding"]}
_EXCLUDES = {
    "lens": ["corpus", "full", "exact", "save_lens"],
    "save_lens": ["full", "exact", "reference", "grounding"],
    "space": ["output", "words", "corpus", "block", "full", "exact", "lens"],
}


class _Finding(NamedTuple):
    """What one step of the command has made, as JSON and as lines of text."""

    fields: Mapping[str, object]
    lines: list[str]


def add_options(parser: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    add_model_arguments(parser)
    add = parser.add_argument
    add("-o", "--output", type=Path, metavar="FILE", help="save the space, as .safetensors")
    add(
        "--words",
        metavar="FILE",
        help='a YAML or JSON file of word lists for other directions, or "emotions"',
    )
    add(
        "--corpus",
        metavar="FILE",
        help='passages to fit on, as .txt lines or as .jsonl with a "text" field',
    )
    add("--block", type=int, help="the block to read, from 0 (default: two thirds of the way up)")
    add("--full", action="store_true", help="read every passage, even after the fit has converged")
    add("--exact", action="store_true", help="pull every word back through every passage")
    add("--lens", metavar="SOURCE", help="a J-lens to take the space from: a file or hf://...")
    add(
        "--gain",
        choices=["applied", "stored"],
        help="which gain of the final norm to use with --lens",
    )
    add("--save-lens", type=Path, metavar="FILE", help="fit a whole J-lens, and save it as .pt")
    add(
        "--blocks",
        type=block_list,
        metavar="A-B,C",
        help="the blocks of --save-lens (default: --block)",
    )
    add("--r-lens", action="store_true", help="make --save-lens an R-lens")
    add(
        "--reference",
        nargs="?",
        type=Path,
        const=EVERYDAY,
        metavar="FILE",
        help="also fit and cache a reference, on your questions, logs or run, or on everyday ones",
    )
    add("--space", metavar="FILE", help="a saved space to use, so that none is fitted")
    add(
        "--save-reference",
        type=Path,
        metavar="FILE",
        help="save that reference as .json, and do not cache it",
    )
    add(
        "--limit",
        type=positive,
        metavar="N",
        help=f"the most answers in a reference (default: {DEFAULT_LIMIT})",
    )
    add(
        "--max-new-tokens",
        type=positive,
        metavar="N",
        help="the longest answer (default: 512, or 4096 with thinking)",
    )
    add_grounding_argument(parser, "also fit and cache a grounding, which a reference then ranks")
    add(
        "--save-grounding",
        type=Path,
        metavar="FILE",
        help="also save the grounding, as .safetensors",
    )
    add_marker_argument(parser)
    add("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    """Runs `fit`."""
    _check_options(arguments)
    findings = list(_fit(arguments))
    result = {name: value for found in findings for name, value in found.fields.items()}
    if lines := [line for found in findings for line in found.lines]:
        print(json.dumps(result) if arguments.json else printable("\n".join(lines)))


def _fit(arguments: argparse.Namespace) -> Iterator[_Finding]:
    """Any lens, the space, any grounding and any reference, each of which may need the last."""
    settings = settings_of(arguments, reference=None)  # --reference names the answers to fit on
    space, words = settings.space, read_words(arguments.words)
    # A GGUF file is unpacked to fit a space, but its usual answers are llama.cpp's own.
    unpacked = TransformersModel(arguments.model, settings)
    unpacked.to_fit = True
    model = LlamaModel(arguments.model, settings) if is_gguf(arguments.model) else unpacked
    wants_space = not arguments.save_lens or arguments.output or arguments.words
    if space is None:
        if wants_space:
            tokenize_words(words, unpacked.tokenizer)
        tokenize_corpus(arguments.corpus, unpacked.tokenizer, PROMPT_TOKENS)
    elif model is not unpacked:
        require_gguf_options(settings.revision, settings.dtype, settings.device)
    usual = UsualAnswers(arguments.reference, model) if arguments.reference else None

    # Every file has been checked by now, and no weights have been loaded.
    lens = arguments.lens
    if arguments.save_lens:
        lens = _whole_lens(arguments, unpacked, bool(wants_space))
        if this_process().rank:  # where processes share the work, the first has the lens
            return
        lens.save(arguments.save_lens)
        fields = {"lens_blocks": lens.blocks, "prompts": lens.n_prompts, **lens.provenance}
        line = f"Lens of blocks {list(lens.blocks)} saved to {arguments.save_lens}"
        yield _Finding(fields, [line])
    if not wants_space:
        return
    lines = []
    if space is None:
        space = _fit_space(arguments, unpacked, words, lens)
        lines = [*_report(space, words), *_save(space, arguments.output)]
    fields = {"space_id": space.id, "names": space.names, "block": space.block}
    yield _Finding(fields | space.provenance, lines)

    grounding = model.fit_grounding() if settings.grounding is True else settings.grounding or None
    if grounding is not None:
        lines = [f"Grounding {grounding.id}, at block {grounding.space.block}."]
        lines += [finding(rule, found) for rule, found in grounding.report.items()]
        lines += _save(grounding, arguments.save_grounding)
        yield _Finding({"grounding_id": grounding.id, "grounding_report": grounding.report}, lines)
    if usual is not None:
        yield _keep(usual.references(space, grounding), arguments.save_reference)


def _whole_lens(
    arguments: argparse.Namespace, model: TransformersModel, wants_space: bool
) -> JacobianLens:
    block = model.anatomy.readout_block(arguments.block)
    blocks = arguments.blocks or [block]
    if wants_space and block not in blocks and (len(blocks) > 1 or arguments.block is not None):
        raise ValueError(f"The space's block, {block}, is not among --blocks; set --block.")
    options = {"blocks": blocks, "corpus": arguments.corpus, "r_lens": arguments.r_lens}
    return JacobianLens.fit(model.module, model.tokenizer, **options)


def _fit_space(
    arguments: argparse.Namespace,
    model: TransformersModel,
    words: Words,
    lens: JacobianLens | str | None,
) -> Space:
    options = {"words": words, "block": arguments.block}
    if lens:
        gain = arguments.gain or "applied"
        return Space.from_lens(lens, model.module, model.tokenizer, gain=gain, **options)
    options |= {"corpus": arguments.corpus, "full": arguments.full, "exact": arguments.exact}
    return Space.fit(model.module, model.tokenizer, **options)


def _save(fitted: Space | Grounding, path: Path | None) -> list[str]:
    """Returns the line that says so, if there is a `path` to save at."""
    if path is None:
        return []
    fitted.save(path)
    return [f"Saved to {path}"]


def _keep(references: list[Reference], path: Path | None) -> _Finding:
    """Saves the first at `path`. Without one, it makes them all the model's default."""
    if path is None:
        kept = [(reference, cache_reference(reference)) for reference in references]
        fate = "now the default:"
    else:
        references[0].save(path)
        kept, fate = [(references[0], path)], "saved to"
    found, lines = [], []
    for one, file in kept:
        found.append({"readout_at": one.readout_at, "answers": one.answers, "file": str(file)})
        lines.append(
            f"Reference of {one.answers:,} answers read at {one.readout_at}, {fate} {file}"
        )
    return _Finding({"references": found}, lines)


def _check_options(arguments: argparse.Namespace) -> None:
    def flags(names: list[str]) -> str:
        return " or ".join(f"--{name.replace('_', '-')}" for name in names)

    given = {name for name, value in vars(arguments).items() if value or type(value) is int}
    for name, others in _NEEDS.items():
        if name in given and given.isdisjoint(others):
            raise ValueError(f"{flags([name])} needs {flags(others)}.")
    for name, others in _EXCLUDES.items():
        if name in given and not given.isdisjoint(others):
            raise ValueError(f"{flags([name])} cannot go with {flags(others)}.")
    inputs = [getattr(arguments, name) for name in _INPUTS]
    require_writable(arguments.output, "--output", *inputs)
    require_writable(arguments.save_lens, "--save-lens", *inputs)
    inputs += [arguments.lens, arguments.space]
    require_writable(arguments.save_reference, "--save-reference", *inputs)
    require_writable(arguments.save_grounding, "--save-grounding", *inputs)
    for first, second in itertools.combinations(("output", "save_reference", "save_grounding"), 2):
        paths = getattr(arguments, first), getattr(arguments, second)
        if all(paths) and paths[0].resolve() == paths[1].resolve():
            raise ValueError(f"{flags([first])} has that file; give {flags([second])} another.")
    if isinstance(arguments.grounding, str) and not arguments.reference:
        raise ValueError(
            "--grounding FILE names a fitted grounding, for a --reference to rank. To fit one into "
            "a file, give --grounding --save-grounding FILE."
        )
    if arguments.reference == EVERYDAY and arguments.grounding:
        raise ValueError(
            "The everyday questions come with no sources, so they say nothing of `ungrounded`. "
            "Give --reference your own prompts, or fit the two in separate commands."
        )
    if arguments.reference and not arguments.save_reference:
        writable_cache()
    lens = arguments.save_lens or arguments.lens
    if lens and arguments.output and Path(lens).resolve() == arguments.output.resolve():
        raise ValueError(f"--output would overwrite the lens {lens}.")
    if arguments.save_lens:
        require_lens_name(arguments.save_lens)
    if arguments.lens:
        LensFile.open(arguments.lens)


def _report(space: Space, words: Words) -> Iterator[str]:
    made = space.provenance
    dropped = set(made["dropped_words"])
    passages = f" on {made['prompts']} passages" if made["prompts"] else ""
    yield f"Space {space.id}: {', '.join(space.names)}"
    yield f"Block {space.block} of {made['depth']}, {made['estimator']} fit{passages}."
    if made.get("agreement") is not None:
        verdict = "enough" if made["converged"] else f"short of {ENOUGH}, and the corpus ran out"
        yield f"Two halves of them agree to a cosine of {made['agreement']:.3f}: {verdict}."
    for name, sides in words.items():
        kept = [f"{len(set(side) - dropped)} of {len(side)} {key}" for key, side in sides.items()]
        lost = [word for side in sides.values() for word in side if word in dropped]
        yield f"  {name}: {' and '.join(kept)} are single tokens."
        if lost:
            more = f" and {len(lost) - _LISTED_WORDS} more" if len(lost) > _LISTED_WORDS else ""
            yield f"    Dropped: {', '.join(lost[:_LISTED_WORDS])}{more}"
    if len(space.names) > 1 and "cosines" in made:
        yield "Angles between the categories before they were made orthogonal (90 is unrelated):"
        pairs = itertools.combinations(range(len(space.names)), 2)
        for i, j in sorted(pairs, key=lambda p: -abs(made["cosines"][p[0]][p[1]]))[:_LISTED_PAIRS]:
            degrees = math.degrees(math.acos(made["cosines"][i][j]))
            yield f"  {degrees:3.0f} degrees  {space.names[i]}, {space.names[j]}"
