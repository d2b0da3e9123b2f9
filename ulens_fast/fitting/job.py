"""What one `ulens-fast fit` makes: a space, a whole J-lens, or a space from that lens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.space import Space
from ..launcher import this_process
from ..models.anatomy import Anatomy
from .corpus import PROMPT_TOKENS, tokenize_corpus
from .jacobian.files import LensFile, require_lens_name
from .jacobian.lens import JacobianLens
from .words import Words, tokenize_words


@dataclass(frozen=True, kw_only=True)
class FitJob:
    """The fields are the command's options. With no `words`, no space is made."""

    words: Words | None
    corpus: str | None
    block: int | None
    full: bool
    exact: bool
    lens: str | None
    gain: str
    save_lens: Path | None
    blocks: Sequence[int] | None
    r_lens: bool

    def check(self, tokenizer: Any) -> None:
        """Raises for a mistake in a file, which should show before a large model has loaded."""
        if self.save_lens:
            require_lens_name(self.save_lens)
        if self.words:
            tokenize_words(self.words, tokenizer)
        tokenize_corpus(self.corpus, tokenizer, PROMPT_TOKENS)
        if self.lens:
            LensFile.open(self.lens)

    def run(self, model: Any, tokenizer: Any) -> tuple[JacobianLens | None, Space | None]:
        """The lens that it saved, and the space. Where processes share a lens, rank 0 has both."""
        fitted = None
        if self.save_lens:
            fitted = self._whole_lens(model, tokenizer)
            if this_process().rank:
                return None, None
            fitted.save(self.save_lens)
        if not self.words:
            return fitted, None
        shared: dict[str, Any] = {"words": self.words, "block": self.block}
        if lens := fitted or self.lens:
            return fitted, Space.from_lens(lens, model, tokenizer, gain=self.gain, **shared)
        shared |= {"corpus": self.corpus, "full": self.full, "exact": self.exact}
        return None, Space.fit(model, tokenizer, **shared)

    def _whole_lens(self, model: Any, tokenizer: Any) -> JacobianLens:
        block = Anatomy.of(model).readout_block(self.block)
        blocks = self.blocks or [block]
        if self.words and block not in blocks and (len(blocks) > 1 or self.block is not None):
            raise ValueError(f"The space's block, {block}, is not among --blocks; set --block.")
        return JacobianLens.fit(
            model, tokenizer, blocks=blocks, corpus=self.corpus, r_lens=self.r_lens
        )
