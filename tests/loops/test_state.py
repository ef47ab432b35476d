"""However a head is copied, stored or moved, its form stays with its parameters."""

import copy
import io
import pickle
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.optim import swa_utils

from student_ext import StudentLoss, bases, distributed
from tests import cases, oracle
from tests.loops.heads import Model, head_of

STORED = Path(__file__).parent / "stored"  # written by commit 909f03e, in format version 2
COUNTS = torch.arange(21) ** 4 + 1  # beyond the range and the digits of half precision
CASE = cases.make_case()
WEIGHT = torch.linspace(0.5, 2, 21)


def trained(form="paper"):
    head = head_of(CASE, form=form, weight=WEIGHT)
    if form == "tempered":
        head.counts, head.use_prior = COUNTS, True
    head.temperature.fill_(0.25)
    return head


def blank(device=None):
    return StudentLoss(21, 24, weight=torch.ones(21), device=device)


def assert_same(got, want):
    assert (got.form, got.use_prior) == (want.form, want.use_prior)
    assert torch.equal(got.counts, want.counts)
    assert torch.equal(got.probabilities(CASE.features), want.probabilities(CASE.features))
    assert torch.equal(got(CASE.features, CASE.target), want(CASE.features, CASE.target))


def through_torch_save(head):
    file, loaded = io.BytesIO(), blank()
    torch.save(head.state_dict(), file)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    return loaded


def through_safetensors(head):
    safetensors, loaded = pytest.importorskip("safetensors.torch"), blank()
    loaded.load_state_dict(safetensors.load(safetensors.save(head.state_dict())))
    return loaded


def assigned_on_meta(head):
    loaded = blank("meta")
    loaded.load_state_dict(copy.deepcopy(head.state_dict()), assign=True)
    return loaded.to("cpu")


def through_accelerate(head):
    accelerate = pytest.importorskip("accelerate")
    with tempfile.TemporaryDirectory() as folder:
        accelerate.Accelerator(cpu=True).save_model(Model(head), folder)
        with accelerate.init_empty_weights():
            empty = Model(blank())
        return accelerate.load_checkpoint_and_dispatch(empty, folder, {"": "cpu"}).head


def cast_to_half(head):
    loaded, state = blank(), head.state_dict()
    loaded.load_state_dict({**state, "_extra_state": state["_extra_state"].bfloat16()})
    return loaded


def pickled(head):
    return pickle.loads(pickle.dumps(head))


@pytest.mark.parametrize(
    "route",
    [
        through_torch_save,
        through_safetensors,
        assigned_on_meta,
        through_accelerate,
        cast_to_half,
        pickled,
        copy.deepcopy,
        torch.inference_mode()(copy.deepcopy),
    ],
)
@pytest.mark.parametrize("form", ["paper", "tempered"])
def test_a_copy_is_the_same_and_independent(route, form):
    head = trained(form)
    other = route(head)
    with torch.no_grad():
        assert_same(other, head)
    other.form = "bounded"
    assert (head.form, other.form) == (form, "bounded")


def test_format_version_1_loads():
    state = {
        "means": torch.tensor([[1.0, 0.0], [0.0, 2.0], [-1.0, 1.0]]),
        "raw_dof": torch.tensor([0.5, -2.0, 3.0]),
        "temperature": torch.tensor(0.5),
    }
    x = torch.tensor([[1.0, 2.0]])
    for index, form, n in [(0, "bounded", [0.35, 4.1, 9.1]), (1, "paper", [0.6, 2.1, 3.1])]:
        head = StudentLoss(3, 2, form=cases.FORMS[2 - 2 * index])
        head.load_state_dict({**state, "_extra_state": torch.tensor([1, index])})
        want = (oracle.logits(x, state["means"], torch.tensor(n), form) / 0.5).softmax(1)
        assert head.form == form and cases.error(head.probabilities(x), want) < 1e-5
        assert head.state_dict()["_extra_state"].tolist() == [3, index]


def through_a_raw_checkpoint(head, folder, key=None):
    state = head.state_dict()
    dcp.load({key: state} if key else state, checkpoint_id=folder, no_dist=True)
    head.load_state_dict(state)


def test_format_version_1_loads_from_a_raw_checkpoint(tmp_path):
    old, head = trained("paper"), StudentLoss(21, 24, form="bounded", weight=WEIGHT)
    state = {**old.state_dict(), "_extra_state": torch.tensor([1, 1])}
    assert set(state) == {"means", "raw_dof", "temperature", "weight", "_extra_state"}
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    through_a_raw_checkpoint(head, tmp_path)
    assert_same(head, old)


@pytest.mark.parametrize("route", ["state dict", "checkpoint", "raw checkpoint"])
def test_format_version_2_predicts_as_it_did(route):
    read = pytest.importorskip("safetensors.torch").load_file
    want = read(STORED / "expected_v2.safetensors")
    head = StudentLoss(6, 8, form="tempered" if route == "raw checkpoint" else "bounded")
    if route == "state dict":
        head.load_state_dict(read(STORED / "head_v2.safetensors"))
    elif route == "checkpoint":
        optimizer = torch.optim.Adam(head.parameters())
        assert distributed.load(STORED / "checkpoint_v2", head, optimizer) == {"epoch": 3}
        assert optimizer.state[head.means]["step"] == 10
    else:
        through_a_raw_checkpoint(head, STORED / "checkpoint_v2", "model")
    saved_again = StudentLoss(6, 8)
    saved_again.load_state_dict(head.state_dict())
    for one in (head, saved_again):
        assert torch.equal(one.counts, want["counts"])
        torch.testing.assert_close(one.probabilities(want["features"]), want["probabilities"])
        one.use_prior = True
        torch.testing.assert_close(one.probabilities(want["features"]), want["with_prior"])


def test_a_new_state_dict_replaces_all_of_an_old_one():
    read = pytest.importorskip("safetensors.torch").load_file
    head, new, x = StudentLoss(6, 8, use_prior=True), StudentLoss(6, 8), torch.randn(4, 8)
    head.load_state_dict(read(STORED / "head_v2.safetensors"))
    assert head.use_prior  # which version 2 does not store
    head.load_state_dict(new.state_dict())
    assert head.options == new.options and not head.counts.any()
    assert torch.equal(head.logits(x), new.logits(x))


@pytest.mark.parametrize("record", [[4, 0], [3, 3], [2, 3], [1, -1]])
def test_an_unknown_record_is_refused(record):
    with pytest.raises(ValueError, match="format version"):
        blank().load_state_dict({**trained().state_dict(), "_extra_state": torch.tensor(record)})


def test_a_state_dict_without_the_form_is_refused():
    state = trained().state_dict()
    del state["_extra_state"]
    with pytest.raises(RuntimeError, match="_extra_state"):
        blank().load_state_dict(state)


def timm_ema(model, kind="ModelEmaV3", **options):
    ema = getattr(pytest.importorskip("timm.utils"), kind)(model, decay=0.5, **options)
    return ema.module, ema.update


def torch_ema(model, **options):
    average = swa_utils.get_ema_multi_avg_fn(0.5)
    ema = swa_utils.AveragedModel(model, multi_avg_fn=average, **options)
    ema.update_parameters(model)
    return ema.module, ema.update_parameters


@pytest.mark.parametrize(
    "make, options",
    [
        (timm_ema, {}),
        (timm_ema, {"kind": "ModelEmaV2"}),
        (timm_ema, {"exclude_buffers": True}),
        (torch_ema, {}),
        (torch_ema, {"use_buffers": True, "device": "cpu"}),
    ],
)
@pytest.mark.parametrize("form", ["paper", "tempered"])
def test_an_average_follows_the_parameters(make, options, form):
    model = Model(trained(form))
    average, update = make(model, **options)
    with torch.no_grad():
        model.head.means += 1
        want = model.head.means - 1 / 4
    update(model)
    update(model)
    torch.testing.assert_close(average.head.means, want)
    z = oracle.logits(CASE.features, want, model.head.dof, form)
    if form == "tempered":
        assert torch.equal(average.head.counts, COUNTS)
        z += oracle.prior(COUNTS).log()
    assert cases.error(average.head.logits(CASE.features), z) < 1e-5
    assert through_torch_save(average.head).form == form


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_to(engine, dtype):
    head, case = trained().to(engine.device, dtype), CASE.to(engine.device)
    head.backend = engine.backend
    loss = head(case.features.to(dtype), case.target)
    loss.backward()
    assert head.form == "paper" and head.means.grad.dtype == head.weight.dtype == dtype
    want = trained().to(dtype).double()(CASE.features.to(dtype).double(), CASE.target)
    assert cases.error(loss, want) < cases.TOLERANCE[dtype] and engine.calls


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_prior_survives_half_precision(dtype):
    head = through_torch_save(trained("tempered").to(dtype))
    assert head.use_prior and torch.equal(head.counts, COUNTS)


def test_another_form_has_no_counts():
    head = trained("tempered")
    head.form = "bounded"
    assert "tally" not in head.state_dict()
    head.form = "tempered"
    assert "tally" in head.state_dict() and not head.counts.any()


@pytest.mark.parametrize("by_context", [False, True])
@pytest.mark.parametrize(
    "options", [{"form": "paper", "weight": WEIGHT}, {"counts": COUNTS, "use_prior": True}]
)
def test_meta_construction_equals_ordinary_construction(by_context, options):
    with torch.device("meta" if by_context else "cpu"):
        head = StudentLoss(21, 24, device=None if by_context else "meta", **options)
    assert all(tensor.is_meta for tensor in (*head.parameters(), *head.buffers()))
    head = copy.deepcopy(head).to_empty(device="cpu")
    torch.manual_seed(1)
    head.reset_parameters()
    torch.manual_seed(1)
    ordinary = StudentLoss(21, 24, **options)
    assert_same(head, ordinary)
    assert head.state_dict().keys() == ordinary.state_dict().keys()


def test_a_tempered_head_starts_short_and_the_others_xavier_uniform():
    lengths = StudentLoss(2000, 50).means.norm(dim=1)
    assert lengths.mean().item() == pytest.approx(1e-4, rel=0.01)
    head = StudentLoss(2000, 50, form="bounded")
    for parameter, width in ((head.means, 50), (head.raw_dof, 1)):
        want = torch.nn.init.xavier_uniform_(torch.empty(2000, width))
        assert parameter.abs().max().item() == pytest.approx(want.abs().max().item(), rel=0.01)


def test_options_are_checked_when_assigned():
    head = StudentLoss(5, 4)
    head.base, head.margin = bases.GCE(0.5), 0.3
    with pytest.raises(ValueError, match="form"):
        head.form = "printed"
    assert repr(head) == "StudentLoss(5, 4, base=GCE(q=0.5), margin=0.3)"
