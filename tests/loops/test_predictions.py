"""Predictions against the float64 oracle, their memory, and the temperature."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile

from student_ext import StudentLoss, calibration
from student_ext.loss import logits
from tests import cases, oracle
from tests.loops.heads import head_of

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def exact_logits(head, features):
    return oracle.logits(features, head.means, head.dof, head.form)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", cases.FORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("raw_dof", [1, 90])
def test_logits_probabilities_and_distances(device, form, dtype, raw_dof):
    case = cases.make_case(12, ignored=2).cast(dtype).to(device)
    head = head_of(case.but(dof=case.dof * raw_dof), form=form, device=device)
    head.temperature.fill_(0.5)
    x, y = case.features.view(3, 4, -1), case.target.view(3, 4)
    z = exact_logits(head, x)
    d = oracle.distances(x.cpu().double(), case.means.cpu().double(), form)
    d = d.gather(2, y.cpu().clamp(min=0)[..., None])[..., 0] * (y.cpu() >= 0)
    tolerance = 1e-9 if dtype == torch.float64 else 1e-5
    with torch.autocast(device, torch.bfloat16):
        assert cases.error(head.logits(x), z) < tolerance
        assert cases.error(head.probabilities(x), (z / 0.5).softmax(-1)) < tolerance
        assert cases.error(head.topk(x, 3)[0], (z / 0.5).softmax(-1).topk(3).values) < tolerance
        assert cases.error(head.center_distance(x, y), d) < tolerance


@pytest.mark.parametrize("target", ["mixed", "dense"])
def test_center_distance_takes_the_strongest_label(target):
    case = cases.make_case(target=target)
    head, labels = head_of(case), oracle.dense(case.target, 21, -100)[0].argmax(1)
    got = head.center_distance(case.features, case.target)
    assert got.requires_grad and torch.equal(got, head.center_distance(case.features, labels))


@settings(max_examples=40)
@given(
    st.integers(0, 9),
    st.integers(2, 70),
    st.integers(1, 70),
    st.sampled_from([1, 40_000, 1 << 20]),
    st.sampled_from(cases.FORMS),
)
def test_topk_is_the_top_of_the_probabilities(rows, classes, k, workspace, form):
    case, k = cases.make_case(rows, classes).cast(torch.float64), min(k, classes)
    head = head_of(case, form=form, workspace=workspace)
    head.temperature.fill_(0.3)
    got, want = head.topk(case.features, k), (exact_logits(head, case.features) / 0.3).softmax(1)
    assert cases.error(got[0], want.topk(k).values) < 1e-9
    assert torch.equal(got[1], want.topk(k).indices)


@pytest.mark.parametrize(("k", "workspace"), [(1, 1 << 28), (5, 1 << 28), (5, 70_000)])
def test_topk_runs_the_kernels_and_may_use_the_counts(fused, monkeypatch, k, workspace):
    case, counts = cases.make_case(12, 300).to(fused.device), torch.arange(300) ** 2
    head = head_of(case, fused, workspace=workspace)
    head.counts = counts
    head.temperature.fill_(0.7)
    monkeypatch.delattr(logits, "best")  # the way without kernels
    for head.use_prior in (False, True):
        z = exact_logits(head, case.features) + head.use_prior * oracle.prior(counts).log()
        got, want = head.topk(case.features, k), (z / 0.7).softmax(1).topk(k)
        assert cases.error(got[0], want.values) < 1e-4 and torch.equal(got[1].cpu(), want.indices)
        assert cases.error(head.probabilities(case.features), (z / 0.7).softmax(1)) < 1e-5
        rank = (z > z.gather(1, case.target.cpu()[:, None])).sum(1)
        assert torch.equal(head.label_rank(case.features, case.target).cpu(), rank)


def test_topk_of_more_rows_than_a_block():
    case = cases.make_case(logits._ROWS + 3, 5, 4)
    head = head_of(case, backend="eager")
    want = exact_logits(head, case.features).softmax(1).topk(2).values
    assert cases.error(head.topk(case.features, 2)[0], want) < 1e-5


@pytest.mark.parametrize("k, error", [(0, ValueError), (6, ValueError), (2.0, TypeError)])
def test_a_bad_k(k, error):
    with pytest.raises(error, match=f"k must .* {k}"):
        StudentLoss(5, 4).topk(torch.ones(1, 4), k)


def peak_bytes(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = call()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return result, torch.tensor(changes).cumsum(0).max().item()


@pytest.mark.parametrize("rows, classes, dim", [(32, 1_000_000, 8), (1, 200_000, 2)])
def test_topk_stays_within_the_workspace(rows, classes, dim):
    head = StudentLoss(classes, dim, workspace=16 << 20)
    x = torch.randn(rows, dim)
    (p, top), peak = peak_bytes(lambda: head.topk(x, 5))
    assert 1 << 20 < peak <= head.workspace
    want = exact_logits(head, x[:1]).softmax(1)
    assert cases.error(p[:1], want.topk(5).values) < 1e-4
    assert cases.error(p[:1], want.gather(1, top[:1])) < 1e-4


@pytest.mark.parametrize("method", ["calibrate", "label_rank"])
def test_other_predictions_stay_within_the_workspace(method):
    case = cases.make_case(200, 5000, 8)
    head = head_of(case, workspace=1 << 20, backend="eager")
    _, peak = peak_bytes(lambda: getattr(head, method)(case.features, case.target))
    assert peak <= head.workspace


@pytest.mark.parametrize("form", cases.FORMS)
def test_label_rank(engine, form):
    case = cases.make_case(12, 150, ignored=2).to(engine.device)
    head, labels = head_of(case, engine, form=form, workspace=1), case.target.cpu()
    z = exact_logits(head, case.features)
    want = (z > z.gather(1, labels.clamp(min=0)[:, None])).sum(1) * (labels >= 0)
    got = head.label_rank(case.features.view(3, 4, -1), case.target.view(3, 4))
    assert torch.equal(got.cpu(), want.view(3, 4)) and want.max() > 5
    assert bool(engine.calls) == (engine.backend != "eager")
    assert head.label_rank(case.features[:0], case.target[:0]).shape == (0,)


@pytest.mark.parametrize("form", cases.FORMS)
@pytest.mark.parametrize("truth", [0.1, 3.0])
def test_calibrate_finds_the_temperature_that_made_the_labels(form, truth):
    case = cases.make_case(3000, 40, spread=2)
    head = head_of(case, form=form, workspace=1)
    z = exact_logits(head, case.features)
    labels = (z / truth).softmax(1).multinomial(1)[:, 0]
    labels[:100] = -100

    def error():
        p, top = head.topk(case.features[100:])
        return calibration.calibration_error(p[:, 0], top[:, 0] == labels[100:])

    before, found = error(), head.calibrate(case.features, labels)
    assert head.temperature.item() == pytest.approx(found) == pytest.approx(truth, rel=0.15)
    lower, best, higher = (F.cross_entropy(z / (found * f), labels) for f in (0.999, 1, 1.001))
    assert lower > best < higher and error() < before / 2
    assert head.calibrate(case.features, labels) == found


def test_calibrate_without_a_mistake_in_the_data_stays_finite():
    case = cases.make_case(50, spread=0.1, wrong=0)
    head = head_of(case)
    assert 0.01 <= head.calibrate(case.features, case.target) < 0.3
    assert 0.999 < head.topk(case.features)[0].min() <= 1


def test_calibration_error():
    confidence, correct = torch.tensor([1.0, 0.8, 0.3, 0.1]), torch.tensor([1, 0, 1, 0]).bool()
    assert calibration.calibration_error(confidence, correct, 2) == pytest.approx((0.8 + 0.6) / 4)
    with pytest.raises(ValueError, match="shape"):
        calibration.calibration_error(confidence, correct[:2])


@pytest.mark.parametrize("dim, centred", [(7, False), (8, True)])
def test_short_means_and_shifted_features(engine, dim, centred):
    case = cases.make_case(12, dim=dim).to(engine.device)
    lengths = torch.logspace(-4, 0, 21, device=engine.device)[:, None]
    head = head_of(case.but(means=F.normalize(case.means) * lengths), engine)
    want = exact_logits(head, case.features).softmax(1).topk(3)
    p, top = head.topk(case.features, 3)
    assert cases.error(p, want.values) < 1e-4 and torch.equal(top[:, 0].cpu(), want.indices[:, 0])
    assert (cases.error(head.topk(case.features + 2, 3)[0], p) < 1e-4) == centred
