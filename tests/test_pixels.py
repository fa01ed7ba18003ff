"""Images of more than 8 bits, and very large ones."""

import re
import struct
import sys
import zlib
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from condi import InputError, Settings
from condi.data import Samples, images
from condi.data.preprocessing import Images

RAMP = np.linspace(0, 1, 1024).reshape(32, 32)
LEVELS = 24 + 207 * RAMP  # What the inliers' range becomes.
FORMAT_1 = {"size": 32, "mean": torch.zeros(1, 3, 1, 1), "spread": torch.ones(1, 3, 1, 1)}


def fitted(*items):
    return Images.fit(Samples("x", "images", items), Settings(image_size=32))


def saved(path, array):
    Image.fromarray(array).save(path)
    return path


def png(path, width, height, bits, colour_type, rows, more=()):
    """Pillow writes no 16-bit colour, and no image that it does not hold whole."""
    packer = zlib.compressobj(1)
    packed = b"".join(packer.compress(b"\0" + row) for row in rows) + packer.flush()
    header = struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0)
    content = b"\x89PNG\r\n\x1a\n"
    for chunk in b"IHDR" + header, *more, b"IDAT" + packed, b"IEND":
        content += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    path.write_bytes(content)
    return path


def tiff(path, array, deflate=False):
    """An image (32, 32, channels) of whole numbers, in the array's own byte order."""
    order, channels = array.dtype.str[0], array.shape[2]
    content = zlib.compress(array.tobytes()) if deflate else array.tobytes()
    tags = {256: 32, 257: 32, 258: 8 * array.itemsize, 259: 8 if deflate else 1}
    tags |= {262: 2 if channels > 1 else 1, 273: 200, 277: channels, 278: 32, 279: len(content)}
    tags[339] = 2 if array.dtype.kind == "i" else 1
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    header += b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, x, 0) for tag, x in tags.items())
    path.write_bytes(header.ljust(200, b"\0") + content)
    return path


def assert_levels(found, expected=LEVELS, within=1.5):
    assert found.dtype == torch.uint8
    assert abs(found.numpy() - expected).max() <= within


@pytest.mark.parametrize(
    ("low", "high", "dtype", "suffix"),
    [
        (0, 1023, "u2", "png"),
        (0, 4095, "u2", "pgm"),
        (0, 65535, "u2", "tif"),
        (29300, 30200, "u2", "png"),
        (-1000, 3000, "<i2", "tif"),
        (2e9, 2e9 + 1000, "<i4", "tif"),
        (1e9, 4e9, "<u4", "tif"),
        (-20, 40, "f4", "tif"),
        (1e-9, 2e-9, "f4", "tif"),
    ],
)
def test_the_range_of_the_inliers_keeps_its_contrast(tmp_path, low, high, dtype, suffix):
    array, path = (low + (high - low) * RAMP).astype(dtype), tmp_path / f"x.{suffix}"
    tiff(path, array[..., None]) if "<" in dtype else saved(path, array)
    torch.save(asdict(fitted(path)), tmp_path / "fields.pt")
    prepare = Images(**torch.load(tmp_path / "fields.pt", weights_only=True))
    assert_levels(prepare(path))
    with Image.open(path) as image:
        assert_levels(prepare(image))
    # Where the inliers have 8 bits, it is on its own.
    assert len(fitted(np.zeros((8, 8), np.uint8))(path).unique()) >= 200


@pytest.mark.parametrize("form", ["LA", "RGB", "RGBA", "ppm", "<u2", ">u2", "deflate"])
def test_colour_of_16_bits(tmp_path, form):
    ramps = np.stack([RAMP] if form == "LA" else [RAMP, RAMP.T, 1 - RAMP], 2)
    array, path = (29300 + 900 * ramps).astype(">u2"), tmp_path / "x"
    expected = 24 + 207 * ramps.transpose(2, 0, 1)
    if form.endswith("A"):
        array = np.dstack([array, np.where(RAMP > 0, 65535, 0)]).astype(">u2")
        expected[:, 0, 0] = 255
    if form.isupper():
        png(path, 32, 32, 16, {"LA": 4, "RGB": 2, "RGBA": 6}[form], map(bytes, array))
    elif form == "ppm":
        path.write_bytes(b"P6 32 32 65535\n" + array.tobytes())
    else:
        tiff(path, array.astype("<u2") if form == "<u2" else array, form == "deflate")
    assert_levels(fitted(path)(path), expected)
    with Image.open(path) as image:
        assert_levels(fitted(path)(image), expected)
        assert np.array_equal(Images(**FORMAT_1)(path)[0, 1:], np.array(image)[1:, :, 0])


def test_hotter_and_colder_images_stay_different():
    def thermal(change):
        return Image.fromarray((29300 + change + 900 * RAMP).astype(np.uint16))

    prepare = fitted(thermal(0))
    means = [prepare(thermal(x)).float().mean() for x in (-3000, -900, -50, 0, 50, 900, 3000)]
    assert (np.diff(means) > 2).all()
    assert_levels(prepare(np.rint(255 * RAMP).astype(np.uint8)))


def test_bad_pixels_do_not_take_the_range():
    array = (20 + 10 * RAMP).astype(np.float32)
    array[10, :6], array[12:16] = [np.nan, np.inf, -np.inf, 5000, 7000, 9000], -9999
    expected = LEVELS.copy()
    expected[10, :6], expected[12:16] = [0, 255, 0, 255, 255, 255], 0
    assert_levels(fitted(image := Image.fromarray(array))(image), expected)


def test_a_deep_image_on_a_common_scale_matches_its_8_bit_copy():
    plain = np.rint(50 + 100 * RAMP).astype(np.uint8)
    for deep in plain.astype("u2") * 257, plain.astype("f4") / 255, plain.astype("i4"):
        assert_levels(fitted(plain)(Image.fromarray(deep)), plain, 0)


def test_format_1_divides_by_257(tmp_path):
    array = np.arange(0, 65536, 64, np.uint16).reshape(32, 32)
    assert_levels(Images(**FORMAT_1)(saved(tmp_path / "x.png", array)), np.rint(array / 257), 0)
    with pytest.raises(InputError, match="floating-point"):
        Images(**FORMAT_1)(saved(tmp_path / "x.tif", array.astype("f4")))


@pytest.mark.parametrize("shape", [(90, 131), (131, 90), (32, 75), (75, 32), (9, 300), (2000, 9)])
def test_strips_give_the_same_pixels(monkeypatch, shape):
    monkeypatch.setattr(images, "_STRIP_PIXELS", 1000)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
    whole = ImageOps.fit(image, (32, 32), Image.Resampling.BILINEAR)
    assert np.array_equal(images.decode(image, 32, any_depth=False), whole)
    assert abs(np.array(images.decode(image, 32), int) - whole).max() <= 1


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: png(path, 20_000, 15_001, 1, 0, []), "is over the limit of 300,000,000"),
        (lambda path: png(path, 90_000, 90_000, 1, 0, []), "is over the limit of 300,000,000"),
        (lambda path: png(path, 1, 1_000_001, 1, 0, []), "1,000,000 a side"),
        (lambda path: saved(path, np.full((9, 9), np.nan, "f4")), "none of its pixels is a finite"),
        (lambda path: path.write_bytes(b"text"), "cannot be read as an image"),
    ],
)
def test_an_unusable_image_is_named(tmp_path, write, cause):
    write(path := tmp_path / "x.tif")
    limit = Image.MAX_IMAGE_PIXELS
    with pytest.raises(InputError, match=f"^{re.escape(str(path))}: .*{cause}"):
        fitted(Image.new("F", (8, 8)))(path)
    assert limit == Image.MAX_IMAGE_PIXELS


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_large_image_is_read_under_a_cap_on_memory(tmp_path):
    """Whole, its copies in RGBA would take 600 MB."""
    path = png(tmp_path / "x.png", 6000, 6000, 1, 0, [bytes(750)] * 6000, [b"tRNS\0\0"])
    limits = pytest.importorskip("resource")
    before = limits.getrlimit(limits.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * limits.getpagesize()
    limits.setrlimit(limits.RLIMIT_AS, (used + (150 << 20), before[1]))
    try:
        image = images.decode(path, 32)
    finally:
        limits.setrlimit(limits.RLIMIT_AS, before)
    assert (np.array(image) == 255).all()
