"""`Reporter`: from a server's ended answer to its `ulens` object, and to the server's metrics."""

from __future__ import annotations

import dataclasses
import functools
import logging
import math
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..files.formats import digest, plain_values
from .flags import FLAGS, why_unranked
from .identity import UNKNOWN_WEIGHTS, Identity
from .json_values import json_values
from .policy import refusing
from .reading import Floats, Standing, by_name, peaks_of
from .scorer import Answer, Scorer, Stored
from .settings import Settings
from .space import Space
from .spans import answer_range, plain_spans
from .thinking import Marker, Tokenizer
from .trace import Trace

if TYPE_CHECKING:
    from prometheus_client import Counter, Histogram


Result = dict[str, Any]  # a `ulens` object, in plain JSON values
_STEP_READINGS = ("entropy", "cone", "alignment", "shares")
_PUBLIC_PROVENANCE = ("architecture", "depth", "dtype", "weights", "estimator", "prompts", "recipe")
_ADAPTED = "adapted"  # the weights behind an adapter's answer, which no policy of the base takes
_BUCKETS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 10)

_log = logging.getLogger("ulens_fast")


def shown_spans(trace: Trace, by: str, marker: Marker | None, has_parser: bool) -> Result:
    """As `plain_spans`, with a text that holds no thinking and no stop string.

    Args:
        trace: The answer's.
        by: The form of the spans.
        marker: That of the model's thinking.
        has_parser: Whether the server takes thinking out of an answer, and so may hide it.
    """
    found = plain_spans(trace, by)
    if found["text"] is None:
        return found
    start, end = answer_range(trace)
    text = found["text"][start:end]
    if has_parser and _may_hold_thinking(text, marker):
        return {"text": None, "spans": None}
    for span in found["spans"]:
        span["start"] -= start
        span["end"] -= start
    return {"text": text, "spans": found["spans"]}


def without_further_calls(ulens: Result) -> Result:
    """Drops the text and spans of several tool calls, where the client gets only the first."""
    paths = [path for _, _, path in json_values(ulens.get("text") or "")]
    names = [path for path in paths if path[-1:] == ("name",) and len(path) <= 2]
    calls = [path for path in names if len(path) == 1 or isinstance(path[0], int)]
    return ulens | {"text": None, "spans": None} if len(calls) > 1 else ulens


def _may_hold_thinking(text: str, marker: Marker | None) -> bool:
    """A server's parser may find a thinking where the lens found none, or a second one."""
    if marker is None:
        return True
    return any(tag in text for tag in (marker.openings if marker.is_header else marker.tags))


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """What an engine says of its model.

    Attributes:
        tokenizer: The model's, or None.
        vocabulary: How many logits it has.
        config: Anything else that has its `pad_token_id`, `bos_token_id` or `eos_token_id`.
        dtype: That in which it is run, if the engine says.
        sampling_defaults: What the server takes for a request that does not set it.
        reasoning_parser: The server's, if it has one.
    """

    tokenizer: Tokenizer | None
    vocabulary: int
    config: object = None
    dtype: str | None = None
    sampling_defaults: Mapping[str, object] = dataclasses.field(default_factory=dict)
    reasoning_parser: str | None = None


class Reporter:
    """Judges one model's answers. It refuses settings under which it would misjudge them.

    An engine calls `start` before its first answer, once it knows which weights it has loaded.
    """

    def __init__(self, settings: Settings, model: ServedModel) -> None:
        self.scorer = Scorer.of(settings, model.tokenizer, model.vocabulary, model.config)
        has_no_marker = self.scorer.thinking.marker is None and settings.think_end == "auto"
        if has_no_marker and model.reasoning_parser:
            raise ValueError(
                f"The reasoning parser {model.reasoning_parser} expects thinking, but the "
                'tokenizer shows no marker. Give "think_end" as text or token ids, or null for no '
                "thinking."
            )
        self.settings, self._model = settings, model
        self._started = self.scorer  # for the model that the settings were checked against

    def start(self, identity: Identity, stored: Stored) -> None:
        """Raises ValueError if a given policy, grounding or reference is for another model."""
        self.scorer = self._started = self.scorer.for_model(identity, stored)

    def reload(self, identity: Identity, stored: Stored) -> None:
        """The running server has loaded a checkpoint.

        It goes on serving, so if that is another model, the policy defers all its answers.
        """
        self.scorer = self._started.following(identity, stored)

    def lose_weights(self) -> None:
        """The running server is sent weights that no file holds, and so nothing can name."""
        identity = self.scorer.model._replace(weights=f"{UNKNOWN_WEIGHTS}{uuid.uuid4().hex}")
        self.scorer = dataclasses.replace(
            self.scorer, model=identity, references=(), is_replaced=True
        )

    def description(self) -> str:
        """What is in use, for a server to say as it starts."""
        scorer, policy = self.scorer, self.settings.policy
        rules = " and ".join(reference.readout_at for reference in scorer.references)
        if rules:
            percentiles = f"Answers read at {rules} get a percentile."
        else:
            percentiles = "No answer gets a percentile until `ulens-fast fit --reference` is run."
        decisions = f"The policy judges by {policy.signal}." if policy else "There is no policy."
        grounding = f" and grounding {scorer.grounding.id}" if scorer.grounding else ""
        return (
            f"ulens_fast reads space {scorer.space.id}{grounding} from the weights "
            f"{scorer.model.weights}, whose quantization is {scorer.model.quantization}. "
            f"{percentiles} {decisions}"
        )

    def result(
        self,
        answer: Answer,
        record: Floats,
        options: Mapping[str, Any],
        adapted: bool,
        observe: Callable[[Result | None], object] | None,
    ) -> Result | None:
        """As `served`, for the loop that serves every request: a failure is logged, and gives None.

        So does an answer with no token. `observe` is shown the result of any other.
        """
        if not answer.token_ids:
            return None
        result = None
        try:
            result = self.served(
                self.scorer.trace(answer, record), answer.prompt, adapted, **options
            )
        except Exception:
            _log.exception("An answer could not be scored.")
        if observe is not None:
            try:
                observe(result)
            except Exception:
                _log.exception("An answer could not be counted.")
        return result

    def served(
        self,
        answer: Trace,
        prompt: Sequence[int],
        adapted: bool,
        *,
        steps: bool = False,
        spans: str | None = None,
        trace: bool = False,
        space: bool = False,
    ) -> Result:
        """The `ulens` object. The keywords are the request's options.

        No policy, reference or grounding is for an answer that an adapter gave, which is `adapted`.
        """
        if adapted:
            policy = self.settings.policy
            answer = dataclasses.replace(
                answer,
                _standing=Standing(why_no_percentile="No reference is for an adapter's answers."),
                _decision=None if policy is None else refusing(policy, "adapter"),
                _grounded=None,
                weights=_ADAPTED,
            )
        result = answer.summary()
        if answer.extra:
            result["extra"] = _further(answer, steps)
        if steps:
            result["steps"] = plain_values({name: getattr(answer, name) for name in _STEP_READINGS})
        if trace:
            result["trace"] = answer.to_dict()
            result["response"] = None if answer.text is None else answer.text.strip()
            result["prompt_tokens"] = len(prompt)
            result["model"] = self.model()
        if space:
            result["space"] = _without_paths(self.scorer.space).to_dict()
        if spans:
            has_parser = bool(self._model.reasoning_parser)
            result |= shown_spans(answer, spans, self.scorer.thinking.marker, has_parser)
        return result

    def model(self) -> dict[str, object]:
        """Whatever on the engine's side decides an answer's readings."""
        marker = self.scorer.thinking.marker
        return {
            **self.scorer.model._asdict(),
            "weights_dtype": self._model.dtype,
            "sampling_defaults": dict(self._model.sampling_defaults),
            "chat_template": digest(getattr(self.scorer.tokenizer, "chat_template", None), {})[:16],
            "marker": None if marker is None else list(marker.ids),
            "space_id": self.scorer.space.id,
            "grounding_id": self.scorer.grounding.id if self.scorer.grounding else None,
        }


def add_copies(choice: dict[str, Any]) -> None:
    """Copies `ulens` to where clients keep it as they join up a chat, in a stream's last choice."""
    if isinstance(choice.get("delta"), dict) and choice["ulens"] is not None:
        choice["delta"]["ulens"] = choice["ulens"]  # OpenAI's
        choice["provider_specific_fields"] = {"ulens": choice["ulens"]}  # LiteLLM's


def as_empty(result: Result) -> Result:
    """The object of an answer of which the client gets nothing, whatever the model wrote."""
    changes: Result = {"text": "", "spans": [], "response": ""}
    if not {"empty", "unclosed_thinking"} & {*result["flags"]}:
        flags = sorted([*result["flags"], "empty"])
        reason = next(flag for flag in FLAGS if flag in flags)
        changes |= Standing(why_no_percentile=why_unranked(flags, False))._asdict()
        changes |= {"flags": flags, "decision": "defer", "defer_reason": reason}
        changes["error_probability"] = None
    if "trace" in result:
        changes["trace"] = as_empty(result["trace"])
    return {name: changes.get(name, value) for name, value in result.items()}


def _without_paths(space: Space) -> Space:
    """Its provenance names the operator's folder, or the source of a lens."""
    kept = {name: space.provenance[name] for name in _PUBLIC_PROVENANCE if name in space.provenance}
    return Space(space.basis, space.names, space.block, kept)


def _further(trace: Trace, steps: bool) -> Result:
    further = {}
    for label, reading in trace.extra.items():
        peaks = peaks_of(reading.alignment[: trace.thinking_steps or None])
        further[label] = {
            "space_id": reading.space_id,
            "readout_alignment": by_name(reading.names, reading.readout_alignment),
            "peak_alignment": by_name(reading.names, peaks),
            **({"alignment": reading.alignment} if steps else {}),
        }
    return dict(plain_values(further))


def observe(model_name: str, ulens: Result | None) -> None:
    """Counts one answer by its `ulens` object, which is None if it could not be scored."""
    if ulens is None:
        _answers(model_name, "none", "none", "error").inc()
        return
    scored = isinstance(score := ulens["score"], float) and math.isfinite(score)
    if scored:
        _scores(model_name, ulens["readout_at"], ulens["finish_reason"]).observe(score)
    flags = ",".join(ulens["flags"]) or "none"
    failure = "none" if scored else "no_score"
    _answers(model_name, ulens.get("decision", "none"), flags, failure).inc()


@functools.cache
def _scores(*labels: str) -> Histogram:
    return _families()[0].labels(*labels)


@functools.cache
def _answers(*labels: str) -> Counter:
    return _families()[1].labels(*labels)


@functools.cache
def _families() -> tuple[Histogram, Counter]:
    # Not before: the import fixes where values are kept, which the server sets as it starts.
    from prometheus_client import Counter, Histogram

    of_scores = ("model_name", "readout_at", "finish_reason")
    of_answers = ("model_name", "decision", "flags", "failure")
    return (
        Histogram("ulens_score", "U-lens score of each answer.", of_scores, buckets=_BUCKETS),
        Counter("ulens_answers", "Answers, by decision, flags and failure.", of_answers),
    )
