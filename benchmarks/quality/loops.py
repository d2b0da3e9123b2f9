"""False flags and misses of "looping": python -m benchmarks.quality.loops OUT [--split tuning]

There are two sources of answers. `structured` writes seeded records with known repeats. The 135M
model answers `loop_prompts` greedily, into the folder OUT, and a second run resumes there.

The model's answers are model-labelled, by reading, with no flag in sight. Of an answer over 900
characters, the first 200 and the last 650 were read. The labels are:

- loop: it goes round, saying the same things again, with or without a counter;
- reworded: it goes round, but each turn changes some words or numbers;
- doubtful: it says something two or three times, or gives placeholders;
- sound: none of these, though it may be wrong.

A label holds for one text. An answer that another machine words differently is counted as
"unlabelled". The rule's constants were chosen on the tuning split. The rival is the rule on ids
alone, which is what an answer gets without a tokenizer.
"""

from __future__ import annotations

import argparse
import zlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from scipy.stats import binomtest

from ulens_fast.core.loops import is_looping
from ulens_fast.core.thinking import token_texts
from ulens_fast.models.loading import load_tokenizer

from ..answering import answer, read_table
from ..models import SMOL
from . import loop_prompts, structured

LABELS = Path(__file__).with_name("results") / "loops.csv"
BUDGET, EACH_FORM = 384, 60

Case = tuple[str, list[int], list[str]]  # its group, its ids and their texts


def written(split: str) -> Iterator[Case]:
    tokenizer = load_tokenizer(SMOL)
    for form, kind, text in structured.answers(split, EACH_FORM):
        ids = [*tokenizer.encode(text), tokenizer.eos_token_id]
        texts = token_texts(tokenizer, ids)
        yield f"written, {kind}", ids, texts
        if kind == "distinct":
            yield f"written, distinct, {form}", ids, texts


def answered(split: str, folder: Path) -> Iterator[Case]:
    labels = {row["crc32"]: row["label"] for row in read_table(LABELS)}
    chats = {
        name: [{"role": "user", "content": text}]
        for name, text in loop_prompts.prompts(split).items()
    }
    for trace in answer(SMOL, [chats], folder / f"{split}.jsonl", BUDGET).values():
        texts = trace.tokens or []
        label = labels.get(f"{zlib.crc32(''.join(texts).encode()):08x}", "unlabelled")
        yield f"model, {label}", trace.token_ids.tolist(), texts
        if trace.finish_reason == "stop":  # a policy defers the others anyway
            yield f"model, {label}, ended by itself", trace.token_ids.tolist(), texts


def share(flags: list[bool]) -> str:
    low, high = binomtest(sum(flags), len(flags)).proportion_ci()
    return f"{sum(flags)} [{low:.1%}, {high:.1%}]"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--split", choices=list(loop_prompts.SUBJECTS), default="held-out")
    arguments = parser.parse_args()
    with_text, by_ids = defaultdict(list), defaultdict(list)
    for group, ids, texts in (*answered(arguments.split, arguments.out), *written(arguments.split)):
        with_text[group].append(is_looping(np.array(ids), 0, texts.copy))
        by_ids[group].append(is_looping(np.array(ids), 0, lambda: None))
    print("| Answers | Count | Flagged | Flagged by ids alone |\n| --- | --- | --- | --- |")
    for group, flags in sorted(with_text.items()):
        print(f"| {group} | {len(flags)} | {share(flags)} | {share(by_ids[group])} |")


if __name__ == "__main__":
    main()
