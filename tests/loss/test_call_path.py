"""No call corrupts memory or gives another number than eager. CI runs this under ASan as well."""

import copy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import forward_ad

from student_ext import StudentLoss, base_loss, regularizers, student_loss
from student_ext.backends import choice, interface, ops
from student_ext.backends.passes import Passes
from student_ext.loss import bases, precision
from student_ext.loss.classes import Classes
from student_ext.loss.options import Options
from student_ext.loss.targets import Target
from tests.cases import FORMS, TARGETS, Case, check, describe, error, expect, make_case, run
from tests.loops.heads import head_of
from tests.loss.footprints import check_footprints

native_cpu = pytest.mark.parametrize("engine", ["native-cpu"], indirect=True)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("means", (5000, 24)),
        ("means", (21, 500)),
        ("raw_dof", (3,)),
        ("weight", (4,)),
        ("tally", (5,)),
    ],
)
def test_a_replaced_tensor_of_another_shape_is_refused(engine, name, shape):
    case = make_case().to(engine.device)
    head = head_of(case, engine, weight=torch.ones(21))
    head(case.features, case.target).backward()
    old = getattr(head, name)
    new = old.new_ones(shape)
    setattr(head, name, torch.nn.Parameter(new) if old.requires_grad else new)
    with pytest.raises(ValueError, match=name):
        head(case.features, case.target)


@pytest.mark.parametrize("change", ["half", "rows"])
def test_a_parameter_changed_before_the_backward_pass_is_refused(fused, change):
    case = make_case().to(fused.device)
    head = head_of(case, fused, reduction="none")
    loss = head(case.features, case.target)
    if change == "half":
        head.half()
    else:
        head.means.data = head.means.data[:2].clone()
    with pytest.raises(RuntimeError, match="changed its shape, dtype or device"):
        loss.sum().backward()


@pytest.mark.filterwarnings("ignore")
def test_a_trace_takes_another_batch_size(fused):
    small, large = (make_case(rows).to(fused.device) for rows in (5, 400))
    head = head_of(small, device=fused.device).eval()
    traced = torch.jit.trace(head, (small.features, small.target))
    assert error(traced(large.features, large.target), head(large.features, large.target)) < 1e-5
    head.backend = fused.backend
    with pytest.raises(RuntimeError, match="need the eager backend"):
        torch.jit.trace(head, (small.features, small.target))


def test_forward_mode_keeps_the_tangent():
    case, direction = make_case(), torch.randn(9, 24)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(case.features, direction)
        tangent = forward_ad.unpack_dual(student_loss(**vars(case.but(features=dual)))).tangent
    leaves = case.leaves()
    gradient = torch.autograd.grad(student_loss(*leaves, case.target), leaves)[0]
    assert error(tangent, (gradient * direction).sum()) < 1e-4


def test_the_negative_bit(engine):
    case = make_case().to(engine.device)
    check(engine, case.but(features=(-case.features)._neg_view()))
    leaves = case.leaves()
    loss = student_loss(*leaves, case.target, backend=engine.backend)
    one = torch.ones_like(loss)
    minus, plus = (torch.autograd.grad(loss, leaves, g, True)[0] for g in (one._neg_view(), one))
    assert error(minus, -plus) < 1e-6


@native_cpu
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"base": "jnpl", "form": "bounded"},
        {"regularizer": regularizers.Confidence(0.9, 1.0)},
        {"regularizer": regularizers.WarmupConfidence(0.9, 1.0)},
        {"negatives": 12},
    ],
    ids=str,
)
def test_auto_gives_second_derivatives_and_batched_gradients(engine, options):
    case, results = make_case().cast(torch.float64), []
    for backend in ("auto", "eager"):
        head = head_of(case, backend=backend, reduction="none", **options)
        features = case.features.clone().requires_grad_()
        torch.manual_seed(0)
        losses = head(features, case.target)
        (slope,) = torch.autograd.grad(losses.sum(), features, create_graph=True)
        second = torch.autograd.grad(slope.square().sum(), head.means, retain_graph=True)
        rows = torch.eye(9, dtype=torch.float64)
        results.append(second + torch.autograd.grad(losses, features, rows, is_grads_batched=True))
    assert max(map(error, *results)) < 1e-9 and engine.calls


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dense", [False, True])
def test_an_infinite_weight_on_an_absent_class(engine, form, dense):
    case = make_case(classes=3).but(target=torch.arange(9) % 2)
    if dense:
        case = case.but(target=F.one_hot(case.target, 3).float())
    options = {"form": form, "base": "jnpl"}
    got = run(engine, case, weight=torch.tensor([1, 2, torch.inf]), **options)
    want = expect(case, engine.device, weight=torch.tensor([1, 2, 0.0]), **options)
    assert max(map(error, got, want)) < 1e-4


@pytest.mark.parametrize("regularizer", [None, regularizers.WarmupConfidence()], ids=str)
def test_an_ignored_row_may_hold_anything(engine, regularizer):
    case = make_case(ignored=2)
    want = expect(case, regularizer=regularizer)
    case.features[0], case.features[1] = torch.nan, torch.inf
    assert max(map(error, run(engine, case, regularizer=regularizer), want)) < 1e-4


@pytest.mark.parametrize("length", [1e19, 1e-25])
@pytest.mark.parametrize("which", ["features", "means"])
def test_very_long_and_very_short_rows_are_not_taken_for_zero(engine, which, length):
    case = make_case()
    case = case.but(**{which: getattr(case, which) * length})
    for form in ("bounded", "tempered"):
        got = run(engine, case, form=form)
        # The GPU kernels square a row as it is, and may show an overflow as a NaN loss.
        overflows = (engine.backend == "triton" or engine.device == "cuda") and got.loss.isnan()
        assert overflows or max(map(error, got, expect(case, form=form))) < 1e-4


def test_base_loss_refuses_logits_whose_classes_may_come_second():
    logits = torch.randn(2, 5, 5, 5)
    for target in (logits.softmax(1), logits.argmax(1)):
        with pytest.raises(ValueError, match="classes second"):
            base_loss(logits, target)


def test_export_with_any_batch_size():
    small, large = make_case(5), make_case(400)
    head, batch = head_of(small).eval(), {0: torch.export.Dim("batch")}
    program = torch.export.export(
        head, (small.features, small.target), dynamic_shapes=(batch, batch)
    )
    got = program.module()(large.features, large.target)
    assert error(got, head(large.features, large.target)) < 1e-5


def described(case, **options):
    classes = Classes(
        case.means, case.dof, False, torch.ones(21), 21, torch.ones(21), torch.ones(22)
    )
    passes = Passes(case.features, classes, Options(**options), False)
    return describe(passes, Target.parse(case.target, case.features, 21))


def test_the_default_workspace_is_a_quarter_of_a_gpu(monkeypatch):
    def workspace(given, is_cuda):
        features = SimpleNamespace(is_cuda=is_cuda, device=torch.device("cuda:1"))
        return Passes(features, None, Options(workspace=given), True).workspace

    monkeypatch.setattr("student_ext.backends.passes._gpu_memory", {1: 80 << 30}.get)
    assert (workspace(None, True), workspace(None, False)) == (20 << 30, 256 << 20)
    assert workspace(1000, True) == 1000


@native_cpu
@pytest.mark.parametrize("field", interface.Inputs._fields)
@pytest.mark.parametrize("fault", ["short", "dtype", "freed", "strided"])
def test_the_extension_checks_each_tensor_itself(engine, field, fault):
    from student_ext.backends import native

    inputs, spec = described(make_case(target="mixed"), base="jnpl")
    tensor = getattr(inputs, field).clone()
    if fault == "freed":
        tensor.untyped_storage().resize_(8)
    else:
        changes = {"short": tensor[1:], "dtype": tensor.short()}
        tensor = changes.get(fault, tensor.repeat_interleave(2, -1)[..., ::2])
    loss, *saved = native.forward(inputs, spec, None)
    with pytest.raises(ValueError):
        native.backward(loss, inputs._replace(**{field: tensor}), saved, spec, (False,) * 3, None)


@pytest.mark.parametrize("bf16", [False, True])
@native_cpu
def test_the_compiler_is_told_the_extensions_sizes(engine, monkeypatch, bf16):
    monkeypatch.setattr(precision, "cpu_has_bf16", lambda: bf16)
    check_footprints(choice.kernels("native"))
    assert engine.calls


@native_cpu
def test_a_failed_allocation_is_out_of_memory(engine):
    if sys.platform != "linux" or "asan" in open("/proc/self/maps").read():  # noqa: SIM115
        pytest.skip("needs a limit on the address space")
    script = """
import resource, psutil, torch, student_ext
head = student_ext.StudentLoss(2000, 2, workspace=1 << 40)
loss = head(torch.randn(30_000, 2), torch.zeros(30_000).long())
limit = psutil.Process().memory_info().vms + (50 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
loss.backward()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "torch.OutOfMemoryError: CPU out of memory. The head asked for" in done.stderr


@native_cpu
def test_a_base_loss_without_a_kernel_fails_at_import(engine, monkeypatch):
    import importlib.util

    monkeypatch.setattr(interface, "TERMS", ("hinge", *interface.TERMS))
    spec = importlib.util.find_spec("student_ext.backends.native")
    with pytest.raises(ImportError, match="base losses"):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
    monkeypatch.setattr(bases, "NAMES", ("hinge", *bases.NAMES))
    with pytest.raises(KeyError, match="hinge"):
        bases.default("hinge", 10, "tempered")


def test_a_scheduled_margin_stays_out_of_cuda_graphs():
    for name, unsafe in [("", False), ("scheduled_", True)]:
        for direction in ("forward", "backward"):
            tags = getattr(torch.ops.student_ext, name + direction).default.tags
            assert (torch.Tag.cudagraph_unsafe in tags) == unsafe
    assert ops.scheduled_forward is not ops.forward


OPTIONS = {
    "base": st.sampled_from(bases.NAMES),
    "form": st.sampled_from(FORMS),
    "use_prior": st.booleans(),
    "margin": st.sampled_from([0.0, 0.5]),
    "label_smoothing": st.sampled_from([0.0, 0.2]),
    "reduction": st.sampled_from(["none", "sum", "mean"]),
    "workspace": st.sampled_from([1, 30_000, 1 << 28]),
}
CHANGES = st.one_of(
    st.tuples(st.just("nothing")),
    *(st.tuples(st.just("option"), st.just(name), value) for name, value in OPTIONS.items()),
    st.tuples(st.just("dtype"), st.sampled_from([torch.float32, torch.float64, torch.float16])),
    st.tuples(st.just("data"), st.sampled_from(["means", "raw_dof"]), st.sampled_from([-1, 40])),
    st.tuples(st.just("transposed")),
    st.tuples(st.just("frozen"), st.sampled_from(["means", "raw_dof"])),
)
BATCHES = st.fixed_dictionaries(
    {"rows": st.integers(1, 120), "target": st.sampled_from(TARGETS), "seed": st.integers(0, 9)}
)


def apply(head, kind, *arguments):
    if kind == "option":
        setattr(head, *arguments)
    elif kind == "dtype":
        head.to(*arguments)
    elif kind == "data":
        tensor = getattr(head, arguments[0])
        tensor.data = tensor.new_ones(len(tensor) + arguments[1], *tensor.shape[1:])
    elif kind == "transposed":
        head.means.data = head.means.data.T.contiguous().T
    elif kind == "frozen":
        getattr(head, arguments[0]).requires_grad_(False)


def step(head, case, between):
    features = case.features.repeat_interleave(2, 1)[:, ::2].requires_grad_()
    torch.manual_seed(0)
    loss = head(features, case.target)
    apply(head, *between)
    trained = [features, *(p for p in head.parameters() if p.requires_grad)]
    return loss, *torch.autograd.grad(loss.sum(), trained)


def test_any_sequence_of_changes_gives_eagers_result_or_an_error(fused):
    outcomes = []

    @settings(max_examples=6 if fused.backend == "triton" else 150, phases=["generate"])
    @given(st.sampled_from([3, 21, 90]), st.lists(st.tuples(CHANGES, BATCHES, CHANGES), max_size=4))
    def holds(classes, steps):
        head = StudentLoss(classes, 12, backend=fused.backend, device=fused.device)
        for before, batch, between in steps:
            apply(head, *before)
            case: Case = make_case(classes=classes, dim=12, **batch).to(fused.device)
            twin, dtype = copy.deepcopy(head), head.means.dtype
            twin.backend = "eager"
            damaging = (len(head.means), len(head.raw_dof)) != (classes, classes)
            damaging |= between[0] == "data" or (between[0] == "dtype" and between[1] != dtype)
            try:
                got = step(head, case, between)
            except (ValueError, RuntimeError):
                assert damaging
                return
            # Kernels that read a parameter through a copy are out of a later change's reach.
            want = step(twin, case, ("nothing",) if damaging else between)
            outcomes.append(damaging)
            assert max(map(error, got, want)) < (
                1e-2 if torch.float16 in (dtype, *between) else 1e-4
            )

    holds()
    assert False in outcomes and fused.calls
