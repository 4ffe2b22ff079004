"""Prints src/formats/quant/codebooks.h from the tables of the `gguf` package.

python scripts/make_codebooks.py > src/formats/quant/codebooks.h
"""

import textwrap
from typing import Any

import numpy as np
from gguf import quants

HEAD = """\
/* The codebooks of the IQ and FP4 types, as initializer lists for host and device arrays alike.
 *
 * Written by scripts/make_codebooks.py; do not edit. These numbers are part of the GGUF format. They come
 * from ggml, through its `gguf` Python package: MIT licence, copyright (c) 2023-2026 The ggml authors.
 *
 * An entry of a grid is a word of 4 or 8 values, a byte each, the first lowest. IQ1's bytes are signed. */
#ifndef IDEM_FORMATS_TYPES_CODEBOOKS_H
#define IDEM_FORMATS_TYPES_CODEBOOKS_H
/* clang-format off */
"""

GRIDS = {
    "IQ3_S": quants.IQ3_S,
    "IQ3_XXS": quants.IQ3_XXS,
    "IQ2_S": quants.IQ2_S,
    "IQ2_XS": quants.IQ2_XS,
    "IQ2_XXS": quants.IQ2_XXS,
    "IQ1": quants.IQ1_S,
}


def macro(name: str, c_type: str, items: list[str]) -> str:
    lines = textwrap.wrap(", ".join(items), 108, initial_indent="    ", subsequent_indent="    ")
    return f"/* {c_type}[{len(items)}] */\n" + " \\\n".join([f"#define CODEBOOK_{name}", *lines]) + "\n"


def grid_macro(name: str, quant: Any) -> str:
    quant.init_grid()
    entries = quant.grid.reshape(quant.grid_shape).astype(np.int8)
    words = [f"0x{entry.tobytes()[::-1].hex()}" for entry in entries]
    return macro(name, f"uint{8 * entries.shape[1]}_t", words)


def main() -> None:
    print(HEAD)
    print(macro("IQ4", "int8_t", [str(value) for value in quants.IQ4_NL.kvalues]))
    print(macro("FP4", "int8_t", [str(value) for value in quants.MXFP4.kvalues]))
    for name, quant in GRIDS.items():
        print(grid_macro(name, quant))
    print("/* clang-format on */\n#endif")


if __name__ == "__main__":
    main()
