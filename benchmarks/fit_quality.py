"""How close the fast fit is to the exact one, and the shipped corpus to another.

python -m benchmarks.fit_quality MODEL --exact-on 8
python -m benchmarks.fit_quality MODEL --against wikitext.jsonl
"""

import argparse

from ulens_fast import Space
from ulens_fast.fitting.corpus import read_corpus

from . import models


def show(title, one, other):
    cosines = (one.basis * other.basis).sum(0).tolist()
    print(title, {name: round(c, 4) for name, c in zip(one.names, cosines, strict=True)})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--exact-on", type=int, metavar="N", help="the first N shipped passages")
    parser.add_argument("--against", metavar="FILE", help="a corpus file")
    arguments = parser.parse_args()
    model, tokenizer = models.pretrained(arguments.model)
    if arguments.exact_on:
        corpus = read_corpus(None)[: arguments.exact_on]
        fast, exact = (Space.fit(model, tokenizer, corpus=corpus, exact=e) for e in (False, True))
        show("fast against exact", fast, exact)
    if arguments.against:
        other = Space.fit(model, tokenizer, corpus=arguments.against)
        show(
            f"shipped against {other.provenance['prompts']} others",
            Space.fit(model, tokenizer),
            other,
        )


if __name__ == "__main__":
    main()
