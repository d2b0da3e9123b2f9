"""`Scorer`: the half of a tracer that turns an ended answer and its step record into a trace."""

from __future__ import annotations

import array
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from .flags import CAUSES, Padding, causes_in, forces, is_empty
from .identity import Identity, why_differ
from .reader import Columns
from .reading import NO_REFERENCE, AnswerReading, Decision, Floats, mean
from .reference import AUTO, Reference, ReferenceLike, references_named, require_serving
from .space import ModelShape, Space, SpaceLike, space_for
from .thinking import MarkerLike, ThinkingFinder, Tokenizer, decode, token_texts
from .trace import HEAD, Trace

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

    from .grounding import Grounding, GroundingLike
    from .policy import Policy, PolicyLike

# With no tokenizer to show its text, an empty thinking is known by being short and near-certain.
_BLANK_STEPS, _BLANK_ENTROPY = 8, 0.25
_STOP_LAG = 8  # tokens that may follow a stop string, such as drafts of the same step


@dataclass(frozen=True)
class Answer:
    """What an engine says of one answer, beside its step record.

    Attributes:
        prompt: The ids that the model read first, without masked padding. Empty if not known.
        token_ids: Those generated, up to and including the one that ended the answer.
        finish_reason: One of `FINISH_REASONS`.
        end_token: Whether the last token is one that ends a sequence.
        at_limit: Whether no further token was allowed.
        stop_strings: Texts that end an answer and are no part of it.
        trims_stop: Whether the engine cuts the end token or stop string off the text it returns.
        flags: Those that only the engine can see, such as "steered".
        causes: What the bits in the record's column of overrides stand for.
        turn: The `last_turn` of the prompt, if the engine found that as the prompt arrived.
    """

    prompt: Sequence[int]
    token_ids: Sequence[int]
    finish_reason: str
    end_token: bool = False
    at_limit: bool = False
    stop_strings: Collection[str] = ()
    flags: Collection[str] = ()
    causes: Sequence[str] = CAUSES
    trims_stop: bool = False
    turn: str | None = None


@dataclass(frozen=True)
class Options:
    """The options of `attach`, with their files opened. Every engine takes these."""

    space: Space
    _: KW_ONLY
    think_end: MarkerLike = "auto"
    backend: str = "auto"
    references: Sequence[Reference] | str = AUTO
    deepconf: bool = False
    extra: Mapping[str, Space] = field(default_factory=dict)
    grounding: Grounding | None = None
    policy: Policy | None = None

    def __post_init__(self) -> None:
        self.space.require_scorable()
        if self.policy is not None:
            self.policy.require_readings(self.space, self.grounding, self.think_end is not None)

    @cached_property
    def columns(self) -> Columns:
        """The layout of a step's row."""
        return Columns([self.space, *self.extra.values()], self.deepconf, self.grounding)

    @property
    def blocks(self) -> list[int]:
        """The blocks whose output is read, each once and in rising order."""
        return sorted({space.block for space in self.columns.spaces})

    def require_match(self, config: PreTrainedConfig) -> None:
        """Raises unless each space suits the model with this text config."""
        for space in self.columns.spaces:
            architecture = config.model_type
            if architecture == "transformer":  # any model in Mistral's own format
                architecture = space.provenance.get("architecture")
            space.require_match(
                ModelShape(architecture, config.hidden_size, config.num_hidden_layers)
            )


def _no_space() -> Space:
    raise TypeError("Expected a Space or its file, not None.")


def _no_grounding() -> Grounding:
    raise ValueError("grounding=True needs checkpoint=, to know whose grounding to take.")


@dataclass(frozen=True, kw_only=True)
class Keywords:
    """The options of `attach`, as its caller gives them."""

    space: SpaceLike | None = None
    reference: ReferenceLike = AUTO
    grounding: GroundingLike = None
    policy: PolicyLike = None
    think_end: MarkerLike = "auto"
    backend: str = "auto"
    deepconf: bool = False
    extra: Mapping[str, SpaceLike] | None = None

    def opened(
        self,
        default_space: Callable[[], Space] = _no_space,
        default_grounding: Callable[[], Grounding] = _no_grounding,
        shape: ModelShape | None = None,
        model: Identity | None = None,
    ) -> Options:
        """A default may take a fit, so all else is opened, and held to any known model, first."""
        policy, given_space, given_grounding = None, self.space, self.grounding
        if self.policy is not None:
            from .policy import policy_of

            policy = policy_of(self.policy)
            if model is not None:
                policy.require_model(model)
            given_space = self.space or policy.space
            if given_grounding is None or given_grounding is True:
                given_grounding = policy.grounding or given_grounding
        space = None if given_space is None else space_for(given_space, shape)
        if space is not None:
            space.require_scorable()
        labelled = self.extra or {}
        if not isinstance(labelled, Mapping) or not all(isinstance(n, str) for n in labelled):
            raise TypeError(f'extra must be like {{"feelings": space}}, not {self.extra!r:.60}.')
        extra = {label: space_for(one, shape) for label, one in labelled.items()}
        references, grounding = references_named(self.reference), None
        if given_grounding is True:
            grounding = default_grounding()
        elif given_grounding is not None and given_grounding is not False:
            from .grounding import grounding_of

            grounding = grounding_of(given_grounding)
            if model is not None:
                grounding.require_model(model)
            space_for(grounding.space, shape)
        return Options(
            space or default_space(),
            think_end=self.think_end,
            backend=self.backend,
            references=references,
            deepconf=bool(self.deepconf) or (policy is not None and policy.signal == "deepconf"),
            extra=extra,
            grounding=grounding,
            policy=policy,
        )


# Finds the references that are bundled or cached, through a space and for a model.
Stored = Callable[[Space, Identity], Sequence[Reference]]


@dataclass(frozen=True)
class Scorer:
    """How one model's answers are scored. Every engine makes its traces here.

    Attributes:
        options: What is read, and how.
        thinking: Finds the marker, and holds the tokenizer.
        padding: The ids by which a padded prompt is known.
        model: Which model it is.
        references: What is usual for that model, for no readout rule, one or both.
        is_replaced: Whether the model has had other weights loaded since the policy was checked.
    """

    options: Options
    thinking: ThinkingFinder
    padding: Padding
    model: Identity = field(default_factory=Identity)
    references: Sequence[Reference] = ()
    is_replaced: bool = False

    @classmethod
    def of(
        cls, options: Options, tokenizer: Tokenizer | None, vocabulary: int, *configs: object
    ) -> Scorer:
        """Makes a scorer whose model `for_model` is to name. `configs` hold special tokens' ids."""
        thinking = ThinkingFinder(options.think_end, tokenizer, vocabulary)
        return cls(options, thinking, Padding.of(tokenizer, *configs))

    def for_model(self, model: Identity, stored: Stored) -> Scorer:
        """Raises ValueError if a given policy, grounding or reference is for another model."""
        for part in (self.options.policy, self.options.grounding):
            if part is not None:
                part.require_model(model)
        given = self.options.references
        references = stored(self.space, model) if isinstance(given, str) else given
        require_serving(references, self.space, model)
        return replace(self, model=model, references=references)

    def following(self, model: Identity, stored: Stored) -> Scorer:
        """The scorer for weights that were loaded since. What is not for them is left out."""
        if not why_differ(self.model, model):
            return self
        is_auto = isinstance(self.options.references, str)
        references = stored(self.space, model) if is_auto else ()
        return replace(self, model=model, references=references, is_replaced=True)

    @property
    def space(self) -> Space:
        """The one that is scored."""
        return self.options.space

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The model's."""
        return self.thinking.tokenizer

    @property
    def columns(self) -> Columns:
        """The layout of the step records that it scores."""
        return self.options.columns

    @cached_property
    def grounding(self) -> Grounding | None:
        """None once the model has other weights. Its columns are still read, but mean nothing."""
        given = self.options.grounding
        return given if given and not given.why_not_for(self.model) else None

    @cached_property
    def _decide(self) -> Callable[[Trace], Decision] | None:
        if (policy := self.options.policy) is None:
            return None
        from .policy import refusing

        return refusing(policy, "other model") if self.is_replaced else policy.decide

    def needs_last_token_read(self, prompt: Sequence[int], token_ids: Sequence[int]) -> bool:
        """Whether the answer ends on its marker, so that the score needs one step more."""
        thinking = self.thinking.just_ended(prompt, token_ids)
        return thinking is not None and not thinking.blank

    def trace(self, answer: Answer, record: Floats) -> Trace:
        """Scores an answer of T tokens.

        Args:
            answer: The tokens, and how they came about.
            record: [T or more, width]. Row T, if there is one, is the step that read the last
                token. If the score needs it and it is not there, the score is NaN.
        """
        if len(record) < len(answer.token_ids):
            raise RuntimeError(f"{len(record)} steps were read for {len(answer.token_ids)} tokens.")
        at = self.columns
        ids = np.frombuffer(array.array("q", answer.token_ids), np.int64)  # faster than np.array
        series = record[: len(ids)].T  # a row for each column
        thinking = self.thinking.find(answer.prompt, answer.token_ids, answer.turn)
        steps = thinking.steps
        unreadable = self.tokenizer is None and 0 < steps <= _BLANK_STEPS
        if unreadable and mean(series[at.entropy, :steps]) < _BLANK_ENTROPY:
            steps = 0
        overrides = causes_in(series[at.overrides], answer.causes)
        shown, hidden_tail = self._ending(answer)
        seen = {
            "forced": forces(overrides),
            "padded": self.padding.padded_end(answer.prompt),
            "prefilled_thinking": thinking.prefilled,
            "unclosed_thinking": thinking.unclosed,
            "empty": is_empty(self.tokenizer, shown, thinking, hidden_tail),
        }
        flags = (*answer.flags, *(flag for flag, holds in seen.items() if holds))
        rule = "think_end" if steps else "prompt_end"
        grounded = None
        if self.grounding is not None:
            alignment = series[at.grounding].copy().T  # the quicker order to copy in
            judged_by = None if thinking.unclosed or "padded" in flags else rule
            grounded = self.grounding.reading(
                judged_by, alignment, self.tokenizer, shown, thinking, hidden_tail
            )
        texts = text = head = None
        if self.tokenizer is not None:
            texts = partial(token_texts, self.tokenizer, ids)
            text = partial(self.thinking.text, thinking, shown[:], hidden_tail)
            head = partial(decode, self.tokenizer, shown[thinking.response_start :][:HEAD])
        if answer.end_token and answer.trims_stop and self.tokenizer is not None:
            hidden_tail = len(decode(self.tokenizer, answer.token_ids[-1:]))
        # Step `steps` is the one that has read the marker, or step 0.
        was_read = steps < len(record) and "padded" not in flags
        readout = record[steps].copy() if was_read else np.full(at.width, np.nan, np.float32)
        # An end token that was put there to meet the limit does not finish an answer.
        at_the_end = answer.end_token and answer.at_limit
        cut_off = at_the_end and forces(causes_in(series[at.overrides, -1:], answer.causes))
        usual = (known.standing for known in self.references if known.readout_at == rule)
        logsumexp, count = series[at.logsumexp], series[at.logit_count]
        with np.errstate(all="ignore"):  # a row of NaN or of -inf gives NaN, as it should
            return Trace(
                token_ids=ids,
                entropy=series[at.entropy].copy(),
                logprob=np.minimum(series[at.token_logit] - logsumexp, 0),
                cone=series[at.cone].copy(),
                alignment=series[at.alignment].T.copy(),
                self_certainty=series[at.logit_sum] / count - logsumexp + np.log(count),
                top_logprob=None if at.top_logits is None else series[at.top_logits] - logsumexp,
                names=self.space.names,
                thinking_steps=steps,
                readout_cone=float(readout[at.cone]),
                readout_alignment=readout[at.alignment],
                finish_reason="length" if cut_off else answer.finish_reason,
                space_id=self.space.id,
                flags=flags,
                overrides=overrides,
                extra={
                    label: AnswerReading(s.names, s.id, series[part].T.copy(), readout[part])
                    for (label, s), part in zip(self.options.extra.items(), at.further, strict=True)
                },
                space=self.space,
                weights=self.model.weights,
                quantization=self.model.quantization,
                grounding=None if grounded is None else self.grounding,
                _grounded=grounded,
                _answer_start=(thinking.response_start, len(thinking.overhang)),
                _hidden_tail=hidden_tail if answer.trims_stop else 0,
                _standing=next(usual, NO_REFERENCE),
                _decision=self._decide,
                _texts=texts,
                _text=text,
                _head=head,
            )

    def _ending(self, answer: Answer) -> tuple[Sequence[int], int]:
        """The tokens of the answer's text, and how many of their characters a stop string takes."""
        ids = answer.token_ids
        if answer.end_token:
            is_word = False
            if self.tokenizer is not None and not answer.trims_stop:
                is_word = decode(self.tokenizer, ids[-1:]).strip().isalnum()
            return ids if is_word else ids[:-1], 0  # a word may be the answer
        if self.tokenizer is None or not answer.stop_strings:
            return ids, 0
        # Generation ends as soon as a stop string is whole, so it lies in the last few tokens.
        longest = max(len(stop.encode(errors="replace")) for stop in answer.stop_strings)
        tail = decode(self.tokenizer, ids[-(longest + _STOP_LAG) :], special=False)
        places = [tail.find(stop) for stop in answer.stop_strings if stop in tail]
        return ids, len(tail) - min(places, default=len(tail))
