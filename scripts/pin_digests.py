"""Pins the digests that `idem check --only digest/` holds results to, in src/check/model/digests.inc.

    python3 scripts/pin_digests.py           the CPU and every emulated generation, from build/
    python3 scripts/pin_digests.py LOG...    whatever these outputs of `idem check` hold, as for a real card

A digest may change only along with NUMERICS_VERSION. Build again afterwards.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
BUILD = Path(os.environ.get("IDEM_BUILD", ROOT / "build"))
TABLE = ROOT / "src/check/model/digests.inc"
HEADING = "/* Written by scripts/pin_digests.py: key, numerics version, digests of logits and reply. */"
# The device, its emulated card, and its math modes.
DEVICES = [
    ("cpu", "", ["f32", "f16", "bf16", "int8", "fp8"]),
    ("cuda", "sm_86", ["f16", "bf16", "int8"]),
    ("hip", "gfx1030", ["f16", "int8"]),
    ("hip", "gfx1100", ["f16", "bf16", "int8"]),
    ("hip", "gfx1201", ["f16", "bf16", "int8"]),
]

Digests = dict[str, tuple[str, str, str]]


def check_output(device: str, card: str, math: str) -> str:
    command = [str(BUILD / "idem"), "check", "--device", device, "--math", math, "--only", "digest/"]
    env = os.environ | {"LD_LIBRARY_PATH": str(BUILD / "emulator"), "IDEM_EMULATE": card or "sm_86"}
    return subprocess.run(command, env=env, capture_output=True, text=True, check=False).stdout


def parse(pattern: str, text: str) -> Digests:
    return {key: (version, logits, reply) for key, version, logits, reply in re.findall(pattern, text)}


def main() -> None:
    logs = [Path(name).read_text() for name in sys.argv[1:]]
    logs = logs or [check_output(device, card, math) for device, card, maths in DEVICES for math in maths]
    pinned = parse(r'\{"(\S+)", (\d+), 0x(\w+), 0x(\w+)\}', TABLE.read_text())
    found = parse(r"\[(\S+) n(\d+) (\w{16}) (\w{16})\]", "\n".join(logs))
    moved = [key for key, digest in found.items() if key in pinned and pinned[key][0] == digest[0]]
    if moved:
        sys.exit(
            f"{len(moved)} digests moved, {moved[0]} first: raise NUMERICS_VERSION in src/base/numerics.h"
        )
    rows = [
        f'{{"{key}", {v}, 0x{logits}, 0x{reply}}},'
        for key, (v, logits, reply) in sorted((pinned | found).items())
    ]
    TABLE.write_text("\n".join([HEADING, *rows, ""]))
    print(f"{len(found)} digests pinned, {len(rows)} in all")


if __name__ == "__main__":
    main()
