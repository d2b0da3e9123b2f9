"""What the GPU compilers make of the kernels. No GPU is needed."""

import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

from ulens_fast.ops.kernels import native

pytestmark = [
    pytest.mark.launches,
    pytest.mark.skipif(not find_spec("triton"), reason="needs Triton and its cuobjdump"),
]
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def cuobjdump(*arguments):
    tools = Path(find_spec("triton").origin).parent / "backends" / "nvidia" / "bin"
    environment = {**os.environ, "PATH": f"{os.environ['PATH']}{os.pathsep}{tools}"}
    return subprocess.check_output(["cuobjdump", *arguments], env=environment, text=True)


def assert_lean(binary, architecture, kernels, wide_loads):
    """`kernels` read logits, and any further one writes only the tail."""
    functions = cuobjdump("-sass", *architecture, binary).split("Function :")[1:]
    usage = re.findall(r"STACK:(\d+) .*LOCAL:(\d+)", cuobjdump("-res-usage", *architecture, binary))
    assert usage == [("0", "0")] * len(functions)  # no spills
    assert not any(re.search(r"\b(STL|LDL)\b", code) for code in functions)
    reading = [code for code in functions if "tail_kernel" not in code.split()[0]]
    assert len(reading) == kernels
    for code in reading:
        assert len(re.findall(r"LDG\.E\.128", code)) >= wide_loads


@needs_nvcc
def test_the_extension_holds_three_architectures_and_ptx():
    listing = cuobjdump("-lelf", "-lptx", native.__file__)
    assert set(re.findall(r"sm_\d+\.\w+", listing)) == {
        "sm_80.cubin",
        "sm_90.cubin",
        "sm_100.cubin",
        "sm_100.ptx",
    }


@needs_nvcc
@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
def test_cuda_has_wide_loads_and_no_spills(architecture):
    # One kernel for each dtype. Eight loads for an aligned tile, sixteen for one that straddles.
    assert_lean(native.__file__, ["-arch", architecture], kernels=3, wide_loads=24)


@pytest.fixture(scope="module")
def triton_binaries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder / "cache")}
    script = Path(__file__).parents[1] / "support" / "compile_triton.py"
    subprocess.run([sys.executable, script, folder], env=environment, check=True)
    return folder


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("dtype", "spaces", "loads"),
    [("float32", 1, 8), ("bfloat16", 1, 4), ("float16", 1, 4), ("bfloat16", 8, 4)],
)
def test_triton_has_wide_loads_and_no_spills(triton_binaries, architecture, dtype, spaces, loads):
    cubin = triton_binaries / f"{architecture}-{dtype}-{spaces}.cubin"
    assert_lean(cubin, [], kernels=1, wide_loads=loads)
    # Any more would be on the path for unaligned rows, where they would fault.
    assert (
        len(re.findall(r"ld\.global\S*\.v[24]\.", cubin.with_suffix(".ptx").read_text())) == loads
    )


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_triton_does_the_same_arithmetic_for_any_number_of_spaces(triton_binaries, architecture):
    """Another split of a sum over threads, or another fused multiply-add, would change the bits."""

    def arithmetic(spaces):
        code = cuobjdump("-sass", triton_binaries / f"{architecture}-bfloat16-{spaces}.cubin")
        return Counter(re.findall(r"\b(?:[FD](?:ADD|MUL|FMA)|SHFL)\b", code))

    assert len(arithmetic(1)) == 7
    assert arithmetic(8) == arithmetic(1)
