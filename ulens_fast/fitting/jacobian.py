"""`JacobianLens`: the whole [D, D] J-lens of some blocks, its fit, and the spaces that it gives."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ..core.space import Space, WordsLike, differences
from ..files.formats import digest
from ..models.anatomy import Anatomy
from ..models.identity import identity_of
from ..models.loading import this_process
from ..models.passes import backward_passes
from ..models.tokenizer import text_tokenizer
from ..models.unembedding import token_cotangents, unembed
from .corpus import CorpusLike, prompts_for
from .gradient_check import require_true_gradient
from .jacobian_files import LensFile, write_lens
from .pullback import Checkpoint, Pullback
from .stored import cache_directory
from .words import space_along, unit, words_for

_LONGEST_WAIT = datetime.timedelta(days=30)  # for the process with the most left to do


def fit_jacobians(
    anatomy: Anatomy,
    tokenizer: Any,
    blocks: tuple[int, ...],
    corpus: CorpusLike,
    r_lens: bool,
    distributed: bool,
) -> tuple[torch.Tensor, int, dict[str, Any], list[Path]]:
    """The matrices [blocks, D, D], their number of prompts and provenance, and the checkpoints."""
    prompts = prompts_for(anatomy, corpus, tokenizer)
    identity = identity_of(anatomy)
    provenance = {**anatomy.provenance(), "weights": identity.weights, "r_lens": bool(r_lens)}
    recipe = ["lens", identity, anatomy.settings, provenance["dtype"], blocks, bool(r_lens)]
    with _processes(distributed) as group:
        rank, size = (0, 1) if group is None else (group.rank(), group.size())
        if group is not None:
            _require_alike(digest([recipe, prompts], {}), anatomy, group)
        keys = [digest([recipe, prompts[other::size]], {})[:32] for other in range(size)]
        checkpoints = [cache_directory() / f"{key}.partial" for key in keys]
        mine, checkpoint = prompts[rank::size], checkpoints[rank]
        with contextlib.suppress(OSError):
            checkpoint.parent.mkdir(parents=True, exist_ok=True)
        with backward_passes(anatomy.model, "Fit the lens on an unquantized copy."):
            pullback = Pullback(anatomy, blocks, r_lens)
            # The R-lens alters the gradient on purpose, so it is the plain one that is checked.
            require_true_gradient(anatomy, blocks[0], prompts[0])
            title = None if rank else "Fitting the lens"
            with Checkpoint(pullback, checkpoint, title) as saved:
                saved.expect("rows", anatomy.width * len(mine))
                total = saved.sum("rows", torch.eye(anatomy.width, dtype=torch.float32), mine)
        if group is not None:
            for matrix in total:
                dist.all_reduce(matrix, group=group)
    return total.div_(len(prompts)), len(prompts), provenance, checkpoints


@contextlib.contextmanager
def _processes(distributed: bool) -> Iterator[Any]:
    """A group of all the launcher's processes, or None if this one works alone."""
    joined = distributed and dist.is_available() and dist.is_initialized()
    size = dist.get_world_size() if joined else this_process().world_size
    if not distributed or size == 1:
        yield None
        return
    if not joined:  # and it stays, since a default group cannot safely be made twice
        dist.init_process_group(timeout=_LONGEST_WAIT)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    # The sums are on the CPU, whatever back end the caller's own group has.
    group = dist.new_group(backend="gloo", timeout=_LONGEST_WAIT)
    try:
        yield group
    finally:
        dist.destroy_process_group(group)


def _require_alike(key: str, anatomy: Anatomy, group: Any) -> None:
    mine = torch.tensor(list(key.encode()))
    keys = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(keys, mine, group=group)
    sharded = any(hasattr(weight, "device_mesh") for weight in anatomy.model.parameters())
    if sharded or not all(other.equal(mine) for other in keys):
        raise ValueError(
            "To share a fit, every process needs the same whole model, blocks and corpus. "
            "With distributed=False each fits its own, and JacobianLens.merge joins them."
        )


class JacobianLens:
    """`lens[block]` is a float32 matrix J, where J h is the state h as the last block would see it.

    Args:
        matrices: Block -> [D, D]. Row r belongs to output dimension r.
        n_prompts: How many prompts it is the mean of, or None if that is not known.
        provenance: What it was fitted on.

    Example:
        lens = JacobianLens.fit(model, tokenizer, blocks=[12, 20])
        space = Space.from_lens(lens, model, tokenizer, words="emotions", block=20)
    """

    def __init__(
        self,
        matrices: Mapping[int, Any],
        n_prompts: int | None = None,
        provenance: Mapping[str, Any] | None = None,
    ) -> None:
        if not matrices or not all(type(block) is int and block >= 0 for block in matrices):
            raise ValueError(f"A lens maps blocks from 0 to matrices, not {[*matrices]!r:.60}.")
        if n_prompts is not None and (type(n_prompts) is not int or n_prompts < 1):
            raise ValueError(f"A lens is a mean over 1 prompt or more, not {n_prompts!r:.60}.")
        self._matrices = {
            block: torch.as_tensor(matrices[block]).detach().to("cpu", torch.float32)
            for block in sorted(matrices)
        }
        self.n_prompts, self.provenance = n_prompts, dict(provenance or {})
        self._checkpoints: list[Path] = []  # kept until it is saved, since a fit can take days
        shape = self[self.blocks[0]].shape[-1:] * 2
        for block, matrix in self._matrices.items():
            if matrix.ndim != 2 or matrix.shape != shape:
                raise ValueError(
                    f"Block {block} of the lens has shape {list(matrix.shape)}; "
                    "its matrices must be square, and of one size."
                )
            if not matrix.isfinite().all():
                raise ValueError(f"Block {block} of the lens holds NaN or infinity.")

    @property
    def blocks(self) -> tuple[int, ...]:
        """Those that it has a matrix for, in rising order."""
        return tuple(self._matrices)

    @property
    def width(self) -> int:
        """D, the size of a state."""
        return len(self[self.blocks[0]])

    def __getitem__(self, block: int) -> torch.Tensor:
        _require_blocks([block], self.blocks)
        return self._matrices[block]

    def __repr__(self) -> str:
        return f"JacobianLens(blocks={self.blocks}, width={self.width}, n_prompts={self.n_prompts})"

    @classmethod
    def fit(
        cls,
        model: Any,
        tokenizer: Any,
        *,
        blocks: Iterable[int] | None = None,
        corpus: CorpusLike = None,
        r_lens: bool = False,
        distributed: bool = True,
    ) -> JacobianLens:
        """Takes D backward passes for each passage, however many `blocks`, and resumes if stopped.

        Args:
            model: A transformers causal language model.
            tokenizer: Its tokenizer.
            blocks: By default the readout block.
            corpus: As in `Space.fit`.
            r_lens: Apply the R-lens's stop-gradients. It needs RMSNorm and dense gated MLPs.
            distributed: Under `torchrun` every process must call it alike: each takes a share of
                the passages, and all get the whole lens. Resume with the same number of them.
                False keeps the work in this process.
        """
        anatomy = Anatomy.of(model)
        blocks = anatomy.checked_blocks(blocks)
        with torch.device("cpu"):  # whatever default device the caller has set
            matrices, count, provenance, checkpoints = fit_jacobians(
                anatomy, text_tokenizer(tokenizer), blocks, corpus, r_lens, distributed
            )
        lens = cls(dict(zip(blocks, matrices, strict=True)), count, provenance)
        lens._checkpoints = checkpoints
        return lens

    @classmethod
    def merge(cls, lenses: Iterable[JacobianLens]) -> JacobianLens:
        """The mean of lenses that were fitted on different prompts, weighted by their numbers.

        They must agree in blocks, weights and kind.
        """
        if not (lenses := list(lenses)):
            raise ValueError("There are no lenses to merge.")
        counts = [lens.n_prompts for lens in lenses if lens.n_prompts]
        if len(counts) < len(lenses):
            raise ValueError("A lens that does not say how many prompts it had cannot be merged.")
        facts = [{**lens.provenance, "blocks": lens.blocks, "width": lens.width} for lens in lenses]
        for name in ("width", "blocks", "architecture", "weights", "r_lens"):
            if len(values := {known[name] for known in facts if name in known}) > 1:
                raise ValueError(f"These lenses differ in their {name}: {sorted(values)!r:.160}.")
        shares = [(lens, n / sum(counts)) for lens, n in zip(lenses, counts, strict=True)]
        matrices = {b: sum(lens[b] * share for lens, share in shares) for b in lenses[0].blocks}
        provenance = {name: value for lens in lenses for name, value in lens.provenance.items()}
        return cls(matrices, sum(counts), provenance)

    def save(self, path: str | os.PathLike[str]) -> None:
        """In the format of github.com/anthropics/jacobian-lens."""
        write_lens(Path(path), self._matrices, self.n_prompts, self.provenance)
        while self._checkpoints:
            with contextlib.suppress(OSError):
                self._checkpoints.pop().unlink()

    @classmethod
    def load(
        cls, source: str | os.PathLike[str], *, blocks: Iterable[int] | None = None
    ) -> JacobianLens:
        """Opens a lens of this project's or of anyone's. Only `blocks` are read, if they are given.

        Other people's files do not name their model, so only the width and blocks can be checked.

        Args:
            source: A `torch.save` file with `J`, or `jacobian_sum` with `n_done` or `n_prompts`. A
                .npy file with one block's matrix, named like magistral_block26.npy. Either on the
                Hub, as "hf://owner/repo@revision/file", where the revision is optional. Or
                "google/gemma-4-31B-it" or "Qwen/Qwen3.5-27B", for the lens that the paper used, at
                its pinned revision of neuronpedia/jacobian-lens.
            blocks: By default, all.
        """
        return _read(LensFile.open(source), blocks)

    def top_words(
        self,
        vector: Any,
        model: Any,
        tokenizer: Any,
        *,
        block: int | None = None,
        count: int = 10,
        direction: bool = False,
        logit_lens: bool = False,
    ) -> list[tuple[str, float]]:
        """The tokens that a state [D] at `block` leads to, with their logits.

        Args:
            vector: [D].
            model: The model that the lens was fitted on.
            tokenizer: Its tokenizer.
            block: By default the lens's only block, or else the model's readout block.
            count: How many (text, logit) pairs to give.
            direction: Leave out what the norm's and the head's biases add.
            logit_lens: Skip J, for comparison.
        """
        anatomy = Anatomy.of(model)
        lens = one_block(self, anatomy, block)
        vector = torch.as_tensor(vector).detach().to("cpu", torch.float32)
        if vector.shape != (self.width,) or not vector.isfinite().all():
            raise ValueError(
                f"The vector must be {self.width} finite numbers; its shape is {[*vector.shape]}."
            )
        if type(count) is not int or count < 1:
            raise ValueError(f"count must be a whole number from 1, not {count!r:.60}.")
        final = (vector if logit_lens else lens[lens.blocks[0]] @ vector)[None]
        logits = direction_logits(anatomy, final) if direction else unembed(anatomy, final)
        tokenizer = text_tokenizer(tokenizer)
        logits = logits[0, : len(tokenizer)]  # a head may have rows of padding
        values, ids = logits.topk(min(count, len(logits)))
        words = [tokenizer.decode([token]) for token in ids.tolist()]
        return list(zip(words, values.tolist(), strict=True))


LensLike = JacobianLens | str | os.PathLike[str]


def direction_logits(anatomy: Anatomy, directions: torch.Tensor) -> torch.Tensor:
    """The part of the logits [N, V] that turns with each direction [N, D] in the last block."""
    # Long enough that the norm's epsilon does not count.
    long = torch.nn.functional.normalize(directions, eps=1e-30) * 4 * anatomy.width**0.5
    along, against = unembed(anatomy, torch.cat([long, -long])).chunk(2)
    return (along - against) / 2


def one_block(source: LensLike, anatomy: Anatomy, block: int | None) -> JacobianLens:
    """The lens at `block` alone, once it is known to suit the model."""
    lens = source if isinstance(source, JacobianLens) else LensFile.open(source)
    highest = max(lens.blocks, default=0)
    if block is None and len(lens.blocks) == 1:
        [block] = lens.blocks
    else:
        block = anatomy.readout_block(block)
    if isinstance(lens, LensFile):
        lens = _read(lens, [block])
    if found := differences({**lens.provenance, "width": lens.width}, highest, anatomy.shape):
        raise ValueError(f"This lens is for another model: it has {found}.")
    return JacobianLens({block: lens[block]}, lens.n_prompts, lens.provenance)


def _read(file: LensFile, blocks: Iterable[int] | None) -> JacobianLens:
    blocks = file.blocks if blocks is None else tuple(blocks)
    if file.blocks:
        _require_blocks(blocks, file.blocks)
    elif len(blocks) != 1:
        raise ValueError(f"{file.path} holds one matrix; name its block with blocks=[N].")
    try:
        return JacobianLens({b: file.matrix(b) for b in blocks}, file.n_prompts, file.provenance)
    except ValueError as error:
        raise ValueError(f"{file.path} does not hold a valid lens. {error}") from None


def _require_blocks(wanted: Iterable[int], held: tuple[int, ...]) -> None:
    for block in wanted:
        if block not in held:
            raise ValueError(f"The lens has no block {block!r:.20}; it has {list(held)!r:.300}.")


def space_from_lens(
    lens: LensLike, model: Any, tokenizer: Any, words: WordsLike, block: int | None, gain: str
) -> Space:
    """See `Space.from_lens`."""
    if gain not in ("applied", "stored"):
        raise ValueError(f'gain must be "applied" or "stored", not {gain!r:.60}.')
    anatomy = Anatomy.of(model)
    with torch.device("cpu"):  # whatever default device the caller has set
        tokens = words_for(anatomy, words, text_tokenizer(tokenizer))
        lens = one_block(lens, anatomy, block)
        with backward_passes(anatomy.model, "Load its head unquantized."):
            cotangents = token_cotangents(anatomy, tokens.token_ids, gain == "stored")
        [block] = lens.blocks
        provenance = {
            **anatomy.provenance(),
            "estimator": "r-lens" if lens.provenance.get("r_lens") else "lens",
            "gain": gain,
            "prompts": lens.n_prompts,
            **tokens.provenance(),
        }
        directions = tokens.contrast @ unit(cotangents @ lens[block].double())
        return space_along(directions, tokens.names, block, provenance)
