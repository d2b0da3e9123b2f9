"""`JacobianLens`: the whole [D, D] J-lens of some blocks, its fit, its files and its spaces."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import os
import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike, NDArray

from ..core.space import Space, WordsLike, differences
from ..files.formats import Format, digest, replacing
from ..models.anatomy import Anatomy
from ..models.identity import identity_of
from ..models.loading import this_process
from ..models.passes import backward_passes
from ..models.tokenizer import text_tokenizer
from ..models.unembedding import token_cotangents, unembed
from .corpus import CorpusLike, prompts_for
from .gradient_check import require_true_gradient
from .pullback import Checkpoint, Pullback
from .references import cache_directory
from .words import space_along, unit, words_for

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LONGEST_WAIT = datetime.timedelta(days=30)  # for the process with the most left to do

_FORMAT = Format("lens", 1)
_NEURONPEDIA = "hf://neuronpedia/jacobian-lens@0731326edff4ae730ffc5356fe1a4728c748b3a6"
# The lenses that Braun et al. used, by model.
_PINNED = {
    "google/gemma-4-31B-it": (
        f"{_NEURONPEDIA}/gemma-4-31b/jlens/Salesforce-wikitext/gemma-4-31B_jacobian_lens.pt"
    ),
    "Qwen/Qwen3.5-27B": (
        f"{_NEURONPEDIA}/qwen3.5-27b/jlens/Salesforce-wikitext/Qwen3.5-27B_jacobian_lens.pt"
    ),
}
_DEPTHS = dict(zip(_PINNED.values(), (60, 64), strict=True))
_ON_THE_HUB = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?/(?P<file>.+)")
_DAMAGE = (RuntimeError, ValueError, EOFError, LookupError, OSError, zipfile.BadZipFile)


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
        matrices: Mapping[int, torch.Tensor | ArrayLike],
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
        side = self[self.blocks[0]].shape[-1:]
        for block, matrix in self._matrices.items():
            if matrix.ndim != 2 or matrix.shape != (*side, *side):
                raise ValueError(
                    f"Block {block} of the lens has shape {list(matrix.shape)}; "
                    "its matrices must be square, and of one size."
                )
            if not matrix.isfinite().all():
                raise ValueError(f"Block {block} of the lens holds NaN or infinity.")

    @property
    def blocks(self) -> tuple[int, ...]:
        """The blocks that it has a matrix for, in rising order."""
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
        model: torch.nn.Module,
        tokenizer: PreTrainedTokenizerBase,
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
        prompts = prompts_for(anatomy, corpus, text_tokenizer(tokenizer))
        # On the CPU, whatever default device the caller has set.
        with torch.device("cpu"), _processes(distributed) as group:
            identity, r_lens = identity_of(anatomy), bool(r_lens)
            provenance = {**anatomy.provenance(), "weights": identity.weights, "r_lens": r_lens}
            recipe = ["lens", identity, anatomy.settings, provenance["dtype"], blocks, r_lens]
            rank, size = (0, 1) if group is None else (group.rank(), group.size())
            if group is not None:
                _require_alike(digest([recipe, prompts], {}), anatomy, group)
            keys = [digest([recipe, prompts[other::size]], {})[:32] for other in range(size)]
            checkpoints = [cache_directory() / f"{key}.partial" for key in keys]
            with contextlib.suppress(OSError):
                cache_directory().mkdir(parents=True, exist_ok=True)
            with backward_passes(anatomy.model, "Fit the lens on an unquantized copy."):
                pullback, mine = Pullback(anatomy, blocks, r_lens), prompts[rank::size]
                # The R-lens alters the gradient on purpose, so the plain one is checked.
                require_true_gradient(anatomy, blocks[0], prompts[0])
                title = None if rank else "Fitting the lens"
                with Checkpoint(pullback, checkpoints[rank], title) as saved:
                    saved.expect("rows", anatomy.width * len(mine))
                    total = saved.sum("rows", torch.eye(anatomy.width, dtype=torch.float32), mine)
            if group is not None:
                for matrix in total:
                    dist.all_reduce(matrix, group=group)
        matrices = dict(zip(blocks, total.div_(len(prompts)), strict=True))
        lens = cls(matrices, len(prompts), provenance)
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
        """Writes it in the format of github.com/anthropics/jacobian-lens, whole or not at all."""
        require_lens_name(Path(path))
        saved = {
            "J": {block: matrix.contiguous() for block, matrix in self._matrices.items()},
            "n_prompts": self.n_prompts,
            "source_layers": list(self.blocks),
            "d_model": self.width,
            "ulens_fast": {"version": _FORMAT.version, "provenance": self.provenance},
        }
        with replacing(Path(path)) as temporary, temporary.open("wb") as file:
            torch.save(saved, file)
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
        return LensFile.open(source).read(blocks)

    def top_words(
        self,
        vector: torch.Tensor | ArrayLike,
        model: torch.nn.Module,
        tokenizer: PreTrainedTokenizerBase,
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
        lens = lens.read([block])
    if found := differences({**lens.provenance, "width": lens.width}, highest, anatomy.shape):
        raise ValueError(f"This lens is for another model: it has {found}.")
    return JacobianLens({block: lens[block]}, lens.n_prompts, lens.provenance)


def _require_blocks(wanted: Iterable[int], held: tuple[int, ...]) -> None:
    for block in wanted:
        if block not in held:
            raise ValueError(f"The lens has no block {block!r:.20}; it has {list(held)!r:.300}.")


def space_from_lens(
    lens: LensLike,
    model: torch.nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    words: WordsLike,
    block: int | None,
    gain: str,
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


@dataclass(frozen=True)
class LensFile:
    """A lens as it is released. Its matrices are mapped, so an unused one takes no memory."""

    path: Path
    # Under None lies a matrix whose block the file does not say.
    stored: Mapping[int | None, torch.Tensor | NDArray[np.generic]]
    n_prompts: int | None = None
    summed: bool = False
    provenance: Mapping[str, object] = field(default_factory=dict)

    @classmethod
    def open(cls, source: str | os.PathLike[str]) -> LensFile:
        """Opens a path, a Hub location or a pinned model's name. It refuses a damaged file."""
        path = _locate(source)
        try:
            if path.suffix.lower() == ".npy":
                named = re.search(r"block[_-]?(\d+)", path.stem, re.IGNORECASE)
                return cls(path, {int(named[1]) if named else None: np.load(path, mmap_mode="r")})
            if zipped := zipfile.is_zipfile(path):
                _require_checksums(path)
            saved = torch.load(path, "cpu", weights_only=True, mmap=zipped)
        except pickle.UnpicklingError:
            raise ValueError(
                f"{path} is not a lens file: it holds something other than tensors and plain "
                "values, which is never loaded."
            ) from None
        except _DAMAGE as error:
            raise ValueError(f"{path} is damaged or is not a lens file: {error!r:.160}") from None
        file = _of_saved(path, saved)
        depth = _DEPTHS.get(_PINNED.get(str(source), str(source)))
        return file if depth is None else replace(file, provenance={"depth": depth})

    @property
    def blocks(self) -> tuple[int, ...]:
        """The blocks that the file names, in rising order."""
        return tuple(sorted(block for block in self.stored if block is not None))

    def read(self, blocks: Iterable[int] | None) -> JacobianLens:
        """Reads those blocks, or by default all."""
        blocks = self.blocks if blocks is None else tuple(blocks)
        if self.blocks:
            _require_blocks(blocks, self.blocks)
        elif len(blocks) != 1:
            raise ValueError(f"{self.path} holds one matrix; name its block with blocks=[N].")
        try:
            matrices = {block: self._matrix(block) for block in blocks}
            return JacobianLens(matrices, self.n_prompts, self.provenance)
        except ValueError as error:
            raise ValueError(f"{self.path} does not hold a valid lens. {error}") from None

    def _matrix(self, block: int) -> torch.Tensor:
        """That block's mean Jacobian, as float32 [D, D] in memory."""
        stored = self.stored[block if self.blocks else None]
        if isinstance(stored, np.ndarray):
            stored = torch.from_numpy(np.array(stored, dtype=stored.dtype.newbyteorder("=")))
        if not stored.is_floating_point():
            raise ValueError(f"Block {block} holds {stored.dtype}, and not floating-point numbers.")
        matrix: torch.Tensor = stored.detach().to(torch.float32, copy=True)
        return matrix.div_(self.n_prompts) if self.summed and self.n_prompts else matrix


def require_lens_name(path: Path) -> None:
    """These endings would make it be read as something else."""
    if path.suffix.lower() in (".npy", ".safetensors"):
        raise ValueError(f"A lens is saved by torch.save, so name it .pt, and not {path.name}.")


def _locate(source: str | os.PathLike[str]) -> Path:
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"Expected a JacobianLens or its location, not {type(source).__name__}.")
    if os.path.isfile(source):
        return Path(source)
    if not (place := _ON_THE_HUB.fullmatch(_PINNED.get(str(source), str(source)))):
        raise FileNotFoundError(
            f"There is no lens file {str(source)!r:.120}. A lens on the Hub is "
            f'"hf://owner/repo@revision/file", or one of {list(_PINNED)}.'
        )
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(place["repo"], place["file"], revision=place["revision"]))


def _require_checksums(path: Path) -> None:
    """`torch.save` writes a CRC-32 for each tensor, and `torch.load` never looks at it."""
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
            raise ValueError("it is compressed, so its matrices cannot be mapped into memory")
        # They are all 0 in a file whose writer turned them off.
        if any(entry.CRC for entry in entries) and (name := archive.testzip()):
            raise ValueError(f"{name} does not match its checksum")


def _of_saved(path: Path, loaded: object) -> LensFile:
    saved = loaded if isinstance(loaded, Mapping) else {}
    stored = saved.get("J", saved.get("jacobian_sum"))
    if not isinstance(stored, Mapping) or not all(map(torch.is_tensor, stored.values())):
        raise ValueError(
            f'{path} is not a lens file: it has no "J" or "jacobian_sum" that maps blocks to '
            f"matrices. Its keys are {[*saved]!r:.120}."
        )
    if not stored or not all(str(block).isdecimal() for block in stored):
        raise ValueError(f"The blocks in {path} must be numbers from 0, not {[*stored]!r:.80}.")
    ours = saved.get("ulens_fast", {"version": 1})  # other people's files are as our first
    saved = _FORMAT.migrated(dict(saved), ours.get("version"), path)
    summed = "J" not in saved
    # Beside `n_done`, a running sum's `n_prompts` is how many were planned.
    count = saved.get("n_done" if summed and "n_done" in saved else "n_prompts")
    count = count.item() if torch.is_tensor(count) and count.numel() == 1 else count
    whole = isinstance(count, (int, float)) and count >= 1 and count % 1 == 0
    if not whole and (summed or count is not None):
        raise ValueError(f"{path} counts {count!r:.20} prompts; a lens needs 1 or more.")
    count, provenance = None if count is None else int(count), ours.get("provenance", {})
    return LensFile(path, {int(b): one for b, one in stored.items()}, count, summed, provenance)


@contextlib.contextmanager
def _processes(distributed: bool) -> Iterator[dist.ProcessGroup | None]:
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


def _require_alike(key: str, anatomy: Anatomy, group: dist.ProcessGroup) -> None:
    mine = torch.tensor(list(key.encode()))
    keys = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(keys, mine, group=group)
    if anatomy.is_sharded or not all(other.equal(mine) for other in keys):
        raise ValueError(
            "To share a fit, every process needs the same whole model, blocks and corpus. "
            "With distributed=False each fits its own, and JacobianLens.merge joins them."
        )
