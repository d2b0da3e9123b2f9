"""Batched vector-Jacobian products from the last block down to the readout block."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import psutil
import torch
from torch.nn.utils.rnn import pad_sequence

from ..models.anatomy import Anatomy, state_of
from ..models.rewired import StopForward, rewire
from .corpus import PROMPT_TOKENS, SKIPPED_POSITIONS

# Sequences in one backward pass. Beyond these, larger matrix products are no faster.
_MOST_ON_CPU, _MOST_ON_ACCELERATOR = 8, 64


class Pullback:
    """Computes v^T J for many cotangents v and prompts. Use it under `differentiable`."""

    def __init__(self, anatomy: Anatomy, block: int) -> None:
        self._anatomy, self._block = anatomy, block
        self._batch, self._most_prompts = _sizes_that_fit(anatomy, block)
        self._vectorize = True

    def sweep(
        self, cotangents: torch.Tensor, prompts: Sequence[list[int]], done: int = 0
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Yields (done, part): parts [N, D] add up to the sum over prompts of v^T J.

        `done` counts (prompt, cotangent) pairs, prompt by prompt; passing it back in resumes.
        """
        count = len(cotangents)
        while done < count * len(prompts):
            first, row = divmod(done, count)
            together = 1 if row else max(1, min(self._batch // count, self._most_prompts))
            group = prompts[first : first + together]
            try:
                for pairs, part in self._sweep_group(cotangents, group, row):
                    done += pairs
                    yield done, part
            except torch.OutOfMemoryError:
                if self._batch == 1:
                    raise
                self._batch //= 2

    def _sweep_group(
        self, cotangents: torch.Tensor, prompts: Sequence[list[int]], row: int
    ) -> Iterator[tuple[int, torch.Tensor]]:
        # Padding on the right needs no mask: no counted position can see it.
        ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True)
        positions = torch.arange(ids.shape[1])
        lengths = torch.tensor([len(prompt) for prompt in prompts])
        counted = (positions >= SKIPPED_POSITIONS) & (positions < lengths[:, None])
        source, target = self._forward(ids)
        at_targets = counted.to(target)[..., None]
        mean_over_sources = (counted / counted.sum(1, keepdim=True)).flatten().to(source.device)

        for start in range(row, len(cotangents), self._batch):
            rows = cotangents[start : start + self._batch]
            # Unit length keeps a float16 backward pass in range.
            scale = rows.norm(dim=1, keepdim=True).clamp(min=1e-300)
            seeds = (rows / scale).to(target)[:, None, None] * at_targets
            gradients = self._backward(target, source, seeds).flatten(1, 2)
            part = torch.zeros_like(cotangents)
            means = (gradients.float() * mean_over_sources[:, None]).sum(1)
            part[start : start + len(rows)] = means.cpu().double() * scale
            if not part.isfinite().all():
                raise ValueError(
                    f"The backward pass gave NaN or infinity in {target.dtype}; "
                    "fit the space with the model in bfloat16 or float32."
                )
            yield len(rows) * len(prompts), part

    def _forward(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The readout block's output and the last block's, with a graph between them only."""
        readout, last = self._anatomy.blocks[self._block], self._anatomy.blocks[-1]
        states = []

        def start_graph(*args: Any, **kwargs: Any) -> Any:
            output = readout.forward(*args, **kwargs)
            states.append(state_of(output).detach().requires_grad_())
            if readout is last:
                raise StopForward
            torch.set_grad_enabled(True)  # the no_grad below puts it back
            state = states[0].clone()  # later blocks may write in place
            return state if torch.is_tensor(output) else type(output)([state, *output[1:]])

        def stop(*args: Any, **kwargs: Any) -> None:
            states.append(state_of(last.forward(*args, **kwargs)))
            raise StopForward

        run = rewire(self._anatomy, {last: stop, readout: start_graph})
        with torch.no_grad():
            run(input_ids=ids.to(self._anatomy.device))
        return states[0], states[-1]

    def _backward(
        self, target: torch.Tensor, source: torch.Tensor, seeds: torch.Tensor
    ) -> torch.Tensor:
        def pull(seed: torch.Tensor) -> torch.Tensor:
            return torch.autograd.grad(target, source, seed, retain_graph=True)[0]

        if self._vectorize:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    return torch.vmap(pull)(seeds)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError:  # custom kernels often have a backward but no vmap rule
                self._vectorize = False
        return torch.stack([pull(seed) for seed in seeds])


def _sizes_that_fit(anatomy: Anatomy, block: int) -> tuple[int, int]:
    """How many sequences one backward pass takes, and how many prompts one graph holds."""
    device = next(anatomy.blocks[-1].parameters()).device
    if device.type == "cuda":
        pooled = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free, most = torch.cuda.mem_get_info(device)[0] + pooled, _MOST_ON_ACCELERATOR
    else:
        free, most = psutil.virtual_memory().available, _MOST_ON_CPU
    # A block keeps about 32 float32 vectors of the model's width for each token.
    one_block = PROMPT_TOKENS * anatomy.width * 32 * 4
    blocks = free // 4 // one_block  # a quarter for gradients, a quarter for graphs
    return max(1, min(most, blocks)), max(1, blocks // (anatomy.depth - block))
