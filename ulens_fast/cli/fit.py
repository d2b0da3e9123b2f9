"""Fit a model's space, its grounding, a reference of its usual answers, or a whole J-lens."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.grounding import Grounding, grounding_named
from ..core.reference import Reference
from ..core.space import Space
from ..engines.llama_cpp.loading import GgufTokenizer, load_llama, require_gguf_options
from ..engines.llama_cpp.model import default_grounding
from ..evaluation.usual_answers import DEFAULT_LIMIT, EVERYDAY, UsualAnswers
from ..fitting.corpus import PROMPT_TOKENS, tokenize_corpus
from ..fitting.fit import ENOUGH
from ..fitting.grounding import finding
from ..fitting.jacobian import JacobianLens, LensFile, require_lens_name
from ..fitting.stored import cache_reference, writable_cache
from ..fitting.words import Words, read_words, tokenize_words
from ..models.anatomy import Anatomy
from ..models.loading import is_gguf, this_process
from ..view.captions import printable
from .options import (
    add_grounding_argument,
    add_marker_argument,
    add_model_arguments,
    block_list,
    model_of,
    positive,
    require_writable,
    tokenizer_of,
)


@dataclass(frozen=True, kw_only=True)
class FitJob:
    """The fields are the command's options. With no `words`, no space is made."""

    words: Words | None
    corpus: str | None
    block: int | None
    full: bool
    exact: bool
    lens: str | None
    gain: str
    save_lens: Path | None
    blocks: Sequence[int] | None
    r_lens: bool

    def check(self, tokenizer: Any) -> None:
        """Raises for a mistake in a file, which should show before a large model has loaded."""
        if self.save_lens:
            require_lens_name(self.save_lens)
        if self.words:
            tokenize_words(self.words, tokenizer)
        tokenize_corpus(self.corpus, tokenizer, PROMPT_TOKENS)
        if self.lens:
            LensFile.open(self.lens)

    def run(self, model: Any, tokenizer: Any) -> tuple[JacobianLens | None, Space | None]:
        """The lens that it saved, and the space. Where processes share a lens, rank 0 has both."""
        fitted = None
        if self.save_lens:
            fitted = self._whole_lens(model, tokenizer)
            if this_process().rank:
                return None, None
            fitted.save(self.save_lens)
        if not self.words:
            return fitted, None
        shared: dict[str, Any] = {"words": self.words, "block": self.block}
        if lens := fitted or self.lens:
            return fitted, Space.from_lens(lens, model, tokenizer, gain=self.gain, **shared)
        shared |= {"corpus": self.corpus, "full": self.full, "exact": self.exact}
        return None, Space.fit(model, tokenizer, **shared)

    def _whole_lens(self, model: Any, tokenizer: Any) -> JacobianLens:
        block = Anatomy.of(model).readout_block(self.block)
        blocks = self.blocks or [block]
        if self.words and block not in blocks and (len(blocks) > 1 or self.block is not None):
            raise ValueError(f"The space's block, {block}, is not among --blocks; set --block.")
        return JacobianLens.fit(
            model, tokenizer, blocks=blocks, corpus=self.corpus, r_lens=self.r_lens
        )


_Printed = tuple[dict[str, Any], list[str]]  # a result as JSON, and as lines of text

_LISTED_WORDS, _LISTED_PAIRS = 12, 10
# An option, and the options of which it needs one or can have none.
_NEEDS = {"blocks": ["save_lens"], "r_lens": ["save_lens"], "gain": ["lens", "save_lens"]}
_NEEDS |= {name: ["reference"] for name in ("save_reference", "limit", "max_new_tokens")}
_NEEDS |= {"space": ["reference", "grounding"], "save_grounding": ["grounding"]}
_EXCLUDES = {
    "lens": ["corpus", "full", "exact", "save_lens"],
    "save_lens": ["full", "exact", "reference", "grounding"],
    "space": ["output", "words", "corpus", "block", "full", "exact", "lens"],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    add_model_arguments(parser)
    add = parser.add_argument
    add("-o", "--output", type=Path, metavar="FILE", help="save the space, as .safetensors")
    add("--words", metavar="FILE", help='YAML or JSON: name -> anchors and poles; or "emotions"')
    add("--corpus", metavar="FILE", help='.txt lines, or .jsonl with a "text" field')
    add("--block", type=int, help="zero-based; default: two thirds of the way up")
    add("--full", action="store_true", help="every passage, even after the fit has converged")
    add("--exact", action="store_true", help="every word through every passage")
    add("--lens", metavar="SOURCE", help="a J-lens to take the space from: a file or hf://...")
    add("--gain", choices=["applied", "stored"], help="the final norm's, with a lens")
    add("--save-lens", type=Path, metavar="FILE", help="fit a whole J-lens, and save it as .pt")
    add("--blocks", type=block_list, metavar="A-B,C", help="of that lens; default: --block")
    add("--r-lens", action="store_true", help="make that lens an R-lens")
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
    add("--limit", type=positive, metavar="N", help=f"of answers to run (default: {DEFAULT_LIMIT})")
    add("--max-new-tokens", type=positive, metavar="N", help="default: 512, or 4096 with thinking")
    add_grounding_argument(parser, "also fit and cache a grounding, which a reference then ranks")
    add("--save-grounding", type=Path, metavar="FILE", help="also save that, as .safetensors")
    add_marker_argument(parser)
    add("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    """Carries the command out, and prints its result."""
    _check_options(arguments)
    result, lines = (_fit_for_a_space if arguments.space else _fit)(arguments)
    if lines:
        print(json.dumps(result) if arguments.json else printable("\n".join(lines)))


def _fit(arguments: argparse.Namespace) -> _Printed:
    tokenizer, words = tokenizer_of(arguments), read_words(arguments.words)
    wants_space = not arguments.save_lens or arguments.output or arguments.words
    options = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(FitJob)}
    options |= {"words": words if wants_space else None, "gain": arguments.gain or "applied"}
    (job := FitJob(**options)).check(tokenizer)
    named = grounding_named(arguments.grounding)
    usual = arguments.reference and _usual_answers(arguments, tokenizer)
    lens, space = job.run(model := model_of(arguments), tokenizer)

    result: dict[str, Any] = {}
    lines = []
    if lens is not None:
        result = {"lens_blocks": lens.blocks, "prompts": lens.n_prompts, **lens.provenance}
        lines = [f"Lens of blocks {list(lens.blocks)} saved to {arguments.save_lens}"]
    if space is not None:
        result |= _described(space)
        lines += _report(space, words)
        if arguments.output is not None:
            space.save(arguments.output)
            lines.append(f"Saved to {arguments.output}")
        # llama.cpp's own answers are the usual ones, and not those of the unpacked weights.
        model = arguments.model if is_gguf(arguments.model) else model
        more, said = _fit_the_rest(arguments, model, tokenizer, space, named, usual)
        return result | more, lines + said
    return result, lines


def _fit_for_a_space(arguments: argparse.Namespace) -> _Printed:
    """For a space that was given. A GGUF file goes through transformers only for a grounding."""
    space, named = Space.load(arguments.space), grounding_named(arguments.grounding)
    if gguf := is_gguf(arguments.model):
        require_gguf_options(arguments.revision, arguments.dtype, arguments.device)
    tokenizer = None if gguf else tokenizer_of(arguments)
    usual = arguments.reference and _usual_answers(arguments, tokenizer)
    model = arguments.model if gguf else model_of(arguments)
    result, lines = _fit_the_rest(arguments, model, tokenizer, space, named, usual)
    return _described(space) | result, lines


def _fit_the_rest(
    arguments: argparse.Namespace,
    model: Any,
    tokenizer: Any,
    space: Space,
    named: Grounding | bool,
    usual: UsualAnswers | None,
) -> _Printed:
    """Any grounding, and then any reference. `model` is a GGUF file's name, or is loaded."""
    result, lines = dict[str, Any](), []
    if grounding := _grounding(named, model, tokenizer, arguments.think_end):
        result = {"grounding_id": grounding.id, "grounding_report": grounding.report}
        lines = [f"Grounding {grounding.id}, at block {grounding.space.block}."]
        lines += [finding(rule, found) for rule, found in grounding.report.items()]
        if arguments.save_grounding is not None:
            grounding.save(arguments.save_grounding)
            lines.append(f"Saved to {arguments.save_grounding}")
    if usual:
        kept, said = _keep(usual.references(model, space, grounding), arguments.save_reference)
        return result | kept, lines + said
    return result, lines


def _grounding(
    named: Grounding | bool, model: Any, tokenizer: Any, think_end: str | None
) -> Grounding | None:
    if named is not True:
        return named or None
    if not is_gguf(model):
        return Grounding.fit(model, tokenizer, think_end=think_end)
    with contextlib.closing(load_llama(model, 1, "cpu")) as llm:
        return default_grounding(llm, think_end)


def _usual_answers(arguments: argparse.Namespace, tokenizer: Any) -> UsualAnswers:
    device = None
    if is_gguf(arguments.model):  # it is asked as it will be served
        tokenizer = GgufTokenizer.load(arguments.model)
        device = "cpu" if arguments.device == "cpu" else None
    sizes = arguments.limit or DEFAULT_LIMIT, arguments.max_new_tokens
    return UsualAnswers(arguments.reference, tokenizer, arguments.think_end, *sizes, device)


def _described(space: Space) -> dict[str, Any]:
    return {"space_id": space.id, "names": space.names, "block": space.block, **space.provenance}


def _keep(references: list[Reference], path: Path | None) -> _Printed:
    """Saves the first at `path`. Without one, it makes them all the model's default."""
    if path is None:
        kept = [(reference, cache_reference(reference)) for reference in references]
        fate = "now the default:"
    else:
        references[0].save(path)
        kept, fate = [(references[0], path)], "saved to"
    found = [
        {"readout_at": reference.readout_at, "answers": reference.answers, "file": str(file)}
        for reference, file in kept
    ]
    lines = [
        f"Reference of {one['answers']:,} answers read at {one['readout_at']}, {fate} {one['file']}"
        for one in found
    ]
    return {"references": found}, lines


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
    inputs = (
        arguments.model,
        arguments.words,
        arguments.corpus,
        arguments.reference,
        arguments.grounding,
    )
    require_writable(arguments.output, "--output", *inputs)
    require_writable(arguments.save_lens, "--save-lens", *inputs)
    spaces = arguments.lens, arguments.space
    require_writable(arguments.save_reference, "--save-reference", *inputs, *spaces)
    require_writable(arguments.save_grounding, "--save-grounding", *inputs, *spaces)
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
            more = f" and {len(lost) - _LISTED_WORDS} more" * (len(lost) > _LISTED_WORDS)
            yield f"    Dropped: {', '.join(lost[:_LISTED_WORDS])}{more}"
    if len(space.names) > 1 and "cosines" in made:
        yield "Angles between the categories before they were made orthogonal (90 is unrelated):"
        pairs = itertools.combinations(range(len(space.names)), 2)
        for i, j in sorted(pairs, key=lambda p: -abs(made["cosines"][p[0]][p[1]]))[:_LISTED_PAIRS]:
            degrees = math.degrees(math.acos(made["cosines"][i][j]))
            yield f"  {degrees:3.0f} degrees  {space.names[i]}, {space.names[j]}"
