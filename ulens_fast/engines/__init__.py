"""`attach`, which hands a model to the lens of its engine. Each engine feeds a `Tracer`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from ..core.lens import Lens
from ..core.reference import ReferenceLike
from ..core.scorer import Keywords
from ..core.space import SpaceLike
from ..core.thinking import MarkerLike, Tokenizer
from ..core.trace import Trace
from ..core.tracer import checked_callback
from ..models.anatomy import Anatomy
from ..models.tokenizer import text_tokenizer

if TYPE_CHECKING:
    from llama_cpp import Llama
    from torch import nn

    from ..core.grounding import GroundingLike
    from ..core.policy import PolicyLike


def attach(
    model: nn.Module | Llama,
    tokenizer: Tokenizer | None = None,
    *,
    policy: PolicyLike = None,
    space: SpaceLike | None = None,
    reference: ReferenceLike = "auto",
    grounding: GroundingLike = None,
    think_end: MarkerLike = "auto",
    backend: str = "auto",
    on_trace: Callable[[Trace], object] | None = None,
    deepconf: bool = False,
    extra: Mapping[str, SpaceLike] | None = None,
) -> Lens:
    """Makes every `model.generate` call leave a `Trace` for each sequence in `Lens.last`.

    It changes no logit and no token, unless a compiler rounds the model otherwise once its states
    are asked for. Attaching twice is an error.

    Args:
        model: A transformers causal language model, bare or inside PEFT or `torch.compile`. Or a
            `llama_cpp.Llama`, whose completions then leave traces, and have a "ulens" on their
            choice.
        tokenizer: By default the model's own, at the revision whose weights are in the Hub's cache.
            With a `space`, and `think_end` as ids or None, none is needed.
        policy: A `Policy` or its file, which gives each trace its `decision`. It brings its own
            space and grounding, and is refused if it was fitted on another model.
        space: A `Space` or its file, with two directions or more. It must match the model's
            architecture, width and depth; other weights, such as a quantized copy, are your choice.
            By default the four kinds of doubt, fitted once and cached.
        reference: What gives a trace its percentile and kinds: a `Reference`, its file, a list with
            one for each readout rule, or None. By default, any that is bundled or cached.
        grounding: What gives a trace its `ungrounded`: True for the model's own, which is fitted
            once if none is bundled or cached, or a `Grounding` or its file. Use it only if your
            prompts hold the sources of their answers, since on any other prompt it misleads.
        think_end: The marker that ends the model's thinking: "auto", text, a token id, a list of
            ids, or None for no thinking.
        backend: As in `fused_readout`.
        on_trace: Called with each finished trace, on the thread that generated it, and before a
            `streamer=` of yours ends. Use it with pipelines, and with `generate` on another thread.
        deepconf: Also record the mean of the top 20 log-probabilities, for that baseline.
        extra: Label -> a further space, whose readings go to `Trace.extra`.

    Raises:
        UnsupportedModelError: A TypeError, if the model cannot be read.

    Example:
        lens = ulens_fast.attach(model)
        model.generate(**inputs, max_new_tokens=64)
        print(lens.last[0].percentile, lens.last[0].flags)
    """
    on_trace = checked_callback(on_trace)
    keywords = Keywords(
        policy=policy,
        space=space,
        reference=reference,
        grounding=grounding,
        think_end=think_end,
        backend=backend,
        deepconf=deepconf,
        extra=extra,
    )
    if is_llama(model):
        from .llama_cpp.lens import LlamaLens
        from .llama_cpp.model import TracedLlama, settings_for

        tokenizer = None if tokenizer is None else text_tokenizer(tokenizer)
        return LlamaLens(TracedLlama(model, settings_for(model, keywords), tokenizer), on_trace)

    from .hf.lens import TransformersLens, require_unattached
    from .hf.model import TracedModel
    from .hf.modes import require_standard_generate

    inner = Anatomy.of(model).model
    require_standard_generate(inner)
    require_unattached(inner)
    return TransformersLens(model, TracedModel(model, tokenizer, keywords), on_trace)


def is_llama(model: object) -> bool:
    """Whether this is a `llama_cpp.Llama`."""
    return isinstance(model, getattr(sys.modules.get("llama_cpp"), "Llama", ()))
