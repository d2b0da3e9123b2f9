"""Continuous batching on a CPU, which makes hours of thinking affordable on two cores.

The model is transformers' own. All the sequences of a step stand in one row, and only attention
knows where each begins. So nothing is padded, and a finished answer's place is taken at once.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import random
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AttentionInterface

from ulens_fast.core.flags import id_list
from ulens_fast.core.scorer import Answer
from ulens_fast.core.trace import Trace
from ulens_fast.engines.hf.decoder import Sampling
from ulens_fast.engines.hf.model import TracedModel
from ulens_fast.models.anatomy import state_of

GREEDY = "greedy"
_PROMPT_TOKENS_A_STEP = 1024


@dataclass
class _Row:
    name: str
    prompt: list[int]
    cache: torch.Tensor  # [layers, heads, room, 2, width]
    states: torch.Tensor  # [budget + 1, blocks, D]; a tensor for each step would fragment the heap
    cached: int
    draws: random.Random
    ids: list[int] = field(default_factory=list)
    record: bytearray = field(default_factory=bytearray)
    finish_reason: str = ""

    @property
    def unread(self) -> list[int]:
        return self.ids[-1:] or self.prompt[self.cached :]


@functools.cache
def _kernel(width: int) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-O3", "-march=native", "-ffast-math", "-fopenmp", "-fPIC", f"-DWIDTH={width}"]
        source, built = Path(__file__).with_name("attend.cpp"), f"{folder}/attend"
        # Linked apart, since linking with -ffast-math would change the whole process's arithmetic.
        subprocess.run(["c++", *flags, "-c", source, "-o", f"{built}.o"], check=True)
        subprocess.run(["c++", "-fopenmp", "-shared", f"{built}.o", "-o", built], check=True)
        return ctypes.CDLL(built).attend


def pack_weights(model: Any) -> None:
    """Lays bfloat16 weights out once as oneDNN reads them, which it otherwise does in each call."""
    ops = torch.ops.mkldnn
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear) and layer.weight.dtype is torch.bfloat16:
            weight, bias = ops._reorder_linear_weight(layer.weight.data, 256), layer.bias
            layer.forward = lambda x, w=weight, b=bias: ops._linear_pointwise(
                x, w, b, "none", [], ""
            )


class RaggedDecoder:
    """Takes a model over for good. A prompt whose name ends in GREEDY is never sampled."""

    def __init__(
        self,
        traced: TracedModel,
        blocks: Sequence[int],
        budget: int,
        sampling: Sampling | None = None,
    ) -> None:
        """The state of each of `blocks`, which include the scored one, is kept at every step.

        By default, `sampling` is that of the model's own generation config.
        """
        self._traced, self._model, self._budget = traced, traced.anatomy.model, budget
        config = self._model.generation_config
        self._sampling, self._ends = sampling or Sampling.of(config), id_list(config.eos_token_id)
        assert self._sampling.temperature <= 1 and self._sampling.repetition_penalty == 1
        assert not self._sampling.suppress_tokens
        self._states = {block: torch.empty(0) for block in blocks}
        for block in blocks:
            hook = functools.partial(self._keep, block)
            traced.anatomy.blocks[block].register_forward_hook(hook)
        AttentionInterface.register("ragged", self._attend)
        self._model.config._attn_implementation = "ragged"
        if torch.ops.mkldnn._is_mkldnn_bf16_supported():
            pack_weights(self._model)

    @torch.no_grad()
    def answer(
        self, sets: Iterable[dict[str, list[int]]], at_once: int
    ) -> Iterator[tuple[str, Trace, torch.Tensor]]:
        """Yields (name, trace, states [T or T + 1, blocks, D]) for sets of name -> prompt."""
        waiting = (row for prompts in sets for row in self._rows_of(prompts))
        rows: list[_Row] = []
        while True:
            admitted = 0
            while len(rows) < at_once and admitted < _PROMPT_TOKENS_A_STEP:
                if (row := next(waiting, None)) is None:
                    break
                rows.append(row)
                admitted += len(row.unread)
            if not rows:
                return
            done = self._step(rows)
            for row in (row for row, is_done in zip(rows, done, strict=True) if is_done):
                ended = row.finish_reason == "stop"
                answer = Answer(row.prompt, row.ids, row.finish_reason, ended)
                record = self._traced.scorer.columns.unpack(row.record)
                trace = self._traced.scorer.trace(answer, record)
                yield row.name, trace, row.states[: len(record)].clone()
            rows = [row for row, is_done in zip(rows, done, strict=True) if not is_done]

    def _rows_of(self, prompts: dict[str, list[int]]) -> Iterator[_Row]:
        """What the prompts share is read once."""
        columns = zip(*(ids[:-1] for ids in prompts.values()), strict=False)
        shared = itertools.takewhile(lambda column: len(set(column)) == 1, columns)
        start = self._row("", [column[0] for column in shared], 0)
        if start.prompt:
            self._forward([start])
        for name, ids in prompts.items():
            row = self._row(name, ids, self._budget)
            row.cache[:, :, : start.cached], row.cached = start.cache, start.cached
            yield row

    def _row(self, name: str, prompt: list[int], budget: int) -> _Row:
        config, width = self._model.config, self._traced.anatomy.blocks[0].self_attn.head_dim
        shape = config.num_hidden_layers, config.num_key_value_heads, len(prompt) + budget, 2, width
        states = torch.empty(
            budget + 1, len(self._states), config.hidden_size, dtype=self._model.dtype
        )
        cache = torch.empty(shape, dtype=torch.bfloat16)
        return _Row(name, prompt, cache, states, 0, random.Random(name))

    def _step(self, rows: list[_Row]) -> list[bool]:
        logits, scorer, reader = self._forward(rows), self._traced.scorer, self._traced.reader
        # A draw of 0 takes the likeliest token.
        draws = [0 if row.name.endswith(GREEDY) else row.draws.random() for row in rows]
        tokens = self._sampling.choose(logits.float(), draws)
        recorded = reader.read(logits, self._states, tokens).numpy()
        states, done = torch.stack(list(self._states.values()), 1), []
        for row, token, record, state in zip(rows, tokens.tolist(), recorded, states, strict=True):
            row.record += record.tobytes()
            row.states[len(row.ids)] = state
            if row.finish_reason:  # this step only read a marker that ended the answer
                done.append(True)
                continue
            row.ids.append(token)
            if token in self._ends or len(row.ids) == self._budget:
                row.finish_reason = "stop" if token in self._ends else "length"
            done.append(
                bool(row.finish_reason) and not scorer.needs_last_token_read(row.prompt, row.ids)
            )
        return done

    def _forward(self, rows: list[_Row]) -> torch.Tensor:
        """Reads each row's unread tokens, and returns the logits after the last of them."""
        self._last = torch.tensor([len(row.unread) for row in rows]).cumsum(0) - 1
        self._tokens = torch.tensor(
            [
                (row.cache.data_ptr(), row.cache.shape[2], row.cached + offset)
                for row in rows
                for offset in range(len(row.unread))
            ]
        )
        output = self._model(
            input_ids=torch.tensor([[token for row in rows for token in row.unread]]),
            position_ids=self._tokens[None, :, 2],
            use_cache=False,
            logits_to_keep=self._last,
        )
        for row in rows:
            row.cached += len(row.unread)
        return output.logits[0]

    def _keep(self, block: int, _module: Any, _inputs: Any, output: Any) -> None:
        self._states[block] = state_of(output)[0, self._last]

    def _attend(
        self, module: Any, *tensors: torch.Tensor, scaling: float, **_: Any
    ) -> tuple[torch.Tensor, None]:
        queries, keys, values = (tensor[0].transpose(0, 1) for tensor in tensors[:3])
        fresh = torch.stack([keys, values], 2).bfloat16().contiguous()  # [N, heads, 2, width]
        dtype, queries = queries.dtype, (queries.float() * scaling).contiguous()
        out, heads = torch.empty_like(queries), keys.shape[1]
        pointers = (tensor.data_ptr() for tensor in (self._tokens, queries, fresh, out))
        sizes = len(keys), module.layer_idx, heads, queries.shape[1] // heads
        _kernel(keys.shape[2])(*map(ctypes.c_long, (*pointers, *sizes)))
        return out[None].to(dtype), None
