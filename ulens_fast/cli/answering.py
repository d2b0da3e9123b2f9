"""The commands that give answers their scores: `ask`, `score` and `serve`."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from pathlib import Path

from tqdm.auto import tqdm

from ..core.policy import Policy
from ..core.reading import BATCH_TOKENS
from ..core.settings import VARIABLE, Settings
from ..core.spans import FORMS, plain_spans
from ..core.trace import Trace
from ..engines.hf.steer import check_alphas, require_categories, steer
from ..evaluation.opening import TransformersModel, open_model
from ..evaluation.rescoring import COPIED_COLUMNS, scored_records
from ..extras import require_extra
from ..files.formats import plain_values, write_atomically
from ..files.logs import read_log
from ..fitting.stored import groundings_of
from ..fitting.words import read_words
from ..models.chat import question_ids
from ..models.conversations import PROMPT_COLUMNS
from ..models.loading import is_gguf
from ..models.transcripts import LOG_COLUMNS, read_transcripts, report_omissions
from ..view.captions import answer_shares
from . import COMMANDS
from .options import (
    add_lens_arguments,
    block_list,
    inclusive_range,
    positive,
    require_positional,
    require_writable,
    settings_of,
)

_STEERING = ("blocks", "window", "words")  # each is an option after --steer-


def _add_policy_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--policy", metavar="FILE", help="a policy saved by `ulens-fast calibrate`")


def add_ask_options(parser: argparse.ArgumentParser) -> None:
    """Declares the options of `ask`."""
    add = parser.add_argument
    add("question", nargs="?", help="the user's message, with any sources in it")
    add_lens_arguments(parser)
    _add_policy_argument(parser)
    add("--full", action="store_true", help="show the score's factors and each kind's share too")
    add(
        "--max-new-tokens",
        type=positive,
        metavar="N",
        help="the longest answer (default: 512, or 4096 with thinking)",
    )
    add("--seed", type=int, help="sample with the model's own settings, instead of greedily")
    add(
        "--steer",
        type=_push,
        action="append",
        metavar="NAME=ALPHA",
        help="push the model towards a kind of doubt, as in ambiguity=0.03",
    )
    add(
        "--steer-blocks",
        type=block_list,
        metavar="A-B",
        help="the blocks to steer (default: 1/2 to 5/6 of the way up)",
    )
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


def ask(arguments: argparse.Namespace) -> None:
    """Runs `ask`."""
    from ..view.terminal import LiveAnswer

    question = require_positional(arguments, "question")
    if not question.strip():
        raise ValueError("The question is empty.")
    inputs = ("model", "space", "reference", "grounding", "policy", "steer_words")
    require_writable(arguments.html, "--html", *(getattr(arguments, name) for name in inputs))
    alphas = _alphas(arguments)
    model = open_model(arguments.model, settings_of(arguments))
    model.policy = Policy.load(arguments.policy) if arguments.policy else None
    with contextlib.ExitStack() as stack:
        stack.callback(model.close)
        prompt = question_ids(model.tokenizer, question)
        scorer, tokens = model.stream(prompt, arguments.seed)
        if alphas and isinstance(model, TransformersModel):
            where = {name: getattr(arguments, f"steer_{name}") for name in _STEERING}
            stack.enter_context(steer(model.anatomy.model, alphas, model.tokenizer, **where))
        stack.callback(tokens.close)
        if arguments.json:
            [trace] = [token.trace for token in tokens if token.trace is not None]
            result = _result(question, trace)
            print(json.dumps({**result, **plain_spans(trace, arguments.spans)}))
        else:
            trace = LiveAnswer(scorer, prompt, arguments.full).show(tokens, arguments.spans)
    if arguments.html is not None:
        write_atomically(arguments.html, trace.to_html(question).encode())


def _push(text: str) -> tuple[str, float]:
    name, _, alpha = text.rpartition("=")
    with contextlib.suppress(ValueError):
        if name:
            return name.strip(), float(alpha)
    raise argparse.ArgumentTypeError(f"must be like ambiguity=0.1, not {text!r:.60}")


def _alphas(arguments: argparse.Namespace) -> dict[str, float]:
    """The steering options are checked before the model loads."""
    alphas = dict(arguments.steer or ())
    if len(alphas) < len(arguments.steer or ()):
        raise ValueError("--steer names a category twice.")
    if alphas:
        check_alphas(alphas)
        require_categories(alphas, list(read_words(arguments.steer_words)))
        if is_gguf(arguments.model):
            raise ValueError("A GGUF file cannot be steered; give --steer the original model.")
    elif any(getattr(arguments, f"steer_{name}") for name in _STEERING):
        raise ValueError("The other steering options need --steer NAME=ALPHA.")
    return alphas


def _result(question: str, trace: Trace) -> dict[str, object]:
    return {
        "question": question,
        "answer": (trace.text or "").strip(),
        **trace.summary(),
        "shares": plain_values(answer_shares(trace)),
        "trace": trace.to_dict(),
    }


def add_score_options(parser: argparse.ArgumentParser) -> None:
    """Declares the options of `score`."""
    add = parser.add_argument
    add("file", nargs="?", help="a log of prompts and their answers")
    add_lens_arguments(parser, None, "the Hub name or folder of the model that gave the answers")
    _add_policy_argument(parser)
    add(
        "--requests", type=Path, metavar="FILE", help="the requests, if the log is a batch's output"
    )
    add("--raw", action="store_true", help="use prompts as they are, without the chat template")
    add(
        "--batch-tokens",
        type=positive,
        default=BATCH_TOKENS,
        metavar="N",
        help="tokens in one forward pass (default: %(default)s)",
    )
    add("--deepconf", action="store_true", help="add the DeepConf baseline")
    add("--spans", choices=FORMS, help="add the readings of each such part")
    add("--trace", action="store_true", help="add each whole trace")
    add("--json", action="store_true", help="the output is JSON Lines either way")


def score(arguments: argparse.Namespace) -> None:
    """Runs `score`."""
    file = Path(require_positional(arguments, "file"))
    if arguments.model is None:
        raise ValueError("score needs --model, with the model that gave the answers.")
    if is_gguf(arguments.model):
        raise ValueError("llama.cpp scores only its own answers; give score the original model.")
    model = TransformersModel(arguments.model, settings_of(arguments))
    model.policy = Policy.load(arguments.policy) if arguments.policy else None
    rows = read_log(file, LOG_COLUMNS, arguments.requests)
    if rows[0].has("custom_id") and rows[0].fields.keys().isdisjoint(PROMPT_COLUMNS):
        rows[0].refuse("a batch's output has no prompts; give its input as --requests FILE")
    transcripts = read_transcripts(rows, model.tokenizer, model.marker, arguments.raw)
    report_omissions(transcripts, COPIED_COLUMNS)
    traced = model.traced(arguments.deepconf)
    for record, trace in scored_records(traced, transcripts, arguments.batch_tokens):
        record |= plain_spans(trace, arguments.spans)
        if arguments.trace:
            record["trace"] = trace.to_dict()
        tqdm.write(json.dumps(record))
        sys.stdout.flush()


def add_serve_options(parser: argparse.ArgumentParser) -> None:
    """Declares the options of `serve`."""
    parser.prefix_chars = "\0"  # so that all of them pass through, --help too
    parser.add_argument("options", nargs=argparse.REMAINDER)


def serve_parser() -> argparse.ArgumentParser:
    """Takes the options of `serve` that are not llama-cpp-python's."""
    parser = argparse.ArgumentParser(
        prog="ulens-fast serve",
        usage="%(prog)s --model FILE.gguf (--policy FILE | --space FILE) [OPTIONS]",
        description=COMMANDS["serve"].summary,
        epilog=f"{VARIABLE} may hold further settings, as JSON.",
        add_help=False,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    _add_policy_argument(parser)
    add("--space", metavar="FILE", help="a space saved by `ulens-fast fit` (default: the policy's)")
    add(
        "--grounding",
        nargs="?",
        const=True,
        metavar="FILE",
        help="add `ungrounded` (default FILE: the policy's, or else the bundled or cached one)",
    )
    return parser


def serve(arguments: argparse.Namespace) -> None:
    """Runs `serve`."""
    ours, theirs = serve_parser().parse_known_args(arguments.options)
    settings = None
    if {"--help", "-h"} & {*theirs}:
        print(serve_parser().format_help())
    elif (settings := Settings.from_environment(groundings_of, **vars(ours))) is None:
        raise ValueError(f"Give --policy FILE or --space FILE, or set {VARIABLE}.")
    require_extra("llama-cpp", "llama_cpp", "fastapi", "sse_starlette", "uvicorn")
    from ..engines.llama_cpp.server import serve as run_server

    run_server(settings, theirs)
