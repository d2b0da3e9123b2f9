"""`ScoredLlama`: a `Llama` with its rule, and the record of one answer that it generates."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...core.flags import lifted
from ...core.reading import Floats
from ...core.rule import Answer
from ...core.serving.scorer import Scorer, ServedModel
from ...core.serving.settings import Settings
from ...core.space import ModelShape, Space
from ...core.steps import Columns, StepReader
from ...core.token_texts import decode
from ...core.trace import Trace
from ...fitting.gguf import space_of_gguf
from ...fitting.references import stored_references
from ...models.anatomy import UnsupportedModelError
from ...models.patch import Method, Patch
from ...ops import resolve_backend
from ...ops.cpu import row_readout
from .loading import library, stamp_of_llama
from .tap import Tap, array_at
from .tokenizer import GgufTokenizer

# The values at which each of these options of the sampler does nothing. Cutting a tail overrides
# no model, but typical sampling may cut its first choice.
_IDLE = {
    "logits_processor": None,
    "grammar": None,
    "repeat_penalty": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "typical_p": 1,
}
_MORE_ROWS = 256
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


def default_space(llm: Any, block: int | None = None) -> Space:
    """The one that is fitted from the model's file."""
    if llm.lora_path:
        raise ValueError("No space can be fitted through llama.cpp's adapter; pass space=.")
    return space_of_gguf(Path(llm.model_path), block)


def require_readable(llm: Any) -> None:
    """Raises for a model that does not generate, or that something else is reading."""
    library()
    if isinstance(patch := vars(llm).get("_init_sampler"), Patch) and patch.active:
        raise RuntimeError("This model is already attached; detach that lens first.")
    if llm.ctx is None or llm.context_params.embeddings or llm.model_params.vocab_only:
        raise UnsupportedModelError(
            "This Llama is closed, or was loaded with embedding=True or vocab_only=True."
        )


class ScoredLlama:
    """Taps the model until `close`. `tokenizer` is by default the file's.

    Attributes:
        llm: The model.
        scorer: How its answers are judged.
        reader: What reads its steps.
        read_plainly: The kernel alone, if that fills a row.
        tap: Where a step's logits and states are.
        candidates: What the latest token was drawn from, if more than plain sampling applies.
    """

    def __init__(self, llm: Any, settings: Settings, tokenizer: Any = None) -> None:
        require_readable(llm)
        _require_match(llm, settings)
        self.llm, stamp = llm, stamp_of_llama(llm)
        weights = stamp["weights"]
        model = ServedModel(
            tokenizer=tokenizer or GgufTokenizer(llm._model),
            vocabulary=llm.n_vocab(),
            quantization=stamp["quantization"],
            references=lambda space: stored_references(
                space, lambda known: known.provenance.get("weights") == weights
            ),
            identity=lambda: {"weights": weights},
        )
        self.scorer = Scorer(settings, model)
        self.reader = StepReader(
            settings.columns, resolve_backend(settings.backend, torch.device("cpu"))
        )
        self.vocabulary, self.width = llm.n_vocab(), llm.n_embd()
        plain = self.reader.backend == "cpu" and not (settings.extra or settings.deepconf)
        self.read_plainly = row_readout(self.vocabulary, settings.space.basis) if plain else None
        self.candidates: tuple[int, int] | None = None  # their address and count
        self.tap = Tap(llm, settings.blocks)
        self._patch = Patch(llm, "_init_sampler", self._init_sampler)

    def read_fully(self, logits: int, position: int) -> Floats:
        """A step's row, with any further readings, from the address of its logits."""

        def view(address: int, count: int) -> torch.Tensor:
            return torch.from_numpy(array_at(address, count)[None])

        states = {b: view(self.tap.state(b, position), self.width) for b in self.reader.blocks}
        step = self.reader.read(view(logits, self.vocabulary), states)
        row: Floats = self.reader.rows(step).numpy()[0]
        return row

    def is_end(self, token: int) -> bool:
        """Whether this token ends an answer."""
        return bool(library().llama_vocab_is_eog(self.llm._model.vocab, token))

    def close(self) -> None:
        """Leaves the model to run as before."""
        self._patch.remove()
        self.tap.close()

    def _init_sampler(self, init_sampler: Method, **options: Any) -> Any:
        def note(array: Any) -> None:
            self.candidates = ctypes.addressof(array.contents.data.contents), array.contents.size

        sampler, self.candidates = init_sampler(**options), None
        temperature = options.get("temp", 1)
        if temperature > 1 or any(options.get(name, idle) != idle for name, idle in _IDLE.items()):
            sampler.add_custom(note)  # last in the chain, where the choice has been made
        return sampler


class Recording:
    """One answer, as `Llama.generate` gives it after `prompt`.

    Attributes:
        token_ids: Those so far.
        rows: Their step record, and room for more.
        states: The scored block's output [D] at each step, if it `keeps_states`.
    """

    def __init__(
        self, scored: ScoredLlama, prompt: Sequence[int], keeps_states: bool = False
    ) -> None:
        self._scored, self.prompt, self._keeps_states = scored, list(prompt), keeps_states
        self.token_ids: list[int] = []
        self.rows: Floats = np.empty((0, scored.reader.columns.width), np.float32)
        self.states: list[Floats] = []
        self._address = 0  # of the rows
        self._broken_off = False

    def follow(self, tokens: Iterable[int]) -> Iterator[int]:
        """Passes the tokens through, and reads the step behind each while it is still there."""
        for token in tokens:
            self._read(token, self._scored.candidates)
            self.token_ids.append(token)
            yield token
        self._broken_off = True  # only a stopping criterion makes `generate` return

    def trace(self, reason: str, limit: int | None = None, stops: Collection[str] = ()) -> Trace:
        """Scores the answer, which has a token, and ended for one of `FINISH_REASONS`."""
        scored, llm, ids = self._scored, self._scored.llm, self.token_ids
        rule, position = scored.scorer.rule, len(self.prompt) + len(ids) - 1
        # After an abort the model may have gone on to another answer.
        idle = reason != "aborted" and position < llm.n_ctx()
        if reads_on := idle and rule.needs_last_token_read(self.prompt, ids):
            llm.n_tokens = position  # drops any drafts
            llm.eval(ids[-1:])
            self._read(ids[-1], None)
        end_token = reason == "stop" and scored.is_end(ids[-1])
        if reason == "stop" and not end_token:
            # llama-cpp-python also says "stop" if a draft that it never verified is an end token.
            text = decode(rule.tokenizer, ids, special=False)
            reason = "stop" if any(stop in text for stop in stops) else "length"
        answer = Answer(
            prompt=self.prompt,
            token_ids=ids,
            finish_reason="aborted" if self._broken_off else reason,
            end_token=end_token,
            at_limit=len(ids) == limit,
            stop_strings=stops,
        )
        return rule.trace(answer, self.rows[: len(ids) + reads_on])

    def _read(self, token: int, candidates: tuple[int, int] | None) -> None:
        scored, step = self._scored, len(self.token_ids)
        if step == len(self.rows):
            self.rows = np.pad(self.rows, ((0, step + _MORE_ROWS), (0, 0)))
            self._address = self.rows.ctypes.data
        position = len(self.prompt) + step - 1
        logits, state = (
            scored.tap.logits(position),
            scored.tap.state(scored.reader.blocks[0], position),
        )
        address = ctypes.addressof(logits.contents)
        if self._keeps_states:
            self.states.append(array_at(state, scored.width).copy())
        if scored.read_plainly is not None:
            scored.read_plainly(address, state, self._address + step * self.rows.strides[0])
        else:
            self.rows[step] = scored.read_fully(address, position)
        self.rows[step, Columns.token_logit] = logits[token]
        if candidates is not None:
            raw, drawn_from = (
                array_at(address, scored.vocabulary),
                array_at(*candidates, _CANDIDATE),
            )
            self.rows[step, Columns.forced] = _overrode(raw, drawn_from, token)


def _overrode(logits: Floats, candidates: NDArray[Any], token: int) -> bool:
    """As `flags.overrode`. The sampler has dropped the candidates that it cut, and may reorder."""
    if (first := int(logits.argmax())) == token:
        return False
    ours, theirs = (
        float(candidates["logit"][candidates["id"] == one].max(initial=-math.inf))
        for one in (token, first)
    )
    shortfall = float(logits[token]) - float(logits[first])
    return bool(lifted(*torch.tensor([shortfall, ours - theirs], device="cpu")))


def _require_match(llm: Any, settings: Settings) -> None:
    """GGUF names architectures its own way, so only the width and depth can be held to."""
    width, depth = llm.n_embd(), library().llama_model_n_layer(llm.model)
    for space in settings.spaces:
        space.require_match(ModelShape(space.provenance.get("architecture", ""), width, depth))
    settings.require_before_last(depth, "llama.cpp")
