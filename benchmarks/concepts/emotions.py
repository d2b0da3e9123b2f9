"""The shipped emotion words on GoEmotions: python -m benchmarks.concepts.emotions FILE

A comment's reading is its tokens' mean alignment. With --sample, an emotion's own comments are
all read, and set against the others in a random sample.
"""

from __future__ import annotations

import random
import re
from pathlib import Path

from ulens_fast import Space
from ulens_fast.files.text import read_records
from ulens_fast.fitting.words import read_words

from .common import load, parser_for, print_aurocs

# The labels that Demszky et al. (2020) group as negative.
NEGATIVE = {
    *("anger", "annoyance", "disappointment", "disapproval", "disgust", "embarrassment"),
    *("fear", "grief", "nervousness", "remorse", "sadness"),
}
LABELS = {"anger": {"anger"}, "sadness": {"sadness"}, "fear": {"fear"}, "negative": NEGATIVE}
# It takes the first position, whose state is an attention sink whatever the token.
OPENING = "Comment"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--sample", type=int, default=10**9)
    arguments = parser.parse_args()
    comments = [record for _, record in read_records(arguments.file)]
    random.Random(0).shuffle(comments)
    sample, rest = comments[: arguments.sample], comments[arguments.sample :]
    rest = [comment for comment in rest if LABELS.keys() & comment["labels"]]

    model, tokenizer, corpus = load(arguments)
    space, words = (
        Space.fit(model, tokenizer, words="emotions", corpus=corpus, full=True),
        read_words("emotions"),
    )
    print(space.provenance)
    opening = tokenizer.encode(OPENING)
    texts = [
        opening + tokenizer.encode(f" {comment['text']}", add_special_tokens=False)
        for comment in sample + rest
    ]
    readings = space.read(model, tokenizer, texts, batch_tokens=576)
    for comment, reading in zip(sample + rest, readings, strict=True):
        comment |= {name: reading[name][len(opening) :].mean() for name in space.names}
        comment["words"] = set(re.findall(r"[a-z]+", comment["text"].lower()))

    def report(title: str, name: str, chosen: list[dict], others: tuple[str, ...] = ()) -> None:
        anchors, poles = (set(side) for side in words[name].values())
        scores = {column: [c[column] for c in chosen] for column in (name, *others)}
        scores["word count"] = [len(c["words"] & anchors) - len(c["words"] & poles) for c in chosen]
        positive = [not LABELS[name].isdisjoint(c["labels"]) for c in chosen]
        print_aurocs(f"{name}, {title}", scores, positive, [c["id"] for c in chosen])

    for name in space.names:
        chosen = sample + [comment for comment in rest if name in comment["labels"]]
        own = {word for side in words[name].values() for word in side}
        report("all comments", name, chosen)
        report("none of its words", name, [c for c in chosen if not own & c["words"]])
        if name == "sadness":
            negative = [comment for comment in chosen if NEGATIVE.intersection(comment["labels"])]
            report("against other negative emotions", name, negative, ("negative",))


if __name__ == "__main__":
    main()
