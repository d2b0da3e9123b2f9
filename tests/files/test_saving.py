"""A saved file is whole or absent, and opens in every later release."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from ulens_fast import JacobianLens
from ulens_fast.files.formats import Format, replacing, write_atomically

KILLED = """
import os, pathlib, signal, sys
from ulens_fast.files.formats import replacing
with replacing(pathlib.Path(sys.argv[1])) as temporary:
    temporary.write_text("half")
    temporary.with_name(".a-librarys-own").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""
NOTE = Format("note", 3, {1: lambda n: {"text": n["txt"]}, 2: lambda n: {**n, "tags": []}})


@pytest.mark.launches
def test_what_a_kill_leaves_is_cleared_by_the_next_save_but_a_live_save_is_not(tmp_path):
    (path := tmp_path / "file").write_text("old")
    assert subprocess.run([sys.executable, "-c", KILLED, path]).returncode == -signal.SIGKILL
    assert (path.read_text(), len(os.listdir(tmp_path))) == ("old", 2)
    with replacing(path) as temporary:
        write_atomically(tmp_path / "other", b"")
        temporary.write_text("new")
    assert (path.read_text(), sorted(os.listdir(tmp_path))) == ("new", ["file", "other"])


def test_each_older_version_is_migrated_in_turn():
    for version, fields in ((1, {"txt": "a"}), (2, {"text": "a"}), (3, {"text": "a", "tags": []})):
        opened = NOTE.open({"format": "ulens_fast.note", "version": version, **fields}, "it")
        assert (opened["text"], opened["tags"]) == ("a", [])


@pytest.mark.parametrize(
    ("version", "message"),
    [(4, "upgrade"), (0, "no release saved"), (True, "no version"), (1, "damaged.*txt")],
)
def test_only_a_later_version_is_told_to_upgrade(version, message):
    with pytest.raises(ValueError, match=message) as refusal:
        NOTE.open({"format": "ulens_fast.note", "version": version}, "it")
    assert ("upgrade" in str(refusal.value)) == (version == 4)


def test_no_flipped_bit_gives_another_lens(tmp_path):
    path, matrix = tmp_path / "lens.pt", torch.arange(16.0).view(4, 4)
    JacobianLens({2: matrix}, 5, {"depth": 4}).save(path)
    data = path.read_bytes()
    for place in range(len(data)):
        path.write_bytes(data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :])
        try:
            lens = JacobianLens.load(path)
        except ValueError:
            continue
        assert (lens.blocks, lens.n_prompts, lens.provenance) == ((2,), 5, {"depth": 4})
        assert lens[2].equal(matrix)
