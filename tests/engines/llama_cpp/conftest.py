import pytest

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ULENS_FAST_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def with_gguf(subject, folder, kind):
    from tests.support.llama_cpp.convert import converted

    subject.gguf = converted(folder, subject.folder / "model.gguf", kind)
    return subject


@pytest.fixture(scope="session")
def smol(tmp_path_factory):
    from transformers.utils import cached_file

    from tests.support.subjects import smol_lm

    subject = smol_lm(tmp_path_factory.mktemp("smol"))
    return with_gguf(
        subject, cached_file(subject.name, "config.json").removesuffix("config.json"), "f32"
    )


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.support.subjects import scripted_llama

    subject = scripted_llama(tmp_path_factory.mktemp("llama"))
    return with_gguf(subject, subject.name, "f32")


@pytest.fixture(scope="session")
def smollm3(tmp_path_factory):
    """llama.cpp aborts if it is asked for a layer's input in this architecture."""
    from transformers import SmolLM3Config

    from tests.support import scripted
    from tests.support.subjects import scripted_llama

    subject = scripted_llama(tmp_path_factory.mktemp("smollm3"), scripted.model(SmolLM3Config))
    return with_gguf(subject, subject.name, "f32")


@pytest.fixture(scope="session")
def smol_q8(smol):
    from tests.support.llama_cpp.convert import quantized

    return quantized(smol.gguf, smol.folder / "Q8_0.gguf", "Q8_0")
