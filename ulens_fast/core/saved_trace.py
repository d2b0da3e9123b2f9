"""A trace as plain JSON values, and back. docs/formats.md lists the keys."""

from __future__ import annotations

import dataclasses

import numpy as np

from ..files.formats import Fields, Format, plain_values
from ..limits import MAX_DIRECTIONS
from .flags import FINISH_REASONS, checked_causes
from .grounding import GroundingReading
from .identity import Identity
from .reading import NO_REFERENCE, AnswerReading, Decision, Floats, Standing
from .space import Sketch
from .trace import Trace

_SERIES = ("entropy", "logprob", "cone", "self_certainty")
_OF_A_READING = tuple(field.name for field in dataclasses.fields(AnswerReading))


def _from_version_1(saved: Fields) -> Fields:
    """It had no flags or sketch, and lost a further space's readout if that came last."""
    extra, at = {}, saved["thinking_steps"]
    for label, reading in saved.get("extra", {}).items():
        unread = [None] * len(reading["names"])
        extra[label] = {**reading, "readout_alignment": [*reading["alignment"], unread][at]}
    return {**saved, "flags": [], "space_sketch": None, "extra": extra}


def _from_version_2(saved: Fields) -> Fields:
    """It had no reference. Its "dominant" was the largest of `readout_shares`."""
    return {**saved, **Standing()._asdict()}


def _from_version_3(saved: Fields) -> Fields:
    """It did not say where the answer starts, which is then taken to be right after the marker."""
    return {**saved, "answer_start": None}


def _from_version_4(saved: Fields) -> Fields:
    """It did not record the model's quantization."""
    return {**saved, "quantization": None}


def _from_version_5(saved: Fields) -> Fields:
    """It did not record the model's weights, what forced an answer, or where a stop string lay."""
    return {**saved, "weights": None, "overrides": [], "hidden_tail": 0}


_MIGRATIONS = (_from_version_1, _from_version_2, _from_version_3, _from_version_4, _from_version_5)
_OPTIONAL = ("grounded", "ungrounded_percentile", "why_no_percentile", "text", "decision")
FORMAT = Format("trace", 6, dict(enumerate(_MIGRATIONS, 1)), _OPTIONAL)


def saved_form(trace: Trace) -> Fields:
    """See `Trace.to_dict`."""
    names = ("token_ids", *_SERIES, "top_logprob", *_OF_A_READING, "tokens", "text")
    saved = {name: getattr(trace, name) for name in names}
    sketch = trace.space_sketch
    saved["space_sketch"] = None if sketch is None else dataclasses.asdict(sketch)
    saved["answer_start"] = trace._answer_start
    saved["hidden_tail"] = trace._hidden_tail
    if trace._grounded is not None:
        saved["grounded"] = trace._grounded.to_dict()
    if trace.extra:
        saved["extra"] = {
            label: {name: getattr(reading, name) for name in _OF_A_READING}
            for label, reading in trace.extra.items()
        }
    return {**FORMAT.stamp, **trace.summary(), **plain_values(saved)}


def fields_from(data: object) -> Fields:
    """The checked arguments of `Trace`, from a saved trace of any version."""
    saved = FORMAT.open(data, "This")
    try:
        return _checked(saved)
    except KeyError as error:
        raise ValueError(f"The saved trace is damaged: it has no {error}.") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"The saved trace is damaged: {error}.") from None


def _checked(saved: Fields) -> Fields:
    ids = np.array(saved["token_ids"])
    if ids.ndim != 1 or ids.dtype.kind != "i":
        raise ValueError("token_ids is not a list of integers")
    steps, thinking, sketch = len(ids), saved["thinking_steps"], saved["space_sketch"]
    if not isinstance(thinking, int) or not 0 <= thinking <= steps:
        raise ValueError(f"thinking_steps is {thinking!r} for {steps} steps")
    if saved["finish_reason"] not in FINISH_REASONS:
        raise ValueError(f"finish_reason is {saved['finish_reason']!r}")
    Identity(saved["weights"], saved["quantization"]).require_names()
    if type(saved["hidden_tail"]) is not int or saved["hidden_tail"] < 0:
        raise ValueError(f"hidden_tail is {saved['hidden_tail']!r:.60}")
    extra, grounded = dict(saved.get("extra", {})), saved["grounded"]
    return {
        **{name: _floats(saved, name, steps) for name in _SERIES},
        **_reading(saved, steps),
        "token_ids": ids.astype(np.int64),
        "top_logprob": (
            None if saved["top_logprob"] is None else _floats(saved, "top_logprob", steps)
        ),
        "thinking_steps": thinking,
        "readout_cone": float(_floats(saved, "readout_cone")),
        "finish_reason": saved["finish_reason"],
        "weights": saved["weights"],
        "quantization": saved["quantization"],
        "_hidden_tail": saved["hidden_tail"],
        "flags": tuple(_texts(saved, "flags", len(saved["flags"]))),
        "overrides": checked_causes(saved["overrides"]),
        "extra": {str(k): AnswerReading(**_reading(part, steps)) for k, part in extra.items()},
        "_grounded": None if grounded is None else GroundingReading.from_dict(grounded, steps),
        "_sketch": None if sketch is None else Sketch.from_dict(sketch),
        "_answer_start": _answer_start(saved["answer_start"], steps),
        "_standing": _standing(saved),
        "_decision": _decision(saved),
        "_text": _optional_text(saved, "text"),
        "_texts": None if saved["tokens"] is None else _texts(saved, "tokens", steps).copy,
    }


def _answer_start(pair: list[int] | None, steps: int) -> tuple[int, int] | None:
    if pair is None:
        return None
    if [type(part) for part in pair] != [int, int] or min(pair) < 0 or pair[0] > steps:
        raise ValueError(f"answer_start is {pair!r:.60} for {steps} steps")
    return pair[0], pair[1]


def _standing(saved: Fields) -> Standing:
    percentile, kinds, dominant, of_ungrounded, _ = [saved[name] for name in Standing._fields]
    if percentile is None:
        why = _optional_text(saved, "why_no_percentile")
        return Standing(why_no_percentile=why) if why else NO_REFERENCE
    if not 0 <= percentile <= 1 or dominant not in (None, *saved["names"]):
        raise ValueError(f"percentile is {percentile!r:.30} and dominant is {dominant!r:.60}")
    if of_ungrounded is not None and not 0 <= of_ungrounded <= 1:
        raise ValueError(f"ungrounded_percentile is {of_ungrounded!r:.30}")
    by_name = {name: float(kinds[name]) for name in saved["names"]}
    return Standing(float(percentile), by_name, dominant, of_ungrounded)


def _decision(saved: Fields) -> Decision | None:
    if saved["decision"] is None:
        return None
    if saved["decision"] not in ("accept", "defer"):
        raise ValueError(f"decision is {saved['decision']!r:.60}")
    chance = None if saved["error_probability"] is None else float(saved["error_probability"])
    return Decision(saved["decision"] == "accept", _optional_text(saved, "defer_reason"), chance)


def _optional_text(saved: Fields, name: str) -> str | None:
    if not isinstance(text := saved[name], str | None):
        raise ValueError(f"{name} is {text!r:.60}")
    return text


def _reading(saved: Fields, steps: int) -> Fields:
    names = _texts(saved, "names", len(saved["names"]))
    if not 1 <= len(names) <= MAX_DIRECTIONS or len(set(names)) < len(names):
        raise ValueError(f"names is {names!r:.80}")
    return {
        "names": tuple(names),
        "space_id": str(saved["space_id"]),
        "alignment": _floats(saved, "alignment", steps, len(names)),
        "readout_alignment": _floats(saved, "readout_alignment", len(names)),
    }


def _floats(saved: Fields, name: str, *shape: int) -> Floats:
    values = np.array(saved[name], dtype=np.float32)
    if values.shape != shape:
        raise ValueError(f"{name} has shape {values.shape}, not {shape}")
    return values


def _texts(saved: Fields, name: str, size: int) -> list[str]:
    values = saved[name]
    if not isinstance(values, list) or [type(value) for value in values] != [str] * size:
        raise ValueError(f"{name} is not a list of {size} strings")
    return list(values)
