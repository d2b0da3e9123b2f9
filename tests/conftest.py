import os

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # must be set before Triton is imported

# A CUDA build of torch 2.11 with no GPU crashes if the first thread to compile anything has ended.
with torch._subclasses.FakeTensorMode():
    pass

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Every test has an empty cache of its own."""
    monkeypatch.setenv("ULENS_FAST_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def pytest_runtest_setup(item):
    from tests.support.gpu import cuda

    if item.get_closest_marker("gpu") and not cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def model():
    from tests.support import tiny

    return tiny.model()


@pytest.fixture
def lens(model):
    from tests.support import tiny
    from ulens_fast import attach

    with attach(model, tiny.tokenizer(), space=tiny.space()) as attached:
        yield attached


@pytest.fixture
def passes(monkeypatch):
    """The size of each backward pass, with a way to interfere before it."""
    from ulens_fast.fitting import pullback

    class Passes(list):
        before = staticmethod(lambda size: None)

        def interrupt_after(self, count):
            def interrupt(_):
                if len(self) == count:
                    raise KeyboardInterrupt

            self.before = interrupt

    sizes, backward = Passes(), pullback.Pullback._backward

    def counted(self, target, source, seeds):
        sizes.before(len(seeds) * seeds.shape[1])
        sizes.append(len(seeds) * seeds.shape[1])
        return backward(self, target, source, seeds)

    monkeypatch.setattr(pullback.Pullback, "_backward", counted)
    return sizes
