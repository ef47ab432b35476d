"""The head inside the usual kinds of training step."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from student_ext import RowAdam, StudentLoss, bases
from tests import cases
from tests.loops.heads import Model, head_of, take_gradients


def setting(engine, rows=12, **options):
    case = cases.make_case(rows).to(engine.device)
    return Model(head_of(case, engine, **options)), case.features, case.target


def worst(got, want):
    return max(cases.error(a, b) for a, b in zip(got, want, strict=True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_scaler(engine, dtype):
    model, x, y = setting(engine)
    model(x, y).backward()
    want = take_gradients(model)
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.amp.GradScaler(engine.device),
    )

    def step(inputs):
        with torch.autocast(engine.device, dtype):
            loss = model(inputs, y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return take_gradients(model)

    before = model.head.means.clone()
    step(x * torch.inf)
    assert torch.equal(model.head.means, before) and scaler.get_scale() == 32768
    assert worst(step(x), want) < 1e-2
    assert not torch.equal(model.head.means, before) and len(engine.calls) == 3


def test_accumulated_gradients_are_those_of_the_whole_batch(engine):
    model, x, y = setting(engine)
    model(x, y).backward()
    want = take_gradients(model)
    for inputs, labels in zip(x.chunk(3), y.chunk(3), strict=True):
        (model(inputs, labels) / 3).backward()
    assert worst(take_gradients(model), want) < 1e-5 and len(engine.calls) == 4


@pytest.mark.parametrize("options", [{}, {"base": "jnpl"}, {"negatives": 14}], ids=str)
@pytest.mark.parametrize("reentrant", [False, True])
def test_two_checkpointed_calls_in_a_step(engine, reentrant, options):
    model, x, y = setting(engine, **options)
    other, batches = copy.deepcopy(model), [(x.requires_grad_(), y), (x, y.flip(0))]
    torch.manual_seed(1)
    sum(other(*batch) for batch in batches).backward()
    want = take_gradients(other)
    torch.manual_seed(1)
    loss = sum(checkpoint(model, *batch, use_reentrant=reentrant) for batch in batches)
    torch.manual_seed(2)  # the second pass must draw as the first did
    loss.backward()
    assert worst(take_gradients(model), want) < 1e-6 and len(engine.calls) == 6


def test_two_compiled_calls_before_one_backward_pass(fused):
    torch.compiler.reset()
    model, x, y = setting(fused)
    results = []
    for function in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        (function(x, y) + function(x, y.flip(0))).backward()
        results.append(take_gradients(model))
    assert worst(*results) < 1e-5 and len(fused.calls) == 4


def test_a_compiled_model_follows_batch_sizes_and_options(fused):
    torch.compiler.reset()
    model, x, y = setting(fused)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for rows, form in [(12, "paper"), (7, "paper"), (5, "paper"), (5, "bounded")]:
        model.head.form = form
        model(x[:rows], y[:rows]).backward()
        want, calls = take_gradients(model), len(fused.calls)
        with torch.compiler.set_stance(
            "fail_on_recompile" if (rows, form) == (5, "paper") else "default"
        ):
            compiled(x[:rows], y[:rows]).backward()
        assert worst(take_gradients(model), want) < 1e-5 and len(fused.calls) > calls


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("backend", ["auto", "eager"])
def test_a_whole_step_in_a_cuda_graph(backend):
    batches = [cases.make_case(12, seed=seed).to("cuda") for seed in range(5)]
    graphed = Model(head_of(batches[0], device="cuda", backend=backend))
    plain = copy.deepcopy(graphed)
    optimizers = {m: torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (graphed, plain)}

    def step(model, x, y):
        optimizers[model].zero_grad()
        model(x, y).backward()
        optimizers[model].step()

    x, y = batches[0].features.clone(), batches[0].target.clone()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(graphed, x, y)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(graphed, x, y)
    for batch in batches[1:]:
        x.copy_(batch.features)
        y.copy_(batch.target)
        graph.replay()
    for batch in batches:
        step(plain, batch.features, batch.target)
    assert worst(graphed.parameters(), plain.parameters()) < 1e-5


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("engine", ["native-cuda", "triton-cuda"], indirect=True)
def test_a_cuda_graph_of_a_sampled_step_draws_anew(engine):
    case = cases.make_case(8, 3000, 8).to("cuda")
    head = head_of(case, engine, negatives=100, sparse=True)
    optimizer = RowAdam(head.parameters(), backend=engine.backend)
    head.find_rivals()

    def step():
        optimizer.zero_grad()
        head(case.features, case.target).backward()
        optimizer.step()

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        step()
    for _ in range(4):
        graph.replay()
    updates = optimizer.state[head.means]["step"]
    assert updates.sum() == 500 and (updates > 0).sum() > 300


def test_padded_sequences_are_their_labelled_rows(engine):
    model, x, y = setting(engine)
    model(x[:9], y[:9]).backward()
    want = take_gradients(model)
    y[9:] = -100
    model(x.view(3, 4, -1), y.view(3, 4)).backward()
    assert worst(take_gradients(model), want) < 1e-5 and len(engine.calls) == 2


@pytest.mark.parametrize("target", cases.TARGETS)
def test_a_custom_base_runs_eagerly(target):
    case = cases.make_case(target=target)
    custom = head_of(case, base=lambda log_p: (1 - log_p.exp() ** 0.7) / 0.7)
    built_in = head_of(case, base=bases.GCE(0.7))
    losses = [head(case.features, case.target) for head in (custom, built_in)]
    sum(losses).backward()
    assert (
        worst([losses[0], *take_gradients(custom)], [losses[1], *take_gradients(built_in)]) < 1e-4
    )
    assert custom.backend_for(case.features) == "eager"


def test_means_from_a_linear_layer_predict_as_it_does():
    linear, head, x = torch.nn.Linear(16, 7, bias=False), StudentLoss(7, 16), torch.randn(50, 16)
    linear.weight.data = F.normalize(linear.weight.data)
    head.init_from_linear(linear)
    assert torch.equal(head.topk(x)[1][:, 0], linear(x - x.mean(1, keepdim=True)).argmax(1))
    assert head.means.data_ptr() != linear.weight.data_ptr()
    with pytest.raises(ValueError, match=r"\(7, 16\).*\(16, 7\)"):
        head.init_from_linear(linear.weight.T)


def test_means_from_features_are_the_class_averages():
    head, x = StudentLoss(4, 8), torch.randn(2, 3, 8).half()
    labels, before = torch.tensor([[0, 2, 2], [-100, 0, 2]]), head.means.clone()
    head.init_from_features(x, labels)
    for k in (0, 2):
        rows = x[labels == k].float()
        want = F.normalize(F.normalize(rows - rows.mean(1, keepdim=True)).mean(0), dim=0)
        torch.testing.assert_close(F.normalize(head.means[k], dim=0), want)
    assert torch.equal(head.means[1::2], before[1::2])
    assert head.raw_dof[0] == head.raw_dof[2] > 0
    assert torch.equal(head.topk(head.means[::2])[1][:, 0], torch.tensor([0, 2]))


@pytest.mark.parametrize("method", ["init_from_features", "calibrate"])
@pytest.mark.parametrize(
    "value, label, words", [(torch.nan, 0, "NaN"), (1.0, 4, "label 4"), (1.0, -100, "has a label")]
)
def test_bad_data_leaves_the_head_as_it_was(method, value, label, words):
    head = StudentLoss(4, 8)
    before = copy.deepcopy(head.state_dict())
    with pytest.raises(ValueError, match=words):
        getattr(head, method)(torch.full((3, 8), value), torch.full((3,), label))
    torch.testing.assert_close(head.state_dict(), before)
