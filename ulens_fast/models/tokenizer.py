"""A model's own tokenizer."""

from __future__ import annotations

import contextlib
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from .anatomy import Anatomy

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_log = logging.getLogger("ulens_fast")


def text_tokenizer(given: object) -> PreTrainedTokenizerBase:
    """`given` if it is a tokenizer, or the one inside a multimodal processor."""
    for candidate in (given, getattr(given, "tokenizer", None)):
        if hasattr(candidate, "unk_token_id"):
            return candidate
    raise TypeError(f"Expected a transformers tokenizer, not {type(given).__name__}.")


def own_tokenizer(anatomy: Anatomy) -> PreTrainedTokenizerBase | None:
    """The tokenizer saved with the model, or None if there is none.

    A model does not say which revision it was loaded from. The Hub's cache shows which it can
    have been, and if their tokenizers differ, this raises ValueError.
    """
    if not (name := str(anatomy.model.name_or_path or "")):
        return None
    revisions = _cached_revisions(name)
    found = [_saved_tokenizer(name, revision) for revision in revisions or ["main"]]
    if any(_traits(other) != _traits(found[0]) for other in found[1:]):
        raise ValueError(
            f"The revisions {revisions} of {name} have different tokenizers, and the model does "
            "not say which it came from. Pass the tokenizer of the model's own revision."
        )
    if found[0] is not None and not revisions and not os.path.isdir(name):
        _log.warning(
            "The revision of %s is not known, so its tokenizer is that of the main branch. "
            "If the model is from another, pass its tokenizer.",
            name,
        )
    return found[0]


def _saved_tokenizer(name: str, revision: str) -> PreTrainedTokenizerBase | None:
    """The tokenizer in a folder or a Hub repository, or None if there is none."""
    from transformers import AutoTokenizer

    for local in (True, False):  # even with every file cached, the Hub would be asked for more
        with contextlib.suppress(OSError, ValueError):
            tokenizer = AutoTokenizer.from_pretrained(
                name, revision=revision, local_files_only=local, trust_remote_code=False
            )
            if is_whole(tokenizer):
                return tokenizer
    return None


def is_whole(tokenizer: PreTrainedTokenizerBase) -> bool:
    """With no tokenizer files, transformers may give a tokenizer of special tokens only."""
    return len(tokenizer) > len(tokenizer.all_special_ids)


def _cached_revisions(name: str) -> list[str]:
    """The commits of a Hub model whose weights have been downloaded."""
    from huggingface_hub import constants

    if os.path.isdir(name):
        return []
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    weights = (*snapshots.glob("*/*.safetensors"), *snapshots.glob("*/*.bin"))
    return sorted({path.parent.name for path in weights})


def _traits(tokenizer: PreTrainedTokenizerBase | None) -> object:
    if tokenizer is None:
        return None
    return tokenizer.get_vocab(), getattr(tokenizer, "chat_template", None)
