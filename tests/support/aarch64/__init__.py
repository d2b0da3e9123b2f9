"""The CPU kernel, compiled for aarch64, run under qemu, and called like any back end."""

import functools
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.words import words_of
from ulens_fast.ops.arguments import plain_inputs

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
MARKS = [
    pytest.mark.builds,
    pytest.mark.skipif(
        not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
        reason=f"needs {COMPILER} and {EMULATOR} on the path",
    ),
]


@functools.cache
def folder_of_program():
    here, folder = Path(__file__).parent, tempfile.TemporaryDirectory()
    source = here.parents[2] / "csrc"
    files = [here / "main.cpp", source / "cpu/readout.cpp", source / "cpu/kernel.cpp"]
    flags = ["-std=c++20", "-O3", "-ffp-contract=fast", "-DULENS_KERNEL=kernel_baseline", "-static"]
    subprocess.run(
        [COMPILER, *flags, f"-I{source}", *files, "-o", f"{folder.name}/run"], check=True
    )
    return folder


def in_one_block(tensors):
    """A block of memory, and copies of the tensors in it with the same strides and alignment."""

    def room(tensor):
        return tensor.untyped_storage().nbytes() // 64 * 64 + 64

    sizes = [room(leaf) for leaf in tree_leaves(tensors) if isinstance(leaf, torch.Tensor)]
    block = torch.zeros(sum(sizes), dtype=torch.uint8)
    parts = iter(block.split(sizes))

    def copy(tensor):
        part, whole = next(parts).view(tensor.dtype), tensor.new_empty(0)
        whole.set_(tensor.untyped_storage())
        part[: len(whole)] = whole
        return part[tensor.storage_offset() :].as_strided(tensor.shape, tensor.stride())

    return block, tree_map_only(torch.Tensor, copy, tensors)


def readout(inputs, out):
    block, (copies, values) = in_one_block((plain_inputs(inputs, out.values), out.values))
    given = struct.pack("2q", block.data_ptr(), len(block)) + words_of(copies, values)
    command = [EMULATOR, f"{folder_of_program().name}/run"]
    after = subprocess.check_output(command, input=given + block.numpy().tobytes())
    block.copy_(torch.frombuffer(bytearray(after), dtype=torch.uint8))
    out.values.copy_(values)
    if inputs.first_choices is not None:
        inputs.first_choices.copy_(copies.first_choices)
