"""Random groundings, and what they should give, from a teacher-forced pass in float64."""

import numpy as np

from tests.support import oracle, tiny
from ulens_fast import Grounding
from ulens_fast.core.grounding import Probe
from ulens_fast.models.anatomy import Anatomy
from ulens_fast.models.identity import identity_of

RULES = ("prompt_end", "think_end")


def random_grounding(model, block=tiny.BLOCK, rules=RULES, seed=3):
    anatomy, random = Anatomy.of(model), np.random.default_rng(seed)
    space = tiny.space(anatomy.shape.width, block, seed, names=tuple("abcdef"))
    probes = {
        rule: Probe(random.normal(0, 5, (6, 4)).astype("f4"), tuple(random.normal(size=4)), 0.7)
        for rule in rules
    }
    return Grounding(space, probes, identity_of(anatomy).weights, {})


def expected(grounding, model, prompt, response, rule="prompt_end", steps=None, is_null=False):
    """`steps` are the first and the last that wrote a span."""
    read = oracle.steps(model, grounding.space, prompt, response)
    probe = grounding.probes[rule]
    weighed = read["alignment"][:-1] @ probe.weights.astype("f8") + probe.offsets
    first, last = steps or (0, len(response) - 1)
    if is_null:
        return weighed[first, 3]
    states, entropy = weighed[first : last + 2], read["entropy"][first : last + 1]
    doubt = np.log(np.sqrt((entropy.mean() + 0.01) * (entropy.max() + 0.01)))
    return states[:, 0].mean() + states[-1, 1] + states[0, 2] + probe.entropy * doubt
