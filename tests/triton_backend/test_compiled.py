"""The kernels as a GPU would get them. None of this needs one."""

import itertools
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from student_ext.backends import interface
from tests.triton_backend import compiled
from tests.triton_backend.compiled import Call

GENERAL_KERNELS = {"sweep", "tile", "products"}
STORED_KERNELS = {"find_references", "store_pushes", "sum_columns", "products"}
OTHER_KERNELS = {"prepare", "summarise", "settle", "close", "find_largest", "sum_runs", "finish"}
TENSOR_CORES = {80: "HMMA", 90: "HGMMA", 100: "UTCHMMA"}
SMALLEST_CARD = 99 << 10  # bytes of shared memory that a block gets on sm_86, sm_89 and sm_120
HOPPER = 227 << 10  # and sm_100
ROUTES = {
    "flash": ["prepare", "flash_rows", "close", "flash_classes", "finish"],
    "stored": [
        "prepare",
        "find_references",
        "store_pushes",
        "close",
        "sum_columns",
        "products",
        "finish",
    ],
    "general": ["prepare", "sweep", "close", "tile", "products", "finish"],
}
ROOMY = {"workspace": 1 << 30}  # it keeps the pushes of the default Call


@pytest.fixture(scope="module")
def compiler():
    """Runs a function in a process that imports Triton without its interpreter."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("TRITON_INTERPRET", raising=False)
            pool.submit(int).result()
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.fixture
def launches(compiler):
    return lambda call: compiler(compiled.launches, call, 90, ())


EVERYTHING = Call(
    4096, target="mixed", options={"label_smoothing": 0.1, "reduction": "none"}, ranks=2
)
COMPILED = {
    "stored": (Call(options=ROOMY), STORED_KERNELS),
    "flash": (Call(dim=128), compiled.FLASH),
    "wide flash": (Call(dim=256), compiled.FLASH),
    "general": (Call(options={"form": "paper"}), GENERAL_KERNELS),
    "the others": (EVERYTHING, OTHER_KERNELS | {"weigh"}),
}
QUICK = [("stored", 90), ("flash", 90), ("the others", 90)]


@pytest.mark.parametrize(
    ("group", "arch"),
    [
        pytest.param(*pair, marks=[] if pair in QUICK else [pytest.mark.long])
        for pair in itertools.product(COMPILED, TENSOR_CORES)
        if pair[1] != 100 or pair[0] != "the others"
    ],
)
def test_every_kernel_in_half_precision(compiler, group, arch):
    call, names = COMPILED[group]
    kernels = compiler(compiled.code_of, call, arch, names)
    assert set(kernels) == names

    for name, code in kernels.items():
        assert code.stack == 0, name
        assert code.shared <= (SMALLEST_CARD if arch == 80 else HOPPER), name
        assert not re.search(r"(add|mul|fma|div)\S*\.f64\b", code.ptx), name
        assert not re.search(r"\b(atom|red)\.\S*\.b?f\d\d", code.ptx), name
        assert not code.narrow_products, name
        assert ("__assertfail" in code.ptx) == (name == "prepare"), name
        if name in OTHER_KERNELS:
            continue
        assert code.widest_load == 16, name
        assert code.tensor_cores == ([] if name == "sum_columns" else [TENSOR_CORES[arch]]), name
        if arch == 90 and code.tensor_cores:  # where ptxas gives up, it waits after each product
            products = sum(n for op, n in code.instructions.items() if op.startswith("HGMMA"))
            assert code.instructions["WARPGROUP.DEPBAR.LE"] < products, name
        if arch == 90 and name not in compiled.FLASH:  # two share a processor
            assert code.shared <= HOPPER // 2, name
            assert code.registers * code.warps * 32 <= 1 << 15, name


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_full_precision(compiler, dtype):
    code = compiler(compiled.code_of, Call(dtype=dtype), 90, {"sweep"})["sweep"]
    assert code.shared <= SMALLEST_CARD
    assert bool(re.search(r"\.f64\b", code.ptx)) == (dtype == torch.float64)
    assert ("tf32" in code.ptx) == (dtype == torch.float32)
    assert "lg2.approx" not in code.ptx


def test_the_search_for_narrow_offsets_finds_one():
    ttir = """tt.func public @copy(%rows: i32 loc(#loc)) {
        %0 = tt.get_program_id x : i32 loc(#loc)
        %1 = arith.extsi %0 : i32 to i64 loc(#loc)
        %2 = arith.muli %1, %c512_i64 : i64 loc(#loc)
        %3 = arith.addi %rows, %c1_i32 : i32 loc(#loc)
        %4 = arith.muli %3, %c512_i32 : i32 loc(#loc)"""
    assert compiled.narrow_products(ttir) == ["%4 = arith.muli %3, %c512_i32 : i32"]


@pytest.mark.parametrize("target", ["plain", "mixed"])
@pytest.mark.parametrize(
    ("route", "call"),
    [
        ("stored", Call(32, 50, 1536)),
        ("stored", Call(1024, 21_843, 768, options={"base": "gce"})),
        ("stored", Call(options=ROOMY)),
        ("flash", Call(dim=256)),
        ("general", Call(256, 1000, 2048, options={"form": "bounded"})),
    ],
)
def test_the_launches_of_each_route(compiler, launches, route, call, target):
    call = replace(call, target=target)
    assert [launch.name for launch in launches(call)] == ROUTES[route]
    assert compiler(compiled.torch_work, call).launches == []


def test_the_flash_route_holds_nothing_of_the_size_of_the_logits(compiler):
    small, large = (compiler(compiled.torch_work, Call(b, dim=256)).bytes for b in (1024, 4096))
    assert large - small < 3072 * 360_232 / 100


def test_new_sizes_and_options_compile_nothing(launches):
    def keys(call):
        return {(launch.name, launch.key) for launch in launches(call)}

    options = {
        "robustness": 0.1,
        "margin": 1.0,
        "center_weight": 0.0,
        "ignore_index": 1,
        "workspace": 1 << 27,
    }
    small = keys(Call(32, 50))
    for batch, classes in [(1, 2), (16, 64), (17, 1000), (1000, 33)]:
        assert keys(Call(batch, classes, options=options)) == small
    large = keys(Call())
    for batch, classes in [(777, 100_001), (4096, 2_000_000)]:
        assert keys(Call(batch, classes, options=options)) == large
    assert keys(Call(32, 50, dim=256)) != small
    for target in ("plain", "mixed"):  # as when labels are sliced at an odd index
        assert keys(Call(32, 50, target=target, misaligned="target")) == keys(
            Call(32, 50, target=target)
        )


@pytest.mark.parametrize(
    "call",
    [
        Call(1024, 21_843, 768),
        Call(),
        Call(4096, 2_000_000),
        Call(100_000, 3000, 128, options={"workspace": 1 << 20}),
        Call(8, 30_000_000, 64),
        Call(4_000_000, 100, 16),
        Call(512, 100_000, dtype=torch.float32, target="dense", options={"workspace": 1 << 24}),
    ],
    ids=lambda call: f"{call.batch}x{call.classes}x{call.dim}",
)
def test_grids_and_memory_stay_within_their_limits(compiler, launches, call):
    assert all(len(x.grid) == 1 and 0 < x.grid[0] < 2**31 for x in launches(call))
    _, spec = call.describe()
    unit = 2 if spec.half else 4
    gradients = call.batch * call.dim * call.dtype.itemsize + call.classes * (call.dim + 1) * 4
    copies = call.classes * call.dim * unit + call.batch * call.dim * (unit + 8)
    vectors = 200 * call.batch + 53 * call.classes + 600 * call.dim
    allocated = compiler(compiled.torch_work, call).bytes
    assert gradients < allocated <= gradients + copies + vectors + spec.workspace


def test_a_remembered_kernel_is_the_one_that_triton_would_take(compiler):
    changes = [
        {},
        {"classes": 1000, "options": {"workspace": 1}},
        {"batch": 5000},
        {"classes": 200_000},
        {"options": {"ignore_index": -(2**40)}},
        {"options": {"reduction": "none", "label_smoothing": 0.1}},
        {"dtype": torch.float16},
        {"dim": 128},
        {"dim": 128, "needs": (False, True, False)},
        {"dtype": torch.float64},
        {"misaligned": "features"},
        {"misaligned": "target"},
        {"misaligned": "target", "target": "dense"},
        {"target": "dense"},
        {"counts": False},
        {"best": 1},
        {"best": 5},
        {"target": "mixed", "ranks": 2},
        {"needs": (True, False, False)},
        {"needs": (False, True, True)},
    ]
    calls = [replace(Call(32, 50), **change) for change in changes]
    pairs = compiler(compiled.reuse, calls + calls)
    assert len(pairs) >= 6 * len(calls)
    assert all(taken == right for taken, right in pairs)


def test_a_release_that_moves_a_field_finds_none_of_its_kernels_cached(compiler):
    moved = {"CENTRE": 13, "BOUND": 8}
    usual, changed = (compiler(compiled.keys_with, Call(32, 50), x) for x in ({}, moved))
    assert len(usual) == 7 and not usual & changed


def test_one_class_in_many_rows_is_shared_out(launches):
    grids = {launch.name: launch.grid[0] for launch in launches(Call(60_000, 2, 128))}
    assert grids["sum_runs"] > 200


def test_no_programs_for_unneeded_gradients(launches):
    def programs(*needs):
        call = replace(Call(1024, 21_843, 768), needs=needs)
        return sum(launch.grid[0] for launch in launches(call) if launch.name == "products")

    features, means = programs(True, False, False), programs(False, True, False)
    assert features + means == programs(True, True, True)
    assert 6 * programs(False, False, True) == means  # D is six blocks wide


def test_the_rank_takes_one_product(launches):
    names = [launch.name for launch in launches(Call(term=interface.RANK))]
    assert names == ["prepare", "settle", "weigh", "close"]


def test_the_cpu_needs_the_interpreter(compiler):
    from student_ext.triton_kernels import backend

    assert "TRITON_INTERPRET=1" in compiler(backend.why_missing, "cpu")
