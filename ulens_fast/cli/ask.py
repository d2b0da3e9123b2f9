"""Answer a question, and show the score and the kinds of doubt."""

from __future__ import annotations

import argparse
import json
import math
from typing import Any

import torch

from ..trace import Trace
from .loading import (
    add_lens_arguments,
    default_budget,
    load_tokenizer,
    load_with_lens,
    positive,
    room_after,
)
from .text import printable

_BAR = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("question")
    add_lens_arguments(parser)
    parser.add_argument(
        "--max-new-tokens",
        type=positive,
        metavar="N",
        help="default: 512, or 4096 for a model that thinks",
    )
    parser.add_argument(
        "--seed", type=int, help="sample with the model's own settings, instead of greedily"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object with the trace")


def run(arguments: argparse.Namespace) -> None:
    if not arguments.question.strip():
        raise ValueError("The question is empty.")
    tokenizer = load_tokenizer(arguments)
    model, lens = load_with_lens(arguments, tokenizer)
    inputs = _encode(arguments.question, tokenizer).to(model.device)
    room = room_after(inputs["input_ids"].shape[1], model, "The question")
    budget = int(min(arguments.max_new_tokens or default_budget(lens), room))
    if arguments.seed is not None:
        torch.manual_seed(arguments.seed)

    sampling = arguments.seed is not None
    for token in lens.stream(**inputs, max_new_tokens=budget, do_sample=sampling, use_cache=True):
        ends_answer = token.trace is not None and token.token_id in tokenizer.all_special_ids
        if not arguments.json and not ends_answer:
            print(printable(token.text or ""), end="", flush=True)
    trace = lens.last[0]

    if arguments.json:
        answer = tokenizer.decode(trace.token_ids[trace.thinking_steps :], skip_special_tokens=True)
        saved = trace.to_dict()
        shares = {
            name: None if math.isnan(share) else share for name, share in _shares(trace).items()
        }
        result = {"answer": answer.strip(), "score": saved["score"], "shares": shares}
        print(json.dumps({**result, "trace": saved}))
    else:
        print("\n\n" + printable(_report(trace)))


def _encode(question: str, tokenizer: Any) -> Any:
    if not tokenizer.chat_template:
        return tokenizer(question, return_tensors="pt")
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )


def _shares(trace: Trace) -> dict[str, float]:
    if trace.readout_at == "think_end":
        return trace.readout_shares
    return dict(zip(trace.names, trace.shares.mean(0).tolist(), strict=True))


def _report(trace: Trace) -> str:
    thinks = trace.readout_at == "think_end"
    steps = f"{trace.thinking_steps} thinking steps" if thinks else f"{len(trace)} steps"
    lines = [
        f"Score {trace.score:.2f} = cone {trace.readout_cone:.2f} x mean entropy "
        f"{trace.mean_entropy:.2f} over {steps}. Higher means more likely wrong.",
        "Kinds of doubt, "
        + ("where the thinking ends:" if thinks else "averaged over the answer:"),
    ]
    width = max(map(len, trace.names))
    for name, share in _shares(trace).items():
        bar = "" if math.isnan(share) else "#" * round(share * _BAR)
        lines.append(f"  {name:<{width}}  {share:4.0%}  {bar}")
    if trace.finish_reason != "stop":
        lines.append("The answer was cut off before its end; --max-new-tokens allows more.")
    return "\n".join(lines)
