"""The interpreter gives right results for right kernels, and names the fault of broken ones."""

import ctypes
import functools
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.ptx import device, nvcc
from tests.ptx.worker import on_mock_gpu

SAMPLES = Path(__file__).with_name("samples.cu")
BARRIER = r"bar\.sync\s+0;"


@functools.cache
def kernel(name):
    return nvcc.Kernel(nvcc.ptx(SAMPLES), name)


def multiply(name, rows=100, depth=136, shared=80 * 128):
    a, b, c = torch.randn(rows, depth).half(), torch.randn(16, depth).half(), torch.empty(rows, 16)
    kernel(name)(-(-rows // 64), 128, a, b, c, rows, depth, shared=shared)
    assert_close(c, a.float() @ b.float().T, rtol=0, atol=1e-4)


def add_up(x=None):
    x = torch.randn(100) if x is None else x
    result = torch.empty(())
    kernel("total")(4, 32, x, 100, torch.empty(4), torch.zeros(1, dtype=torch.int32), result)
    assert_close(result, x.sum())


def collatz():
    def count(n):
        return 0 if n == 1 else 1 + count(3 * n + 1 if n % 2 else n // 2)

    starts, steps = torch.arange(32) * 2**33 + 1, torch.empty(32, dtype=torch.int32)
    kernel("collatz")(1, 32, starts, steps)
    assert steps.flip(0).tolist() == list(map(count, starts.tolist()))


RUNS = {
    "mma": functools.partial(multiply, "with_mma"),
    "wgmma": functools.partial(multiply, "with_wgmma"),
    "total": add_up,
    "collatz": collatz,
}

# A sample, what is replaced in its PTX, by what, and the fault.
SABOTAGE = {
    "no barrier before a read": ("mma", rf"(?s)(wait_group.*?){BARRIER}", r"\1", "race|in flight"),
    "no barrier before a write": (
        "mma",
        rf"(?s)(\smma\.sync.*?){BARRIER}",
        r"\1",
        "race|in flight",
    ),
    "no wait for a copy": ("mma", r"cp\.async\.wait_group 1;", "", "in flight"),
    "a wait for too few copies": ("mma", r"wait_group 1;", "wait_group 2;", "in flight"),
    "a bound that is off by one": ("total", r"setp\.ge\.s32", "setp.gt.s32", "bounds"),
    "no wait for wgmma": ("wgmma", r"wgmma\.wait_group\S* 0;", "", "in flight"),
    "no proxy fence": ("wgmma", r"fence\.proxy\S*;", "", "race: no fence.proxy"),
    "no wgmma fence": ("wgmma", r"wgmma\.fence\S*;", "", "race: no wgmma.fence"),
    "no barrier after wgmma": ("wgmma", rf"(?s)(wgmma\.wait.*?){BARRIER}", r"\1", "race"),
    "no fence before a ticket": ("total", r"membar\.gl;(?=[^:]*atom)", "", "race"),
    "no fence after a ticket": ("total", r"(?s)(atom\..*?)membar\.gl;", r"\1", "race"),
    "no barrier within a warp": ("collatz", r"bar\.warp\.sync\s+-1;", "", "race|unset"),
    "no store": ("collatz", r"st\.shared.*;", "", "unset"),
    "an unknown opcode": ("collatz", r"st\.shared", "stow.shared", "unsupported: the opcode"),
    "an unknown modifier": ("collatz", r"st\.shared", "st.new.shared", "unsupported: the modifier"),
}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", RUNS)
@on_mock_gpu
def test_right_kernels_give_right_results(name, reverse):
    with device.using(reverse=reverse):
        RUNS[name]()


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", SABOTAGE)
@on_mock_gpu
def test_a_broken_kernel_faults_in_either_order(name, reverse):
    sample, pattern, replacement, fault = SABOTAGE[name]
    with (
        device.using(reverse=reverse, allow_unfenced_copies=False),
        device.sabotaged(pattern, replacement),
        pytest.raises(RuntimeError, match=rf"^({fault}).* at \S+:\d+"),
    ):
        RUNS[sample]()


@on_mock_gpu
def test_bad_arguments_fault():
    with pytest.raises(RuntimeError, match="^unset"):
        add_up(torch.empty(100))
    with pytest.raises(RuntimeError, match="^bounds: .* offset 396 of a buffer of 396 bytes"):
        add_up(torch.randn(99))
    with pytest.raises(RuntimeError, match="^bounds: .* shared memory"):
        multiply("with_wgmma", shared=80 * 128 - 16)
    with pytest.raises(RuntimeError, match="^alignment"):
        multiply("with_mma", depth=132)
    with pytest.raises(RuntimeError, match="^launch"):
        multiply("with_wgmma", shared=228 << 10)


@on_mock_gpu
def test_blocks_that_write_to_one_place_race():
    a, b, c = torch.randn(32, 16).half(), torch.randn(16, 16).half(), torch.empty(32, 16)
    kernel("with_wmma")(2, 32, a, b, c, 16)
    assert_close(c, a.float() @ b.float().T)
    with (
        device.sabotaged(r"(shl\.b32\s+\S+ \S+) 8;", r"\1 7;"),
        pytest.raises(RuntimeError, match="^race: .* of block 0 .* block 1"),
    ):
        kernel("with_wmma")(2, 32, a, b, c, 16)


@pytest.mark.parametrize("reverse", [False, True])
@on_mock_gpu
def test_an_arrival_speaks_for_its_own_lane_alone(reverse):
    x, y = torch.arange(32, dtype=torch.int32), torch.empty(32, dtype=torch.int32)
    with device.using(reverse=reverse):
        kernel("hand_over")(1, 64, x, y, 32)
        assert torch.equal(y, x)
        with pytest.raises(RuntimeError, match="^race"):
            kernel("hand_over")(1, 64, x, y, 31)


@on_mock_gpu
def test_traffic_counts_each_byte_once():
    launches = device.Launches()
    multiply("with_mma", rows=100, depth=136)
    assert [(x.read, x.written) for x in launches] == [(116 * 136 * 2, 100 * 16 * 4)]


@on_mock_gpu
def test_conversions_round_as_torch_does():
    halves = torch.arange(1 << 16).to(torch.int16).view(torch.float16).float()
    ties = (halves + halves.roll(1)) / 2
    x = torch.cat([halves, ties, ties.nextafter(halves), halves * 1e35, halves * 1e-36])
    got = [torch.empty_like(x, dtype=t) for t in (torch.float16, torch.bfloat16, torch.float32)]
    kernel("convert")(len(x) // 256, 256, x, *got)
    for found, wanted in zip(got, (x.half(), x.bfloat16(), x.half().float()), strict=True):
        assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@on_mock_gpu
def test_host_code_launches_libdevices_functions(dtype):
    launch = ctypes.CDLL(nvcc.library([SAMPLES])).launch_functions
    launch.argtypes, launch.restype = [ctypes.c_void_p] * 2 + [ctypes.c_int] * 2, ctypes.c_char_p
    x, y = torch.logspace(-6, 1.9, 200, dtype=dtype), torch.empty(9, 200, dtype=dtype)
    assert launch(x.data_ptr(), y.data_ptr(), 200, dtype == torch.float64) is None
    v = x.double()
    wanted = [v.exp(), v.log(), v.log1p(), v.rsqrt(), v.erf(), v.tanh(), v ** (1 / 3), v.floor()]
    wanted = torch.stack([*wanted, 3 / v])
    assert_close(y.double(), wanted, rtol=4 * torch.finfo(dtype).eps, atol=0)
    assert launch(x.data_ptr(), y.data_ptr(), 201, dtype == torch.float64).startswith(b"bounds")
