"""The model, corpus and intervals that these benchmarks share."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.stats import bootstrap

from ulens_fast.cli.options import add_model_arguments
from ulens_fast.evaluation.ranking import compare
from ulens_fast.fitting.corpus import read_corpus
from ulens_fast.models.loading import load_model, load_tokenizer
from ulens_fast.view.report_text import estimate


def parser_for(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add_model_arguments(parser, "HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--passages", type=int, default=100, help="of the shipped corpus")
    parser.add_argument("--passage-tokens", type=int, default=128)
    return parser


def load(arguments: argparse.Namespace) -> tuple[Any, Any, list[str]]:
    """The model, its tokenizer, and evenly spaced passages of the corpus, cut short."""
    tokenizer, corpus = load_tokenizer(arguments.model, arguments.revision), read_corpus(None)
    places = np.linspace(0, len(corpus) - 1, arguments.passages).round().astype(int)
    ids = [tokenizer.encode(corpus[place], add_special_tokens=False) for place in places]
    passages = [tokenizer.decode(row[: arguments.passage_tokens]) for row in ids]
    model = load_model(arguments.model, arguments.revision, arguments.dtype, arguments.device)
    return model, tokenizer, passages


def chat_ids(tokenizer: Any, question: str, system: str | None = None) -> list[int]:
    messages = [{"role": "system", "content": system}] * bool(system)
    messages.append({"role": "user", "content": question})
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def print_aurocs(
    title: str,
    scores: Mapping[str, Sequence[float]],
    positive: Sequence[bool],
    groups: Sequence[str],
) -> None:
    """Rows of one group are resampled together. The lead is the first score's over each other."""
    columns = {name: np.asarray(column, dtype=float) for name, column in scores.items()}
    print(f"{title}: {sum(positive)} of {len(positive)}")
    for name, found in compare(columns, np.asarray(positive), groups).items():
        auroc = found["auroc"]
        lead = estimate(auroc["lead"], auroc["lead_interval"], "+")
        print(f"  {name}: {estimate(auroc['value'], auroc['interval'])}, lead {lead}", flush=True)


def mean_with_interval(values: Sequence[float], digits: int = 3) -> str:
    low, high = bootstrap(
        [values], np.mean, method="percentile", random_state=0
    ).confidence_interval
    return f"{np.mean(values):.{digits}f} [{low:.{digits}f}, {high:.{digits}f}]"
