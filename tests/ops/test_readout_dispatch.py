"""`fused_readout` around its kernels: checks, the choice of back end, and torch.compile."""

import threading

import pytest
import torch
from torch._subclasses import FakeTensorMode

from tests.support.readout_cases import assert_right, logit_rows, state_and_basis
from ulens_fast import fused_readout
from ulens_fast.ops import arguments, backends, kernels, readout, resolve_backend
from ulens_fast.ops.reference import reference_readout

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
LOGITS, (HIDDEN, BASIS) = logit_rows(100), state_and_basis(12, 16, 4)


def freed(tensor):
    view = torch.stack([tensor, tensor])[1]
    view.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize("place", range(3))
def test_a_view_of_freed_memory_is_refused(place):
    inputs = [LOGITS, HIDDEN, BASIS]
    fused_readout(*inputs)
    inputs[place] = freed(inputs[place])
    with pytest.raises(TypeError, match="memory of their own"):
        fused_readout(*inputs)


@pytest.fixture
def unresolved(monkeypatch):
    monkeypatch.setattr(backends, "_resolved", {})
    monkeypatch.setattr(backends, "_faults", {})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": LOGITS[0]}, ValueError, r"logits must have shape \[B, V\], not \[100\]"),
        ({"hidden": HIDDEN[None]}, ValueError, "hidden must have shape"),
        ({"hidden": HIDDEN[:3]}, ValueError, "12 rows but hidden has 3"),
        ({"basis": BASIS.T}, ValueError, r"basis must have shape \[16, K\]"),
        ({"basis": torch.ones(16, 33)}, ValueError, "from 1 to 32 columns, not 33"),
        ({"basis": torch.ones(16, 0)}, ValueError, "not 0"),
        ({"logits": LOGITS[:, :0]}, ValueError, "V = 0"),
        ({"logits": LOGITS.double()}, TypeError, "not torch.float64"),
        ({"hidden": HIDDEN.long()}, TypeError, "not torch.int64"),
        ({"logits": LOGITS.numpy()}, TypeError, "not ndarray"),
        ({"logits": LOGITS.to_sparse()}, TypeError, "dense"),
        ({"basis": BASIS.to("meta")}, ValueError, "one device, not on cpu, cpu and meta"),
        ({"logits": FakeTensorMode().from_tensor(LOGITS)}, TypeError, "FakeTensor"),
        ({"out": torch.empty(12, 10)}, TypeError, "earlier result"),
        ({"out": fused_readout(LOGITS[:2], HIDDEN[:2], BASIS)}, ValueError, "out holds 2 rows"),
        ({"out": fused_readout(LOGITS, HIDDEN, BASIS[:, :2])}, ValueError, "K = 2"),
        ({"backend": "avx"}, ValueError, "not 'avx'"),
        ({"backend": "cuda"}, RuntimeError, "'cuda' back end is not available"),
    ],
)
def test_bad_input_is_refused_by_name(change, error, message):
    assert resolve_backend("auto", CPU) == "cpu"
    with pytest.raises(error, match=message):
        fused_readout(**{"logits": LOGITS, "hidden": HIDDEN, "basis": BASIS, **change})


@pytest.mark.parametrize(
    "inputs",
    [
        (LOGITS.T.contiguous().T, HIDDEN, BASIS),
        (LOGITS, HIDDEN.T.contiguous().T, BASIS),
        (LOGITS, HIDDEN, BASIS.T.contiguous().T),
        (LOGITS, HIDDEN, BASIS.half()),
        (LOGITS, torch._neg_view(HIDDEN), BASIS),
        (LOGITS, HIDDEN, torch.nn.Parameter(BASIS)),
    ],
)
def test_each_input_that_is_not_plain(inputs):
    assert_right(fused_readout(*inputs), *(tensor.resolve_neg() for tensor in inputs))


def test_any_layout_and_tensors_that_need_gradients():
    logits = LOGITS.T.contiguous().T.requires_grad_()
    hidden = torch.complex(HIDDEN, HIDDEN).conj().imag
    basis = BASIS.T.contiguous().T.bfloat16().requires_grad_()
    for backend in ("cpu", "torch"):
        result = fused_readout(logits, hidden, basis, backend=backend)
        assert_right(result, LOGITS, -HIDDEN, basis)
        assert not result.values.requires_grad


def test_out_is_filled_in_place():
    out = fused_readout(LOGITS.flip(0), -HIDDEN, BASIS)
    entropy = out.entropy
    assert fused_readout(LOGITS, HIDDEN, BASIS, out=out) is out
    assert_right(out, LOGITS, HIDDEN, BASIS)
    assert torch.equal(entropy, out.entropy)


def test_an_empty_batch():
    assert fused_readout(LOGITS[:0], HIDDEN[:0], BASIS).alignment.shape == (0, 4)


def test_the_reference_ignores_autocast():
    with torch.autocast("cpu"):
        assert_right(fused_readout(LOGITS, HIDDEN, BASIS, backend="torch"), LOGITS, HIDDEN, BASIS)


def test_the_kernel_releases_the_gil():
    """Only a thread that runs during the call can see some rows written and others not."""
    logits, hidden = torch.zeros(1, 2**17).expand(2000, -1), HIDDEN[:1].expand(2000, -1)
    out = fused_readout(logits[:, :1], hidden, BASIS)
    cones = out.values.zero_().numpy()[:, 5]
    worker = threading.Thread(target=lambda: fused_readout(logits, hidden, BASIS, out=out))
    worker.start()
    seen = set()
    while worker.is_alive():
        seen.add(sum(map(bool, cones[::20].tolist())))
    assert seen - {0, 100}


@pytest.mark.parametrize(
    ("faulty", "chosen"), [([], "cuda"), (["cuda"], "triton"), (["cuda", "triton"], "torch")]
)
def test_auto_takes_the_first_gpu_back_end_that_passes(
    faulty, chosen, unresolved, monkeypatch, caplog
):
    bad = [backends.KERNELS[name] for name in faulty]
    monkeypatch.setattr(backends, "_missing", lambda *_: None)
    monkeypatch.setattr(
        backends, "_self_check", lambda kernel, *_: "wrong" if kernel in bad else None
    )
    monkeypatch.setattr(arguments, "is_capturing", lambda _: False)
    assert resolve_backend("auto", GPU) == resolve_backend("auto", GPU) == chosen
    assert [record.args[0] for record in caplog.records] == faulty


def test_other_devices_use_the_reference():
    assert resolve_backend("auto", torch.device("mps")) == "torch"


def slightly_wrong(inputs, out):
    reference_readout(inputs, out)
    out.entropy[1] += 0.01 * (inputs.logits.dtype == torch.float16)


def crashing(*_):
    raise OSError("no driver")


@pytest.mark.parametrize(
    ("kernel", "fault"), [(slightly_wrong, "float16"), (crashing, "no driver")]
)
def test_a_kernel_that_fails_its_check_is_not_used(kernel, fault, unresolved, monkeypatch, caplog):
    monkeypatch.setitem(backends.KERNELS, "cpu", kernel)
    random_state = torch.get_rng_state()
    assert_right(fused_readout(LOGITS.half(), HIDDEN, BASIS), LOGITS.half(), HIDDEN, BASIS)
    assert fault in caplog.text
    assert torch.equal(torch.get_rng_state(), random_state)
    with pytest.raises(RuntimeError, match=fault):
        fused_readout(LOGITS, HIDDEN, BASIS, backend="cpu")


def test_each_variant_of_triton_is_checked_when_it_is_first_used(unresolved, monkeypatch, caplog):
    def triton(inputs, out):
        seen.add((inputs.logits.dtype, len(inputs.bases) or None))
        slightly_wrong(inputs, out)

    seen = set()
    monkeypatch.setattr(kernels, "triton_readout", triton)
    monkeypatch.setitem(backends.KERNELS, "triton", triton)
    monkeypatch.setattr(backends, "_missing", lambda *_: None)
    monkeypatch.setitem(backends._PREFERRED, "cpu", ("triton",))
    for _ in range(2):
        readout.read_step(arguments.Inputs(LOGITS, [HIDDEN] * 3, [BASIS] * 3), "auto")
    assert seen == {(torch.float32, 3), (torch.float32, None)}
    [line] = caplog.messages
    assert line.startswith("Compiling the Triton kernel for float32 logits and 3 space")
    assert_right(fused_readout(LOGITS.half(), HIDDEN, BASIS), LOGITS.half(), HIDDEN, BASIS)
    assert "disagrees with the reference in torch.float16" in caplog.text
    assert resolve_backend("auto", CPU, torch.float32, 3) == "triton"


def test_the_check_waits_until_capture_is_over(unresolved, monkeypatch):
    monkeypatch.setitem(backends.KERNELS, "cpu", crashing)
    with monkeypatch.context() as capture:
        capture.setattr(arguments, "is_capturing", lambda _: True)
        assert resolve_backend("auto", CPU) == "cpu"
    assert resolve_backend("auto", CPU) == "torch"


def test_each_result_owns_its_scratch_unless_it_was_made_in_capture(monkeypatch):
    first, second, captured = (fused_readout(LOGITS, HIDDEN, BASIS) for _ in range(3))
    tickets, partials = first.scratch(7)
    assert partials.shape == (12, 7)
    assert first.scratch(7)[0] is tickets
    tickets += 1
    assert not second.scratch(7)[0].any()
    monkeypatch.setattr(arguments, "is_capturing", lambda _: True)
    assert first.scratch(7)[0] is tickets
    assert captured.scratch(7)[0] is not captured.scratch(7)[0]


@pytest.mark.parametrize(
    ("basis", "tail", "message"),
    [(torch.ones(16, 400), 0, "not 400"), (BASIS, 1, "tail must")],
)
def test_the_op_trusts_nothing(basis, tail, message):
    with pytest.raises(ValueError, match=message):
        readout.readout_op(LOGITS, [HIDDEN], [basis], tail, None, None, "cpu")


def test_the_op_passes_opcheck():
    step = LOGITS, [HIDDEN, -HIDDEN], [BASIS] * 2, 3, torch.arange(12), None, "auto"
    report = torch.library.opcheck(readout.readout_op, step)
    assert set(report.values()) == {"SUCCESS"}


def test_inside_a_full_graph():
    out = fused_readout(-HIDDEN, -HIDDEN, BASIS)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(logits, hidden):
        fused_readout(logits, hidden, BASIS, out=out)
        return fused_readout(logits * 2, hidden, BASIS)

    assert_right(step(LOGITS, HIDDEN.clone().requires_grad_()), LOGITS * 2, HIDDEN, BASIS)
    assert_right(out, LOGITS, HIDDEN, BASIS)
