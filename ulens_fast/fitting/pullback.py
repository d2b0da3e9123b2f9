"""Batched products with the J-lens of some blocks, by backward passes from the last block."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from ..models.anatomy import Anatomy, state_of, with_state
from ..models.passes import rewire, up_to
from .corpus import PROMPT_TOKENS, SKIPPED_POSITIONS
from .r_lens import RelevanceRules

# Sequences in one backward pass. Beyond these, larger matrix products are no faster.
_MOST_ON_CPU, _MOST_ON_ACCELERATOR = 8, 64


@dataclass(frozen=True)
class _Graph:
    """Some prompts' states [P, T, D], joined by autograd."""

    sources: list[torch.Tensor]
    target: torch.Tensor
    counted: torch.Tensor  # [P, T]

    def at_targets(self, vectors: torch.Tensor) -> torch.Tensor:
        """Each of `vectors` [N, D] at every counted position, as [N, P, T, D]."""
        return vectors.to(self.target)[:, None, None] * self.counted.to(self.target)[..., None]

    def over_sources(self, gradients: torch.Tensor) -> torch.Tensor:
        """The sum over prompts of the mean over positions, from [N, P, T, D] to [N, D]."""
        weights = (self.counted / self.counted.sum(1, keepdim=True)).flatten()
        # Not a matrix product, which TF32 would round.
        return (gradients.flatten(1, 2) * weights.to(gradients.device)[:, None]).sum(1).cpu()


class Pullback:
    """Computes v^T J for many cotangents v and prompts. Use it under `differentiable`."""

    def __init__(self, anatomy: Anatomy, blocks: Sequence[int], r_lens: bool = False) -> None:
        """`blocks` are in rising order."""
        self._anatomy, self.blocks = anatomy, tuple(blocks)
        self._rules = RelevanceRules(anatomy.blocks[blocks[0] + 1 :]) if r_lens else None
        self._batch, self._most_prompts = _sizes_that_fit(anatomy, blocks)
        self._vectorize = True
        # A multimodal wrapper may place cached text by what it remembers of an earlier image.
        self._caches = anatomy.config is anatomy.model.config

    def sweep(
        self, cotangents: torch.Tensor, prompts: Sequence[list[int]], done: int = 0
    ) -> Iterator[tuple[int, slice, torch.Tensor]]:
        """Yields (done, rows, part). The parts [blocks, rows, D] add up to the prompts' v^T J.

        `done` counts (prompt, cotangent) pairs, prompt by prompt; passing it back in resumes.
        """
        count = len(cotangents)
        while done < count * len(prompts):
            first, row = divmod(done, count)
            together = 1 if row else max(1, min(self._batch // count, self._most_prompts))
            group = prompts[first : first + together]
            try:
                for rows, part in self._sweep_group(cotangents, group, row):
                    done += part.shape[1] * len(group)
                    yield done, rows, part
            except torch.OutOfMemoryError:
                if self._batch == 1:
                    raise
                self._batch //= 2

    def push(self, vectors: torch.Tensor, prompt: list[int]) -> torch.Tensor:
        """J h [N, D], summed over the blocks, for each h in `vectors` [blocks, N, D].

        v^T J h is linear in v, so its gradient in v is J h. Autograd cannot see inside a custom
        kernel's backward, and would leave that branch out, so check the result with `agree`.
        """
        with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
            graph = self._forward([prompt])
        with torch.enable_grad():
            v = torch.zeros(1, self._anatomy.width, requires_grad=True)
            gradients = torch.autograd.grad(
                graph.target, graph.sources, graph.at_targets(v)[0], create_graph=True
            )
            pulled = torch.cat([graph.over_sources(gradient[None]) for gradient in gradients])
            pushed = [
                torch.autograd.grad(pulled, v, h.to(pulled), retain_graph=True)[0]
                for h in vectors.unbind(1)
            ]
        return torch.cat(pushed)

    def agree(self, pushed: torch.Tensor, pulled: torch.Tensor) -> bool:
        """Whether some products v^T J h are the same by `push` as by `sweep`, up to rounding."""
        rounding = max(1e-3, 4 * torch.finfo(self._anatomy.model.dtype).eps)
        return bool((pushed - pulled).norm() <= rounding * pulled.norm())

    def _sweep_group(
        self, cotangents: torch.Tensor, prompts: Sequence[list[int]], row: int
    ) -> Iterator[tuple[slice, torch.Tensor]]:
        graph = self._forward(prompts)
        for start in range(row, len(cotangents), self._batch):
            rows = slice(start, start + self._batch)
            # Unit length keeps a float16 backward pass in range.
            scale = cotangents[rows].norm(dim=1, keepdim=True).clamp(min=1e-30)
            seeds = graph.at_targets(cotangents[rows] / scale)
            means = map(graph.over_sources, self._backward(graph.target, graph.sources, seeds))
            part = torch.stack(list(means)) * scale
            if not part.isfinite().all():
                raise ValueError(
                    f"The backward pass gave NaN or infinity in {graph.target.dtype}; "
                    "fit with the model in bfloat16 or float32."
                )
            yield rows, part

    def _forward(self, prompts: Sequence[list[int]]) -> _Graph:
        anatomy = self._anatomy
        # Padding on the right needs no mask: no counted position can see it.
        ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True)
        positions = torch.arange(ids.shape[1])
        lengths = torch.tensor([len(prompt) for prompt in prompts])
        counted = (positions >= SKIPPED_POSITIONS) & (positions < lengths[:, None])
        states: dict[int, torch.Tensor] = {}

        def keep(index: int, _: Any, output: Any) -> Any:
            states[index] = state_of(output)
            if index == self.blocks[0]:
                states[index] = states[index].detach().requires_grad_()
                torch.set_grad_enabled(True)  # the no_grad below puts it back
            return with_state(output, states[index].clone())  # later blocks may write in place

        kept = {*self.blocks, anatomy.depth - 1}
        watchers = {anatomy.blocks[index]: functools.partial(keep, index) for index in kept}
        run = up_to(anatomy, anatomy.blocks[-1], watchers)
        with torch.no_grad():
            cached = self._read_skipped(ids[:, :SKIPPED_POSITIONS])
            start = SKIPPED_POSITIONS if cached else 0
            with self._rules.applied() if self._rules else contextlib.nullcontext():
                run(input_ids=ids[:, start:].to(anatomy.device), **cached)
        sources = [states[index] for index in self.blocks]
        return _Graph(sources, states[anatomy.depth - 1], counted[:, start:])

    def _read_skipped(self, ids: torch.Tensor) -> dict[str, Any]:
        """The inputs that continue from `ids`, or none if the model's cache will not serve.

        No gradient reaches a counted position through an earlier one. Leaving the skipped
        positions out of the graph saves an eighth of every backward pass.
        """
        from transformers import DynamicCache

        if self._caches:
            run = rewire(self._anatomy, {self._anatomy.head: nn.Identity()})
            output = run(input_ids=ids.to(self._anatomy.device), use_cache=True)
            cache = output.get(name := self._anatomy.cache_name)
            if type(cache) is DynamicCache and not any(cache.is_linear):
                return {name: cache, "use_cache": True}
            self._caches = False
        return {}

    def _backward(
        self, target: torch.Tensor, sources: list[torch.Tensor], seeds: torch.Tensor
    ) -> Sequence[torch.Tensor]:
        def pull(seed: torch.Tensor) -> tuple[torch.Tensor, ...]:
            return torch.autograd.grad(target, sources, seed, retain_graph=True)

        if self._vectorize:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    return torch.vmap(pull)(seeds)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # custom kernels often have a backward but no vmap rule
                self._vectorize = False
        return [torch.stack(block) for block in zip(*map(pull, seeds), strict=True)]


def _sizes_that_fit(anatomy: Anatomy, blocks: Sequence[int]) -> tuple[int, int]:
    """How many sequences one backward pass takes, and how many prompts one graph holds."""
    device = next(anatomy.blocks[-1].parameters()).device
    if device.type == "cuda":
        pooled = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free, most = torch.cuda.mem_get_info(device)[0] + pooled, _MOST_ON_ACCELERATOR
    else:
        free, most = psutil.virtual_memory().available, _MOST_ON_CPU
    # A quarter is for gradients and a quarter for graphs, in float32 vectors for each token.
    vectors = free // 4 // (PROMPT_TOKENS * anatomy.width * 4)
    in_a_block = 32
    sequences = min(most, vectors // (in_a_block + len(blocks)))
    return max(1, sequences), max(1, vectors // (in_a_block * (anatomy.depth - blocks[0])))
