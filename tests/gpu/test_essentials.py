"""Few enough for compute-sanitizer: both sizes of tile, a graph, and short training runs."""

import copy

import pytest
import torch
import torch.nn.functional as F

from student_ext import RowAdam, StudentLoss
from tests.cases import check, error, make_case

pytestmark = pytest.mark.long


@pytest.mark.parametrize(
    ("target", "dtype", "options"),
    [
        ("plain", torch.bfloat16, {}),
        ("plain", torch.bfloat16, {"workspace": 6 << 20}),
        ("mixed", torch.float16, {"reduction": "none"}),
        ("plain", torch.float32, {}),
    ],
    ids=["bf16", "bf16 in chunks", "fp16 mixed", "fp32"],
)
def test_large_tiles(fused, large, target, dtype, options):
    check(fused, make_case(*large, target, ignored=1).cast(dtype), **options)


def test_small_tiles(fused):
    check(fused, make_case(33, 50, 136, ignored=1).cast(torch.bfloat16))


def test_flash(fused, large):
    check(fused, make_case(*large[:2], 136, "mixed", ignored=1).cast(torch.bfloat16))


def test_topk(fused, large):
    case = make_case(*large).to(fused.device)
    head = StudentLoss(*large[1:], backend=fused.backend, device=fused.device).eval()
    head.init_from_linear(case.means)
    features = case.features.bfloat16()
    want = head.probabilities(features.float())
    found, classes = head.topk(features, 3)
    assert error(found, want.topk(3).values) < 1e-2
    assert error(found, want.gather(1, classes)) < 1e-2


@pytest.mark.parametrize("negatives", [None, 2000])
def test_steps_replayed_from_a_graph(fused, large, negatives):
    if fused.device != "cuda":
        pytest.skip("needs a GPU")
    batches = [make_case(*large, seed=seed).cast(torch.bfloat16).to("cuda") for seed in range(3)]
    graphed = StudentLoss(*large[1:], backend=fused.backend, negatives=negatives, device="cuda")
    plain = copy.deepcopy(graphed)

    def step(head, features, labels):
        leaves = [features.detach().requires_grad_(), *head.parameters()]
        loss = head(leaves[0], labels)
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    static = batches[0].features, batches[0].target
    # Under compute-sanitizer autograd remembers the warm-up's stream, so the capture takes it too.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(graphed, *static)
    with torch.cuda.graph(graph, stream=stream):
        got = step(graphed, *static)
    for seed, batch in enumerate(batches[1:]):
        static[0].copy_(batch.features)
        static[1].copy_(batch.target)
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        assert max(map(error, got, step(plain, batch.features, batch.target))) < 1e-6
    before = got[2].clone()
    graph.replay()
    assert torch.equal(got[2], before) == (negatives is None)  # each replay draws its own classes
    assert fused.calls


def accuracy_after_training(backend, device, **options):
    """On 100 clusters among 1,000 classes, with a fifth of the training labels wrong."""
    torch.manual_seed(0)
    classes, width, batch = 100, 32, 256
    with torch.device(device):
        centres, truth = torch.randn(classes, width), torch.randint(classes, (41, batch))
        inputs = F.embedding(truth, centres) + 0.5 * torch.randn(*truth.shape, width)
        labels = torch.where(torch.rand(truth.shape) < 0.2, truth.roll(1, 1), truth)
        body = torch.nn.Linear(width, 136)
        head = StudentLoss(10 * classes, 136, backend=backend, **options)
    optimizers = [torch.optim.Adam(body.parameters(), 0.01)]
    optimizers += [RowAdam(head.parameters(), 0.01, backend=backend)]
    for x, y in zip(inputs[1:], labels[1:], strict=True):
        with torch.autocast(device, torch.bfloat16):
            loss = head(body(x), y)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return (head.logits(body(inputs[0])).argmax(1) == truth[0]).float().mean().item()


@pytest.mark.parametrize(
    "options", [{}, {"negatives": 500, "sparse": True}], ids=["exact", "sampled"]
)
def test_a_training_run(fused, options):
    if fused.interpreted:
        pytest.skip("too slow in the interpreter")
    assert accuracy_after_training(fused.backend, fused.device, **options) > 0.9
    assert fused.calls
