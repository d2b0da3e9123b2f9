"""A policy whose threshold accepts any score, so that only other reasons defer."""

from ulens_fast import Policy


def lenient_policy(forced=False):
    curve = {"score": [0.0, 1.0], "probability": [0.1, 0.2]}
    return Policy(1e9, 0.3, 0.9, None, None, {}, curve, allows_forced=forced)
