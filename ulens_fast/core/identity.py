"""`Identity`: the weights and quantization that gave an answer. Readings compare only within one.

A name is the method with its widths, and then any details, each after a "+".
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

UNQUANTIZED = "none"
GGUF = "gguf-"  # and then the file's type and bits per weight, such as Q8_0-8.50bpw

_CACHE = "+kv-"
_PLAIN_CACHES = (None, "auto", "float32", "float16", "bfloat16", "f32", "f16", "bf16")
# vLLM renames some methods after the model or the format, which the rest of a name shows anyway.
_ENGINES_OWN = re.compile(r"^(gpt_oss|deepseek_v\d+)_|(?<=^modelopt)_\w+")
# How the name begins of weights that could not be read. It is the same as no other name.
UNKNOWN_WEIGHTS = "unknown"


def quantization_of(config: object, at_load: str | None = None) -> str:
    """Such as "awq-4bit" or "compressed-tensors-8bit+wint8-aint8", alike in every engine.

    Args:
        config: The model's transformers config.
        at_load: The engine's name for its method, which counts if the checkpoint names none.
    """
    sources = config, getattr(config, "text_config", None)
    saved: Any = next(filter(None, (getattr(s, "quantization_config", None) for s in sources)), {})
    saved = saved if isinstance(saved, Mapping) else saved.to_dict()
    method = _text(saved.get("quant_method") or at_load or ("unnamed" if saved else UNQUANTIZED))
    groups = [group for group in (saved.get("config_groups") or {}).values() if "weights" in group]
    widths = {
        saved.get("bits"),
        *(bits for bits in (4, 8) if saved.get(f"load_in_{bits}bit")),
        *((group["weights"] or {}).get("num_bits") for group in groups),
    }
    bits = sorted(f"{width}bit" for width in widths if width)
    details = {*map(_scheme_of, groups), *_formats_of(saved, method)} - {""}
    return "+".join(["-".join([_ENGINES_OWN.sub("", method), *bits]), *sorted(details)])


def with_cache(quantization: str, cache_dtype: str | None) -> str:
    """The name for a model whose keys and values an engine keeps in `cache_dtype`."""
    if cache_dtype in _PLAIN_CACHES:
        return quantization
    return f"{quantization}{_CACHE}{'fp8' if cache_dtype == 'fp8_e4m3' else cache_dtype}"


def without_cache(quantization: str | None) -> str | None:
    """The part of a name that is about the weights."""
    return None if quantization is None else quantization.partition(_CACHE)[0]


def same_quantization(ours: str | None, theirs: str | None, detailed: bool) -> bool:
    """None is a quantization that was not recorded. Whatever read a GGUF file recorded it."""
    if ours is None or theirs is None:
        return not (ours or theirs or "").startswith(GGUF)
    if detailed:
        return ours == theirs
    return len({_ENGINES_OWN.sub("", name.partition("+")[0]) for name in (ours, theirs)}) == 1


def _scheme_of(group: Mapping[str, Any]) -> str:
    """Such as "wfloat4g16-afloat4g16": the type, width and group of weights and of activations."""
    parts = []
    for letter, key in (("w", "weights"), ("a", "input_activations")):
        if numbers := group.get(key):
            size = numbers.get("group_size") or 0
            grouping = f"g{size}" if size > 0 else ""
            parts.append(
                f"{letter}{_text(numbers.get('type', 'int'))}{numbers['num_bits']}{grouping}"
            )
    return "-".join(parts)


def _formats_of(saved: Mapping[str, Any], method: str) -> Iterator[str]:
    """The format, for each method that has several of one width."""
    if method.startswith("modelopt"):
        yield _text(
            saved.get("quant_algo") or saved.get("quantization", {}).get("quant_algo") or method
        )
    if saved.get("load_in_4bit"):
        yield _text(saved.get("bnb_4bit_quant_type") or "fp4")
    if method == "quark":
        used = saved.get("global_quant_config") or {}
        for letter, key in (("w", "weight"), ("a", "input_tensors")):
            if isinstance(numbers := used.get(key), Mapping):
                yield f"{letter}{numbers.get('dtype')}"
    if method == "torchao" and isinstance(kind := saved.get("quant_type"), Mapping):
        yield _text(kind.get("default", {}).get("_type", ""))


def _text(value: object) -> str:
    return str(getattr(value, "value", value)).lower()  # a loaded config has enums


class Identified(Protocol):
    """A trace, a policy or a reference."""

    @property
    def weights(self) -> str | None:
        """As in `Identity`."""

    @property
    def quantization(self) -> str | None:
        """As in `Identity`."""


class Identity(NamedTuple):
    """Each engine makes one for its model. A part is None if a saved file did not record it.

    Attributes:
        weights: Their name, as `models.identity.name_of` gives it.
        quantization: Its name, as `quantization_of` gives it.
    """

    weights: str | None = None
    quantization: str | None = None

    @classmethod
    def of(cls, source: Identified) -> Identity:
        """The identity of the model behind a trace, a policy or a reference."""
        return cls(source.weights, source.quantization)

    def require_names(self) -> None:
        """Raises ValueError if a saved file gave anything but a name or None for a part."""
        for part, name in self._asdict().items():
            if not isinstance(name, str | None):
                raise ValueError(f"{part} must be a name, not {name!r:.60}")


@functools.lru_cache(maxsize=256)  # it is asked for every answer
def why_differ(ours: Identity, theirs: Identity) -> str | None:
    """How the model `theirs` differs from `ours`, or None if nothing shows that it does."""
    # What was saved with no weights named its quantization in less detail too.
    detailed = all(one.weights or "+" in (one.quantization or "") for one in (ours, theirs))
    if not same_quantization(ours.quantization, theirs.quantization, detailed):
        return (
            f"its quantization is {theirs.quantization or 'not recorded'}, and not "
            f"{ours.quantization or 'that of a model that is no GGUF file'}"
        )
    if ours.weights and theirs.weights and not _same_weights(ours.weights, theirs.weights):
        return f"its weights are {theirs.weights:.80}, and not {ours.weights:.80}"
    return None


def _same_weights(ours: str, theirs: str) -> bool:
    """A name is a list of "scope.digest", and two digests compare only within one scope."""
    if ours == theirs:
        return True
    mine = dict(part.partition(".")[::2] for part in ours.split("-"))
    others = dict(part.partition(".")[::2] for part in theirs.split("-"))
    shared = mine.keys() & others.keys()
    return bool(shared) and all(mine[scope] and mine[scope] == others[scope] for scope in shared)
