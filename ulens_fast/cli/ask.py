"""Answer a question, and show how doubtful the answer is."""

from __future__ import annotations

import argparse
import contextlib
import json
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import torch

from ..core.grounding import grounding_named
from ..core.lens import StreamedToken
from ..core.reading import Standing
from ..core.reference import references_named
from ..core.scorer import Scorer
from ..core.space import Space
from ..core.spans import FORMS, plain_spans
from ..core.thinking import find_marker
from ..core.trace import Trace
from ..engines.hf.model import TracedModel
from ..engines.hf.modes import require_standard_generate
from ..engines.hf.steer import check_alphas, require_categories, steer
from ..engines.llama_cpp import model as llama_cpp
from ..engines.llama_cpp.loading import GgufTokenizer, load_llama, require_gguf_options
from ..engines.llama_cpp.model import TracedLlama, settings_for
from ..files.formats import plain_values, write_atomically
from ..fitting.words import read_words
from ..models.chat import question_ids
from ..models.loading import context_of, default_budget, is_gguf, room_after
from ..view.captions import answer_shares
from .options import (
    add_lens_arguments,
    block_list,
    inclusive_range,
    positive,
    require_positional,
    require_writable,
    tokenizer_of,
    traced_model_of,
)

_Answering = tuple[Scorer, list[int], Generator[StreamedToken, None, None]]  # with the prompt


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's options."""
    add = parser.add_argument
    add("question", nargs="?")
    add_lens_arguments(parser)
    add("--max-new-tokens", type=positive, metavar="N", help="default: 512, or 4096 with thinking")
    add("--seed", type=int, help="sample with the model's own settings, instead of greedily")
    add("--steer", type=_push, action="append", metavar="NAME=ALPHA", help="as ambiguity=0.03")
    add("--steer-blocks", type=block_list, metavar="A-B", help="default: 1/2 to 5/6 of the way up")
    add(
        "--steer-window",
        type=inclusive_range,
        metavar="A-B",
        help="generated tokens, from 0 and with both ends, to steer instead of the prompt",
    )
    add("--steer-words", metavar="FILE", help="the categories to steer, as for fit --words")
    add("--html", type=Path, metavar="FILE", help="also save the answer as a page")
    add("--json", action="store_true", help="print one JSON object with the trace")
    add("--spans", choices=FORMS, help="the parts to list by doubt, or to add to --json")


def run(arguments: argparse.Namespace) -> None:
    """Carries the command out, and prints its result."""
    from ..view.terminal import LiveAnswer

    question = arguments.question = require_positional(arguments, "question")
    if not question.strip():
        raise ValueError("The question is empty.")
    require_writable(
        arguments.html,
        "--html",
        arguments.model,
        arguments.space,
        arguments.reference,
        arguments.grounding,
        arguments.steer_words,
    )
    alphas = _alphas(arguments)
    answering = _with_llama_cpp if is_gguf(arguments.model) else _with_transformers
    with answering(arguments, alphas) as (rule, prompt, tokens), contextlib.closing(tokens):
        if arguments.json:
            [trace] = [token.trace for token in tokens if token.trace is not None]
            answer = rule.thinking.response(prompt, trace.token_ids.tolist())
            print(
                json.dumps(_result(question, answer, trace) | plain_spans(trace, arguments.spans))
            )
        else:
            trace = LiveAnswer(rule, prompt).show(tokens, arguments.spans)
    if arguments.html is not None:
        write_atomically(arguments.html, trace.to_html(question).encode())


def _push(text: str) -> tuple[str, float]:
    name, _, alpha = text.rpartition("=")
    with contextlib.suppress(ValueError):
        if name:
            return name.strip(), float(alpha)
    raise argparse.ArgumentTypeError(f"must be like ambiguity=0.1, not {text!r:.60}")


def _alphas(arguments: argparse.Namespace) -> dict[str, float]:
    """Checked before the model loads."""
    alphas = dict(arguments.steer or ())
    if len(alphas) < len(arguments.steer or ()):
        raise ValueError("--steer names a category twice.")
    if alphas:
        check_alphas(alphas)
        require_categories(alphas, list(read_words(arguments.steer_words)))
    elif arguments.steer_blocks or arguments.steer_window or arguments.steer_words:
        raise ValueError("The other steering options need --steer NAME=ALPHA.")
    return alphas


@contextlib.contextmanager
def _with_transformers(
    arguments: argparse.Namespace, alphas: dict[str, float]
) -> Iterator[_Answering]:
    tokenizer = tokenizer_of(arguments)
    prompt = question_ids(tokenizer, arguments.question)
    traced = traced_model_of(arguments, tokenizer)
    model, tokens = (
        traced.anatomy.model,
        _streamed_answer(traced, prompt, arguments.max_new_tokens, arguments.seed),
    )
    blocks, window, words = arguments.steer_blocks, arguments.steer_window, arguments.steer_words
    with contextlib.ExitStack() as stack:
        if alphas:
            stack.enter_context(
                steer(model, alphas, tokenizer, blocks=blocks, window=window, words=words)
            )
        yield traced.scorer, prompt, tokens


@contextlib.contextmanager
def _with_llama_cpp(
    arguments: argparse.Namespace, alphas: dict[str, float]
) -> Iterator[_Answering]:
    if alphas:
        raise ValueError("A GGUF file cannot be steered; give --steer the original model.")
    require_gguf_options(arguments.revision, arguments.dtype, arguments.device)
    space = arguments.space and Space.load(arguments.space)
    usual, tokenizer = references_named(arguments.reference), GgufTokenizer.load(arguments.model)
    named = grounding_named(arguments.grounding)
    prompt = question_ids(tokenizer, arguments.question)
    thinks = find_marker(arguments.think_end, tokenizer, len(tokenizer)) is not None
    room = room_after(len(prompt), tokenizer.context, "The question")
    budget = int(min(arguments.max_new_tokens or default_budget(thinks), room))
    llm = load_llama(arguments.model, len(prompt) + budget, arguments.device)
    with contextlib.closing(llm):
        settings = settings_for(llm, space, arguments.think_end, reference=usual, grounding=named)
        traced = TracedLlama(llm, settings, tokenizer)
        tokens = llama_cpp.streamed_answer(traced, prompt, budget, arguments.seed)
        yield traced.reporter.scorer, prompt, tokens


def _streamed_answer(
    traced: TracedModel, prompt: list[int], max_new_tokens: int | None, seed: int | None
) -> Generator[StreamedToken, None, None]:
    """Greedy, or with a `seed` under the model's own sampling. The last token has the trace."""
    from ..engines.hf.lens import TransformersLens  # it imports transformers, which is slow

    model = traced.anatomy.model
    require_standard_generate(model)
    room = room_after(len(prompt), context_of(model), "The question")
    budget = max_new_tokens or default_budget(traced.scorer.thinking.marker is not None)
    ids = torch.tensor([prompt], device=model.device)
    if seed is not None:
        torch.manual_seed(seed)
    with TransformersLens(model, traced, lambda trace: None) as lens:
        yield from lens.stream(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=int(min(budget, room)),
            do_sample=seed is not None,
            use_cache=True,
        )


def _result(question: str, answer: str, trace: Trace) -> dict[str, Any]:
    return {
        "question": question,
        "answer": answer,
        **{name: getattr(trace, name) for name in Standing._fields},
        **plain_values(
            {"score": trace.score, "ungrounded": trace.ungrounded, "shares": answer_shares(trace)}
        ),
        "flags": trace.flags,
        "trace": trace.to_dict(),
    }
