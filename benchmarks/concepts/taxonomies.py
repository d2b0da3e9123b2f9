"""Other taxonomies of doubt, on one run's states: python -m benchmarks.concepts.taxonomies RUN

The same cue words are sorted by each taxonomy's definitions, which were written for this project.
A category that is left without a single-token anchor or pole is dropped.
"""

from __future__ import annotations

import dataclasses
from pathlib import Path

import numpy as np
import torch

from ulens_fast import Space, fused_readout, sort_words
from ulens_fast.evaluation.run_folder import RunFolder
from ulens_fast.files.formats import unpack_floats
from ulens_fast.fitting.fit import Recipe, fit_directions
from ulens_fast.fitting.words import lowdin, read_words, single_tokens, tokenize_words

from .common import load, parser_for, print_aurocs

TAXONOMIES = {
    "aleatoric and epistemic": {
        "aleatoric": "Uncertainty from chance and randomness, which no knowledge could remove.",
        "epistemic": "Uncertainty from a lack of knowledge, which learning more could remove.",
    },
    "Klir and Wierman": {
        "fuzziness": "Vagueness: a lack of sharp boundaries or clear distinctions.",
        "nonspecificity": "Several alternatives are left open, and none is specified.",
        "discord": "Conflict and disagreement between competing claims or evidence.",
    },
    "Prince et al.": {
        "adaptor": "A hedge that says something only partly fits its description.",
        "rounder": "A hedge that says a number or measurement is only approximate.",
        "plausibility shield": "A hedge that shows the speaker's own doubt that a claim is true.",
        "attribution shield": "A hedge that credits a claim to someone else's report or opinion.",
    },
    "AmbigQA": {
        "event": "It is unclear which event or occurrence is meant.",
        "property": "It is unclear which property or aspect is being asked about.",
        "entity": "It is unclear which person, place or thing a name refers to.",
        "answer type": "It is unclear what kind or level of detail the answer should have.",
        "time": "The answer depends on the time at which the question is asked.",
    },
}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("run", type=Path)
    arguments = parser.parse_args()
    run = RunFolder(arguments.run)
    arguments.model = run.header["settings"]["model"]
    records = sorted((r for _, r in run.records() if r["wrong"] is not None), key=lambda r: r["id"])
    model, tokenizer, corpus = load(arguments)
    bundled = Space.fit(model, tokenizer)
    run.require_settings({"space_id": bundled.id})

    sorted_words = {"the paper's four": read_words(None)}
    sorted_words |= {name: sort_words(definitions) for name, definitions in TAXONOMIES.items()}
    tokens = {}
    for name, words in sorted_words.items():
        sizes = {
            kind: [len(single_tokens(side, tokenizer)) if side else 0 for side in sides.values()]
            for kind, sides in words.items()
        }
        print(f"{name}, anchors and poles: {sizes}")
        tokens[name] = tokenize_words({k: w for k, w in words.items() if all(sizes[k])}, tokenizer)

    # They share their words, so one fit gives every taxonomy's directions.
    recipe = Recipe.of(model, tokenizer, corpus=corpus, full=True)
    rows = []
    for own in tokens.values():
        rows.append(own.contrast.new_zeros(len(own.names), len(recipe.words.token_ids)))
        rows[-1][:, np.searchsorted(recipe.words.token_ids, own.token_ids)] = own.contrast
    joint = dataclasses.replace(recipe.words, contrast=torch.cat(rows))
    [directions], _ = fit_directions(dataclasses.replace(recipe, words=joint))
    bases = {
        name: lowdin(part, own.names).float()
        for (name, own), part in zip(
            tokens.items(), directions.split([*map(len, rows)]), strict=True
        )
    }
    print("Cosines to the bundled space:", (bases["the paper's four"] * bundled.basis).sum(0))
    bases["the paper's four, bundled"] = bundled.basis

    states = torch.tensor(np.array([unpack_floats(record["state"]) for record in records]))
    entropy = np.array([record["mean_entropy"] for record in records])
    no_logits = torch.zeros(len(states), 1)
    cones = {
        name: fused_readout(no_logits, states, basis).cone.numpy() for name, basis in bases.items()
    }
    labels = [record["wrong"] for record in records], [record["id"] for record in records]
    scores = {"entropy alone": entropy} | {name: cone * entropy for name, cone in cones.items()}
    print_aurocs("Wrong, by cone x entropy", scores, *labels)
    print_aurocs("Wrong, by the cone alone", cones, *labels)


if __name__ == "__main__":
    main()
