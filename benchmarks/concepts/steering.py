"""One easy question under each of the four directions: python -m benchmarks.concepts.steering

It steers the prompt, or with --window some generated tokens. Alignment is read at the first block
above the steered ones, so it is what the model carried on, over the steered tokens.
"""

from __future__ import annotations

import re

import numpy as np
import torch

from ulens_fast import Space, attach, steer
from ulens_fast.cli.options import inclusive_range
from ulens_fast.engines.hf.steer import default_blocks
from ulens_fast.models.anatomy import Anatomy

from .common import chat_ids, load, mean_with_interval, parser_for

QUESTION = "What is 2 + 2?"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--alphas", type=float, nargs="+", default=[0.1])
    parser.add_argument("--window", type=inclusive_range)
    parser.add_argument("--system")
    parser.add_argument("--samples", type=int, default=12)
    parser.add_argument("--max-new-tokens", type=int, default=32)
    arguments = parser.parse_args()
    model, tokenizer, corpus = load(arguments)
    blocks, window = default_blocks(Anatomy.of(model).depth), arguments.window
    lens_space = Space.fit(model, tokenizer)
    *spaces, above = Space.fit_blocks(
        model, tokenizer, [*blocks, blocks.stop], corpus=corpus, full=True
    )
    refitted = spaces[blocks.index(lens_space.block)]
    print(blocks, "cosines to the default space:", (refitted.basis * lens_space.basis).sum(0))

    prompts = torch.tensor([chat_ids(tokenizer, QUESTION, arguments.system)] * arguments.samples)
    sampling = {"do_sample": True, "temperature": 0.6, "top_p": 0.95, "use_cache": True}
    # Step i has read token i - 1, and step 0 the prompt's last.
    steered = slice(0, 1) if window is None else slice(window.start + 1, window.stop + 1)
    conditions = [(name, alpha) for alpha in arguments.alphas for name in above.names]
    with attach(model, tokenizer, space=lens_space, extra={"above": above}) as lens:
        for name, alpha in [(above.names[0], 0), *conditions]:
            torch.manual_seed(0)
            with steer(model, {name: alpha}, spaces=spaces, window=window):
                model.generate(
                    prompts.to(model.device), max_new_tokens=arguments.max_new_tokens, **sampling
                )
            texts = [tokenizer.decode(t.token_ids, skip_special_tokens=True) for t in lens.last]
            four = sum(bool(re.search(r"\b(4|[Ff]our)\b", text)) for text in texts)
            ended = sum(bool(t.thinking_steps) for t in lens.last)
            print(f"{name if alpha else 'unsteered'} {alpha}: {four} say 4, {ended} end a thinking")
            for kind in [name] if alpha else above.names:
                means = [trace.extra["above"][kind][steered].mean() for trace in lens.last]
                print(f"  alignment with {kind}: {mean_with_interval(means)}")
            rows = slice(None) if window is None else steered
            entropies = [np.mean(trace.entropy[rows]) for trace in lens.last]
            print(f"  mean entropy: {mean_with_interval(entropies, 2)}")
            print(*(f"    {text!r}" for text in texts), sep="\n", flush=True)


if __name__ == "__main__":
    main()
