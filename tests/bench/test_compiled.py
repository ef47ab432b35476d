import pytest
import torch

from bench.compiled import sass
from tests.ptx import build, device, nvcc
from tests.ptx.worker import on_mock_gpu

LISTING = """
.text.kernel:
	//## File ".nv_debug_ptx_txt", line 1
        /*0000*/                   S2R R0, SR_TID.X ;
.L_x_0:
	//## File ".nv_debug_ptx_txt", line 2
        /*0010*/               @P1 BRA `(.L_x_1) ;
        /*0020*/                   LDGSTS.E.128 [R2], desc[UR4][R4.64] ;
.L_x_1:
        /*0030*/                   HMMA.16816.F32 R4, R8, R12, R4 ;
        /*0040*/              @!P0 BRA `(.L_x_0) ;
	//## File ".nv_debug_ptx_txt", line 3
        /*0050*/                   MUFU.EX2 R4, R4 ;
        /*0060*/                   EXIT ;
"""


def test_the_products_loop_is_counted_apart():
    assert sass.instructions(sass.blocks(LISTING), [0, 1, 10, 1]) == (3, 43)
    assert sass.special_functions(sass.blocks(LISTING), [0, 1, 10, 7]) == 7


@pytest.mark.long
@on_mock_gpu
def test_machine_code_runs_as_often_as_its_ptx():
    pytest.importorskip("triton")
    ptx, launches = nvcc.ptx(build.HERE / "samples.cu"), device.Launches()
    a, b = torch.randn(64, 160).half(), torch.randn(16, 160).half()
    with device.using(profile=True):
        nvcc.Kernel(ptx, "with_mma")(1, 128, a, b, torch.empty(64, 16), 64, 160)
    cubin = nvcc.assemble(ptx, "with_mma")
    products = sum(
        block.runs(launches[0].counts) * block.opcodes.count("HMMA.16816.F32")
        for block in sass.blocks(sass.disassemble(cubin))
    )
    assert products == 64 * 16 * 160 // (16 * 8 * 16)
    assert sass.spilled_bytes(cubin) == 0
