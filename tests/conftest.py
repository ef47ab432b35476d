import importlib.util
import json
import os
from pathlib import Path

import hypothesis
import pytest
import torch

GPU = torch.cuda.is_available()
if not GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before Triton is first imported
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

ENGINES = ["eager-cpu", "native-cpu"]
ENGINES += ["eager-cuda", "native-cuda", "triton-cuda"] if GPU else ["triton-cpu"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_plans():
    """Some tests replace what a plan depends on, such as the choice of backend."""
    from student_ext.head import call

    call._PLANS.clear()


@pytest.fixture
def shared_data():
    """Real data and the authors' reference values, which are not part of a clone."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("STUDENT_EXT_DATA", default))

    def find(name):
        if not (folder / name).exists():
            pytest.skip(f"{name} is absent; STUDENT_EXT_DATA names its folder")
        return folder / name

    return find


def _engine(name, monkeypatch):
    from student_ext import backends
    from student_ext.loss import eager
    from tests.cases import Engine

    backend, device = name.split("-")
    # Only an install that left a backend out on purpose excuses it. A broken one must fail.
    reason = backends.why_missing(backend, device)
    if backend == "triton" and not importlib.util.find_spec("triton"):
        pytest.skip(reason)
    record = Path(backends.__file__).parents[1] / "build.json"
    if backend == "native" and json.loads(record.read_text())[device]:
        pytest.skip(reason)
    assert not reason

    engine = Engine(backend, device, [])
    owner = eager if backend == "eager" else backends.kernels(backend)

    entry = "student_loss" if backend == "eager" else "forward"
    real = getattr(owner, entry)

    def counted(*arguments, **keywords):
        if not torch.compiler.is_compiling():
            engine.calls.append(entry)
        return real(*arguments, **keywords)

    monkeypatch.setattr(owner, entry, counted)
    return engine


@pytest.fixture(params=ENGINES)
def engine(request, monkeypatch):
    """Each backend on each device that is present. `engine.calls` counts its forward passes."""
    return _engine(request.param, monkeypatch)


@pytest.fixture(params=[name for name in ENGINES if not name.startswith("eager")])
def fused(request, monkeypatch):
    return _engine(request.param, monkeypatch)
