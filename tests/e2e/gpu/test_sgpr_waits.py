"""The waits that the build adds to RDNA4 code (cmake/sgpr_waits.c). No emulator would miss them."""

import subprocess

import pytest
from conftest import BUILD

TOOL = BUILD / "sgpr_waits"
pytestmark = pytest.mark.skipif(not TOOL.exists(), reason="the AMD kernels are not built")
SCALAR, VCC, VECTOR = "s_wait_alu 0xfffe", "s_wait_alu 0xfffd", "s_wait_alu 0xf1ff"


@pytest.fixture
def add_waits(tmp_path):
    def run(lines):
        (tmp_path / "in.s").write_text(
            "".join(("" if line.endswith(":") else "\t") + line + "\n" for line in lines)
        )
        subprocess.run([TOOL, tmp_path / "in.s", tmp_path / "out.s"], check=True)
        return [line.strip() for line in (tmp_path / "out.s").read_text().splitlines()]

    return run


@pytest.mark.parametrize(
    "expected",
    [
        [
            "s_mov_b32 s4, 1",
            "v_mov_b32_e32 v1, s40",
            SCALAR,
            "v_mul_f32_e64 v2, -|s4|, v1",
            "s_not_b32 s5, s4",
        ],
        ["s_lshl_b64 s[2:3], s[6:7], 1", SCALAR, "s_add_co_i32 s8, s3, 1"],
        ["v_cmp_gt_i32_e64 s0, 1, v1", VECTOR, "v_cndmask_b32_e64 v1, v2, v3, s0"],
        ["v_cmp_gt_i32_e32 vcc_lo, 1, v1", VCC, "v_dual_cndmask_b32 v1, v2, v3 :: v_dual_mov_b32 v4, 0"],
        ["v_add_co_u32 v1, s0, v2, v3", VECTOR, "v_add_co_ci_u32_e64 v2, null, 0, v4, s0"],
        ["v_div_scale_f32 v1, vcc_lo, v2, v3, v2", VCC, "v_div_fmas_f32 v1, v2, v3, v4"],
        ["s_and_b32 vcc_lo, exec_lo, s1", SCALAR, "s_cbranch_vccz .LBB0_1"],
        ["s_and_b32 ttmp7, ttmp7, 0xffff", SCALAR, "v_mov_b32_e32 v1, ttmp7"],
        [".LBB0_1:", "v_mov_b32_e32 v1, v2", "s_wait_alu 0xf1fe", "v_mov_b32_e32 v1, s9"],
        ["s_mov_b32 s4, 1", "s_clause 0x1", "s_load_b32 s6, s[4:5], 0x0", "global_load_b32 v1, v2, s[4:5]"],
    ],
)
def test_a_wait_comes_between_a_write_and_a_read(add_waits, expected):
    assert add_waits([line for line in expected if "s_wait_alu" not in line]) == expected


def test_the_offset_of_a_symbol_counts_the_waits(add_waits):
    low, high = "s_add_co_u32 s2, s2, X@rel32@lo+8", "s_add_co_ci_u32 s3, s3, X@rel32@hi+16"
    start, extend = "s_getpc_b64 s[2:3]", "s_sext_i32_i16 s3, s3"
    assert add_waits([start, extend, low, high]) == [start, SCALAR, extend, low + "+4", SCALAR, high + "+8"]


def test_the_built_code_has_them():
    path = BUILD / "kernels/amd/dequantize_f16.gfx1201.co"
    if not path.exists():
        pytest.skip("RDNA4 is not built")
    assert (0xBF88FFFE).to_bytes(4, "little") in path.read_bytes()  # s_wait_alu 0xfffe
