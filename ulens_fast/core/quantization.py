"""The name of a model's quantization. It moves the scores, so they compare within one only."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from typing import Any

UNQUANTIZED = "none"
GGUF = "gguf-"  # and then the file's type and bits per weight, such as Q8_0-8.50bpw

_log = logging.getLogger("ulens_fast")


def quantization_of(config: Any, at_load: str | None = None) -> str:
    """Such as "awq-4bit", alike in every engine.

    Args:
        config: The model's transformers config.
        at_load: The engine's name for its method, which counts if the checkpoint names none.
    """
    sources = config, getattr(config, "text_config", None)
    saved: Any = next(filter(None, (getattr(s, "quantization_config", None) for s in sources)), {})
    saved = saved if isinstance(saved, Mapping) else saved.to_dict()
    method = saved.get("quant_method") or at_load or (UNQUANTIZED if not saved else "unnamed")
    groups = (group for group in (saved.get("config_groups") or {}).values() if "weights" in group)
    widths = {
        saved.get("bits"),
        *(bits for bits in (4, 8) if saved.get(f"load_in_{bits}bit")),
        *((group["weights"] or {}).get("num_bits") for group in groups),
    }
    bits = sorted(f"{width}bit" for width in widths if width)
    return "-".join([str(getattr(method, "value", method)), *bits])


def same_quantization(ours: str | None, theirs: str | None) -> bool:
    """None is a quantization that was not recorded. Whatever read a GGUF file recorded it."""
    if ours is None or theirs is None:
        return not (ours or theirs or "").startswith(GGUF)
    return ours == theirs


@functools.lru_cache(maxsize=64)  # so that the warning comes once, and not with each answer
def require_policys_quantization(fitted: str | None, met: str | None) -> None:
    """Raises ValueError if they differ, and warns if nothing shows whether they do."""
    remedy = "Quantization moves the scores; fit a policy on this model's own traces."
    if not same_quantization(fitted, met):
        raise ValueError(
            f"The policy is for the quantization {fitted or 'of a model that is no GGUF file'}, "
            f"and this model's is {met or 'not recorded'}. {remedy}"
        )
    if fitted != met and UNQUANTIZED not in (fitted, met):
        silent, other = ("policy", "model") if fitted is None else ("answer", "policy")
        message = "The %s names no quantization, and the %s's is %s. %s"
        _log.warning(message, silent, other, fitted or met, remedy)
