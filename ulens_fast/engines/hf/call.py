"""One call of `generate`, followed from its settings to its traces."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import StaticCache, StoppingCriteriaList, StopStringCriteria

from ...core.trace import Steps, Trace
from ...models.batches import end_tokens
from . import modes
from .reader import Reader
from .recorder import Recorder
from .stopping import StopWhenUncertain
from .streaming import OnToken
from .teacher_forcing import Prompt, teacher_force

_log = logging.getLogger("ulens_fast")


class _WatchedCriteria(StoppingCriteriaList):
    """`generate` asks its criteria once for each token, which shows the token and who is done."""

    def __init__(self, criteria: Any, watch: Callable[..., torch.Tensor]) -> None:
        super().__init__(criteria)
        self._watch = watch

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        return self._watch(super().__call__, input_ids, scores, **kwargs)


class Call:
    """`generate` reports to `begin`, then to `step` after each forward pass; `finish` follows."""

    def __init__(
        self, reader: Reader, arguments: Mapping[str, Any], on_token: OnToken | None
    ) -> None:
        modes.refuse_unreadable_call(reader.anatomy.model, arguments)
        reader.require_fitted_weights()
        self._reader, self._arguments = reader, arguments
        self.recorder = Recorder(reader)
        self._on_token = on_token
        self._settings: Any = None
        self._criteria: list[Any] = []
        self._live = self._wants_dict = False
        self._padding = 0
        self._prompt_mask: torch.Tensor | None = None
        self._prompt_length: int | None = None
        self._model_kwargs: dict[str, Any] | None = None

    def begin(self, settings: Any, criteria: Any) -> Any:
        """Takes `generate`'s own copy of its settings, and returns the criteria for it to use."""
        if settings.is_assistant:  # drafts for another model are not answers
            return criteria
        if self._settings is not None:
            raise NotImplementedError("ulens_fast cannot read a generate() that decodes twice.")
        self._settings, self._criteria = settings, list(criteria)
        self._wants_dict = bool(settings.return_dict_in_generate)
        padding = settings._pad_token_tensor
        self._padding = 0 if padding is None else int(padding)
        self._live = modes.is_read_live(settings, self._arguments)
        # In every mode, so that a model whose states cannot be read fails in its first pass.
        self._reader.tap.slot.listening = True
        if self._live:
            return _WatchedCriteria(criteria, self._watch)
        if obstacle := self._replay_obstacle():
            raise modes.refusal_to_replay(obstacle)
        if self._on_token or any(
            isinstance(criterion, StopWhenUncertain) for criterion in criteria
        ):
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
            logits = outputs.logits[:, -1]
            if self._settings.guidance_scale not in (None, 1):
                logits = logits.clone()  # a CUDA graph reuses their memory for the guidance pass
            self.recorder.read(logits, self._reader.take())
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
        tokens = input_ids[:, -1:]
        self.recorder.choose(tokens, self._padding)
        done = decide(input_ids, *args, **kwargs)
        if self._on_token is not None:
            done = self._on_token(self.recorder, tokens, done)
        self.recorder.finish_step(done)
        self._reader.tap.slot.state = None  # a processor's own forward pass is not a step
        return done

    def finish(self, output: Any) -> tuple[Any, list[Trace] | None]:
        """What `generate` should return, and a trace for each of its sequences."""
        if self._settings is None:
            return output, None
        sequences = output if torch.is_tensor(output) else output.sequences
        if self._live:
            lengths: list[int] | None = self.recorder.lengths()
        else:
            ids = modes.ids_of(self._arguments)
            self._prompt_length = 0 if ids is None else ids.shape[1]
            beams = getattr(output, "beam_indices", None)
            # A beam that constraints left with no token at all is returned as one of padding.
            lengths = None if beams is None else (beams >= 0).sum(1).clamp(min=1).tolist()
        # transformers may have run one step too many and dropped it, so its sequences decide.
        answers = sequences[:, self._prompt_length :].tolist()
        if lengths is not None:
            answers = [ids[:length] for ids, length in zip(answers, lengths, strict=True)]

        steps = (
            self._recorded(sequences, answers) if self._live else self._replay(sequences, answers)
        )
        traces = [
            self._reader.rule.trace(row, self._finish_reason(sequence, row))
            for sequence, row in zip(sequences, steps, strict=True)
        ]
        if not self._wants_dict:
            return sequences, traces
        output.ulens = traces
        return output, traces

    def _recorded(self, sequences: torch.Tensor, answers: list[list[int]]) -> list[Steps]:
        unread = [
            row
            for row, ids in enumerate(answers)
            if len(ids) == self.recorder.steps and self._reader.rule.needs_last_token_read(ids)
        ]
        if not unread:
            return self.recorder.rows(answers)
        assert self._model_kwargs is not None
        cache = modes.cache_of(self._model_kwargs)
        # A static cache is sized to leave out the last token.
        if not isinstance(cache, StaticCache) and self._has_position_for(sequences):
            self._read_last_token(sequences, self._model_kwargs, cache)
            return self.recorder.rows(answers)
        steps = self.recorder.rows(answers)
        if self._replay_obstacle() is None:
            prompts = self._prompts(sequences)
            for index, row in teacher_force(
                self._reader, [prompts[i] for i in unread], [answers[i] for i in unread]
            ):
                steps[unread[index]] = row
        if any(len(steps[row].readouts) == len(answers[row]) for row in unread):
            _log.warning(
                "Generation stopped on the end-of-thinking marker with no room left to read it, "
                "so the score is NaN. Allow one more token."
            )
        return steps

    def _has_position_for(self, sequences: torch.Tensor) -> bool:
        assert self._model_kwargs is not None
        positions = self._model_kwargs.get("position_ids")
        needed = sequences.shape[1] if positions is None else int(positions.max()) + 1
        return bool(needed <= self._reader.anatomy.max_tokens)

    @torch.no_grad()
    def _read_last_token(
        self, sequences: torch.Tensor, model_kwargs: dict[str, Any], cache: Any
    ) -> None:
        """The step that `generate` would have run next."""
        if self._wants_dict or modes.cache_of(self._arguments) is not None:
            model_kwargs = {
                name: copy.deepcopy(value) if value is cache else value
                for name, value in model_kwargs.items()
            }
        model = self._reader.anatomy.model
        inputs = model.prepare_inputs_for_generation(
            sequences, next_sequence_length=1 if model_kwargs["use_cache"] else None, **model_kwargs
        )
        logits = model(**inputs, return_dict=True).logits
        self.recorder.read(logits[:, -1], self._reader.take())

    def _replay_obstacle(self) -> str | None:
        return modes.why_not_replayable(self._reader.anatomy, self._settings, self._arguments)

    def _replay(self, sequences: torch.Tensor, answers: list[list[int]]) -> list[Steps]:
        ends = self._end_tokens()
        answers = [
            ids[: next((i for i, token in enumerate(ids, 1) if token in ends), None)]
            for ids in answers
        ]
        by_index = dict(teacher_force(self._reader, self._prompts(sequences), answers))
        return [by_index[index] for index in range(len(answers))]

    def _prompts(self, sequences: torch.Tensor) -> list[Prompt]:
        """The prompt of each returned sequence, without its padding."""
        given, mask = modes.prompt_of(self._arguments), self._prompt_mask
        assert given is not None
        prompts: list[Prompt] = []
        for index, prompt in enumerate(given):
            if mask is not None:  # it has a row for each beam or sample of a prompt
                prompt = prompt[mask[index * len(mask) // len(given)].bool().to(prompt.device)]
            copies = len(sequences) // len(given)
            prompts += [prompt.tolist() if prompt.ndim == 1 else prompt] * copies
        return prompts

    def _end_tokens(self) -> set[int]:
        return {
            token
            for criterion in self._criteria
            for token in end_tokens(getattr(criterion, "eos_token_id", None))
        }

    def _finish_reason(self, sequence: torch.Tensor, steps: Steps) -> str:
        assert self._prompt_length is not None
        sequence = sequence[None, : self._prompt_length + len(steps.token_ids)]
        if steps.token_ids[-1] in self._end_tokens() or any(
            criterion(sequence, None).item()
            for criterion in self._criteria
            if isinstance(criterion, StopStringCriteria)
        ):
            return "stop"
        limit = StoppingCriteriaList(self._criteria).max_length
        return "length" if limit is not None and sequence.shape[1] >= limit else "aborted"
