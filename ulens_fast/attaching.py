"""`attach`, which hands a model to the lens of its engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, cast

from .core.grounding import GroundingLike, grounding_named
from .core.marker import MarkerLike
from .core.reference import ReferenceLike, references_named
from .core.serving.settings import Settings
from .core.space import SpaceLike, further_spaces, space_for
from .core.trace import Trace
from .engines.hf.lens import Lens
from .engines.hf.modes import require_standard_generate
from .engines.hf.scored_model import ScoredModel
from .engines.llama_cpp.lens import LlamaLens
from .engines.llama_cpp.loading import is_llama
from .engines.llama_cpp.scored_llama import (
    ScoredLlama,
    chosen_grounding,
    default_space,
    require_readable,
)
from .models.anatomy import Anatomy
from .models.tokenizer import text_tokenizer


def attach(
    model: Any,
    tokenizer: Any = None,
    *,
    space: SpaceLike | None = None,
    reference: ReferenceLike = "auto",
    grounding: GroundingLike = False,
    think_end: MarkerLike = "auto",
    backend: str = "auto",
    on_trace: Callable[[Trace], object] | None = None,
    deepconf: bool = False,
    extra: Mapping[str, SpaceLike] | None = None,
) -> Lens:
    """Makes every `model.generate` call leave a `Trace` for each sequence in `Lens.last`.

    The tokens that the model generates never change. Attaching twice is an error.

    Args:
        model: A transformers causal language model, bare or inside PEFT or `torch.compile`. Or a
            `llama_cpp.Llama`, whose completions then leave traces, and have a "ulens" on their
            choice.
        tokenizer: By default the model's own, at the revision whose weights are in the Hub's cache.
            With a `space`, and `think_end` as ids or None, none is needed.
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
    if on_trace is not None and not callable(on_trace):
        raise TypeError(f"on_trace must be a function, not {type(on_trace).__name__}.")
    if is_llama(model):
        require_readable(model)  # like the files, before any fit
        usual, further = references_named(reference), further_spaces(extra, None)
        grounded = chosen_grounding(model, grounding_named(grounding), think_end)
        chosen = default_space(model) if space is None else space_for(space, None)
        settings = Settings(
            chosen, None, think_end, backend, usual, bool(deepconf), further, grounding=grounded
        )
        tapped = ScoredLlama(model, settings, tokenizer and text_tokenizer(tokenizer))
        return cast(Lens, LlamaLens(tapped, on_trace))

    from .engines.hf.attachment import require_unattached  # it imports transformers, which is slow

    inner = Anatomy.of(model).model
    require_standard_generate(inner)
    require_unattached(inner)
    scored = ScoredModel(
        model, tokenizer, space, think_end, backend, deepconf, extra, reference, grounding
    )
    return Lens(model, scored, on_trace)
