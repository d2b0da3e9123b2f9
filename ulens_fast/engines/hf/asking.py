"""Streaming the answer to one prompt, with the commands' defaults."""

from __future__ import annotations

from collections.abc import Generator

import torch

from ...core.streamed import StreamedToken
from ...models.loading import context_of, default_budget, room_after
from .lens import Lens
from .modes import require_standard_generate
from .scored_model import ScoredModel


def streamed_answer(
    scored: ScoredModel, prompt: list[int], max_new_tokens: int | None, seed: int | None
) -> Generator[StreamedToken, None, None]:
    """Greedy, or with a `seed` under the model's own sampling. The last token has the trace."""
    model = scored.anatomy.model
    require_standard_generate(model)
    room = room_after(len(prompt), context_of(model), "The question")
    budget = max_new_tokens or default_budget(scored.rule.thinking.marker is not None)
    ids = torch.tensor([prompt], device=model.device)
    if seed is not None:
        torch.manual_seed(seed)
    with Lens(model, scored, None) as lens:
        yield from lens.stream(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=int(min(budget, room)),
            do_sample=seed is not None,
            use_cache=True,
        )
