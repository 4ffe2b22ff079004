"""Decoding and resizing, byte for byte against Pillow and transformers."""

import io
import random
import struct
import subprocess
import zlib

import numpy as np
import pytest
from conftest import BUILD
from PIL import Image, ImageOps
from towers import image_processor, noise, save

QWEN = (65536, 16777216)


def read(file, limits=QWEN):
    return subprocess.run(
        [BUILD / "tests/image_patches", *map(str, limits)], input=file, capture_output=True, timeout=60
    )


def assert_equal_to_reference(file, limits=QWEN):
    done = read(file, limits)
    assert done.returncode == 0, done.stderr
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    expected = image_processor(*limits)(upright, return_tensors="pt")
    assert list(struct.unpack("2i", done.stdout[:8])) == expected["image_grid_thw"][0, 1:].tolist()
    frame = expected["pixel_values"].reshape(-1, 3, 2, 256)[:, :, 0]
    assert done.stdout[8:] == (frame * 127.5 + 127.5).round().byte().numpy().tobytes()


@pytest.mark.parametrize(
    "size", [(1, 1), (1280, 720), (1920, 1080), (48, 2000), (336, 272), (256, 256), (200, 1)]
)
def test_resizing(size):
    assert_equal_to_reference(save(noise(*size)))


def test_resizing_to_other_limits():
    rng = random.Random(0)
    for seed in range(25):
        pixels = np.random.default_rng(seed).integers(
            0, 256, (rng.randint(30, 700), rng.randint(30, 700), 3), np.uint8
        )
        assert_equal_to_reference(save(Image.fromarray(pixels)), (4096, rng.randint(30, 300) * 1024))


def with_alpha(image):
    image = image.copy()
    image.putalpha(noise(*image.size, 5).convert("L"))
    return image


PICTURE, LATER = noise(75, 50), noise(75, 50, 9)
FILES = {
    "jpeg": lambda: save(PICTURE, "JPEG"),
    "jpeg-progressive": lambda: save(PICTURE, "JPEG", progressive=True, subsampling=0),
    "jpeg-grey": lambda: save(PICTURE.convert("L"), "JPEG"),
    "jpeg-cmyk": lambda: save(Image.merge("CMYK", with_alpha(PICTURE).split()), "JPEG"),
    "jpeg-with-a-trailer": lambda: save(PICTURE, "JPEG") + b"a phone's video",
    "png-alpha": lambda: save(with_alpha(PICTURE)),
    "png-palette": lambda: save(PICTURE.quantize(13), transparency=2),
    "png-grey-alpha": lambda: save(with_alpha(PICTURE).convert("LA")),
    "png-one-bit": lambda: save(PICTURE.convert("1")),
    "png-animated": lambda: save(PICTURE, save_all=True, append_images=[LATER]),
    "webp": lambda: save(PICTURE, "WEBP"),
    "webp-alpha": lambda: save(with_alpha(PICTURE), "WEBP", lossless=True, exact=True),
    "webp-lossy-alpha": lambda: save(with_alpha(PICTURE), "WEBP"),
    "webp-animated": lambda: save(PICTURE, "WEBP", save_all=True, append_images=[LATER]),
    "gif": lambda: save(PICTURE, "GIF", interlace=False),
    "gif-interlaced": lambda: save(PICTURE, "GIF", interlace=True, transparency=3),
    "gif-animated": lambda: save(PICTURE, "GIF", save_all=True, append_images=[LATER], comment="c"),
    "gif-on-a-larger-canvas": lambda: b"GIF89a" + struct.pack("<2H", 90, 60) + save(PICTURE, "GIF")[10:],
    "gif-on-a-smaller-canvas": lambda: b"GIF89a" + struct.pack("<2H", 9, 60) + save(PICTURE, "GIF")[10:],
}


@pytest.mark.parametrize("name", FILES)
def test_formats(name):
    assert_equal_to_reference(FILES[name]())


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_orientation(kind):
    for orientation in range(10):
        exif = Image.Exif()
        exif.endian = "<>"[orientation % 2]
        exif.update({271: "maker", 274: orientation})
        assert_equal_to_reference(save(PICTURE, kind, exif=exif), (1024, 16384))


@pytest.mark.parametrize("name", ["jpeg", "jpeg-progressive", "png-alpha", "webp", "gif"])
def test_a_file_that_is_cut_short_is_refused(name):
    file = FILES[name]()
    for end in [*range(12, len(file) - 20, len(file) // 20), len(file) - 20]:
        done = read(file[:end])
        assert done.returncode == 1 and b"damaged or cut short" in done.stderr, end


def test_a_narrow_image_stays_within_a_low_limit():
    assert struct.unpack("2i", read(save(noise(2000, 10)), (1024, 8192)).stdout[:8]) == (2, 16)


def test_text_in_a_png_is_not_inflated():
    body = b"zTXt" + b"key\0\0" + zlib.compress(bytes(50 << 20))
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    file = save(PICTURE)
    assert read(file[:33] + chunk * 200 + file[33:]).stdout == read(file).stdout != b""
