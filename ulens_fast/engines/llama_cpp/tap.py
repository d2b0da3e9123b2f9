"""A token's logits, block outputs and sampling, seen where llama.cpp keeps them."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...core.flags import (
    BAN,
    BUDGET,
    GRAMMAR,
    PENALTY,
    TEMPERATURE,
    Causes,
    Processing,
    own_cause,
)
from ...models.anatomy import UnsupportedModelError
from ...models.patch import Method, Patch
from ...ops import Stage
from ...ops.kernels import native
from .loading import library

if TYPE_CHECKING:
    from llama_cpp import Llama, llama_token_data_array_p
    from llama_cpp._internals import LlamaBatch, LlamaSampler

# Asking any other architecture for a layer's input aborts the process, and nothing says beforehand
# which have it. So these are those whose source has been read, in the one release that was read.
LAYER_INPUT_RELEASE = "0.3.38"
LAYER_INPUT = (
    *("gemma4", "gpt-oss", "granite", "granitehybrid", "llama", "minimax-m2", "nemotron_h"),
    *("qwen3", "qwen35", "qwen35moe", "qwen3moe", "qwen3next", "qwen3vl"),
)
_FLOAT = np.dtype(np.float32)
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_TYPICAL = "TypicalLogitsWarper"  # as in transformers; it may cut off the model's first choice


class Tap:
    """It reads a block's output as the next layer's input where it can, and else by a callback.

    A context takes a callback only as it is made, so the model then gets a new one, with the state
    and adapter of the old.
    """

    def __init__(self, llm: Llama, blocks: Iterable[int]) -> None:
        self._llama_cpp = llama_cpp = library()
        self._llm, self._blocks = llm, sorted(set(blocks))
        self._width = llm.n_embd()
        self._unseen = np.full(self._width, np.nan, np.float32)
        self._first = self._count = 0  # the latest batch's position and size
        self._names = [f"l_out-{block}" for block in self._blocks]
        self._callback: native.LlamaTap | None = None
        architecture = llm.metadata.get("general.architecture")
        if architecture in LAYER_INPUT and llama_cpp.__version__ == LAYER_INPUT_RELEASE:
            self._set_layer_inputs(True)
        else:
            self._add_callback(architecture)
        llm._requires_eval = True  # or a prompt that is cached whole would run no step to read
        self._patch = Patch(llm._ctx, "decode", self._decode)

    def logits(self, position: int) -> int:
        """The address of those [V] after the token at `position`. It holds until the next batch."""
        context, place = self._llm._ctx.ctx, position - self._llm.n_tokens
        return ctypes.addressof(self._llama_cpp.llama_get_logits_ith(context, place).contents)

    def state(self, block: int, position: int) -> int:
        """The address of the block's output [D] there, or of NaN if the tap did not see it."""
        row = position - self._first
        if 0 <= row < self._count and (start := self._start(block, self._count)):
            return start + 4 * row * self._width
        return self._unseen.ctypes.data

    def close(self) -> None:
        """Leaves llama.cpp with nothing more to copy."""
        self._patch.remove()
        if self._callback is not None:
            self._callback.watch([])
        elif self._llm.ctx is not None:
            self._set_layer_inputs(False)

    def _decode(self, decode: Method, batch: LlamaBatch) -> None:
        self._count = 0
        if self._callback is not None:
            self._callback.watch(self._names)
        decode(batch)
        self._first, self._count = self._llm.n_tokens, batch.batch.n_tokens

    def _start(self, block: int, count: int) -> int | None:
        """The address of a block's `count` rows, or None if there are not that many floats."""
        if self._callback is not None:
            start, size = self._callback.copy(self._blocks.index(block))
            return start if size == 4 * count * self._width else None
        pointer = self._llama_cpp.llama_get_embeddings_layer_inp(self._llm._ctx.ctx, block + 1)
        return ctypes.addressof(pointer.contents)

    def _set_layer_inputs(self, wanted: bool) -> None:
        for block in self._blocks:
            self._llama_cpp.llama_set_embeddings_layer_inp(self._llm.ctx, block + 1, wanted)

    def _add_callback(self, architecture: str) -> None:
        llm, ggml = self._llm, self._llama_cpp.llama_cpp._lib
        functions = ggml.ggml_get_name, ggml.ggml_nbytes, ggml.ggml_backend_tensor_get
        addresses = (ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
        self._callback = callback = native.LlamaTap(*addresses)
        state = llm.save_state() if llm.n_tokens else None
        _renew_context(self._llama_cpp, llm, callback)
        callback.watch(self._names)
        llm.eval([0, 0])
        readable = all(self._start(block, 2) for block in self._blocks)
        callback.watch([])
        llm._ctx.kv_cache_clear()
        llm.reset()
        if state is not None:
            llm.load_state(state)
        if not readable:
            raise UnsupportedModelError(
                f"llama.cpp's graph of {architecture} does not have the nodes {self._names} with "
                f"one state of width {self._width} for each token, so it cannot be read."
            )


def _renew_context(llama_cpp: ModuleType, llm: Llama, callback: native.LlamaTap) -> None:
    options = type(llm.context_params).from_buffer_copy(llm.context_params)
    function, options.cb_eval_user_data = callback.callback()
    options.cb_eval = type(options.cb_eval)(function)
    llm._ctx.close()  # first, since memory may not hold two
    llm._ctx = llama_cpp._internals.LlamaContext(
        model=llm._model, params=options, verbose=llm.verbose
    )
    llm._ctx.ulens_callback = callback  # which must live as long as the context
    llm.reset()
    if llm._lora_adapter is not None:
        adapters = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(llm._lora_adapter)
        if llama_cpp.llama_set_adapters_lora(
            llm.ctx, adapters, 1, (ctypes.c_float * 1)(llm.lora_scale)
        ):
            raise RuntimeError(f"The adapter {llm.lora_path} could not be applied again.")


def array_at(address: int, count: int, kind: np.dtype[Any] = _FLOAT) -> NDArray[Any]:
    """A view of memory that llama.cpp owns."""
    memory: Any = (ctypes.c_char * (count * kind.itemsize)).from_address(address)
    return np.frombuffer(memory, kind)


@functools.lru_cache(maxsize=256)  # since most steps find their numbers where the last did
def row_at(address: int, count: int) -> torch.Tensor:
    """As `array_at`, for floats [1, count]."""
    return torch.from_numpy(array_at(address, count)[None])


class WatchedSampler:
    """The chain of one completion. Plain sampling is left as it is, and costs nothing to watch.

    Attributes:
        causes: What the bits of its steps stand for.
    """

    def __init__(self, sampler: LlamaSampler, options: Mapping[str, Any]) -> None:
        """`sampler` is what `Llama._init_sampler` has made from `options`."""
        own = [_cause_of(processor) for processor in options.get("logits_processor") or ()]
        self.causes = Causes()
        by_name = {"penalties": [PENALTY], "grammar": [GRAMMAR], "typical": [_TYPICAL]}
        if options.get("temp", 1) > 1:
            by_name["temp"] = [TEMPERATURE]
        llama_cpp, chain = library(), sampler.sampler
        count = llama_cpp.llama_sampler_chain_n(chain)
        links = [llama_cpp.llama_sampler_chain_remove(chain, 0) for _ in range(count)]
        self._bits: list[int] = []  # of each stage
        self._left: dict[int, NDArray[np.void]] = {}  # the candidates that each left, at this step
        # The link that runs the caller's processors has no name, and asking for it would crash.
        callers = [place for place, _ in sampler.custom_samplers]
        for place, link in enumerate(links):
            if place in callers:
                causes = own
            else:  # one that is set to do nothing has a "?" before its name
                causes = by_name.get(llama_cpp.llama_sampler_name(link).decode(), [])
            if causes:
                if self._bits:
                    sampler.add_custom(functools.partial(self._note, len(self._bits) - 1))
                self._bits.append(self.causes.bits(*causes))
            llama_cpp.llama_sampler_chain_add(chain, link)
        if self._bits:  # last in the chain, where the choice has been made
            sampler.add_custom(functools.partial(self._note, len(self._bits) - 1))

    @property
    def may_override(self) -> bool:
        """Whether the chain holds more than plain sampling."""
        return bool(self._bits)

    def processing(self, vocabulary: int) -> Processing:
        """What led to the latest token."""
        stages = []
        for place, bits in enumerate(self._bits):
            # The sampler drops the candidates that it cuts off, and may reorder the rest.
            candidates, scores = self._left[place], np.full(vocabulary, -math.inf, _FLOAT)
            scores[candidates["id"]] = candidates["logit"]
            stages.append(Stage(bits, torch.from_numpy(scores[None])))
        return Processing(stages)

    def _note(self, stage: int, array: llama_token_data_array_p) -> None:
        address, size = ctypes.addressof(array.contents.data.contents), array.contents.size
        candidates = array_at(address, size, _CANDIDATE)
        self._left[stage] = candidates if stage == len(self._bits) - 1 else candidates.copy()


def _cause_of(processor: object) -> str:
    name = own_cause(processor)
    return {"logit_bias_processor": BAN, "MinTokensLogitsProcessor": BUDGET}.get(name, name)
