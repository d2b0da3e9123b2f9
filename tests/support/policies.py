"""A policy whose threshold accepts any score, so that only other reasons defer."""

from tests.support import tiny
from ulens_fast import Policy
from ulens_fast.core.reporter import Reporter, ServedModel
from ulens_fast.core.settings import Settings


def lenient_policy(forced=False):
    curve = {"score": [0.0, 1.0], "probability": [0.1, 0.2]}
    return Policy(
        1e9, 0.3, 0.9, None, None, {}, curve, overrides=["forced", "ban"] if forced else []
    )


def served(trace, adapted=False, **options):
    """Its `ulens` object, from a server with no policy."""
    reporter = Reporter(
        Settings(tiny.space(), think_end=None), ServedModel(tokenizer=None, vocabulary=1)
    )
    return reporter.served(trace, [], adapted, **options)
