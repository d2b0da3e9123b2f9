"""How close one fit's basis is to another's. It fails if the default fit misses its targets.

python -m benchmarks.fit_quality MODEL                           # the default against the full fit
python -m benchmarks.fit_quality MODEL --dtypes float32 bfloat16  # and against its own refit
python -m benchmarks.fit_quality MODEL --run SmolLM2-1.7B         # and on a run of readings/results
python -m benchmarks.fit_quality MODEL --exact-on 8              # the full against the exact fit
python -m benchmarks.fit_quality MODEL --against wikitext.jsonl  # the shipped corpus against that
"""

import argparse
import sys

import numpy as np
import torch

from ulens_fast import Space
from ulens_fast.core.reading import Reading
from ulens_fast.evaluation.ranking import compare
from ulens_fast.fitting.corpus import read_corpus
from ulens_fast.fitting.fit import Recipe, fit_spaces

from . import models
from .readings.errors import Graded
from .readings.runs import Run

LOWEST_COSINE = 0.98


def show(title, one, other):
    """Returns the lowest cosine."""
    cosines = (one.basis * other.basis).sum(0).tolist()
    print(title, {name: round(c, 4) for name, c in zip(one.names, cosines, strict=True)})
    return min(cosines)


def auroc_is_unchanged(run, sampled, full):
    """Both scores are read afresh from the run's stored states, so they are rounded alike."""
    graded = Graded.of(Run.named(run), "triviaqa", "test")
    assert {answer.trace.space_id for answer in graded.answers} == {full.id}
    states = np.array([answer.states[0] for answer in graded.answers])
    entropy = np.array([answer.trace.mean_entropy for answer in graded.answers])
    scores = {
        name: Reading(space.names, space.id, states @ space.basis.numpy()).cone * entropy
        for name, space in {"sampled": sampled, "full": full}.items()
    }
    found = compare(scores, graded.wrong, graded.groups)
    ours, theirs = found["sampled"]["auroc"], found["full"]["auroc"]
    low, high = theirs["lead_interval"]
    print(
        f"AUROC on {len(states)} answers: {100 * ours['value']:.2f} against "
        f"{100 * theirs['value']:.2f}, a lead of {100 * theirs['lead']:+.2f} "
        f"[{100 * low:+.2f}, {100 * high:+.2f}]"
    )
    return low <= 0 <= high


def default_meets_its_targets(name, dtypes, words, run):
    met, fits = [], []
    for dtype in dtypes:
        model, tokenizer = models.pretrained(name, getattr(torch, dtype))
        fits += fit_spaces(Recipe.of(model, tokenizer, words))  # past the bundled and cached ones
        print(dtype, {key: fits[-1].provenance[key] for key in ("prompts", "agreement")})
        if len(fits) == 1:
            full = Space.fit(model, tokenizer, words=words, full=True)
        else:
            show(f"against {dtypes[0]}", fits[-1], fits[0])
            met.append(fits[-1].sketch.matches(fits[0].sketch))
        met.append(show("against the full fit", fits[-1], full) >= LOWEST_COSINE)
        del model
    if run:
        met.append(auroc_is_unchanged(run, fits[0], full))
    return all(met)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dtypes", nargs="+", default=["float32"])
    parser.add_argument("--words", metavar="FILE", help='or "emotions"')
    parser.add_argument("--run", metavar="SUBJECT", help="a stored run of this model")
    parser.add_argument("--exact-on", type=int, metavar="N", help="the first N shipped passages")
    parser.add_argument("--against", metavar="FILE", help="a corpus file")
    arguments = parser.parse_args()
    name, dtypes, words = arguments.model, arguments.dtypes, arguments.words
    if not (arguments.exact_on or arguments.against):
        met = default_meets_its_targets(name, dtypes, words, arguments.run)
        sys.exit(None if met else "A target was missed.")
    model, tokenizer = models.pretrained(name, getattr(torch, dtypes[0]))

    def fit(**options):
        return Space.fit(model, tokenizer, words=words, full=True, **options)

    if arguments.exact_on:
        corpus = read_corpus(None)[: arguments.exact_on]
        show("full against exact", fit(corpus=corpus), fit(corpus=corpus, exact=True))
    if arguments.against:
        other = fit(corpus=arguments.against)
        show(f"shipped against {other.provenance['prompts']} others", fit(), other)


if __name__ == "__main__":
    main()
