"""The compiled AMD kernels: what can be read from the code objects without a card."""

import functools
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from conftest import BUILD, ROOT

sys.path.insert(0, str(ROOT / "scripts"))
import amd_table  # noqa: E402

# The first of each generation is the one that is compiled.
GENERATIONS = {
    2: ["gfx1030", "gfx1031", "gfx1032"],
    3: ["gfx1102", "gfx1100", "gfx1101", "gfx1103", "gfx1150", "gfx1151"],
    4: ["gfx1200", "gfx1201"],
}
GENERIC = {2: "gfx10-3-generic", 3: "gfx11-generic", 4: "gfx12-generic"}
TARGETS = [(rdna, target) for rdna, targets in GENERATIONS.items() for target in targets]
FILES = [path.stem for path in (ROOT / "kernels/portable").rglob("*.c")]

# Kernels that must multiply on the matrix or dot instructions, by the start of their names.
IN_16_BITS = [
    "gemm_",
    "gemv_",
    "gdn_step",
    "grouped",
    "gdn_solve",
    "gdn_scan",
    "score_blocks",
    "sparse_attention",
]
IN_16_BITS += [f"attention_{head_size}" for head_size in (64, 128, 256)]

pytestmark = pytest.mark.skipif(
    not (BUILD / "kernels/amd").exists() or not shutil.which("llvm-objdump-19"),
    reason="it needs a build with the AMD kernels, and llvm-19",
)


def types(rdna):
    return ["f16"] if rdna == 2 else ["bf16", "f16"]


@functools.cache
def instructions(rdna):
    return amd_table.disassemble(amd_table.code_objects(BUILD, GENERATIONS[rdna][0]))


@pytest.mark.parametrize(("rdna", "target"), TARGETS)
def test_every_kernel_fits(rdna, target):
    objects = amd_table.code_objects(BUILD, target)
    assert {path.name for path in objects} >= {
        f"{file}_{kind}.{target}.co" for file in FILES for kind in types(rdna)
    }
    kernels = amd_table.read_metadata(objects)
    assert kernels.keys() == instructions(rdna).keys(), "every function is a kernel: none is called"
    required = {
        "vgpr_spill_count": "0",
        "sgpr_spill_count": "0",
        "private_segment_fixed_size": "0",
        "uses_dynamic_stack": "false",
        "wavefront_size": "32",
        "group_segment_fixed_size": "0",  # all LDS is asked for at launch, where the emulator allows 64 KiB
    }
    wrong = [
        f"{name}: {key} is {k[key]}"
        for name, k in kernels.items()
        for key in required
        if k[key] != required[key]
    ]
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize(("rdna", "target"), TARGETS)
def test_a_target_has_its_own_name_and_its_generations_code(rdna, target):
    compiled = GENERATIONS[rdna][0]
    objects = amd_table.code_objects(BUILD, target)
    listing = amd_table.run("llvm-readelf-19", "--file-header", "--dyn-syms", "--relocs", *objects)
    assert re.findall(r"Flags: +0x\w+, (.*)", listing) == [target] * len(objects)
    assert not re.search(r" UND +\w|R_AMDGPU", listing), "nothing is left for a linker"
    for path in objects:
        mine, first = path.read_bytes(), path.with_name(path.name.replace(target, compiled)).read_bytes()
        assert mine.count(f"amdgcn-amd-amdhsa--{target}".encode()) == 1
        assert mine[64:].replace(target.encode(), compiled.encode()) == first[64:]


@pytest.mark.parametrize("rdna", GENERATIONS)
def test_hot_kernels_use_the_matrix_instructions(rdna):
    code = instructions(rdna)
    for kind, start in itertools.product(types(rdna), IN_16_BITS):
        kernels = [symbol for symbol in code if symbol.startswith(start) and symbol.endswith(f"_{kind}")]
        name = "v_dot2" if rdna == 2 else f"v_wmma_f32_16x16x16_{kind}"
        assert kernels and all(amd_table.count(code[kernel], name) for kernel in kernels), f"{start}: {name}"
    in_int8 = code["quant_gemm_int8_f16" if rdna == 2 else "quant_gemm_int8_bf16"]
    assert amd_table.count(in_int8, "v_dot4c_i32_i8" if rdna == 2 else "v_wmma_i32_16x16x16_iu8")


@pytest.mark.parametrize("rdna", GENERATIONS)
def test_product_barriers_leave_the_caches_alone(rdna):
    names = {
        i.name for symbol, code in instructions(rdna).items() if symbol.startswith("gemm_") for i in code
    }
    assert ("s_barrier_wait" if rdna == 4 else "s_barrier") in names
    assert not names & {"buffer_gl0_inv", "buffer_gl1_inv", "global_inv", "global_wb"}


@pytest.mark.parametrize("rdna", GENERATIONS)
def test_the_compiled_target_gets_llvms_code_for_the_whole_generation(rdna):
    """This is what allows one compilation to be renamed for the others."""
    compiled = GENERATIONS[rdna][0]
    commands = amd_table.run(
        "ninja", "-C", BUILD, "-t", "commands", "-s", f"kernels/amd/qsa_scores_f16.{compiled}.co"
    )
    command = shlex.split(next(part for part in commands.split("&&") if "--offload-arch" in part))
    command = [word for word in command[: command.index("-MD")] if not word.startswith("--offload-arch")]
    command += [
        "-Wno-error",
        "-mcode-object-version=6",
        "-S",
        "-o",
        "-",
        ROOT / "kernels/portable/qsa/qsa_scores.c",
    ]
    own, generic = (
        re.findall(r"^\s+[a-z].*", amd_table.run(*command, f"--offload-arch={target}"), re.MULTILINE)
        for target in (compiled, GENERIC[rdna])
    )
    assert own == generic and len(own) > 100


def test_rdna4_turns_sums_into_operands_where_they_lie():
    def exchanges(rdna):
        return sum(
            amd_table.count(instructions(rdna)["gdn_scan_f16"], name)
            for name in ["v_permlane", "ds_bpermute"]
        )

    assert exchanges(4) == 0 and exchanges(3) > 0


def test_the_table_finds_the_innermost_matrix_loop():
    listing = [("v_wmma", None), ("v_add", None), ("v_wmma", None), ("s_cbranch_scc0", 5), ("v_wmma", None)]
    listing += [
        ("s_cbranch_scc1", 2),
        ("v_add", None),
        ("s_cbranch_vccz", 6),
        ("s_cbranch_scc1", 1),
        ("s_endpgm", None),
    ]
    code = [amd_table.Instruction(name, offset, target) for offset, (name, target) in enumerate(listing)]
    assert amd_table.describe_hot_loop(code, "v_wmma") == "2 of 4"
    assert amd_table.describe_hot_loop(code[:2], "v_wmma") == "(1 of 2)"
    rows = amd_table.table(
        [BUILD / "kernels/amd/gemm_f16.gfx1201.co"], "gfx1201", {"gemm_wide_f16": (256, 65536)}
    )
    assert re.search(
        r"^\| `gemm_wide` \| \d+ \| \d+ \| 256 \| 65,536 \| 4 \| \d+ of \d+ \|$", rows, re.MULTILINE
    )


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("micromamba"), reason="micromamba installs the HIP runtime")
@pytest.mark.skipif(os.path.exists("/dev/kfd"), reason="this is the test for a machine without an AMD card")
@pytest.mark.parametrize("version", ["6.0", "6.3"])
def test_the_real_runtime_without_a_card(idem, tmp_path, version):
    """Every symbol is resolved before the first call, so a missing one would give another message."""
    prefix = tmp_path / "hip"
    install = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", f"hip-runtime-amd={version}"]
    subprocess.run(install, check=True)
    env = {"LD_LIBRARY_PATH": str(prefix / "lib")}
    assert "the HIP runtime finds no AMD card" in idem("check", "--device", "hip", env=env, status=1).stderr
    done = idem("info", env=env)
    assert "hip:" not in done.stdout and not done.stderr
