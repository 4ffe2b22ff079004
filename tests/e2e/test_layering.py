"""Includes run downward, as docs/internals/architecture.md draws them."""

import re
from pathlib import Path

import pytest
from conftest import ROOT

# Each layer, and what it may include besides itself and idem.h.
BASE = ["base/"]
FORMATS = [*BASE, "formats/"]
BACKEND = [*FORMATS, "args/", "backend/backend.h", "backend/shapes.h"]
MODEL = [*FORMATS, "text/", "image/image.h", "backend/backend.h", "backend/shapes.h", "model/"]
LAYERS = {
    "kernels": [
        "args/",
        "wave/",
        "portable/",
        "hopper/",
        "formats/quant/types.h",
        "formats/quant/codebooks.h",
    ],
    "src/base": BASE,
    "src/formats": FORMATS,
    "src/hub": [*FORMATS, "hub/"],
    "src/image": [*BASE, "args/tower.h", "image/"],
    "src/text": [*FORMATS, "text/"],
    "src/backend/cpu": [*BACKEND, "backend/cpu/"],
    "src/backend/gpu": [*BACKEND, "backend/gpu/", "cuda_images.inc", "amd_images.inc"],
    "src/backend": [*BACKEND, "backend/cpu/cpu.h", "backend/gpu/gpu.h"],
    "src/model": [*MODEL, "hub/hub.h", "hub/disk.h"],
    "src/forward": [*MODEL, "forward/"],
    "src/grammar": [*MODEL, "grammar/"],
    "src/engine": [*MODEL, "forward/", "engine/", "grammar/xgrammar.h"],
    "src/check": [*MODEL, *BACKEND, "backend/cpu/cpu.h", "forward/", "engine/", "check/"],
    "src/server": [*BASE, "server/"],
    "src/cli": [*BASE, "cli/", "server/server.h"],
}
SOURCES = sorted(
    path.relative_to(ROOT).as_posix()
    for folder in ["src", "kernels"]
    for path in (ROOT / folder).rglob("*")
    if path.suffix in {".c", ".h", ".cu", ".cc"}
)


def layer_of(source):
    return next((layer for layer in LAYERS if source.startswith(layer + "/")), None)


def test_every_source_has_a_layer():
    assert [source for source in SOURCES if not layer_of(source)] == []


@pytest.mark.parametrize("layer", LAYERS)
def test_includes_run_downward(layer):
    includes = [
        (source, header)
        for source in SOURCES
        if layer_of(source) == layer
        for header in re.findall(r'^#include "(.+)"', (ROOT / source).read_text(), re.MULTILINE)
    ]
    assert includes
    assert [pair for pair in includes if not pair[1].startswith(("idem.h", *LAYERS[layer]))] == []


def test_the_hosts_list_of_kernels_has_each_with_its_own_arguments():
    defined = {
        (Path(source).stem, *kernel)
        for source in SOURCES
        for kernel in re.findall(
            r"^(?:EARLY_)?KERNEL\((\w+),.*?(\w+)\) \{", (ROOT / source).read_text(), re.MULTILINE
        )
    }
    listing = (ROOT / "src/backend/gpu/device/kernels.h").read_text()
    assert defined and set(re.findall(r"\bX\((\w+), (\w+), (\w+)\)", listing)) == defined
