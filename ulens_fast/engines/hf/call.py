"""One call of `generate`, followed from its settings to its traces."""

from __future__ import annotations

import copy
import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers import QuantizedCache, StaticCache, StoppingCriteriaList, StopStringCriteria

from ...core.flags import id_list
from ...core.overrides import CAUSES
from ...core.quantization import with_cache
from ...core.reading import Floats
from ...core.rule import Answer, Rule
from ...core.trace import Trace
from ...models.steering import STEERINGS, Steering, exempt_from
from . import modes
from .processors import WatchedCandidates, WatchedProcessors, in_stages
from .prompts import Prompts
from .recorder import Judge, Recorder
from .scored_model import ScoredModel
from .stopping import StopWhenUncertain
from .streaming import OnToken
from .tap import Tap
from .teacher_forcing import teacher_force

_log = logging.getLogger("ulens_fast")


class _WatchedCriteria(StoppingCriteriaList):
    """`generate` asks its criteria once for each token, which shows the token and who is done."""

    def __init__(self, criteria: Any, watch: Callable[..., torch.Tensor]) -> None:
        super().__init__(criteria)
        self._watch = watch

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        return self._watch(super().__call__, input_ids, scores, **kwargs)


class Call:
    """`generate` reports to `watch_processors` and `begin`, and then to `step` after each forward
    pass. `finish` follows.
    """

    def __init__(
        self,
        scored: ScoredModel,
        tap: Tap,
        arguments: Mapping[str, Any],
        on_token: OnToken | None,
    ) -> None:
        modes.refuse_unreadable_call(scored.anatomy.model, arguments)
        scored.follow_weights()
        self._scored, self._tap, self._arguments, self._on_token = scored, tap, arguments, on_token
        self.recorder = Recorder(scored.reader)
        self._settings: Any = None
        self._criteria: list[Any] = []
        self._steerings: list[Steering] = []
        self._judge: Judge | None = None
        self._candidates: WatchedCandidates | None = None
        self._causes: Sequence[str] = CAUSES
        self._live = self._wants_dict = self._reruns = False
        self._prompt_mask: torch.Tensor | None = None
        self._beams: torch.Tensor | None = None  # [sequences, steps], the beam of each token
        self._prompt_length: int | None = None
        self._model_kwargs: dict[str, Any] | None = None

    def watch_processors(self, settings: Any, processors: Any) -> Any:
        """Returns the logits processors for `generate` to use."""
        if settings.is_assistant or not in_stages(processors):
            return processors  # plain sampling costs nothing to watch
        watched: WatchedProcessors | WatchedCandidates
        if modes.is_read_live(settings, self._arguments):
            watched = WatchedProcessors(processors, bool(settings.do_sample))
            self._judge = watched.judge
        else:
            watched = self._candidates = WatchedCandidates(processors)
        self._causes = watched.causes
        return watched

    def begin(self, settings: Any, criteria: Any) -> Any:
        """Takes `generate`'s own copy of its settings, and returns the criteria for it to use."""
        if settings.is_assistant:  # drafts for another model are not answers
            return criteria
        if self._settings is not None:
            raise NotImplementedError("ulens_fast cannot read a generate() that decodes twice.")
        self._settings, self._criteria = settings, list(criteria)
        self._steerings = [s for s in self._all_steerings() if s.slot.generating]
        self._wants_dict = bool(settings.return_dict_in_generate)
        guided = settings.guidance_scale not in (None, 1)
        self._reruns = guided or bool(self._arguments.get("logits_processor"))
        self._live = modes.is_read_live(settings, self._arguments)
        # In every mode, so that a model whose states cannot be read fails in its first pass.
        self._tap.slot.listening = True
        if self._live:
            return _WatchedCriteria(criteria, self._watch)
        if obstacle := self._replay_obstacle():
            raise modes.refusal_to_replay(obstacle)
        if self._on_token or any(isinstance(c, StopWhenUncertain) for c in criteria):
            raise modes.refusal_to_replay("Lens.stream or StopWhenUncertain")
        if settings.num_beams > 1:
            settings.return_dict_in_generate = True  # beam_indices gives each beam's length
        return criteria

    def step(
        self, update: Callable[..., Any], outputs: Any, model_kwargs: Any, **kwargs: Any
    ) -> Any:
        """Wraps the update that follows each of the decoding loop's own forward passes."""
        if self._model_kwargs is None:
            self._prompt_mask = model_kwargs.get("attention_mask")
        if self._live:
            logits, states = outputs.logits, self._tap.take()
            if self._reruns:  # a processor may run the model, whose CUDA graph reuses this memory
                logits, states = logits[:, -1:].clone(), {b: s.clone() for b, s in states.items()}
            self.recorder.pending = logits, states
        self._model_kwargs = update(outputs, model_kwargs, **kwargs)
        return self._model_kwargs

    def _watch(
        self,
        decide: Callable[..., torch.Tensor],
        input_ids: torch.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        if self._prompt_length is None:
            self._prompt_length = input_ids.shape[1] - 1
        self.recorder.read(input_ids, self._judge)
        done = decide(input_ids, *args, **kwargs)
        if self._on_token is not None:
            done = self._on_token(self.recorder, input_ids[:, -1:], done)
        self.recorder.finish_step(done)
        self._tap.slot.states.clear()  # a processor's own forward pass is not a step
        return done

    def finish(self, output: Any) -> tuple[Any, list[Trace] | None]:
        """What `generate` should return, and a trace for each of its sequences."""
        if self._settings is None:
            return output, None
        sequences = output if torch.is_tensor(output) else output.sequences
        if self._live:
            lengths: Sequence[int | None] = self.recorder.lengths()
        else:
            ids = modes.ids_of(self._arguments)
            self._prompt_length = 0 if ids is None else ids.shape[1]
            self._beams = beams = getattr(output, "beam_indices", None)
            # A beam that constraints left with no token at all is returned as one of padding.
            unknown = [None] * len(sequences)
            lengths = unknown if beams is None else (beams >= 0).sum(1).clamp(min=1).tolist()
        assert self._prompt_length is not None
        prompts = Prompts(
            self._scored, self._arguments, sequences[:, : self._prompt_length], self._prompt_mask
        )
        # transformers may have run one step too many and dropped it, so its sequences decide.
        answers = list(self._answers(sequences, lengths, prompts))
        read = self._recorded if self._live else self._replayed
        traces = list(map(self._rule().trace, answers, read(sequences, answers, prompts)))
        if not self._wants_dict:
            return sequences, traces
        output.ulens = traces
        return output, traces

    def _rule(self) -> Rule:
        """A quantized cache moves the scores as quantized weights do."""
        rule, cache = self._scored.rule, modes.cache_of(self._model_kwargs or {})
        if not isinstance(cache, QuantizedCache):
            return rule
        layer: Any = cache.layers[0]
        backend = type(layer).__name__.removesuffix("QuantizedLayer").lower()
        kind = backend if backend == "fp8" else f"{backend}{layer.nbits}"
        model = rule.model._replace(quantization=with_cache(str(rule.model.quantization), kind))
        return dataclasses.replace(rule, model=model, references=())

    def _answers(
        self, sequences: torch.Tensor, lengths: Sequence[int | None], prompts: Prompts
    ) -> Iterator[Answer]:
        start, criteria = self._prompt_length or 0, self._criteria
        ends = {token for c in criteria for token in id_list(getattr(c, "eos_token_id", None))}
        strings = [c for c in criteria if isinstance(c, StopStringCriteria)]
        # generate returns the stop string too, and a word such as "Yes" may be the answer.
        stops = [
            text for c in strings for text in c.stop_strings if not text.rstrip(".!").isalnum()
        ]
        limit = StoppingCriteriaList(criteria).max_length
        for row, generated in enumerate(sequences[:, start:].tolist()):
            ids = generated[: lengths[row]]
            if not self._live:
                ids = ids[: next((i for i, token in enumerate(ids, 1) if token in ends), None)]
            length, ended = start + len(ids), ids[-1] in ends
            stopped = ended or any(c(sequences[row, None, :length], None).item() for c in strings)
            at_limit = limit is not None and length >= limit
            reason = "stop" if stopped else "length" if at_limit else "aborted"
            flags = ["padded"] * prompts.padded[row]
            flags += ["steered"] * any(steering.moves(len(ids)) for steering in self._steerings)
            yield Answer(prompts.ids[row], ids, reason, ended, at_limit, stops, flags, self._causes)

    def _recorded(
        self, sequences: torch.Tensor, answers: list[Answer], prompts: Prompts
    ) -> list[Floats]:
        unread = [
            row
            for row, answer in enumerate(answers)
            if len(answer.token_ids) == self.recorder.steps
            and self._scored.rule.needs_last_token_read(answer.prompt, answer.token_ids)
        ]
        if not unread:
            return self.recorder.records()
        assert self._model_kwargs is not None
        cache = modes.cache_of(self._model_kwargs)
        # A static cache is sized to leave out the last token.
        if not isinstance(cache, StaticCache) and self._has_position_for(sequences):
            last = self._read_last_token(sequences, self._model_kwargs, cache)
            return list(map(np.vstack, zip(self.recorder.records(), last, strict=True)))
        records = self.recorder.records()
        if self._replay_obstacle() is None:
            again = self._teacher_force([answers[row] for row in unread], prompts, unread)
            for row, record in zip(unread, again, strict=True):
                record[: len(records[row])] = records[row]  # what happened, where that is known
                records[row] = record
        if any(len(records[row]) == self.recorder.steps for row in unread):
            _log.warning(
                "Generation stopped on the end-of-thinking marker with no room left to read it, "
                "so the score is NaN. Allow one more token."
            )
        return records

    def _has_position_for(self, sequences: torch.Tensor) -> bool:
        assert self._model_kwargs is not None
        positions = self._model_kwargs.get("position_ids")
        needed = sequences.shape[1] if positions is None else int(positions.max()) + 1
        return bool(needed <= self._scored.anatomy.max_tokens)

    @torch.no_grad()
    def _read_last_token(
        self, sequences: torch.Tensor, model_kwargs: dict[str, Any], cache: Any
    ) -> Floats:
        """The rows [B, width] of the step that `generate` would have run next."""
        if self._wants_dict or modes.cache_of(self._arguments) is not None:
            model_kwargs = {
                name: copy.deepcopy(value) if value is cache else value
                for name, value in model_kwargs.items()
            }
        model, length = self._scored.anatomy.model, 1 if model_kwargs["use_cache"] else None
        with exempt_from([s for s in self._all_steerings() if s not in self._steerings]):
            inputs = model.prepare_inputs_for_generation(
                sequences, next_sequence_length=length, **model_kwargs
            )
            logits = model(**inputs, return_dict=True).logits
        return self._scored.reader.read(logits[:, -1], self._tap.take()).cpu().numpy()

    def _replayed(
        self, sequences: torch.Tensor, answers: list[Answer], prompts: Prompts
    ) -> list[Floats]:
        records = self._teacher_force(answers, prompts, range(len(answers)))
        for row, (answer, record) in enumerate(zip(answers, records, strict=True)):
            if self._candidates is not None:
                count = len(answer.token_ids)
                beams = [0] * count if self._beams is None else self._beams[row, :count].tolist()
                bits = self._candidates.bits(self._prompt_length or 0, beams, prompts.count)
                record[:count, self._scored.rule.columns.overrides] = bits
        return records

    def _teacher_force(
        self, answers: list[Answer], prompts: Prompts, rows: Sequence[int]
    ) -> list[Floats]:
        embeddings = prompts.embeddings(rows)
        by_index = dict(
            teacher_force(self._scored, answers, self._steerings, embeddings=embeddings)
        )
        return [by_index[index] for index in range(len(answers))]

    def _replay_obstacle(self) -> str | None:
        return modes.why_not_replayable(self._scored.anatomy, self._settings, self._arguments)

    def _all_steerings(self) -> Sequence[Steering]:
        return STEERINGS.get(self._scored.anatomy.model, ())
