"""Here `engine` is the native backend with its CUDA kernels, on the stand-in GPU of machine.py."""

import pytest
import torch

from student_ext import backends
from student_ext.backends import repeat
from tests.cases import Engine
from tests.cuda_backend import machine as emulated
from tests.cuda_backend import toolkit


class OnGpu(torch.Tensor):
    """Makes native.py size its buffers as it does for a GPU."""

    is_cuda = True
    __torch_function__ = torch._C._disabled_torch_function_impl


def on_gpu(inputs):
    return inputs._replace(features=inputs.features.detach().as_subclass(OnGpu))


@pytest.fixture(scope="session")
def drivers():
    if reason := backends.why_missing("native", "cpu"):
        pytest.skip(reason)
    folders = [toolkit.built(name, emulated.build, name) for name in emulated.SANITIZERS]
    machine = emulated.Machine([folder / "driver" for folder in folders])
    yield machine
    assert not "".join(driver.stop() for driver in machine.drivers)


@pytest.fixture
def machine(drivers):
    drivers.runs, drivers.work = True, []
    return drivers


@pytest.fixture
def engine(machine, monkeypatch):
    native = backends.kernels("native")
    allocate, forward, backward = native.allocate, native.forward, native.backward
    engine = Engine("native", "cpu", [])

    def allocate_poisoned(inputs, spec):
        engine.calls.append(None)
        outputs = allocate(on_gpu(inputs), spec)
        for output in outputs:
            emulated.poison(output)
        return outputs

    for name, replacement in {
        "allocate": allocate_poisoned,
        "forward": lambda inputs, *rest: forward(on_gpu(inputs), *rest),
        "backward": lambda grad, inputs, *rest: backward(grad, on_gpu(inputs), *rest),
        "stepper": lambda *_: None,  # a shortcut on the CPU alone
        "_forward": machine.forward,
        "_backward": machine.backward,
    }.items():
        monkeypatch.setattr(native, name, replacement)
    monkeypatch.setattr(
        torch._C, "_cuda_getCurrentRawStream", lambda _: emulated.STREAM, raising=False
    )
    monkeypatch.setattr(repeat, "seen", {})  # calls that other tests have made on the CPU
    return engine


@pytest.fixture
def fused(engine):
    return engine
