"""From a finished answer's step record to the `ulens` object on its choice."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...files.formats import plain_values
from ..flags import Padding
from ..policy import Decision
from ..quantization import UNQUANTIZED, require_policys_quantization
from ..reading import UNKNOWN, Floats, by_name, peaks_of
from ..reference import Reference
from ..rule import Answer, Rule
from ..space import Space
from ..spans import plain_spans
from ..thinking import ThinkingFinder
from ..trace import Trace
from .settings import Settings

_STEP_READINGS = ("entropy", "cone", "alignment", "shares")

_log = logging.getLogger("ulens_fast")


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """What an engine says of its model.

    Attributes:
        tokenizer: The model's, or None.
        vocabulary: How many logits it has.
        config: Anything else that has its `pad_token_id`, `bos_token_id` or `eos_token_id`.
        quantization: As `quantization_of` names it.
        references: Finds those that are bundled or cached for it, through a space.
        identity: Gives the JSON values that tell its weights, and how they are run, from others.
        reasoning_parser: The server's, if it has one.
    """

    tokenizer: Any
    vocabulary: int
    config: Any = None
    quantization: str = UNQUANTIZED
    references: Callable[[Space], Sequence[Reference]] = lambda space: ()
    identity: Callable[[], Mapping[str, Any]] = dict
    reasoning_parser: str | None = None


class Scorer:
    """Judges one model's answers. It refuses settings under which it would misjudge them."""

    def __init__(self, settings: Settings, model: ServedModel) -> None:
        thinking = ThinkingFinder(settings.think_end, model.tokenizer, model.vocabulary)
        if thinking.marker is None and model.reasoning_parser and settings.think_end == "auto":
            raise ValueError(
                f"The reasoning parser {model.reasoning_parser} expects thinking, but the "
                'tokenizer shows no marker. Give "think_end" as text or token ids, or null for no '
                "thinking."
            )
        if settings.policy is not None:
            require_policys_quantization(settings.policy.quantization, model.quantization)
        given = settings.references
        self.rule = Rule(
            settings.space,
            thinking,
            Padding.of(model.tokenizer, model.config),
            settings.extra,
            settings.deepconf,
            model.references(settings.space) if isinstance(given, str) else given,
            model.quantization,
        )
        self._policy, self._identity = settings.policy, model.identity

    def result(
        self,
        answer: Answer,
        record: Floats,
        options: Mapping[str, Any],
        adapted: bool,
        on_trace: Callable[[Trace], object] | None,
    ) -> dict[str, Any] | None:
        """As `served`, for the loop that serves every request: a failure is logged, and gives None.

        So does an answer with no token. `on_trace` is shown the trace.
        """
        if not answer.token_ids:
            return None
        try:
            if (read := len(record)) < len(answer.token_ids):
                raise RuntimeError(f"{read} steps were read for {len(answer.token_ids)} tokens.")
            trace = self.rule.trace(answer, record)
            if on_trace is not None:
                on_trace(trace)
            return self.served(trace, answer.prompt, adapted, **options)
        except Exception:
            _log.exception("An answer could not be scored.")
            return None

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
    ) -> dict[str, Any]:
        """The `ulens` object, as plain JSON values. The keywords are the request's options.

        If an adapter gave the answer, it is `adapted`, and no policy or reference is for it.
        """
        if adapted:
            answer = dataclasses.replace(answer, _standing=UNKNOWN)
        result = answer.summary()
        result["shares"] = result["readout_shares"]
        if answer.extra:
            result["extra"] = _further(answer, steps)
        if self._policy is not None:
            decision = self._policy.decide(answer)
            if adapted and decision.reason in (None, "above threshold"):
                decision = Decision(False, "adapter", None)
            result["decision"] = "accept" if decision.accept else "defer"
            result["defer_reason"] = decision.reason
            result["error_probability"] = decision.error_probability
        if steps:
            result["steps"] = plain_values({name: getattr(answer, name) for name in _STEP_READINGS})
        if trace:
            thinking, ids = self.rule.thinking, answer.token_ids.tolist()
            result["trace"] = answer.to_dict()
            result["response"] = thinking.tokenizer and thinking.response(prompt, ids)
            result["model"] = self.identity()
        if space:
            result["space"] = self.rule.space.to_dict()
        return result | plain_spans(answer, spans)

    def identity(self) -> dict[str, Any]:
        """Whatever on the server's side decides an answer's readings."""
        marker = self.rule.thinking.marker
        return {
            **self._identity(),
            "quantization": self.rule.quantization,
            "marker": marker and list(marker.ids),
            "space_id": self.rule.space.id,
        }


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
