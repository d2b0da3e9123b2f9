"""From a finished answer's step record to the `ulens` object on its choice."""

from __future__ import annotations

import dataclasses
import logging
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...files.formats import plain_values
from ...files.tensors import digest
from ..flags import FLAGS, Padding
from ..identity import UNKNOWN_WEIGHTS, Identity, why_differ
from ..policy import Decision
from ..reading import UNKNOWN, Floats, by_name, peaks_of
from ..reference import Reference
from ..rule import Answer, Rule
from ..space import Space
from ..summary import why_not_judged
from ..thinking import ThinkingFinder
from ..trace import Trace
from .settings import Settings
from .shown import shown_response, shown_spans

Result = dict[str, Any]  # a `ulens` object, in plain JSON values
# Finds the references that are bundled or cached, through a space and for a model.
Stored = Callable[[Space, Identity], Sequence[Reference]]

_STEP_READINGS = ("entropy", "cone", "alignment", "shares")
_PUBLIC_PROVENANCE = ("architecture", "depth", "dtype", "weights", "estimator", "prompts", "recipe")
_ADAPTED = "adapted"  # the weights behind an adapter's answer, which no policy of the base takes

_log = logging.getLogger("ulens_fast")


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

    tokenizer: Any
    vocabulary: int
    config: Any = None
    dtype: str | None = None
    sampling_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    reasoning_parser: str | None = None


class Scorer:
    """Judges one model's answers. It refuses settings under which it would misjudge them.

    An engine calls `start` before its first answer, once it knows which weights it has loaded.
    """

    def __init__(self, settings: Settings, model: ServedModel) -> None:
        thinking = ThinkingFinder(settings.think_end, model.tokenizer, model.vocabulary)
        if thinking.marker is None and model.reasoning_parser and settings.think_end == "auto":
            raise ValueError(
                f"The reasoning parser {model.reasoning_parser} expects thinking, but the "
                'tokenizer shows no marker. Give "think_end" as text or token ids, or null for no '
                "thinking."
            )
        padding = Padding.of(model.tokenizer, model.config)
        self.rule = Rule(
            settings.space,
            thinking,
            padding,
            settings.extra,
            settings.deepconf,
            grounding=settings.grounding,
        )
        self.settings, self._model = settings, model
        self._started = self.rule  # for the model that the settings were checked against

    def start(self, identity: Identity, stored: Stored) -> None:
        """Raises ValueError if a given policy, grounding or reference is for another model."""
        if self.settings.policy is not None:
            self.settings.policy.require_model(identity)
        if self.settings.grounding is not None:
            self.settings.grounding.require_model(identity)
        given = self.settings.references
        usual = stored(self.rule.space, identity) if isinstance(given, str) else given
        self.rule = self._started = dataclasses.replace(self.rule, model=identity, references=usual)

    def reload(self, identity: Identity, stored: Stored) -> None:
        """The running server has loaded a checkpoint.

        It goes on serving, so if that is another model, the policy defers all its answers.
        """
        if not why_differ(self._started.model, identity):
            self.rule = self._started
            return
        is_auto = isinstance(self.settings.references, str)
        usual = stored(self.rule.space, identity) if is_auto else ()
        self.rule = dataclasses.replace(self.rule, model=identity, references=usual)

    def lose_weights(self) -> None:
        """The running server is sent weights that no file holds, and so nothing can name."""
        identity = self.rule.model._replace(weights=f"{UNKNOWN_WEIGHTS}{uuid.uuid4().hex}")
        self.rule = dataclasses.replace(self.rule, model=identity, references=())

    def description(self) -> str:
        """What is in use, for a server to say as it starts."""
        rule, policy = self.rule, self.settings.policy
        rules = " and ".join(reference.readout_at for reference in rule.references)
        if rules:
            percentiles = f"Answers read at {rules} get a percentile."
        else:
            percentiles = "No answer gets a percentile until `ulens-fast fit --reference` is run."
        decisions = f"The policy judges by {policy.signal}." if policy else "There is no policy."
        grounding = f" and grounding {rule.grounding.id}" if rule.grounding else ""
        return (
            f"ulens_fast reads space {rule.space.id}{grounding} from the weights "
            f"{rule.model.weights}, whose quantization is {rule.model.quantization}. "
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
            if (read := len(record)) < len(answer.token_ids):
                raise RuntimeError(f"{read} steps were read for {len(answer.token_ids)} tokens.")
            result = self.served(self.rule.trace(answer, record), answer.prompt, adapted, **options)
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
            answer = dataclasses.replace(
                answer, _standing=UNKNOWN, _grounded=None, weights=_ADAPTED
            )
        result = answer.summary()
        result["shares"] = result["readout_shares"]
        if answer.extra:
            result["extra"] = _further(answer, steps)
        if self.settings.policy is not None:
            decision = self._decide(answer, adapted)
            result["decision"] = "accept" if decision.accept else "defer"
            result["defer_reason"] = decision.reason
            result["error_probability"] = decision.error_probability
        if steps:
            result["steps"] = plain_values({name: getattr(answer, name) for name in _STEP_READINGS})
        if trace:
            result["trace"] = answer.to_dict()
            result["response"] = shown_response(answer, prompt, self.rule.thinking)
            result["prompt_tokens"] = len(prompt)
            result["model"] = self.model()
        if space:
            result["space"] = _without_paths(self.rule.space).to_dict()
        if spans:
            has_parser = bool(self._model.reasoning_parser)
            result |= shown_spans(answer, spans, self.rule.thinking.marker, has_parser)
        return result

    def model(self) -> dict[str, Any]:
        """Whatever on the engine's side decides an answer's readings."""
        marker = self.rule.thinking.marker
        return {
            **self.rule.model._asdict(),
            "weights_dtype": self._model.dtype,
            "sampling_defaults": dict(self._model.sampling_defaults),
            "chat_template": digest(getattr(self.rule.tokenizer, "chat_template", None), {})[:16],
            "marker": marker and list(marker.ids),
            "space_id": self.rule.space.id,
            "grounding_id": self.rule.grounding and self.rule.grounding.id,
        }

    def _decide(self, answer: Trace, adapted: bool) -> Decision:
        policy = self.settings.policy
        assert policy is not None
        if self.rule is self._started and not adapted:
            return policy.decide(answer)
        fault = why_not_judged(answer, policy.overrides)
        return Decision(False, fault or ("adapter" if adapted else "other model"), None)


def as_empty(result: Result) -> Result:
    """The object of an answer of which the client gets nothing, whatever the model wrote."""
    changes: Result = {"text": "", "spans": [], "response": ""}
    if not {"empty", "unclosed_thinking"} & {*result["flags"]}:
        flags = sorted([*result["flags"], "empty"])
        reason = next(flag for flag in FLAGS if flag in flags)
        changes |= {"flags": flags, **UNKNOWN._asdict()}
        if "trace" in result:
            changes["trace"] = result["trace"] | {"flags": flags, **UNKNOWN._asdict()}
        changes |= {"decision": "defer", "defer_reason": reason, "error_probability": None}
    return {name: changes.get(name, value) for name, value in result.items()}


def _without_paths(space: Space) -> Space:
    """Its provenance names the operator's folder, or the source of a lens."""
    kept = {name: space.provenance[name] for name in _PUBLIC_PROVENANCE if name in space.provenance}
    return Space(space.basis, space.names, space.block, kept)


def _further(trace: Trace, steps: bool) -> dict[str, Any]:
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
