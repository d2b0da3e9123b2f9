"""Products with the J-lens of some blocks by backward passes, and their sums over prompts.

The R-lens's rules are those of github.com/safety-research/jpp_lens.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from ..files.formats import Format, read_tensors, write_tensors
from ..models.anatomy import Anatomy, BlockOutput, UnsupportedModelError, state_of, with_state
from ..models.passes import hooked, rewire, up_to
from ..models.unembedding import measure_norm
from .corpus import PROMPT_TOKENS, SKIPPED_POSITIONS

# Sequences in one backward pass. Beyond these, larger matrix products are no faster.
_MOST_ON_CPU, _MOST_ON_ACCELERATOR = 8, 64
# Sums of an earlier version may have come through a wrong gradient, and are not resumed.
_FORMAT = Format("checkpoint", 3)
_CHECKPOINT_SECONDS = 15.0
_WORK_PER_SAVE = 30  # so that saving a lens of many gigabytes stays a small part of the time

_log = logging.getLogger("ulens_fast")


class _RelevanceRules:
    """Each rule makes a module's gradient a fixed multiple of what comes back to it."""

    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        self._norms: list[nn.Module] = []
        self._activations: dict[nn.Module, nn.Module] = {}  # of each MLP
        self._gains: dict[nn.Module, torch.Tensor] = {}
        for block in blocks:
            # A block's own children only: the norms inside attention keep their true gradient.
            norms = [child for child in block.children() if "norm" in _kind(child)]
            if not norms or not all("rmsnorm" in _kind(norm) for norm in norms):
                raise _refusal(block, "does not use RMSNorm")
            self._norms += norms
            mlp, activation = _gated_mlp(block)
            self._activations[mlp] = activation

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Applies them to this thread's forward passes."""
        unseen = {*self._norms, *self._activations.values()}

        def linear(module: nn.Module, inputs: list[torch.Tensor], y: torch.Tensor) -> torch.Tensor:
            if not y.requires_grad:
                return y
            unseen.discard(module)
            x, y = inputs[0].to(y.device), y.detach()
            with torch.no_grad():
                is_norm = module in self._norms
                slope = self._norm_slope(module, x, y) if is_norm else _gate_slope(module, x)
            return y + (x - x.detach()).to(y.dtype) * slope.to(y.dtype)

        def halve(_mlp: nn.Module, _inputs: object, y: torch.Tensor) -> torch.Tensor:
            # Only a linear layer lies between the gated product and here.
            return y.detach() + (y - y.detach()) / 2

        with hooked(self._activations, halve), hooked(unseen, linear):
            yield
        if unseen:
            raise _refusal(unseen.pop(), "was passed over by compiled or fused code")

    def _norm_slope(self, norm: nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """gain / rms, where the rms is found from the output, whatever the norm's epsilon."""
        if norm not in self._gains:
            self._gains[norm] = measure_norm(norm, x[:1, :1])[0].float().to(y.device)
        gain = self._gains[norm]
        before, after = (v.norm(dim=-1, keepdim=True) for v in (x * gain, y.float()))
        return gain * after / before.clamp(min=1e-30)


def _gate_slope(activation: nn.Module, z: torch.Tensor) -> torch.Tensor:
    """act(z) / z, which both SiLU and GELU take to a half at 0."""
    z = z.float()
    return torch.where(z.abs() > 1e-20, activation.forward(z) / z, 0.5)


def _gated_mlp(block: nn.Module) -> tuple[nn.Module, nn.Module]:
    """The block's MLP, and its activation."""
    mlp = dict(block.named_children()).get("mlp", nn.Identity())
    parts = dict(mlp.named_children())
    activations = [m for m in parts.values() if "silu" in _kind(m) or "gelu" in _kind(m)]
    has_experts = any("expert" in name for name, _ in block.named_modules())
    others = parts.keys() - {"up_proj", "down_proj", "act_fn", "activation_fn"}
    if has_experts or len(activations) != 1 or others not in ({"gate_proj"}, {"gate_up_proj"}):
        raise _refusal(block, "does not have one dense MLP gated by SiLU or GELU")
    return mlp, activations[0]


def _kind(module: nn.Module) -> str:
    return type(module).__name__.lower()


def _refusal(module: nn.Module, why: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"The R-lens cannot be fitted here: {type(module).__name__} {why}. The J-lens can."
    )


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
        self._rules = _RelevanceRules(anatomy.blocks[blocks[0] + 1 :]) if r_lens else None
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

        def keep(index: int, _: object, output: BlockOutput) -> BlockOutput:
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

    def _read_skipped(self, ids: torch.Tensor) -> dict[str, object]:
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
    gpus = {weight.device for weight in anatomy.blocks[blocks[0] :].parameters() if weight.is_cuda}
    if gpus:  # of which the fullest sets the sizes
        free, most = min(map(_free_memory, gpus)), _MOST_ON_ACCELERATOR
    else:
        free, most = psutil.virtual_memory().available, _MOST_ON_CPU
    # A quarter is for gradients and a quarter for graphs, in float32 vectors for each token.
    vectors = free // 4 // (PROMPT_TOKENS * anatomy.width * 4)
    in_a_block = 32
    sequences = min(most, vectors // (in_a_block + len(blocks)))
    return max(1, sequences), max(1, vectors // (in_a_block * (anatomy.depth - blocks[0])))


def _free_memory(gpu: torch.device) -> int:
    pooled = torch.cuda.memory_reserved(gpu) - torch.cuda.memory_allocated(gpu)
    return int(torch.cuda.mem_get_info(gpu)[0] + pooled)


class Checkpoint:
    """Running sums of pulled-back vectors, saved as they grow so that a fit can resume.

    Leaving the context saves them once more.
    """

    def __init__(self, pullback: Pullback, path: Path | None, title: str | None) -> None:
        """With no `path` nothing is saved, and with no `title` no progress is shown."""
        self._pullback, self._path = pullback, path
        self._done: dict[str, int] = {}
        self._totals: dict[str, torch.Tensor] = {}
        if path is not None:
            with contextlib.suppress(OSError, ValueError):
                self._done, totals = read_tensors(path, _FORMAT)
                self._totals = {name: torch.from_numpy(total) for name, total in totals.items()}
        self._latest: tuple[str, int, slice, torch.Tensor] | None = None
        self._expected: dict[str, int] = {}
        self._warned = False
        self._save_at = time.monotonic() + _CHECKPOINT_SECONDS
        self._bar = tqdm(
            desc=title,
            initial=sum(self._done.values()),
            unit="pass",
            smoothing=0.05,
            disable=title is None,
        )

    def expect(self, part: str, passes: int) -> None:
        """Tells the progress bar how many passes a `part` of the work now looks like taking."""
        self._expected[part] = passes
        self._bar.total = max(self._bar.n, sum(self._expected.values()))

    def sum(self, name: str, cotangents: torch.Tensor, prompts: list[list[int]]) -> torch.Tensor:
        """v^T J [blocks, N, D] for `cotangents` [N, D], summed over `prompts`, in their dtype."""
        if name not in self._totals:
            self._totals[name] = cotangents.new_zeros(len(self._pullback.blocks), *cotangents.shape)
        total = self._totals[name]
        for done, rows, part in self._pullback.sweep(cotangents, prompts, self._done.get(name, 0)):
            self._bar.update(done - self._done.get(name, 0))
            self._latest = name, done, rows, total[:, rows] + part
            self._record_latest()
            if time.monotonic() > self._save_at:
                self._save()
        return total

    def _record_latest(self) -> None:
        """It can be repeated, so Ctrl-C cannot leave a sum and its count out of step."""
        if self._latest is not None:
            name, done, rows, total = self._latest
            self._done[name], self._totals[name][:, rows] = done, total

    def _save(self) -> None:
        started = time.monotonic()
        if self._path is not None and self._latest is not None:
            self._record_latest()
            try:
                write_tensors(self._path, _FORMAT, self._done, self._totals)
            except OSError as error:  # a full disk must not cost the fit itself
                if not self._warned:
                    _log.warning("This fit will not resume if it is stopped: %s", error)
                self._warned = True
        now = time.monotonic()
        self._save_at = now + max(_CHECKPOINT_SECONDS, _WORK_PER_SAVE * (now - started))

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        self._save()
