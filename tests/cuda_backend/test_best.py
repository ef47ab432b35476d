"""`topk` in one pass, which must keep float32's digits on the tensor cores."""

import pytest
import torch

from tests import oracle
from tests.cases import FORMS, error, make_case
from tests.cuda_backend.mock import kernels, on_cuda, run_twice
from tests.loops.heads import head_of
from tests.ptx import device
from tests.ptx.worker import ARCHITECTURES

pytestmark = pytest.mark.long
both_gpus = pytest.mark.parametrize("arch", ARCHITECTURES)
every_form = pytest.mark.parametrize("form", FORMS)
ONE_PASS = ["prepare", "split", "fused_best", "fold_best"]


def in_one_pass(head, features, k):
    launches = device.Launches()
    found = head.topk(features, k)
    assert kernels(launches) == ONE_PASS
    return found


def exact(head, features):
    z = oracle.logits(features, head.means, head.dof, head.form)
    z = z + oracle.prior(head.counts).log() if head.use_prior else z
    return (z / head.temperature).softmax(1)


def check_topk(head, features, k):
    got, top = run_twice(lambda: in_one_pass(head, features, k))
    want = exact(head, features).topk(k)
    assert torch.equal(top, want.indices)
    assert error(got, want.values) < 1e-5


@both_gpus
@pytest.mark.parametrize(
    ("rows", "classes", "dim", "k", "processors"),
    [
        (20, 300, 136, 3, 1),  # a head for which the loss takes wide tiles
        (1, 2, 3, 2, 1),
        (3, 8, 5, 8, 1),  # every class, and nothing from beyond them
        (127, 129, 21, 5, 1),  # around a band
        (129, 127, 65, 1, 1),
        (17, 520, 70, 8, 1),  # the ring goes round, within a slab and across them
        (260, 258, 9, 5, 132),  # the last of three parts has fewer classes than k
        (2, 4300, 8, 3, 132),  # more parts than lanes
    ],
    ids=str,
)
@on_cuda
def test_sizes_around_a_tile(engine, arch, rows, classes, dim, k, processors):
    case = make_case(rows, classes, dim)
    with device.using(processors=processors):
        check_topk(head_of(case, engine), case.features, k)


@every_form
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("raw_dof", [1, 90])
@on_cuda
def test_forms_dtypes_and_a_temperature(engine, form, dtype, raw_dof):
    case = make_case(12, 300).cast(torch.bfloat16, dtype)
    head = head_of(case.but(dof=case.dof * raw_dof), engine, form=form)
    head.temperature.fill_(0.5)
    if form == "tempered":
        head.counts, head.use_prior = torch.arange(300) ** 2, True
    with torch.autocast("cpu", torch.bfloat16):
        check_topk(head, case.features, 5)


@both_gpus
@every_form
@pytest.mark.parametrize("spread", [0.05, 0.5])
@on_cuda
def test_the_widest_features_next_to_a_mean(engine, arch, form, spread):
    """Large cosines lose the most where sums are cut off, and the least n shows it best."""
    case = make_case(8, 100, 1024, spread=spread)
    head = head_of(case.but(dof=torch.zeros(100)), engine, form=form)
    got, top = in_one_pass(head, case.features, 5)
    want = exact(head, case.features).gather(1, top)
    assert error(got, want) < 2e-5 and (got / want - 1).abs().max() < 2e-4


@both_gpus
@pytest.mark.parametrize("processors", [1, 132])
@on_cuda
def test_ties_and_nan_are_as_through_memory(engine, arch, processors):
    case = make_case(4, 600, 8)
    equal = [2, 3, 4, 10, 127, 128, 599]  # in one thread, lane, slab and part, and in others
    case.means[equal], case.dof[:] = case.features[0], 0.5
    case.features[1], case.features[2] = 0, torch.nan
    head = head_of(case, engine)
    with device.using(processors=processors):
        p, top = in_one_pass(head, case.features, 7)
        assert top[:3].tolist() == [equal, [*range(7)], [*range(7)]]
        assert p[2].isnan().all() and error(p[1], torch.full((7,), 1 / 600)) < 1e-5
        for spoilt in (head.means.data[3], head.raw_dof.data[128:]):
            spoilt.fill_(torch.nan)
            p, top = in_one_pass(head, case.features, 7)
            assert p.isnan().all() and torch.equal(top, head.topk(case.features, 9)[1][:, :7])
    assert "best" in kernels(engine.calls)


@both_gpus
@on_cuda
def test_no_cosine_is_stored(engine, arch):
    """Wherever they were made, a kernel would have to read them."""
    case = make_case(256, 2048, 8)
    head, cosines = head_of(case, engine), 256 * 2048
    with device.using(processors=2):
        in_one_pass(head, case.features, 5)
        assert sum(launch.read for launch in engine.calls) < cosines  # in bytes
        assert sum(launch.written for launch in engine.calls) < cosines
        head.topk(case.features, 9)
    assert max(launch.read for launch in engine.calls) >= 4 * cosines


@pytest.mark.parametrize(
    ("rows", "dim", "k", "workspace"),
    [(3, 8, 9, 1 << 28), (3, 1025, 2, 1 << 28), (200, 8, 2, 20_000), (0, 8, 2, 1 << 28)],
    ids=["k", "dim", "workspace", "no rows"],
)
@on_cuda
def test_beyond_its_limits(engine, rows, dim, k, workspace):
    case = make_case(rows, 20, dim)
    head = head_of(case, engine, workspace=workspace)
    assert error(head.topk(case.features, k)[0], exact(head, case.features).topk(k).values) < 1e-5
    assert "fused_best" not in kernels(engine.calls)


@on_cuda
def test_each_run_of_classes_takes_one_pass(engine):
    case = make_case(9, 700, 24)
    head = head_of(case, engine, workspace=1 << 17)
    got, top = head.topk(case.features, 5)
    want = exact(head, case.features).topk(5)
    assert torch.equal(top, want.indices) and error(got, want.values) < 1e-5
    assert kernels(engine.calls) == 3 * ONE_PASS
