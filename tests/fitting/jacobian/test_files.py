"""J-lens files: ours, and the forms in which others release theirs."""

import datetime

import huggingface_hub
import numpy as np
import psutil
import pytest
import torch

from tests.support import FIXTURES, tiny
from ulens_fast import JacobianLens, Space

J = torch.randn(tiny.WIDTH, tiny.WIDTH, generator=torch.Generator().manual_seed(0)).half().float()
RELEASED = {"J": {1: -J, 2: J}, "n_prompts": 4, "source_layers": [1, 2], "d_model": tiny.WIDTH}


@pytest.fixture
def space_from(model, tmp_path):
    def make(content, name="lens.pt", **options):
        path = tmp_path / name
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif isinstance(content, np.ndarray):
            np.save(path, content)
        else:
            torch.save(content, path)
        return Space.from_lens(path, model, tiny.tokenizer(), words=tiny.WORDS, **options)

    return make


def test_every_form_gives_one_basis(space_from, model):
    want = Space.from_lens(JacobianLens({2: J}), model, tiny.tokenizer(), words=tiny.WORDS)
    assert want.id == space_from(RELEASED).id
    assert want.id == space_from({**RELEASED, "J": {"2": J.half()}}).id
    assert want.id == space_from({"jacobian_sum": {2: 4 * J}, "n_done": 4}).id
    assert want.id == space_from({"jacobian_sum": {2: 4 * J}, "n_prompts": torch.tensor(4)}).id
    assert want.id == space_from(J.half().numpy(), "lens.npy").id


def test_a_running_sum_is_divided_by_the_prompts_that_were_done(tmp_path):
    torch.save({"jacobian_sum": {2: 4 * J}, "n_done": 4, "n_prompts": 100}, tmp_path / "sum.pt")
    lens = JacobianLens.load(tmp_path / "sum.pt")
    assert lens.n_prompts == 4
    assert lens[2].equal(J)


def test_the_block_of_a_lens_that_has_one(space_from):
    assert space_from({"J": {1: J}}).block == 1
    assert space_from(J.numpy(), "magistral_block1.npy").block == 1
    assert space_from(J.numpy(), "lens.npy", block=0).block == 0
    with pytest.raises(ValueError, match="no block 2"):
        space_from(J.numpy(), "magistral_block1.npy", block=2)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"jacobian_sum": {2: J}, "n_done": 0, "n_prompts": 100}, "counts 0 prompts"),
        ({"jacobian_sum": {2: J}}, "counts None prompts"),
        ({"J": {2: torch.eye(48)}}, "width 48, but the model has 32"),
        ({"J": {0: J, 1: J}}, r"no block 2; it has \[0, 1\]"),
        ({"J": {2: J, 39: J}}, "block 39, but the model has 4 blocks"),
        ({"J": {2: J[:5]}}, "must be square"),
        ({"J": {2: J / 0}}, "NaN or infinity"),
        ({"J": {2: J.int()}}, "torch.int32"),
        ({"J": J}, "maps blocks to matrices"),
        ({"weights": J}, "Its keys are .'weights'"),
        ({**RELEASED, "made": datetime.date(2020, 1, 1)}, "never loaded"),
        ({**RELEASED, "ulens_fast": {"version": 2}}, "upgrade ulens_fast"),
        (b"", "damaged"),
        (b"PK\x03\x04 cut short", "is not a lens file"),
        (b"version https://git-lfs.github.com/spec/v1", "is not a lens file"),
    ],
)
def test_a_bad_lens_is_named(space_from, content, message):
    with pytest.raises(ValueError, match=message):
        space_from(content)


def test_only_the_block_that_is_needed_is_read(tmp_path, monkeypatch):
    torch.save({"J": {b: torch.ones(2048, 2048) for b in range(8)}}, tmp_path / "big.pt")
    resident, load = [], torch.load

    def measured(*args, **kwargs):
        before = psutil.Process().memory_info().rss
        loaded = load(*args, **kwargs)
        resident.append(psutil.Process().memory_info().rss - before)
        assert kwargs["mmap"]
        return loaded

    monkeypatch.setattr(torch, "load", measured)
    assert JacobianLens.load(tmp_path / "big.pt", blocks=[3]).blocks == (3,)
    assert resident[0] < 2048 * 2048 * 4


def test_a_saved_lens_has_what_the_reference_loads(tmp_path, model):
    lens = JacobianLens.fit(model, tiny.tokenizer(), blocks=[0, 2], corpus=tiny.CORPUS)
    lens.save(tmp_path / "lens.pt")
    saved = torch.load(tmp_path / "lens.pt", map_location="cpu", weights_only=True)
    assert (saved["n_prompts"], saved["source_layers"], saved["d_model"]) == (3, [0, 2], 32)
    assert all(saved["J"][block].equal(lens[block]) for block in (0, 2))
    assert JacobianLens.load(tmp_path / "lens.pt").provenance == lens.provenance
    with pytest.raises(ValueError, match="architecture llama, but the model has qwen3"):
        Space.from_lens(
            tmp_path / "lens.pt", tiny.model("qwen3"), tiny.tokenizer(), words=tiny.WORDS
        )


def test_a_lens_of_format_version_1_opens():
    lens = JacobianLens.load(FIXTURES / "lens-v1.pt")
    assert (lens.blocks, lens.n_prompts, lens.provenance["r_lens"]) == ((0, 2), 3, False)
    assert lens[2].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("source", "repo", "file", "revision"),
    [
        ("hf://me/lenses/a/b.pt", "me/lenses", "a/b.pt", None),
        ("hf://me/lenses@v2/b.pt", "me/lenses", "b.pt", "v2"),
        *(
            (model, "neuronpedia/jacobian-lens", file, "0731326edff4ae730ffc5356fe1a4728c748b3a6")
            for model, file in {
                "google/gemma-4-31B-it": "gemma-4-31b/jlens/Salesforce-wikitext/"
                "gemma-4-31B_jacobian_lens.pt",
                "Qwen/Qwen3.5-27B": "qwen3.5-27b/jlens/Salesforce-wikitext/"
                "Qwen3.5-27B_jacobian_lens.pt",
            }.items()
        ),
    ],
)
def test_a_lens_on_the_hub(source, repo, file, revision, tmp_path, monkeypatch):
    torch.save(RELEASED, tmp_path / "downloaded")
    files = {(repo, file, revision): tmp_path / "downloaded"}
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda r, f, revision: files[r, f, revision]
    )
    assert JacobianLens.load(source)[2].equal(J)
    with pytest.raises(FileNotFoundError, match="hf://owner"):
        JacobianLens.load("me/lenses")
