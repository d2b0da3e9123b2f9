"""Every back end and instruction set against float64, on one grid."""

import functools
import math
import mmap
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import aarch64, cuda_host
from tests.support.readout_cases import (
    DTYPES,
    assert_right,
    fill,
    logit_rows,
    not_interpreted,
    on_gpu,
    state_and_basis,
)
from ulens_fast import fused_readout
from ulens_fast.ops import Readout, Stage, kernels
from ulens_fast.ops.arguments import Inputs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter, on NaN and inf


def through(kernel):
    def read(logits, hidden, basis):
        return Readout(fill(kernel, Inputs(logits, [hidden], [basis])))

    return read


def through_gpu(backend):
    return lambda *inputs: Readout(
        fused_readout(*map(on_gpu, inputs), backend=backend).values.cpu()
    )


KERNELS = [
    *(
        pytest.param(
            through(functools.partial(kernels.native_readout, instruction_set=i)), id=f"cpu-{name}"
        )
        for i, name in enumerate(kernels.INSTRUCTION_SETS)
    ),
    pytest.param(through(aarch64.readout), id="aarch64", marks=aarch64.MARKS),
    pytest.param(through(cuda_host.readout), id="cuda-on-host"),
    pytest.param(
        functools.partial(fused_readout, backend="triton"),
        id="interpreted",
        marks=[not_interpreted, pytest.mark.large],
    ),
    pytest.param(through_gpu("cuda"), id="cuda", marks=pytest.mark.gpu),
    pytest.param(through_gpu("triton"), id="triton", marks=pytest.mark.gpu),
]
REFERENCE = pytest.param(functools.partial(fused_readout, backend="torch"), id="torch")

every_kernel = pytest.mark.parametrize("read", KERNELS)
every_backend = pytest.mark.parametrize("read", [*KERNELS, REFERENCE])
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def read_logits(read, logits):
    return read(logits, *state_and_basis(len(logits), 8, 4))


def read_states(read, hidden, basis):
    return read(torch.zeros(len(hidden), 1), hidden, basis)


@every_backend
@every_dtype
@pytest.mark.parametrize("vocabulary", [1, 3, 65, 2048, 6151])
def test_each_kind_of_row(read, dtype, vocabulary):
    logits = logit_rows(vocabulary).to(dtype)
    hidden, basis = state_and_basis(len(logits), 40, 4)
    assert_right(read(logits, hidden.to(dtype), basis), logits, hidden.to(dtype), basis)


@every_backend
@pytest.mark.parametrize(
    ("vocabulary", "width", "dtype", "rows"),
    [
        (50_257, 768, torch.float32, slice(None)),
        (50_257, 768, torch.float16, slice(2, 5)),
        (248_320, 5120, torch.bfloat16, slice(2, 9, 6)),
        (270_001, 8449, torch.float32, slice(8, 9)),
    ],
    ids=str,
)
def test_real_sizes(read, vocabulary, width, dtype, rows):
    logits = logit_rows(vocabulary).to(dtype)[rows]
    hidden, basis = state_and_basis(len(logits), width, 4)
    assert_right(read(logits, hidden.to(dtype), basis), logits, hidden.to(dtype), basis)


@pytest.mark.parametrize("read", [k for k in KERNELS if k.id.startswith(("cpu", "aarch64"))])
def test_a_peak_on_a_plateau_where_every_rounding_goes_the_same_way(read):
    generator = torch.Generator().manual_seed(0)
    peaks = torch.linspace(-195, 195, 40)
    gaps = 10 + 5 * torch.rand(40, generator=generator)  # the peak holds 8% to 93% of the mass
    logits = (peaks - gaps)[:, None].repeat(1, 248_320)
    logits[::3, ::1000] = -math.inf
    logits[range(40), torch.randint(248_320, (40,), generator=generator)] = peaks
    assert_right(read_logits(read, logits), logits, *state_and_basis(40, 8, 4))


@every_backend
def test_logits_at_every_depth_below_the_largest(read):
    depths = torch.cat([torch.arange(0.0, 400, 10), torch.logspace(3, 38, 8)])
    logits = torch.randn(48, 1100, generator=torch.Generator().manual_seed(0))
    logits[:, 700:1000] -= depths[:, None]
    assert_right(read_logits(read, logits), logits, *state_and_basis(48, 8, 4))


@every_backend
@pytest.mark.parametrize("directions", [4, 5, 8, 10])
def test_the_usual_numbers_of_directions_at_the_usual_widths(read, directions):
    for width in (16, 576, 4112):
        hidden, basis = state_and_basis(1, width, directions)
        assert_right(read_states(read, hidden, basis), torch.zeros(1, 1), hidden, basis)


@every_backend
def test_every_number_of_directions(read):
    for directions in range(1, 33):
        hidden, basis = state_and_basis(1, 257 + directions, directions)
        assert_right(read_states(read, hidden, basis), torch.zeros(1, 1), hidden, basis)


@every_backend
@pytest.mark.parametrize(
    ("alignment", "cone"),
    [
        ((1, 1, 1, 1), 2.626523),
        ((-1, -1, -1, -1), 0.626523),
        ((1, 0, 0, 0), 2.442372),
        ((3, -4, 0, 0), 1.770853),
        ((0, 0, 0, 0), 1.386294),
    ],
)
def test_worked_cones(read, alignment, cone):
    hidden = torch.tensor([[*alignment, 0.0], [*alignment, 7.0]])
    assert read_states(read, hidden, torch.eye(5, 4)).cone.tolist() == pytest.approx(
        [cone, cone], abs=1e-6
    )


@every_backend
@pytest.mark.parametrize(
    ("row", "entropy"),
    [
        (torch.tensor([0, 0, -math.inf]), math.log(2)),
        (torch.tensor([-math.inf] * 8192 + [1.0] * 5), math.log(5)),
        (torch.tensor([65504, -65504], dtype=torch.float16), 0),
        (torch.full((50_257,), -20.0), math.log(50_257)),
        (torch.tensor([3e38, -3e38, 3e38] * 1500), math.log(3000)),
        (torch.tensor([1.0] * 4000 + [torch.finfo().min] + [1.0] * 999), math.log(4999)),
        (torch.tensor([torch.finfo().min] * 4096 + [0.0] * 2), math.log(2)),
        (torch.tensor([6e-8, 0, -6e-8], dtype=torch.float16), math.log(3)),
    ],
)
def test_known_entropies(read, row, entropy):
    assert read_logits(read, row[None]).entropy.item() == pytest.approx(entropy, abs=1e-5)


@every_backend
@every_dtype
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_logit_spoils_its_own_row_only(read, dtype, poison):
    clean = logit_rows(4999)[[2, 2, 2, 10, 11, 2]].to(dtype)
    logits = clean.clone()
    for row, place in [(0, 0), (1, 3000), (2, 4998), (3, 17), (4, 2500)]:
        logits[row, place] = poison
    got, want = read_logits(read, logits).values, read_logits(read, clean).values
    assert got[:5, :5].isnan().all()
    assert torch.equal(got[5], want[5])
    assert torch.equal(got[:, 5:], want[:, 5:])


@every_backend
def test_a_row_with_every_logit_masked_has_no_entropy(read):
    result = read_logits(read, torch.full((1, 3000), -math.inf))
    assert result.entropy.isnan().all()
    assert result.values[0, 1:5].tolist() == [-math.inf, -math.inf, 0, 0]


@every_backend
@every_dtype
def test_a_bad_state_spoils_its_own_cone_only(read, dtype):
    hidden, basis = state_and_basis(4, 300, 4)
    hidden[0, 0], hidden[1, 299], hidden[2, 100] = math.nan, math.inf, -math.inf
    result = read_states(read, hidden.to(dtype), basis)
    assert result.values[:3, 5:].isnan().all()
    assert result.values[3].isfinite().all()
    assert result.entropy.isfinite().all()


@every_backend
@pytest.mark.parametrize("scale", [1e-35, 1e-20, 1e20, 1e35])
def test_the_length_of_a_state_does_not_matter(read, scale):
    hidden, basis = state_and_basis(2, 300, 4)
    assert_right(read_states(read, hidden * scale, basis), torch.zeros(2, 1), hidden, basis)


@every_backend
def test_float16_is_read_exactly_across_its_range(read):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16)
    values = values[values.isfinite()][::997, None]
    assert torch.equal(read_logits(read, values).logit_max, values[:, 0].float())


@every_backend
@given(
    vocabulary=st.integers(1, 7000),
    width=st.integers(1, 600),
    directions=st.integers(1, 32),
    batch=st.integers(1, 3),
    dtypes=st.tuples(st.sampled_from(DTYPES), st.sampled_from(DTYPES)),
    gaps=st.tuples(st.integers(0, 9), st.integers(0, 9)),
    scale=st.sampled_from([0.01, 1, 5, 50]),
    shift=st.floats(-300, 300),
    masked=st.sampled_from([0, 0, 0.001, 0.9]),
    seed=st.integers(0, 2**31),
)
def test_any_shape_and_stride(
    read, vocabulary, width, directions, batch, dtypes, gaps, scale, shift, masked, seed
):
    def inside_nan(values, dtype):
        wide = torch.full((batch, values.shape[1] + sum(gaps)), math.nan, dtype=dtype)
        return wide[:, gaps[0] : gaps[0] + values.shape[1]].copy_(values)

    generator = torch.Generator().manual_seed(seed)
    logits = torch.randn(batch, vocabulary, generator=generator) * scale + shift
    logits[:, 1:][torch.rand(batch, vocabulary - 1, generator=generator) < masked] = -math.inf
    hidden, basis = state_and_basis(batch, width, directions, seed)
    logits, hidden = inside_nan(logits, dtypes[0]), inside_nan(hidden, dtypes[1])
    assert_right(read(logits, hidden, basis), logits, hidden, basis)


@every_kernel
@every_dtype
def test_a_row_gives_the_same_bits_in_any_batch_and_at_any_address(read, dtype):
    row = logit_rows(8193)[2:3].to(dtype)
    hidden, basis = state_and_basis(1, 301, 4)
    alone = read(row, hidden, basis).values
    together = read(row.repeat(9, 1), hidden.repeat(9, 1), basis).values  # every misalignment
    assert torch.equal(together, alone.expand(9, -1))
    assert torch.equal(read(row.expand(2, -1), hidden.expand(2, -1), basis).values, together[:2])


COPYING = ("aarch64", "cuda", "triton")  # which would copy all that lies between the rows


@pytest.mark.parametrize("read", [k for k in KERNELS if k.id not in COPYING])
def test_rows_more_than_four_gigabytes_apart(read):
    stride = 2**31 + 8
    untouched = mmap.mmap(-1, 2 * (stride + 3000), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    logits = torch.frombuffer(untouched, dtype=torch.bfloat16).as_strided((2, 3000), (stride, 1))
    logits.copy_(logit_rows(3000)[2:4])
    _, basis = state_and_basis(2, 64, 4)
    assert_right(read(logits, logits[:, :64], basis), logits, logits[:, :64], basis)


def test_threads_do_not_change_the_bits():
    logits, threads = logit_rows(70_001), torch.get_num_threads()
    try:
        results = []
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            results.append(read_logits(fused_readout, logits).values)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0], results[2])


@pytest.mark.launches
@pytest.mark.skipif(sys.platform != "linux", reason="only there does the kernel use threads")
def test_the_kernel_and_torch_share_one_team():
    script = """
import psutil, torch, ulens_fast
def threads():
    return {thread.id for thread in psutil.Process().threads()}
logits = torch.empty(4, 2**17)
ulens_fast.fused_readout(logits[:, :1], logits[:, :4], logits[:, :4])
torch.set_num_threads(5)
before = threads()
ulens_fast.fused_readout(logits, logits[:, :4], logits[:, :4])
after = threads()
logits.exp()
print(len(after - before), len(threads() - after))
"""
    alone = {**os.environ, "OMP_NUM_THREADS": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=alone).split() == [
        b"4",
        b"0",
    ]


def test_the_cpu_kernel_restores_the_floating_point_mode():
    read_logits(fused_readout, logit_rows(3000))
    assert (torch.tensor(1e-30) * 1e-10).item() > 0


def test_cuda_blocks_of_one_warp_and_of_four_give_the_same_bits():
    logits = logit_rows(6151)
    wide, narrow = (
        read_logits(through(functools.partial(cuda_host.readout, multiprocessors=count)), logits)
        for count in (1, 132)
    )
    assert torch.equal(wide.values, narrow.values)


@pytest.mark.parametrize("tiles", [2, 3, 4, 1000])
def test_any_number_of_tiles_for_a_ticket_gives_the_same_bits(tiles):
    logits, (hidden, basis) = logit_rows(9001)[:4], state_and_basis(4, 700, 4)
    step = Inputs(logits, [hidden] * 2, [basis] * 2, 3, torch.arange(4), stage=Stage(1, -logits))
    one, several = (
        fill(functools.partial(cuda_host.readout, tiles_per_ticket=count), step)
        for count in (1, tiles)
    )
    assert torch.equal(one.view(torch.int32), several.view(torch.int32))


def test_cuda_reads_unaligned_rows_in_wide_loads_too():
    logits = logit_rows(50_257).bfloat16()[1:2]
    assert logits.data_ptr() % 16
    read_logits(through(cuda_host.readout), logits)
    assert cuda_host.library().shim_wide_bytes() > 0.9 * logits.nbytes
