"""One call of `generate`, followed from its settings to its traces."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from transformers import (
    Cache,
    GenerationConfig,
    LogitsProcessorList,
    QuantizedCache,
    StaticCache,
    StoppingCriteria,
    StoppingCriteriaList,
    StopStringCriteria,
)
from transformers.utils import ModelOutput

from ...core.flags import id_list
from ...core.identity import with_cache
from ...core.reader import States
from ...core.reading import Floats
from ...core.scorer import Answer, Scorer
from ...core.trace import Trace
from ...core.tracer import Series
from ...models.steering import UNSTEERED, Steered
from . import modes
from .model import Tap, TracedModel
from .processors import WatchedCandidates, WatchedProcessors, in_stages

if TYPE_CHECKING:
    from .streaming import OnToken

_log = logging.getLogger("ulens_fast")


class Prompts:
    """Rows are those of the returned sequences, of which one prompt may have several.

    Attributes:
        ids: Each row's tokens without those that are masked. Empty for a prompt of embeddings.
        padded: Whether padding took part in a row's answer, where its ids alone do not show that.
        count: How many prompts the caller gave.
    """

    def __init__(
        self,
        traced: TracedModel,
        arguments: Mapping[str, Any],
        ids: torch.Tensor,
        mask: torch.Tensor | None,
    ) -> None:
        """`ids` is [rows, P]. `mask` is `generate`'s own, with a row for each beam or sample."""
        self._arguments, given = arguments, modes.prompt_of(arguments)
        self.count = len(ids) if given is None else len(given)
        self.ids: list[list[int]] = ids.tolist()
        self.padded = [False] * len(ids)
        self._masks: list[list[int]] = []
        if isinstance(mask, torch.Tensor) and mask.ndim == 2:
            each = mask.tolist()
            self._masks = [each[row * len(each) // len(ids)] for row in range(len(ids))]
        ignores_masks = traced.anatomy.architecture == "rwkv"
        for row, kept in enumerate(self._masks):
            self.padded[row] = not (all(kept) if ignores_masks else kept[-1])
            if 0 < ids.shape[1] <= len(kept):  # the mask is longer if it covers a reused cache too
                self.ids[row] = list(itertools.compress(self.ids[row], kept[-ids.shape[1] :]))
        if arguments.get("attention_mask") is None and not any(self.padded):
            self.padded = traced.scorer.padding.padded_rows(self.ids)

    def embeddings(self, rows: Sequence[int]) -> list[torch.Tensor] | None:
        """These rows' prompts [P, D] without padding, if the caller gave embeddings."""
        if (given := self._arguments.get("inputs_embeds")) is None:
            return None
        prompts = {row: given[row * self.count // len(self.ids)] for row in rows}
        if not self._masks:
            return list(prompts.values())
        return [prompt[list(map(bool, self._masks[row]))] for row, prompt in prompts.items()]


class _Criteria(StoppingCriteriaList):
    """`generate` asks its criteria once for each token, which shows the token and who is done."""

    def __init__(self, criteria: StoppingCriteriaList, watch: Callable[..., torch.Tensor]) -> None:
        super().__init__(criteria)
        self._watch = watch

    def __call__(self, input_ids: torch.Tensor, scores: object, **kwargs: object) -> torch.Tensor:
        return self._watch(super().__call__, input_ids, scores, **kwargs)


class Call:
    """`generate` reports to `watch_processors` and `begin`, and then to `step` after each forward
    pass, and to its stopping criteria after each token. `traces` and `returned` follow.

    Attributes:
        tracer: The call's own. The key of an answer is the number of its row.
    """

    def __init__(
        self,
        traced: TracedModel,
        tap: Tap,
        arguments: Mapping[str, Any],
        on_token: OnToken | None,
    ) -> None:
        modes.refuse_unreadable_call(traced.anatomy.model, arguments)
        traced.follow_weights()
        self._traced, self._tap, self._arguments, self._on_token = traced, tap, arguments, on_token
        self.tracer = traced.tracer()
        self._settings: GenerationConfig | None = None
        self._criteria: list[StoppingCriteria] = []
        self._steered = UNSTEERED
        self._processors: WatchedProcessors | None = None
        self._live = self._wants_dict = self._reruns = False
        self._prompt_mask: torch.Tensor | None = None
        self._prompt_length = 0
        self._model_kwargs: dict[str, Any] = {}
        # The logits [B, T, V] of a pass that has yet to be sampled, and the states behind them.
        self._pending: tuple[torch.Tensor, States] | None = None
        self._keys: tuple[int, ...] = ()
        self._done: Series | None = None  # a single row needs none: it ends where its sequence does

    def watch_processors(
        self, settings: GenerationConfig, processors: LogitsProcessorList
    ) -> LogitsProcessorList:
        """Returns the logits processors for `generate` to use."""
        if settings.is_assistant or not in_stages(processors):
            return processors  # plain sampling costs nothing to watch
        if modes.is_read_live(settings, self._arguments):
            self._processors = WatchedProcessors(processors, self.tracer.causes)
        else:
            self._processors = WatchedCandidates(processors, self.tracer.causes)
        return self._processors

    def begin(
        self, settings: GenerationConfig, criteria: StoppingCriteriaList
    ) -> StoppingCriteriaList:
        """Takes `generate`'s own copy of its settings, and returns the criteria for it to use."""
        if settings.is_assistant:  # drafts for another model are not answers
            return criteria
        if self._settings is not None:
            raise NotImplementedError("ulens_fast cannot read a generate() that decodes twice.")
        self._settings, self._criteria = settings, list(criteria)
        self._steered = Steered.in_generate(self._traced.anatomy.model)
        self._wants_dict = bool(settings.return_dict_in_generate)
        guided = settings.guidance_scale not in (None, 1)
        self._reruns = guided or bool(self._arguments.get("logits_processor"))
        self._live = modes.is_read_live(settings, self._arguments)
        # In every mode, so that a model whose states cannot be read fails in its first pass.
        self._tap.slot.listening = True
        if self._live:
            return _Criteria(criteria, self._watch)
        if obstacle := self._replay_obstacle():
            raise modes.refusal_to_replay(obstacle)
        if self._on_token or any(getattr(c, "_reads_the_tracer", False) for c in criteria):
            raise modes.refusal_to_replay("Lens.stream or StopWhenUncertain")
        if settings.num_beams > 1:
            settings.return_dict_in_generate = True  # beam_indices gives each beam's length
        return criteria

    def step(
        self,
        update: Callable[..., dict[str, Any]],
        outputs: ModelOutput,
        model_kwargs: dict[str, Any],
        **kwargs: object,
    ) -> dict[str, Any]:
        """Wraps the update that follows each of the decoding loop's own forward passes."""
        if not self._model_kwargs:
            self._prompt_mask = model_kwargs.get("attention_mask")
        if self._live:
            # `generate` gives its processors a copy of the logits, so these stay raw.
            logits, states = outputs.logits, self._tap.take()
            if self._reruns:  # a processor may run the model, whose CUDA graph reuses this memory
                logits, states = logits[:, -1:].clone(), {b: s.clone() for b, s in states.items()}
            self._pending = logits, states
        self._model_kwargs = update(outputs, model_kwargs, **kwargs)
        return self._model_kwargs

    def _watch(
        self,
        decide: Callable[..., torch.Tensor],
        input_ids: torch.Tensor,
        *args: object,
        **kwargs: object,
    ) -> torch.Tensor:
        """Reads the pending step, whose tokens now end `input_ids`. Returns which rows are done."""
        if self._pending is None:
            raise RuntimeError("A token was chosen with no forward pass that the lens could read.")
        (logits, states), self._pending = self._pending, None
        if not self._keys:
            self._keys, self._prompt_length = tuple(range(len(input_ids))), input_ids.shape[1] - 1
            for key in self._keys:
                self.tracer.start(key, ())  # `Prompts` reads them once generation has ended
        processing = None if self._processors is None else self._processors.latest
        self.tracer.read(self._keys, logits, states, input_ids, processing)

        done = decide(input_ids, *args, **kwargs)
        if self._on_token is not None:
            done = self._on_token(self.tracer, input_ids[:, -1:], done)
        if len(self._keys) > 1:
            if self._done is None:
                self._done = Series(done, *done.shape)
            self._done.append(done)
        self._tap.slot.states.clear()  # a processor's own forward pass is not a step
        return done

    def traces(self, output: torch.Tensor | ModelOutput) -> list[Trace] | None:
        """One for each sequence of what `generate` returned, or None if it gave no answer."""
        if self._settings is None:
            return None
        sequences = output if isinstance(output, torch.Tensor) else output.sequences
        beams = getattr(output, "beam_indices", None)  # [sequences, steps], of each token
        if not self._live:
            ids = modes.ids_of(self._arguments)
            self._prompt_length = 0 if ids is None else ids.shape[1]
        prompts = Prompts(
            self._traced, self._arguments, sequences[:, : self._prompt_length], self._prompt_mask
        )
        answers = list(self._answers(sequences, self._lengths(len(sequences), beams), prompts))
        if self._live:
            records = self._recorded(sequences, answers, prompts)
        else:
            records = self._replayed(answers, prompts, beams)
        return list(map(self._scorer().trace, answers, records))

    def returned(
        self, output: torch.Tensor | ModelOutput, traces: list[Trace] | None
    ) -> torch.Tensor | ModelOutput:
        """What the caller of `generate` gets."""
        if self._settings is None or isinstance(output, torch.Tensor):
            return output
        if not self._wants_dict:
            return output.sequences
        output.ulens = traces
        return output

    def _lengths(self, count: int, beams: torch.Tensor | None) -> Sequence[int | None]:
        """How many tokens each answer has, or None where only its sequence shows that."""
        if self._done is not None:
            done = self._done.steps().cpu().numpy()
            return list(np.where(done.any(0), done.argmax(0) + 1, len(done)))
        if beams is not None:
            # A beam that constraints left with no token at all is returned as one of padding.
            return list((beams >= 0).sum(1).clamp(min=1).tolist())
        return [None] * count

    def _scorer(self) -> Scorer:
        """A quantized cache moves the scores as quantized weights do."""
        scorer, cache = self._traced.scorer, modes.cache_of(self._model_kwargs)
        if not isinstance(cache, QuantizedCache):
            return scorer
        layer = cache.layers[0]
        backend = type(layer).__name__.removesuffix("QuantizedLayer").lower()
        kind = backend if backend == "fp8" else f"{backend}{layer.nbits}"
        model = scorer.model._replace(quantization=with_cache(str(scorer.model.quantization), kind))
        return dataclasses.replace(scorer, model=model, references=())

    def _answers(
        self, sequences: torch.Tensor, lengths: Sequence[int | None], prompts: Prompts
    ) -> Iterator[Answer]:
        start, criteria = self._prompt_length, self._criteria
        ends = {token for c in criteria for token in id_list(getattr(c, "eos_token_id", None))}
        strings = [c for c in criteria if isinstance(c, StopStringCriteria)]
        # generate returns the stop string too, and a word such as "Yes" may be the answer.
        stops = [
            text for c in strings for text in c.stop_strings if not text.rstrip(".!").isalnum()
        ]
        limit = StoppingCriteriaList(criteria).max_length
        for row, generated in enumerate(sequences[:, start:].tolist()):
            # transformers may have run one step too many and dropped it, so its sequences decide.
            ids = generated[: lengths[row]]
            if not self._live:
                ids = ids[: next((i for i, token in enumerate(ids, 1) if token in ends), None)]
            length, ended = start + len(ids), ids[-1] in ends
            stopped = ended or any(c(sequences[row, None, :length], None).item() for c in strings)
            at_limit = limit is not None and length >= limit
            reason = "stop" if stopped else "length" if at_limit else "aborted"
            flags = self._steered.flags(len(ids))
            if prompts.padded[row]:
                flags.append("padded")
            causes = self.tracer.causes
            yield Answer(prompts.ids[row], ids, reason, ended, at_limit, stops, flags, causes)

    def _recorded(
        self, sequences: torch.Tensor, answers: list[Answer], prompts: Prompts
    ) -> list[Floats]:
        """The records that were read, and where a score needs it, one step more."""
        records = list(map(self.tracer.record, self._keys))
        steps = len(records[0])
        unread = [
            row
            for row, answer in enumerate(answers)
            if len(answer.token_ids) == steps
            and self._traced.scorer.needs_last_token_read(answer.prompt, answer.token_ids)
        ]
        if not unread:
            return records
        cache = modes.cache_of(self._model_kwargs)
        # A static cache is sized to leave out the last token.
        if not isinstance(cache, StaticCache) and self._has_position_for(sequences):
            self._read_last_token(sequences, cache)
            return list(map(self.tracer.record, self._keys))
        if self._replay_obstacle() is None:
            again = self._teacher_force([answers[row] for row in unread], prompts, unread)
            for row, record in zip(unread, again, strict=True):
                record[:steps] = records[row]  # what happened, where that is known
                records[row] = record
        if any(len(records[row]) == steps for row in unread):
            _log.warning(
                "Generation stopped on the end-of-thinking marker with no room left to read it, "
                "so the score is NaN. Allow one more token."
            )
        return records

    def _has_position_for(self, sequences: torch.Tensor) -> bool:
        positions = self._model_kwargs.get("position_ids")
        needed = sequences.shape[1] if positions is None else int(positions.max()) + 1
        return bool(needed <= self._traced.anatomy.max_tokens)

    @torch.no_grad()
    def _read_last_token(self, sequences: torch.Tensor, cache: Cache | None) -> None:
        """Reads the step that `generate` would have run next."""
        model_kwargs = self._model_kwargs
        if self._wants_dict or modes.cache_of(self._arguments) is not None:  # the caller sees it
            model_kwargs = {
                name: copy.deepcopy(value) if value is cache else value
                for name, value in model_kwargs.items()
            }
        model, length = self._traced.anatomy.model, 1 if model_kwargs["use_cache"] else None
        with self._steered.alone(model):
            inputs = model.prepare_inputs_for_generation(
                sequences, next_sequence_length=length, **model_kwargs
            )
            logits = model(**inputs, return_dict=True).logits
        self.tracer.read(self._keys, logits, self._tap.take(), sequences)

    def _replayed(
        self, answers: list[Answer], prompts: Prompts, beams: torch.Tensor | None
    ) -> list[Floats]:
        records = self._teacher_force(answers, prompts, range(len(answers)))
        if isinstance(self._processors, WatchedCandidates):
            for row, (answer, record) in enumerate(zip(answers, records, strict=True)):
                count = len(answer.token_ids)
                path = [0] * count if beams is None else beams[row, :count].tolist()
                bits = self._processors.bits(self._prompt_length, path, prompts.count)
                record[:count, self.tracer.reader.columns.overrides] = bits
        return records

    def _teacher_force(
        self, answers: list[Answer], prompts: Prompts, rows: Sequence[int]
    ) -> list[Floats]:
        from .teacher_forcing import teacher_force

        embeddings = prompts.embeddings(rows)
        return teacher_force(self._traced, answers, self._steered, embeddings=embeddings)

    def _replay_obstacle(self) -> str | None:
        return modes.why_not_replayable(self._traced.anatomy, self._settings, self._arguments)
