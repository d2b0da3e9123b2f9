"""The passages over which the Jacobian is averaged."""

from __future__ import annotations

import os
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.space import CorpusLike
from ..files.text import read_lines, read_records
from ..models.anatomy import Anatomy

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

DATA = Path(__file__).parent / "data"
PROMPT_TOKENS = 128
SKIPPED_POSITIONS = 16
MAX_PASSAGES = 100_000
_CHARACTERS_READ = 64 * PROMPT_TOKENS


def prompts_for(
    anatomy: Anatomy, corpus: CorpusLike, tokenizer: PreTrainedTokenizerBase
) -> list[list[int]]:
    """The corpus as token ids that this model can read."""
    prompts = tokenize_corpus(corpus, tokenizer, int(min(PROMPT_TOKENS, anatomy.max_tokens)))
    anatomy.require_tokens(prompts)
    return prompts


def tokenize_corpus(
    corpus: CorpusLike, tokenizer: PreTrainedTokenizerBase, max_tokens: int
) -> list[list[int]]:
    """Token ids of the passages that have a counted position, longest first.

    A prompt's last position is neither a source nor a target, and no earlier one depends on it,
    so it is left off here.
    """
    texts = [text[:_CHARACTERS_READ] for text in read_corpus(corpus)]
    encoded = tokenizer(texts, verbose=False)["input_ids"] if texts else []
    prompts = [ids[:max_tokens][:-1] for ids in encoded]
    usable = [ids for ids in prompts if len(ids) > SKIPPED_POSITIONS]
    if not usable:
        raise ValueError(
            f"The corpus has no usable passage: a passage needs {SKIPPED_POSITIONS + 2} tokens "
            f"or more, and the longest of {len(texts)} has {max(map(len, encoded), default=0)}."
        )
    return sorted(usable, key=len, reverse=True)


def read_corpus(corpus: CorpusLike) -> list[str]:
    """The passages of a list or a file, or by default the shipped ones."""
    if corpus is None:
        corpus = DATA / "corpus.jsonl"
    if isinstance(corpus, (str, os.PathLike)):
        corpus = _read_file(corpus)
    texts = list(islice(corpus, MAX_PASSAGES + 1))
    if len(texts) > MAX_PASSAGES:
        raise ValueError(f"The corpus has more than the limit of {MAX_PASSAGES:,} passages.")
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str):
            raise ValueError(f"Passage {number} of the corpus is not text: {text!r:.60}.")
    return texts


def _read_file(name: str | os.PathLike[str]) -> Iterable[str]:
    if not os.path.isfile(name):
        raise FileNotFoundError(
            f"There is no corpus file {os.fspath(name)!r:.80}; pass a path or a list of texts."
        )
    path = Path(name)
    suffix = path.suffix.lower()
    if suffix not in (".txt", ".jsonl"):
        raise ValueError(
            f"The corpus {path} must be a .txt file with a passage on each line, "
            'or a .jsonl file with a "text" field.'
        )
    if suffix == ".txt":
        yield from read_lines(path)
        return
    for place, record in read_records(path):
        if not isinstance(record.get("text"), str):
            raise ValueError(f'{place} needs a "text" field that holds a string.')
        yield record["text"]
