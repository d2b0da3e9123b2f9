"""What every back end adds for a whole step: further spaces, the top 20 and the chosen token."""

import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

from tests.support import aarch64, cuda_host
from tests.support.readout_cases import (
    DTYPES,
    assert_right,
    fill,
    logit_rows,
    not_interpreted,
    on_gpu,
    state_and_basis,
    unit,
)
from ulens_fast.ops import Readout, Stage, backends, kernels, read_step
from ulens_fast.ops.arguments import Inputs
from ulens_fast.ops.reference import reference_readout

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter, on NaN and inf


def here(kernel, name, *marks):
    return pytest.param(functools.partial(fill, kernel), id=name, marks=marks)


def there(name):
    def on_the_gpu(inputs, out):
        copies, values = tree_map_only(torch.Tensor, on_gpu, (inputs, out.values))
        backends.KERNELS[name](copies, Readout(values))
        out.values.copy_(values)
        if inputs.first_choices is not None:
            inputs.first_choices.copy_(copies.first_choices)

    return here(on_the_gpu, name, pytest.mark.gpu)


KERNELS = [
    *(
        here(functools.partial(kernels.native_readout, instruction_set=i), f"cpu-{name}")
        for i, name in enumerate(kernels.INSTRUCTION_SETS)
    ),
    here(aarch64.readout, "aarch64", *aarch64.MARKS),
    here(cuda_host.readout, "cuda-on-host"),
    here(kernels.triton_readout, "interpreted", not_interpreted, pytest.mark.large),
    there("cuda"),
    there("triton"),
]
every_kernel = pytest.mark.parametrize("read", KERNELS)
every_backend = pytest.mark.parametrize("read", [*KERNELS, here(reference_readout, "torch")])
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def step_of(logits, tail=3, tokens=None):
    hidden, basis = state_and_basis(len(logits), 8, 4)
    return Inputs(logits, [hidden], [basis], tail, tokens)


def assert_top_means(got, logits):
    tops = [np.sort(row[row != -np.inf])[-20:] for row in logits.double().numpy()]
    error = np.abs(got.double().numpy() - [top.mean() for top in tops])
    assert (error <= [5e-7 * np.abs(top).max() for top in tops]).all()


@every_backend
@every_dtype
@pytest.mark.parametrize("vocabulary", [1, 19, 21, 6151])
def test_the_top_twenty_of_each_kind_of_row(read, dtype, vocabulary):
    inputs = step_of(logit_rows(vocabulary).to(dtype))
    rows = read(inputs)
    assert_top_means(rows[:, -3], inputs.logits)
    assert_right(Readout(rows[:, :-3]), inputs.logits, *inputs.states, *inputs.bases)


@every_backend
@pytest.mark.parametrize(
    ("vocabulary", "dtype", "rows"),
    [(50_257, DTYPES[0], [2, 8]), (248_320, DTYPES[1], [2]), (540_001, DTYPES[0], [4])],
    ids=str,
)
def test_the_top_twenty_at_real_sizes(read, vocabulary, dtype, rows):
    logits = logit_rows(vocabulary)[rows].to(dtype)
    assert_top_means(read(step_of(logits))[:, -3], logits)


@every_backend
@every_dtype
def test_the_top_twenty_wherever_they_stand(read, dtype):
    """Side by side, in one lane of every vector, at both ends, tied, and fewer than twenty."""
    logits, peaks = logit_rows(6151)[[1] * 8], torch.arange(25.0) + 5
    for row, step in zip(logits, (1, 4, 8, 32, 128, 256), strict=False):
        row[-1 - step * torch.arange(25)] = peaks
    logits[6, 100:4000:100], logits[6, 5000:5007] = 3, 9
    logits[7, 3:-2] = -math.inf
    assert_top_means(read(step_of(logits.to(dtype)))[:, -3], logits.to(dtype))


@every_backend
def test_the_top_twenty_are_nan_where_the_entropy_is(read):
    logits = logit_rows(4999)[[2] * 5]
    logits[0, 17], logits[1, 4998], logits[2], logits[3] = math.nan, math.inf, -math.inf, 3e38
    rows = read(step_of(logits))
    assert rows[:3, -3].isnan().all()
    assert_top_means(rows[3:, -3], logits[3:])


@every_backend
@every_dtype
@pytest.mark.parametrize("kind", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("tail", [2, 3])
def test_the_chosen_tokens_logit_or_nan_for_an_id_outside_the_row(read, dtype, kind, tail):
    logits, far = logit_rows(2100)[2:8].to(dtype), torch.iinfo(kind).max // 2 + 8
    tokens = torch.tensor([[9, id_] for id_ in (0, 2099, 1234, -1, 2100, far)], dtype=kind)[:, 1]
    rows = read(step_of(logits, tail, tokens))
    assert rows[:3, -2].tolist() == [logits[0, 0], logits[1, 2099], logits[2, 1234]]
    assert rows[3:, -2].isnan().all()
    assert not rows[:, -1].any()
    assert read(step_of(logits[:1], tail))[0, -2].isnan()


@every_backend
@pytest.mark.parametrize("kind", [torch.int32, torch.int64], ids=str)
def test_a_place_outside_the_states_gives_nan(read, kind):
    hidden, basis = state_and_basis(3, 300, 4)
    places = torch.tensor([2, -1, 3, torch.iinfo(kind).max // 2 + 2], dtype=kind)
    rows = read(Inputs(torch.zeros(4, 5), [hidden, hidden], [basis, basis], 2, None, places))
    assert rows[1:, 5:14].isnan().all()
    assert rows[0, :14].isfinite().all()
    assert rows[:, 0].tolist() == pytest.approx([math.log(5)] * 4)


@every_backend
def test_a_bad_further_state_spoils_its_own_space_only(read):
    hidden, basis = state_and_basis(1, 300, 4)
    rows = read(Inputs(torch.zeros(1, 5), [hidden, hidden * math.inf, hidden], [basis] * 3, 2))
    assert rows[0, :18].isnan().tolist() == [False] * 10 + [True] * 4 + [False] * 4


@every_backend
@settings(max_examples=10)
@given(
    vocabulary=st.integers(1, 5000),
    spaces=st.lists(
        st.tuples(st.integers(1, 300), st.integers(1, 32), st.sampled_from(DTYPES)),
        min_size=1,
        max_size=8,
    ),
    places=st.none() | st.lists(st.integers(0, 4), min_size=2, max_size=2),
    tail=st.sampled_from([0, 2, 3]),
    seed=st.integers(0, 2**30),
)
def test_any_spaces_at_any_places(read, vocabulary, spaces, places, tail, seed):
    logits, states, bases = logit_rows(vocabulary, seed)[[2, 11]], [], []
    for number, (width, directions, dtype) in enumerate(spaces):
        hidden, basis = state_and_basis(5 if places else 2, width, directions, seed + number)
        states.append(hidden.to(dtype).repeat(1, 2)[:, width:])
        bases.append(basis)
    rows = read(Inputs(logits, states, bases, tail, None, places and torch.tensor(places)))
    seen = [state[places or [0, 1]] for state in states]
    first, *further, _ = rows.split([6 + spaces[0][1], *(k for _, k, _ in spaces[1:]), tail], 1)
    assert_right(Readout(first), logits, seen[0], bases[0])
    for got, state, basis in zip(further, seen[1:], bases[1:], strict=True):
        want = np.array([unit(h) for h in state.double().numpy()]) @ basis.double().numpy()
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-6)
    if tail == 3:
        assert_top_means(rows[:, -3], logits)


@every_kernel
@every_dtype
def test_a_score_has_the_same_bits_whatever_else_is_read_and_in_any_batch(read, dtype):
    row = logit_rows(8193)[2:3].to(dtype)
    hidden, basis = state_and_basis(1, 301, 4)
    alone = read(Inputs(row, [hidden], [basis]))
    batch = Inputs(row.repeat(3, 1), [hidden] * 2, [basis] * 2, 3, *torch.zeros(2, 3, dtype=int))
    rows = read(batch)
    assert torch.equal(rows[:, :10], alone.expand(3, -1))
    assert torch.equal(rows, rows[:1].expand(3, -1))


@pytest.mark.parametrize("count", [9, 17])
def test_more_spaces_than_one_launch_takes(count):
    states, bases = zip(*(state_and_basis(3, 40, 1 + n % 3, n) for n in range(count)), strict=True)
    inputs = Inputs(logit_rows(99)[2:4], states, bases, 3, *torch.tensor([[5, 98], [2, 0]]))
    want = fill(reference_readout, inputs)
    torch.testing.assert_close(read_step(inputs, "cpu").values, want, rtol=1e-5, atol=1e-4)


@every_backend
@every_dtype
@pytest.mark.parametrize("vocabulary", [1, 33, 6151, 70_001])
def test_the_first_choice_is_the_lowest_id_of_the_largest_logit(read, dtype, vocabulary):
    logits = logit_rows(vocabulary)[[2] * 7].to(dtype)
    logits[1, -1] = logits[2, vocabulary // 2 :: 7] = logits[3] = 100
    logits[4], logits[5, -1], logits[6, -1] = -math.inf, math.nan, math.inf
    first = torch.full((7,), -1)
    read(step_of(logits, tail=0)._replace(first_choices=first))
    assert first.tolist() == [*logits[:5].double().numpy().argmax(1), 0, 0]


def overridden(logits, scores, token, temperature):
    """From the odds of the token against the first choice, before and after, in float64."""
    raw, processed = logits.double().numpy(), scores.double().numpy() / temperature
    if not 0 <= token < len(raw) or raw[token] == raw.max():
        return False
    before, after = (np.exp(row[token] - row[raw.argmax()]) for row in (raw, processed))
    return bool(after >= 1 or after >= 2 * before)


@every_backend
@every_dtype
@pytest.mark.parametrize("temperatures", [None, torch.linspace(0.3, 3, 24)[:, None]])
@pytest.mark.parametrize("later", [False, True], ids=["in the pass", "after it"])
def test_overrides(read, dtype, temperatures, later):
    random = torch.Generator().manual_seed(0)
    logits, noise = torch.randn(2, 24, 2100, generator=random)
    logits, scores = logits.to(dtype), (logits + noise).repeat(1, 2)[:, 2100:]
    tokens = torch.randint(2100, (24,), generator=random, dtype=torch.int32)
    tokens[0], tokens[1], tokens[2] = logits[0].argmax(), -1, 2100
    scores[3, logits[3].argmax()] = -math.inf
    step = step_of(logits, 2, tokens)._replace(
        stage=Stage(2**23, scores), temperatures=temperatures
    )
    if later:
        first = torch.empty(24, dtype=int)
        early = read(step_of(logits, 2)._replace(first_choices=first))
        tail = step._replace(states=(), bases=(), first_choices=first, only_tail=True)
        rows = read(tail, early)
        again = read(tail._replace(stage=None, tokens=first), rows)
        assert torch.equal(rows[:, :-2], early[:, :-2])
        assert torch.equal(again[:, -2:], torch.stack([early[:, 2], rows[:, -1]], 1))
    else:
        rows = read(step)
    heat = [1] * 24 if temperatures is None else temperatures[:, 0].tolist()
    want = list(map(overridden, logits, scores, tokens.tolist(), heat))
    assert 4 < sum(want) < 20
    assert rows[:, -1].tolist() == [2**23 * one for one in want]
    assert torch.equal(rows[3:, -2], logits[range(3, 24), tokens[3:].long()].float())


@every_backend
def test_only_the_last_position_counts(read):
    logits, ids = logit_rows(300)[2:8].view(2, 3, 300), torch.tensor([[1, 2, 3, 4], [5, 6, 7, 8]])
    assert torch.equal(read(step_of(logits, 2, ids)), read(step_of(logits[:, -1], 2, ids[:, -1])))


STEP = Inputs(
    torch.zeros(2, 1, 9), [torch.ones(2, 8)], [torch.eye(8, 4)], 2, torch.zeros(2, 4).int()
)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"logits": torch.zeros(3, 1, 9)}, "tokens must have one id for each row"),
        ({"logits": torch.zeros(2, 0, 9)}, "logits must"),
        ({"logits": torch.zeros(2)}, "logits must have two or three"),
        ({"logits": torch.zeros(2, 1, 18)[..., ::2]}, "logits must have contiguous rows"),
        ({"logits": torch.zeros(2, 1, 9).double()}, "logits must be float32"),
        ({"logits": torch.zeros(2, 1, 9, device="meta")}, "logits must be dense"),
        ({"logits": torch.zeros(2, 1, 9).to_sparse()}, "logits must be dense"),
        ({"logits": torch.nn.Parameter(torch.zeros(2, 1, 9))}, "of no subclass"),
        ({"logits": np.zeros((2, 9), np.float32)}, "logits must be a torch.Tensor"),
        ({"states": []}, "states must have a tensor for each basis"),
        ({"states": [torch.zeros(2, 7)]}, "bases must have another shape"),
        ({"states": [torch.zeros(3, 8)]}, "states must have as many rows"),
        ({"states": [], "bases": []}, "bases must number"),
        ({"states": STEP.states * 9, "bases": STEP.bases * 9}, "bases must number"),
        ({"bases": [torch.eye(8, 33)]}, "bases must have 32 columns"),
        ({"bases": [torch.eye(8, 5)]}, "out must have another shape"),
        ({"bases": [torch.eye(4, 8).T]}, "bases must be contiguous"),
        ({"bases": [torch.eye(8, 4).half()]}, "bases must have another dtype"),
        ({"tail": 1}, "tail must be"),
        ({"tokens": torch.zeros(2)}, "tokens must be int32 or int64"),
        ({"places": torch.zeros(3).int()}, "places must have one id"),
        ({"first_choices": torch.zeros(2).int()}, "first_choices must have another dtype"),
        ({"first_choices": torch.zeros(4).long()[::2]}, "first_choices must be contiguous"),
        ({"stage": Stage(1, torch.zeros(2, 8))}, "scores must be as wide"),
        ({"stage": Stage(1, torch.zeros(2, 9)), "only_tail": True}, "first_choices must come"),
        ({"temperatures": torch.ones(1, 1)}, "temperatures must have as many rows"),
        ({"tail": 0, "only_tail": True}, "tail must have room"),
    ],
)
def test_the_native_entry_names_what_it_cannot_take_and_writes_nothing(change, fault):
    out = Readout(torch.zeros(2, 12))
    assert fault in kernels.native.read(STEP._replace(**change), out, threads=1)
    assert not out.values.any()
    assert kernels.native.read(STEP, out, threads=1) is None
    assert out.entropy.tolist() == pytest.approx([math.log(9)] * 2)
