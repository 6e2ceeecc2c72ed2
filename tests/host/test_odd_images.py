"""Files and arrays that hold the same image as a control, in a less usual form."""

import io
import struct

import numpy as np
import pytest
from PIL import Image

from la_jax import demo
from la_jax.processing.images import read_image
from tests.support import FIELD

RAMP = np.arange(256).reshape(16, 16)


def difference(image, control):
    return np.abs(np.asarray(image, int) - np.asarray(control, int))


def grey_tiff(data, bits, photometric=1, order="<"):
    tags = {256: 16, 257: 16, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 16, 279: len(data)}
    entries = [struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items()]
    head = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HI", 42, 8 + len(data))
    return b"".join([head, data, struct.pack(f"{order}H", len(tags)), *entries, bytes(4)])


@pytest.mark.parametrize("name", ["profile.png", "history.png"])
def test_a_png_with_megabytes_of_metadata(name):
    folder = FIELD / "png-large-metadata"
    assert not difference(read_image(folder / name), read_image(folder / "control.png")).any()


@pytest.mark.parametrize("name", ["camera.png", "grey.tif"])
def test_a_sensors_bits_are_stretched(name):
    folder = FIELD / "twelve-bits-in-sixteen"
    found, control = (read_image(folder / each).convert("L") for each in (name, "control.png"))
    assert difference(found, control).max() <= 2


@pytest.mark.parametrize("order", "<>")
def test_a_tiff_of_twelve_bits(order):
    digits = "".join(f"{round(value * 4095 / 255):03x}" for value in RAMP.ravel())
    image = read_image(grey_tiff(bytes.fromhex(digits), 12, order=order))
    assert not difference(image, RAMP[..., None]).any()


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("white", [4095, 65535])
@pytest.mark.parametrize("photometric", [0, 1], ids=["zero is white", "zero is black"])
def test_a_tiff_of_sixteen_bits(order, white, photometric):
    values = np.rint((RAMP if photometric else 255 - RAMP) * white / 255).astype(f"{order}u2")
    image = read_image(grey_tiff(values.tobytes(), 16, photometric, order))
    assert not difference(image, RAMP[..., None]).any()


def test_a_jpeg_without_its_last_bytes_loses_little():
    folder = FIELD / "jpeg-missing-last-bytes"
    short = read_image(folder / "short.jpg", allow_truncated=True)
    assert (difference(short, read_image(folder / "control.jpg")) > 8).mean() < 0.05


@pytest.mark.parametrize(
    "form",
    [
        lambda rgb, data: rgb / 255,
        lambda rgb, data: rgb.astype(np.float32),
        lambda rgb, data: rgb.transpose(2, 0, 1),
        lambda rgb, data: data,
        lambda rgb, data: io.BytesIO(data),
    ],
    ids=["float to 1", "float to 255", "channels first", "bytes", "file"],
)
def test_an_image_in_memory(form):
    rgb = np.asarray(Image.open(demo.SAMPLE).convert("RGB"))
    assert not difference(read_image(form(rgb, demo.SAMPLE.read_bytes())), rgb).any()
