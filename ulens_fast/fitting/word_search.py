"""Finding words: by their nearness to definitions, or from the model's own states."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from tqdm.auto import tqdm

from ..core.reading import BATCH_TOKENS, Text
from ..extras import require_extra
from ..models.anatomy import Anatomy
from ..models.given import ids_of, states_of
from ..models.passes import backward_passes
from ..models.tokenizer import text_tokenizer
from .corpus import CorpusLike, prompts_for
from .gradient_check import require_true_gradient
from .jacobian import LensLike, direction_logits, one_block
from .pullback import Pullback
from .words import Words, read_words, single_tokens, unit

if TYPE_CHECKING:
    from sentence_transformers import SentenceTransformer
    from transformers import PreTrainedTokenizerBase

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_CANDIDATES_AT_ONCE = 256


def sort_words(
    definitions: Mapping[str, str],
    anchors: Iterable[str] | None = None,
    poles: Iterable[str] | None = None,
    *,
    encoder: SentenceTransformer | str = ENCODER,
) -> Words:
    """Gives each word to the category whose one-line definition is nearest, for `Space.fit`.

    A category may be left with an empty side, which `Space.fit` refuses.

    Args:
        definitions: Name -> one line of text.
        anchors: The words to sort. By default the cues of uncertainty.
        poles: Their opposites. By default the cues of certainty.
        encoder: A sentence-transformers model, or its name.

    Example:
        words = sort_words({"aleatoric": "Chance.", "epistemic": "A lack of knowledge."})
    """
    if not isinstance(definitions, Mapping) or not definitions:
        raise ValueError(f"definitions must map names to text, not {definitions!r:.80}.")
    for name, definition in definitions.items():
        if not isinstance(definition, str) or not definition.strip():
            raise ValueError(f"The definition of {name!r} must be text, not {definition!r:.60}.")
    if (anchors is None) != (poles is None):
        raise ValueError("Give both anchors and poles, or neither for the uncertainty cues.")
    given: dict[str, Sequence[str]] = {}
    for side, words in {"anchors": anchors, "poles": poles}.items():
        if words is None:
            words = [word for sides in read_words(None).values() for word in sides[side]]
        given[side] = words if isinstance(words, str) else list(words)  # a string is refused below
    [cues] = read_words({"cues": given}).values()

    if isinstance(encoder, str):
        require_extra("words", "sentence_transformers")
        from sentence_transformers import SentenceTransformer

        encoder = SentenceTransformer(encoder)
    encode = encoder.encode

    def embed(texts: Iterable[str]) -> torch.Tensor:
        return unit(torch.as_tensor(encode(list(texts)), device="cpu"))

    names, meanings = list(definitions), embed(definitions.values())
    result: Words = {name: {"anchors": [], "poles": []} for name in names}
    for side, words in cues.items():
        for word, nearest in zip(words, (embed(words) @ meanings.T).argmax(1), strict=True):
            result[names[nearest]][side].append(word)
    return result


def suggest_words(
    pairs: Mapping[str, Sequence[tuple[Text, Text]]],
    model: torch.nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    *,
    count: int = 12,
    block: int | None = None,
    lens: LensLike | None = None,
    corpus: CorpusLike = None,
) -> Words:
    """Anchors and poles for `Space.fit`, from each category's (with it, without it) texts.

    Args:
        pairs: Name -> pairs of texts. The mean difference in their states, from the token where a
            pair parts, is what is decoded. The paper uses 12 pairs.
        model: A transformers causal language model.
        tokenizer: Its tokenizer.
        count: How many words to give for each side.
        block: By default the readout block.
        lens: A J-lens to decode through.
        corpus: With no lens, the difference is carried through these passages, which gives the
            same words without forming J. That takes second derivatives, so a model whose kernels
            have none, such as FlashAttention, needs a lens.

    Example:
        words = suggest_words({"haste": [("Run!", "Stroll.")]}, model, tokenizer)
    """
    if not isinstance(pairs, Mapping) or not pairs:
        raise ValueError(f"pairs must map each category's name to its pairs, not {pairs!r:.80}.")
    if type(count) is not int or count < 1:
        raise ValueError(f"count must be a whole number from 1, not {count!r:.60}.")
    if lens is not None and corpus is not None:
        raise ValueError("A lens was fitted on a corpus of its own; give one or the other.")
    anatomy, tokenizer = Anatomy.of(model), text_tokenizer(tokenizer)
    with torch.device("cpu"):  # whatever default device the caller has set
        lens = None if lens is None else one_block(lens, anatomy, block)
        block = anatomy.readout_block(block) if lens is None else lens.blocks[0]
        prompts = prompts_for(anatomy, corpus, tokenizer) if lens is None else []
        ids = {name: _ids_of_pairs(name, them, anatomy, tokenizer) for name, them in pairs.items()}
        gaps = unit(torch.stack([_mean_gap(texts, anatomy, block) for texts in ids.values()]))
        if not gaps.isfinite().all():
            raise ValueError("The model's states hold NaN or infinity.")
        carried = _carry(gaps, anatomy, block, prompts) if lens is None else gaps @ lens[block].T
        logits = direction_logits(anatomy, carried)[:, : len(tokenizer)]
        return {
            name: {
                "anchors": _top_whole_words(row, tokenizer, count),
                "poles": _top_whole_words(-row, tokenizer, count),
            }
            for name, row in zip(pairs, logits, strict=True)
        }


def _ids_of_pairs(
    name: str, pairs: Iterable[object], anatomy: Anatomy, tokenizer: PreTrainedTokenizerBase
) -> list[list[int]]:
    """Each pair's two texts in turn."""
    named: dict[str, Text] = {}
    for number, pair in enumerate(pairs, 1):
        place = f"{number} of {name!r}"
        if not isinstance(pair, (list, tuple)) or len(pair) != 2:
            raise ValueError(
                f"Pair {place} must be two texts, with and without it, not {pair!r:.60}."
            )
        named |= {f"Text {side} of pair {place}": text for side, text in enumerate(pair, 1)}
    if not (texts := ids_of(named, anatomy, tokenizer)):
        raise ValueError(f"Category {name!r} has no pairs.")
    for number, (first, second) in enumerate(zip(texts[::2], texts[1::2], strict=True), 1):
        if first == second:
            raise ValueError(f"Pair {number} of {name!r} has the same text twice.")
    return texts


def _mean_gap(texts: list[list[int]], anatomy: Anatomy, block: int) -> torch.Tensor:
    """The mean over pairs of the difference in mean state, from where the two texts part."""
    total = torch.zeros(anatomy.width)
    for index, states in states_of(anatomy, block, texts, BATCH_TOKENS):
        own, other = texts[index], texts[index ^ 1]
        last = min(len(own), len(other)) - 1
        start = next((i for i in range(last) if own[i] != other[i]), last)
        # The first state is an attention sink, hundreds of times as long as the rest.
        start = max(start, min(1, last))
        total += (-1) ** index * states[start:].float().mean(0).cpu()
    return total / (len(texts) // 2)


def _carry(
    gaps: torch.Tensor, anatomy: Anatomy, block: int, prompts: list[list[int]]
) -> torch.Tensor:
    with backward_passes(anatomy.model, "Pass lens= instead of a corpus."):
        require_true_gradient(anatomy, block, prompts[0])
        pullback = Pullback(anatomy, [block])
        first = pullback.push(gaps[None, :1], prompts[0])
        [(_, _, pulled)] = pullback.sweep(first, prompts[:1])
        if not pullback.agree(first.square().sum(), pulled[0, 0] @ gaps[0]):
            raise RuntimeError("its kernels have no second derivative")
        shown = tqdm(prompts, "Decoding", unit="passage")
        pushed = [pullback.push(gaps[None], ids) for ids in shown]
    return torch.stack(pushed).mean(0)


def _top_whole_words(
    logits: torch.Tensor, tokenizer: PreTrainedTokenizerBase, count: int
) -> list[str]:
    found: dict[str, str] = {}
    ranked = logits.argsort(descending=True)[: int((logits > 0).sum())]
    for word in _whole_words(ranked, tokenizer):
        found.setdefault(word.casefold(), word)
        if len(found) == count:
            break
    return list(found.values())


def _whole_words(token_ids: torch.Tensor, tokenizer: PreTrainedTokenizerBase) -> Iterator[str]:
    """The words that `Space.fit` would read as these very tokens, and that are whole."""

    def after_a_space(words: list[str]) -> list[list[int]]:
        texts = [f"a {word}" for word in words]
        return list(tokenizer(texts, add_special_tokens=False)["input_ids"])

    # Where a word's token holds the space before it, a token without one is a fragment.
    [usual] = map(len, after_a_space(["a"]))
    for chunk in filter(len, token_ids.split(_CANDIDATES_AT_ONCE)):
        words = [tokenizer.decode([token]).strip() for token in chunk.tolist()]
        token_of = single_tokens(words, tokenizer)
        for token, word, ids in zip(chunk.tolist(), words, after_a_space(words), strict=True):
            starts = len(ids) == usual or not word.isascii()  # some scripts have no spaces
            if word.isalpha() and starts and token_of.get(word) == token == ids[-1]:
                yield word
