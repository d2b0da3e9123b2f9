"""What `eval`'s key-value cache gains over transformers' own, which is copied at every step."""

from statistics import median

from ulens_fast.engines.hf import decoder
from ulens_fast.engines.hf.sampling import Sampling
from ulens_fast.engines.hf.scored_model import ScoredModel

from . import models


def test_the_roomy_cache_against_the_standard_one(race, report, monkeypatch):
    """16 answers that end one by one, after 64 to 304 tokens."""
    running = decoder.Decoder(ScoredModel(*models.pretrained()), Sampling(), end_tokens=[])
    requests = [decoder.Request(list(range(100 + n, 164 + n)), "", 64 + 16 * n) for n in range(16)]

    def answer():
        return [len(reply.trace) for reply in running.answer(requests, batch_size=16)]

    def standard():
        with monkeypatch.context() as patch:
            patch.setattr(decoder, "make_roomy", lambda cache: None)
            return answer()

    seconds = race(answer, {"standard": standard}, rounds=2, warm=False)
    report("seconds", median(seconds["ours"]))
    report("times faster", median(seconds["standard"]) / median(seconds["ours"]), at_least=1.1)
