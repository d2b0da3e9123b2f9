"""`Space` and its file."""

import pickle

import pytest
import safetensors.torch
import torch

from tests.support import FIXTURES, tiny
from tests.support.fits import fit
from ulens_fast import Space, attach

FIXTURE = FIXTURES / "space-v1.safetensors"


def test_version_1_files_open_whole():
    space = Space.load(FIXTURE)
    assert space.basis.tolist() == torch.tensor([[0.6, 0], [0.8, 0], [0, -1]]).tolist()
    assert (space.names, space.block, space.id) == (("café", "second"), 5, "8138b2749adf611d")
    assert space.provenance == {"architecture": "llama", "depth": 9}


def test_a_saved_space_can_be_attached_by_its_path(model, tmp_path):
    space = fit(model)
    space.save(tmp_path / "space.safetensors")
    loaded = attach(model, space=tmp_path / "space.safetensors", think_end=None).space
    assert torch.equal(loaded.basis, space.basis)
    assert (loaded.id, loaded.provenance) == (space.id, space.provenance)


def test_a_space_from_another_model_is_refused_but_other_weights_are_not(model):
    space = fit(model)
    for other, message in [
        (tiny.model("mistral"), "architecture llama, but the model has mistral"),
        (tiny.model(num_hidden_layers=5), "depth 4, but the model has 5"),
    ]:
        with pytest.raises(ValueError, match=message):
            attach(other, space=space, think_end=None)
    assert attach(tiny.model(seed=1), space=space, think_end=None).space is space


def test_a_space_cannot_be_changed_through_a_tensor():
    given = torch.eye(3, 2)
    space = Space(given, ["a", "b"], 0)
    given.zero_()
    space.basis.zero_()
    assert torch.equal(space.basis, torch.eye(3, 2))


@pytest.mark.parametrize(
    ("basis", "names", "block", "message"),
    [
        (torch.ones(3, 2), ["a", "b"], 0, "orthonormal"),
        (torch.full((3, 2), torch.nan), ["a", "b"], 0, "orthonormal"),
        (torch.ones(3), ["a"], 0, r"shape \[D, K\]"),
        (torch.eye(33), [str(i) for i in range(33)], 0, "K from 1 to 32"),
        (torch.eye(3, 2), ["a", "a"], 0, "2 distinct names"),
        (torch.eye(3, 2), "ab", 0, "2 distinct names"),
        (torch.eye(3, 2), ["a", "b"], -1, "block"),
    ],
)
def test_a_bad_space_is_named(basis, names, block, message):
    with pytest.raises(ValueError, match=message):
        Space(basis, names, block)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-5], "damaged"),
        (lambda data: data[:-2] + b"\x01" + data[-1:], "checksum"),
        (lambda data: data.replace(b'block\\": 5', b'block\\": 6'), "checksum"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"2"'), "version 2.*upgrade"),
        (lambda _: safetensors.torch.save({"basis": torch.eye(2)}), "not a ulens_fast space"),
        (lambda _: pickle.dumps(torch.eye(2)), "is not a space file"),
    ],
)
def test_a_damaged_or_foreign_file_is_named(tmp_path, change, message):
    (tmp_path / "space").write_bytes(change(FIXTURE.read_bytes()))
    with pytest.raises(ValueError, match=message):
        Space.load(tmp_path / "space")


def test_no_flipped_bit_gives_another_space(tmp_path):
    data, want = FIXTURE.read_bytes(), Space.load(FIXTURE)
    for place in range(len(data)):
        (tmp_path / "space").write_bytes(
            data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :]
        )
        try:
            got = Space.load(tmp_path / "space")
        except ValueError:
            continue
        assert (got.id, got.provenance) == (want.id, want.provenance)
