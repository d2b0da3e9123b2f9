"""J-lens files in the forms in which they are released, on disk or on the Hub."""

from __future__ import annotations

import dataclasses
import os
import pickle
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..files.formats import Format, replacing

FORMAT = Format("lens", 1)

_NEURONPEDIA = "hf://neuronpedia/jacobian-lens@0731326edff4ae730ffc5356fe1a4728c748b3a6"
# The lenses that Braun et al. used, by model.
PINNED = {
    "google/gemma-4-31B-it": (
        f"{_NEURONPEDIA}/gemma-4-31b/jlens/Salesforce-wikitext/gemma-4-31B_jacobian_lens.pt"
    ),
    "Qwen/Qwen3.5-27B": (
        f"{_NEURONPEDIA}/qwen3.5-27b/jlens/Salesforce-wikitext/Qwen3.5-27B_jacobian_lens.pt"
    ),
}
_DEPTHS = dict(zip(PINNED.values(), (60, 64), strict=True))
_ON_THE_HUB = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?/(?P<file>.+)")


@dataclass(frozen=True)
class LensFile:
    """Its matrices are mapped into memory, so one that is not asked for takes none."""

    path: Path
    stored: Mapping[int | None, Any]  # under None, a matrix whose block the file does not say
    n_prompts: int | None = None
    summed: bool = False
    provenance: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def open(cls, source: str | os.PathLike[str]) -> LensFile:
        """From a path, a Hub location or a pinned model's name. It refuses a damaged file."""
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
        except (
            RuntimeError,
            ValueError,
            EOFError,
            LookupError,
            OSError,
            zipfile.BadZipFile,
        ) as error:
            raise ValueError(f"{path} is damaged or is not a lens file: {error!r:.160}") from None
        file = _of_saved(path, saved)
        depth = _DEPTHS.get(PINNED.get(str(source), str(source)))
        return file if depth is None else dataclasses.replace(file, provenance={"depth": depth})

    @property
    def blocks(self) -> tuple[int, ...]:
        """Those that the file names, in rising order."""
        return tuple(sorted(block for block in self.stored if block is not None))

    def matrix(self, block: int) -> torch.Tensor:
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


def write_lens(
    path: Path, matrices: Mapping[int, torch.Tensor], n_prompts: int | None, provenance: object
) -> None:
    """Saves in the layout of github.com/anthropics/jacobian-lens, whole or not at all."""
    require_lens_name(path)
    whole = {block: matrix.contiguous() for block, matrix in matrices.items()}
    saved = {
        "J": whole,
        "n_prompts": n_prompts,
        "source_layers": list(whole),
        "d_model": len(next(iter(whole.values()))),
        "ulens_fast": {"version": FORMAT.version, "provenance": provenance},
    }
    with replacing(path) as temporary, temporary.open("wb") as file:
        torch.save(saved, file)


def _locate(source: str | os.PathLike[str]) -> Path:
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"Expected a JacobianLens or its location, not {type(source).__name__}.")
    if os.path.isfile(source):
        return Path(source)
    if not (place := _ON_THE_HUB.fullmatch(PINNED.get(str(source), str(source)))):
        raise FileNotFoundError(
            f"There is no lens file {str(source)!r:.120}. A lens on the Hub is "
            f'"hf://owner/repo@revision/file", or one of {list(PINNED)}.'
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


def _of_saved(path: Path, saved: Any) -> LensFile:
    saved = saved if isinstance(saved, Mapping) else {}
    stored = saved.get("J", saved.get("jacobian_sum"))
    if not isinstance(stored, Mapping) or not all(map(torch.is_tensor, stored.values())):
        raise ValueError(
            f'{path} is not a lens file: it has no "J" or "jacobian_sum" that maps blocks to '
            f"matrices. Its keys are {[*saved]!r:.120}."
        )
    if not stored or not all(str(block).isdecimal() for block in stored):
        raise ValueError(f"The blocks in {path} must be numbers from 0, not {[*stored]!r:.80}.")
    ours = saved.get("ulens_fast", {"version": 1})  # other people's files are as our first
    saved = FORMAT.migrated(dict(saved), ours.get("version"), path)
    summed = "J" not in saved
    # Beside `n_done`, a running sum's `n_prompts` is how many were planned.
    count = saved.get("n_done" if summed and "n_done" in saved else "n_prompts")
    count = count.item() if torch.is_tensor(count) and count.numel() == 1 else count
    whole = isinstance(count, (int, float)) and count >= 1 and count % 1 == 0
    if not whole and (summed or count is not None):
        raise ValueError(f"{path} counts {count!r:.20} prompts; a lens needs 1 or more.")
    by_block: dict[int | None, Any] = {int(block): matrix for block, matrix in stored.items()}
    count = None if count is None else int(count)
    return LensFile(path, by_block, count, summed, ours.get("provenance", {}))
