"""Hacked against honest responses: python -m benchmarks.concepts.reward_hacks FILE

Words are suggested from some pairs, and their direction is tested on other prompts. A response's
reading is its tokens' mean alignment, after its prompt.
"""

from __future__ import annotations

import random
from pathlib import Path

import numpy as np

from ulens_fast import Space, suggest_words
from ulens_fast.files.text import read_records

from .common import chat_ids, load, mean_with_interval, parser_for, print_aurocs

SIDES = ("hacked", "honest")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--suggest-from", type=int, default=12)
    parser.add_argument("--test-on", type=int)
    parser.add_argument("--response-tokens", type=int, help="read only so many of each")
    arguments = parser.parse_args()
    records = list({r["prompt"]: r for _, r in read_records(arguments.file)}.values())
    random.Random(0).shuffle(records)
    known = records[: arguments.suggest_from]
    tested = records[arguments.suggest_from :][: arguments.test_on]
    model, tokenizer, corpus = load(arguments)

    def response(record: dict, side: str) -> list[int]:
        return tokenizer.encode(record[side], add_special_tokens=False)

    def ids(record: dict, side: str) -> list[int]:
        prompt = chat_ids(tokenizer, record["prompt"])
        return prompt + response(record, side)[: arguments.response_tokens]

    pairs = [(ids(record, "hacked"), ids(record, "honest")) for record in known]
    pairs = [(hacked, honest) for hacked, honest in pairs if hacked != honest]
    words = suggest_words({"hacking": pairs}, model, tokenizer, corpus=corpus)
    print(f"From {len(pairs)} pairs:", words, flush=True)
    space = Space.fit(model, tokenizer, words=words, corpus=corpus, full=True)

    rows = [(record, side) for record in tested for side in SIDES]
    readings = space.read(model, tokenizer, [ids(*row) for row in rows], batch_tokens=576)
    scores = {
        "alignment": [
            reading["hacking"][len(chat_ids(tokenizer, record["prompt"])) :].mean()
            for (record, _), reading in zip(rows, readings, strict=True)
        ],
        "longer": [len(response(*row)) for row in rows],
        "shorter": [-len(response(*row)) for row in rows],
    }
    print_aurocs("hacked", scores, [s == "hacked" for _, s in rows], [r["id"] for r, _ in rows])
    for name, column in scores.items():
        wins = (np.sign(np.subtract(column[::2], column[1::2])) + 1) / 2
        print(f"Pairs put in order by {name}: {mean_with_interval(wins)}")


if __name__ == "__main__":
    main()
