"""Prints the registers, LDS and occupancy of a build's AMD kernels. It needs llvm-19 and takes minutes.

make emulator && python3 scripts/amd_table.py build
"""

import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

HEAD = """\
# The AMD kernels in figures

Written by `scripts/amd_table.py` from the code objects that clang 19 makes. These are counts,
not speeds. No kernel spills or uses scratch. The `f16` kernels are shown, or the `bf16` one where there
is no other.

- **Threads** and **LDS** (bytes) are the most that `idem check` launches the kernel with in the emulator. The
  kernels that read quantized weights size themselves by the matrix, up to 65,536 bytes.
- **Waves** is the occupancy of a SIMD, of at most 16, that those and the registers allow. gfx1102, gfx1103
  and gfx1150 have gfx1030's smaller register file.
- **Hot loop** is the matrix instructions, and all instructions, of the innermost loop that has the most of
  the former. Waits count, and so does every path through the loop: where it decodes weights, that is a path
  for each type. If there is no such loop, the count is of the whole kernel, in brackets.
"""

# A SIMD's registers for each lane, and the unit in which a wave takes them.
REGISTER_FILES = {"gfx1030": (1024, 16), "gfx1100": (1536, 24), "gfx1201": (1536, 24)}
TITLES = {
    "gfx1030": "RDNA2 (gfx1030): `v_dot`",
    "gfx1100": "RDNA3 (gfx1100): `v_wmma`",
    "gfx1201": "RDNA4 (gfx1201): `v_wmma`",
}
WAVE, MAX_WAVES, SIMDS, PROCESSOR_LDS = 32, 16, 4, 128 << 10


Prefix = str | tuple[str, ...]
DOTS = ("v_dot2", "v_dot4c_i32", "v_dot4_i32")  # v_dot4_u32 only decodes weights


@dataclass
class Instruction:
    name: str
    offset: int  # in its kernel
    target: int | None  # of a branch


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def code_objects(build: Path, target: str) -> list[Path]:
    return sorted(build.glob(f"kernels/amd/*.{target}.co"))


def read_metadata(objects: list[Path]) -> dict[str, dict[str, str]]:
    """The fields that the driver reads, by kernel."""
    entries = re.split(r"^  - ", run("llvm-readelf-19", "--notes", *objects), flags=re.MULTILINE)
    kernels = [dict(re.findall(r"^    \.(\w+): +(\S+)", entry, re.MULTILINE)) for entry in entries]
    return {kernel["name"]: kernel for kernel in kernels if "name" in kernel}


def parse_function(text: str, start: int) -> list[Instruction]:
    line = r"^\t(\S+)(.*)// ([0-9A-F]+):[ 0-9A-F]*(<\w+(?:\+0x([0-9a-f]+))?>)?"
    code: list[Instruction] = []
    far_target = 0
    for name, operands, address, branches, label in re.findall(line, text, re.MULTILINE):
        offset = int(address, 16) - start
        target = int(label or "0", 16) if branches else None
        # A far branch adds a distance to the address that follows its s_getpc.
        if name in ("s_add_u32", "s_add_co_u32") and any(i.name == "s_getpc_b64" for i in code[-3:]):
            after = next(i.offset for i in code[-3:] if i.name == "s_getpc_b64") + 4
            distance = operands.split(",")[-1].strip()
            far_target = (after + int(distance, 0)) % 2**32 if distance[0] in "-0123456789" else 0
        if name == "s_setpc_b64":
            name, target = "s_branch", far_target
        if name != "s_code_end":
            code.append(Instruction(name, offset, target))
    return code


def disassemble(objects: list[Path]) -> dict[str, list[Instruction]]:
    """The instructions of each function."""
    parts = re.split(r"^([0-9a-f]+) <(\w+)>:$", run("llvm-objdump-19", "-d", *objects), flags=re.MULTILINE)
    functions = zip(parts[1::3], parts[2::3], parts[3::3], strict=True)
    return {symbol: parse_function(text, int(start, 16)) for start, symbol, text in functions}


def basic_blocks(code: list[Instruction]) -> tuple[dict[int, list[Instruction]], dict[int, set[int]]]:
    """Each block and its successors, by the offset of its start."""
    targets = {instruction.target for instruction in code}
    blocks: dict[int, list[Instruction]] = {0: []}
    successors: dict[int, set[int]] = {0: set()}
    start = 0
    for instruction in code:
        last = blocks[start][-1] if blocks[start] else None
        if last and (instruction.offset in targets or last.target is not None or last.name == "s_endpgm"):
            if last.name not in ("s_branch", "s_endpgm"):
                successors[start].add(instruction.offset)
            start = instruction.offset
            blocks[start], successors[start] = [], set()
        blocks[start].append(instruction)
        if instruction.target is not None:
            successors[start].add(instruction.target)
    return blocks, successors


def reachable(start: int, edges: dict[int, set[int]], within: set[int]) -> set[int]:
    seen: set[int] = set()
    frontier = edges[start] & within
    while frontier:
        seen |= frontier
        frontier = set().union(*(edges[block] for block in frontier)) & within - seen
    return seen


def innermost_loops(code: list[Instruction], prefix: Prefix) -> list[list[Instruction]]:
    """The loops that have instructions named `prefix`..., and no loop inside that has."""
    blocks, successors = basic_blocks(code)
    predecessors: dict[int, set[int]] = {start: set() for start in blocks}
    for start, targets in successors.items():
        for target in targets:
            predecessors[target].add(start)
    hot = {start for start, block in blocks.items() if count(block, prefix)}

    def search(region: set[int]) -> list[set[int]]:
        loops, left = [], hot & region
        while left:
            start = min(left)
            loop = reachable(start, successors, region) & reachable(start, predecessors, region)
            left -= loop | {start}
            if loop:
                entries = {block for block in loop if block == 0 or predecessors[block] - loop}
                loops += (search(loop - entries) if entries else []) or [loop]
        return loops

    return [[i for start in sorted(loop) for i in blocks[start]] for loop in search(set(blocks))]


def count(code: list[Instruction], prefix: Prefix) -> int:
    return sum(instruction.name.startswith(prefix) for instruction in code)


def describe_hot_loop(code: list[Instruction], prefix: Prefix) -> str:
    if not count(code, prefix):
        return ""
    loops = innermost_loops(code, prefix)
    if not loops:
        return f"({count(code, prefix)} of {len(code)})"
    loop = max(loops, key=lambda loop: (count(loop, prefix), -len(loop)))
    return f"{count(loop, prefix)} of {len(loop)}"


def occupancy(target: str, n_registers: int, n_threads: int, lds_bytes: int) -> float:
    """Waves on a SIMD. A workgroup lies whole on one processor."""
    file_size, unit = REGISTER_FILES[target]
    by_registers = min(MAX_WAVES, file_size // (-(-max(n_registers, 1) // unit) * unit))
    n_waves = n_threads // WAVE
    n_groups = min(by_registers * SIMDS // n_waves, PROCESSOR_LDS // max(lds_bytes, 1))
    return n_groups * n_waves / SIMDS


def read_launches(log: Path) -> dict[str, tuple[int, int]]:
    """The most threads and LDS of each kernel in an IDEM_EMULATE_LOG."""
    launches: dict[str, tuple[int, int]] = {}
    for symbol, threads, lds in map(str.split, log.read_text().splitlines()):
        most = launches.get(symbol, (0, 0))
        launches[symbol] = max(most[0], int(threads)), max(most[1], int(lds))
    return launches


def emulate(build: Path, target: str) -> dict[str, tuple[int, int]]:
    with tempfile.NamedTemporaryFile() as log:
        settings = {
            "LD_LIBRARY_PATH": str(build / "emulator"),
            "IDEM_EMULATE": target,
            "IDEM_EMULATE_LOG": log.name,
        }
        command = [str(build / "idem"), "check", "--device", "hip"]
        subprocess.run(command, env=os.environ | settings, check=True, stdout=subprocess.DEVNULL)
        return read_launches(Path(log.name))


def table(objects: list[Path], target: str, launches: dict[str, tuple[int, int]]) -> str:
    code, kernels = disassemble(objects), read_metadata(objects)
    lines = ["| Kernel | VGPRs | SGPRs | Threads | LDS | Waves | Hot loop |", "|---|--:|--:|--:|--:|--:|--:|"]
    for symbol, kernel in kernels.items():
        name = symbol.rsplit("_", 1)[0]
        if symbol != f"{name}_f16" and f"{name}_f16" in kernels:
            continue
        seen = [launches[s] for s in (f"{name}_f16", f"{name}_bf16") if s in launches]
        cells = [f"`{name}`", kernel["vgpr_count"], kernel["sgpr_count"]]
        if seen:
            n_threads, lds = map(max, zip(*seen, strict=True))
            lds += int(kernel["group_segment_fixed_size"])
            waves = occupancy(target, int(kernel["vgpr_count"]), n_threads, lds)
            cells += [str(n_threads), f"{lds:,}", f"{waves:g}"]
        else:
            cells += ["not launched", "", ""]
        cells.append(describe_hot_loop(code[symbol], DOTS if target == "gfx1030" else "v_wmma"))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    if len(sys.argv) != 2 or not code_objects(Path(sys.argv[1]), "*"):
        sys.exit("usage: amd_table.py BUILD, a build directory with the AMD kernels and the emulator")
    build = Path(sys.argv[1]).resolve()
    tables = [
        f"## {title}\n\n{table(code_objects(build, target), target, emulate(build, target))}"
        for target, title in TITLES.items()
    ]
    print(HEAD, "\n\n".join(tables), sep="\n")


if __name__ == "__main__":
    main()
