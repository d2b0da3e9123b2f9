"""Fitting whole Jacobians, with the passages shared out among a launcher's processes."""

from __future__ import annotations

import atexit
import contextlib
import datetime
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ...files.tensors import digest
from ...launcher import this_process
from ...models.anatomy import Anatomy
from ...models.identity import identity_of
from ...models.passes import backward_passes
from ..cache import cache_directory
from ..checkpoint import Checkpoint
from ..corpus import CorpusLike, prompts_for
from ..gradient_check import require_true_gradient
from ..pullback import Pullback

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
