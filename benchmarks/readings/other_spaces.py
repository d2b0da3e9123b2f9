"""Fits the spaces that are tried beside the default one: other blocks, and the model's own words.

    python -m benchmarks.readings.other_spaces SUBJECT WORK_FOLDER

To save an hour, these fits use the first 300 characters of 16 passages. The default block is fitted
so too, which shows what that costs.
"""

from __future__ import annotations

import sys
from pathlib import Path

from ulens_fast import Space, suggest_words
from ulens_fast.fitting.corpus import read_corpus
from ulens_fast.models.anatomy import Anatomy
from ulens_fast.models.loading import load_model, load_tokenizer

from .sets import CLEAR, KINDS, SUBJECTS, blocks_of, passage_questions

OTHERS = ("lower", "same", "upper", "suggested")
_PAIRS = 12


def main(name: str, work: str) -> None:
    folder, subject = Path(work, name), SUBJECTS[name].model
    if not SUBJECTS[name].trivia or (folder / "same.safetensors").exists():
        return
    model, tokenizer = load_model(subject, device="cpu"), load_tokenizer(subject)
    corpus = [text[:300] for text in read_corpus(None)[:16]]
    blocks = blocks_of(len(Anatomy.of(model).blocks))
    spaces = Space.fit_blocks(model, tokenizer, blocks, corpus=corpus, full=True)
    texts = {question.id: text for question, text in passage_questions("dev").items()}
    pairs = {
        kind: [(texts[f"dev-{n}-{kind}"], texts[f"dev-{n}-{CLEAR}"]) for n in range(_PAIRS)]
        for kind in KINDS
    }
    words = suggest_words(pairs, model, tokenizer, corpus=corpus)
    print(words)
    if all(side for sides in words.values() for side in sides.values()):  # not so on SmolLM3-3B
        spaces.append(Space.fit(model, tokenizer, words=words, corpus=corpus, full=True))
    for other, space in zip(OTHERS, spaces, strict=False):
        space.save(folder / f"{other}.safetensors")


if __name__ == "__main__":
    main(*sys.argv[1:])
