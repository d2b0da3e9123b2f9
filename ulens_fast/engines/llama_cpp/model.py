"""`TracedLlama`: a `Llama` with its scorer, reader and tap, and the recording of its answers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from ...core.grounding import Grounding
from ...core.identity import Identity
from ...core.lens import StreamedToken, StreamedTokens
from ...core.reader import Reader
from ...core.reading import Floats
from ...core.reporter import Reporter, ServedModel
from ...core.scorer import Answer, Keywords
from ...core.settings import Settings
from ...core.space import ModelShape, Space
from ...core.thinking import MarkerLike, Tokenizer, decode, find_marker
from ...core.trace import Trace
from ...core.tracer import Tracer
from ...fitting.references import cache_directory, stored_references, with_digest
from ...fitting.stored import cache_grounding, groundings_of, stored_grounding
from ...models.anatomy import UnsupportedModelError
from ...models.loading import load_model, load_tokenizer
from ...models.patch import Method, Patch
from ...ops import Readout, resolve_backend
from .loading import GgufTokenizer, earlier_digest_of_llama, identity_of_llama, library
from .tap import Tap, WatchedSampler, row_at

if TYPE_CHECKING:
    from llama_cpp import Llama

_KEY = 0  # of a tracer's only answer


def default_space(llm: Llama, block: int | None = None) -> Space:
    """The one that is fitted on the weights that transformers unpacks from the model's file.

    It is cached under the name of the file's own weights too, since unpacking is slow.
    """
    if llm.lora_path:
        raise ValueError("No space can be fitted through llama.cpp's adapter; pass space=.")
    entry = cache_directory() / f"gguf-{identity_of_llama(llm).weights}-{block}.safetensors"
    with contextlib.suppress(OSError, ValueError):
        return Space.load(entry)
    tokenizer = load_tokenizer(path := str(llm.model_path))
    space = Space.fit(load_model(path), tokenizer, block=block)
    with contextlib.suppress(OSError):  # of which the fit has warned
        space.save(entry)
    return space


def default_grounding(llm: Llama, think_end: MarkerLike) -> Grounding:
    """As `default_space`, for the model's grounding."""
    if llm.lora_path:
        raise ValueError("No grounding can be fitted through llama.cpp's adapter; pass its file.")
    marker = find_marker(think_end, GgufTokenizer(llm._model), llm.n_vocab())
    weights = str(identity_of_llama(llm).weights)
    if stored := stored_grounding(weights, marker):
        return stored
    tokenizer = load_tokenizer(path := str(llm.model_path))
    grounding = Grounding.fit(load_model(path), tokenizer, think_end=think_end).for_weights(weights)
    cache_grounding(grounding)
    return grounding


def settings_for(llm: Llama, keywords: Keywords) -> Settings:
    """Opens the arguments of `attach`. What is not given is fitted from the model's file."""
    require_readable(llm)  # like the files, before any fit
    options = keywords.opened(
        lambda: default_space(llm), lambda: default_grounding(llm, keywords.think_end)
    )
    return Settings(**vars(options))


def require_readable(llm: Llama) -> None:
    """Raises for a model that does not generate, or that something else is reading."""
    library()
    if isinstance(patch := vars(llm).get("_init_sampler"), Patch) and patch.active:
        raise RuntimeError("This model is already attached; detach that lens first.")
    if llm.ctx is None or llm.context_params.embeddings or llm.model_params.vocab_only:
        raise UnsupportedModelError(
            "This Llama is closed, or was loaded with embedding=True or vocab_only=True."
        )


class TracedLlama:
    """Taps the model until `close`. `tokenizer` is by default the file's.

    Attributes:
        llm: The model.
        reporter: How its answers are judged.
        reader: What reads its steps.
        tap: Where a step's logits and states are.
        sampler: That of the latest completion.
    """

    def __init__(self, llm: Llama, settings: Settings, tokenizer: Tokenizer | None = None) -> None:
        require_readable(llm)
        _require_match(llm, settings)
        self.llm = llm
        tokenizer = tokenizer or GgufTokenizer(llm._model)
        self.vocabulary, self.width = llm.n_vocab(), llm.n_embd()
        model = ServedModel(tokenizer=tokenizer, vocabulary=self.vocabulary)
        identity = identity_of_llama(llm)
        self.reporter = Reporter(_with_own_grounding(settings, identity), model)
        is_its_own = with_digest(functools.cache(lambda: earlier_digest_of_llama(llm)))
        stored = functools.partial(stored_references, is_its_own=is_its_own)
        self.reporter.start(identity, stored)
        backend = resolve_backend(settings.backend, torch.device("cpu"), torch.float32)
        self.reader = Reader(settings.columns, backend)
        self.sampler: WatchedSampler  # from the first completion on
        self.tap = Tap(llm, settings.blocks)
        self._patch = Patch(llm, "_init_sampler", self._init_sampler)

    def is_end(self, token: int) -> bool:
        """Whether this token ends an answer."""
        return bool(library().llama_vocab_is_eog(self.llm._model.vocab, token))

    def close(self) -> None:
        """Leaves the model to run as before."""
        self._patch.remove()
        self.tap.close()

    def _init_sampler(self, init_sampler: Method, **options: object) -> object:
        sampler = init_sampler(**options)
        self.sampler = WatchedSampler(sampler, options)
        return sampler


def _with_own_grounding(settings: Settings, model: Identity) -> Settings:
    """One that was fitted on the unpacked file is cached for the file's own weights too."""
    if (given := settings.grounding) is None or not given.why_not_for(model):
        return settings
    copies = (one for one in groundings_of(model.weights) if one.id == given.id)
    return dataclasses.replace(settings, grounding=next(copies, given))


def _require_match(llm: Llama, settings: Settings) -> None:
    """GGUF names architectures its own way, so only the width and depth can be held to."""
    width, depth = llm.n_embd(), library().llama_model_n_layer(llm.model)
    for space in settings.columns.spaces:
        space.require_match(ModelShape(space.provenance.get("architecture", ""), width, depth))
    settings.require_before_last(depth, "llama.cpp")


class Recording:
    """One answer, as `Llama.generate` gives it after `prompt`.

    Attributes:
        token_ids: Those so far.
        row: That of the latest step.
        states: The scored block's output [D] at each step, if it `keeps_states`.
    """

    def __init__(
        self, traced: TracedLlama, prompt: Sequence[int], keeps_states: bool = False
    ) -> None:
        self._traced, self.prompt, self._keeps_states = traced, list(prompt), keeps_states
        self.token_ids: list[int] = []
        self.row: Floats = np.empty(traced.reader.columns.width, np.float32)
        self.states: list[Floats] = []
        self._out = Readout(torch.from_numpy(self.row[None]))
        self._ids = np.zeros((2, 1), np.int64)  # the latest token, and the model's first choice
        self._token, self._first = torch.from_numpy(self._ids)
        self._tracer = Tracer.of(traced.reporter.scorer, traced.reader)
        self._tracer.start(_KEY, self.prompt)
        self._broken_off = False
        self._failure: Exception | None = None

    def follow(self, tokens: Iterable[int]) -> Iterator[int]:
        """Passes the tokens through, and reads the step behind each while it is still there."""
        for token in tokens:
            if self._failure is None:
                try:
                    self._read(token, sampled=True)
                except Exception as error:  # it costs the answer its trace, and nothing else
                    self._failure = error
            self.token_ids.append(token)
            yield token
        self._broken_off = True  # only a stopping criterion makes `generate` return

    def require_read(self) -> None:
        """Raises what has kept a step from being read, if anything has."""
        if self._failure is not None:
            raise self._failure

    def trace(self, reason: str, limit: int | None = None, stops: Collection[str] = ()) -> Trace:
        """Scores the answer, which has a token, and ended for one of `FINISH_REASONS`."""
        self.require_read()
        traced, llm, ids = self._traced, self._traced.llm, self.token_ids
        scorer, position = traced.reporter.scorer, len(self.prompt) + len(ids) - 1
        # After an abort the model may have gone on to another answer.
        idle = reason != "aborted" and position < llm.n_ctx()
        if idle and scorer.needs_last_token_read(self.prompt, ids):
            llm.n_tokens = position  # drops any drafts
            llm.eval(ids[-1:])
            self._read(ids[-1], sampled=False)
        end_token = reason == "stop" and traced.is_end(ids[-1])
        if reason == "stop" and not end_token:
            # llama-cpp-python also says "stop" if a draft that it never verified is an end token.
            assert scorer.tokenizer is not None
            text = decode(scorer.tokenizer, ids, special=False)
            reason = "stop" if any(stop in text for stop in stops) else "length"
        answer = Answer(
            prompt=self.prompt,
            token_ids=ids,
            finish_reason="aborted" if self._broken_off else reason,
            end_token=end_token,
            at_limit=len(ids) == limit,
            stop_strings=stops,
            trims_stop=True,
        )
        return self._tracer.trace(_KEY, answer)

    def _read(self, token: int, sampled: bool) -> None:
        traced, step = self._traced, len(self.token_ids)
        position = len(self.prompt) + step - 1
        tap, reader = traced.tap, traced.reader
        logits = row_at(tap.logits(position), traced.vocabulary)
        states = {b: row_at(tap.state(b, position), traced.width) for b in reader.blocks}
        if self._keeps_states:
            self.states.append(states[reader.blocks[0]][0].numpy().copy())
        judges = sampled and traced.sampler.may_override
        self._ids[0] = token
        first = self._first if judges else None
        rows = reader.read(logits, states, self._token, None, self._out, first=first)
        if judges and self._ids[1, 0] != token:
            processing = traced.sampler.processing(traced.vocabulary)
            reader.judge(rows, logits, self._token, self._first, processing)
        if sampled:
            self._tracer.causes = traced.sampler.causes
        self._tracer.keep(_KEY, step, self.row)


def sampling_of(
    metadata: Mapping[str, str],
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    samples: bool = False,
) -> dict[str, float]:
    """The options of `Llama.generate`: those given, or else the file's, or else none that act.

    It is greedy unless it `samples`, an option is given, or the file names a temperature.
    """
    given = {"temp": temperature, "top_k": top_k, "top_p": top_p, "min_p": None}
    samples = samples or any(value is not None for value in given.values())
    options = {}
    for name, idle in {"temp": float(samples), "top_k": 0, "top_p": 1.0, "min_p": 0.0}.items():
        own = type(idle)(metadata.get(f"general.sampling.{name}", idle))
        options[name] = own if (value := given[name]) is None else value
    return options


def answer(
    traced: TracedLlama, recording: Recording, budget: int, seed: int, sampling: Mapping[str, float]
) -> Iterator[str | None]:
    """Fills `recording`. After each token it yields None, or for the last the finish reason."""
    traced.llm.set_seed(seed % (2**32 - 1))  # the largest asks for a random one
    for token in recording.follow(traced.llm.generate(recording.prompt, **sampling)):
        full = len(recording.token_ids) == budget
        if traced.is_end(token) or full:
            yield "stop" if traced.is_end(token) else "length"
            return
        yield None


def streamed_answer(
    traced: TracedLlama, prompt: list[int], budget: int, seed: int | None
) -> Generator[StreamedToken, None, None]:
    """Greedy, or with a `seed` under the model's own sampling. The last token has the trace."""
    recording, shown = Recording(traced, prompt), StreamedTokens(traced.reporter.scorer)
    sampling = sampling_of(traced.llm.metadata, 0 if seed is None else None, samples=True)
    for reason in answer(traced, recording, budget, seed or 0, sampling):
        recording.require_read()
        token = shown.next(recording.token_ids[-1], recording.row, reason is not None)
        yield dataclasses.replace(token, trace=recording.trace(reason, budget)) if reason else token
