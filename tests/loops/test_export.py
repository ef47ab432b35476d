"""The exported predictor gives the head's predictions, with none of this package's kernels."""

import pytest
import torch

from student_ext.export import Predictor
from tests import cases, oracle
from tests.loops.heads import head_of


def setting(form):
    """n runs from 0.1 to 10,000; one row is zero and one lies on its mean."""
    case = cases.make_case(9)
    case.features[0], case.features[1] = 0, case.means[0]
    head = head_of(case.but(dof=torch.logspace(-2, 4 if form == "paper" else 2, 21)), form=form)
    head.temperature.fill_(0.2)
    z = oracle.logits(case.features, head.means, head.dof, form)
    return head, case.features, z / 0.2


@pytest.mark.parametrize("form, k", [("tempered", None), ("paper", 3)])
def test_torch_export(tmp_path, form, k):
    head, x, z = setting(form)
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(Predictor(head, k), (x[:2],), dynamic_shapes=shapes)
    targets = [node.target for node in program.graph.nodes]
    assert {target.namespace for target in targets if hasattr(target, "namespace")} == {"aten"}
    torch.export.save(program, tmp_path / "head.pt2")
    loaded = torch.export.load(tmp_path / "head.pt2").module()
    for rows in (1, 9):
        got, want = loaded(x[-rows:]), z[-rows:].softmax(1)
        if k:
            assert torch.equal(got[1], want.topk(k).indices)
            got, want = got[0], want.topk(k).values
        assert cases.error(got, want) < 1e-5


@pytest.mark.parametrize("form", cases.FORMS)
def test_onnxruntime(tmp_path, form):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    head, x, z = setting(form)
    path, shapes = tmp_path / "head.onnx", ({0: "batch"},)
    program = torch.onnx.export(Predictor(head), (x[:2],), path, dynamic_shapes=shapes)
    assert {node.domain for node in program.model.graph} == {""}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for rows in (1, 9):
        got = torch.from_numpy(session.run(None, {"features": x[:rows].numpy()})[0])
        # Class by class: log(1 + u) would be off by 1e-3 where n is large.
        torch.testing.assert_close(got.double(), z[:rows].softmax(1), rtol=1e-4, atol=1e-30)


def test_the_predictor_is_a_frozen_copy():
    head, x, z = setting("paper")
    predictor = Predictor(head)
    head.reset_parameters()
    with torch.autocast("cpu"):
        got = predictor(x.view(3, 3, -1))
    assert not got.requires_grad and cases.error(got, z.softmax(1).view(3, 3, -1)) < 1e-5


def test_a_model_that_calls_the_head_exports_too():
    head, x, z = setting("paper")

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.head = head

        def forward(self, features):
            return self.head.probabilities(features)

    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(Model(), (x[:2],), dynamic_shapes=shapes)
    assert cases.error(program.module()(x), z.softmax(1)) < 1e-5


def test_a_half_predictor_takes_long_features():
    case = cases.make_case(50, dim=1024, wrong=0)
    head, features = head_of(case), (100 * case.features).half()
    assert cases.error(Predictor(head).half()(features), head.probabilities(features)) < 1e-2
