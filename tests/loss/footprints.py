"""The sizes that torch.compile is told, against those that a forward pass returns."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from student_ext.backends.passes import Passes
from student_ext.loss.classes import Classes
from student_ext.loss.options import Options
from student_ext.loss.targets import Target
from tests.cases import FORMS, TARGETS, describe, make_case

SIZES = {"rows": st.integers(1, 70), "classes": st.integers(2, 300), "dim": st.integers(1, 300)}
OPTIONS = {
    "base": st.sampled_from(["ce", "jnpl"]),
    "form": st.sampled_from([*FORMS, "tempered"]),
    "reduction": st.sampled_from(["none", "mean"]),
    "workspace": st.sampled_from([1, 30_000, 300_000, 1 << 28]),
}


def check_footprints(backend, device="cpu"):
    @settings(max_examples=100)
    @given(
        st.fixed_dictionaries(SIZES | {"target": st.sampled_from(TARGETS)}),
        st.sampled_from([torch.bfloat16, torch.float32, torch.float64]),
        st.fixed_dictionaries(OPTIONS),
        st.booleans(),
    )
    def holds(sizes, dtype, options, keep):
        case, total = make_case(**sizes).cast(dtype).to(device), sizes["classes"]
        classes = Classes(case.means, case.dof, False, None, total)
        passes = Passes(case.features, classes, Options(**options), dtype.itemsize == 2)
        inputs, spec = describe(passes, Target.parse(case.target, case.features, total))
        spec = spec._replace(keep=int(keep))
        told, got = backend.allocate(inputs, spec), backend.forward(inputs, spec, None)
        assert [(t.shape, t.dtype) for t in told] == [(t.shape, t.dtype) for t in got]

    holds()
