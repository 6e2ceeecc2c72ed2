import io
import json
import random
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps

from la_jax import demo
from la_jax.errors import ImageError
from la_jax.processing import images
from la_jax.processing.folders import find_images
from la_jax.processing.images import read_image
from tests.caps import capped, scrambled
from tests.support import DATA

IMAGES = DATA / "pictures"
COLOURED = sorted(
    path for path in IMAGES.glob("*.*") if path.suffix != ".json" and "grey" not in path.name
)


def pixels(image):
    return np.asarray(read_image(image)).astype(int)


def refusal(image):
    with pytest.raises(ImageError) as caught:
        read_image(image)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("path", COLOURED, ids=lambda path: path.name)
def test_every_way_of_saving_shows_the_scene_upright(path):
    image = pixels(path)
    assert image.shape == (224, 280, 3)
    expected = json.loads((IMAGES / "expected.json").read_text())["detections"]
    for channel, found in enumerate(expected):  # a red shape, then a green one
        others = np.delete(image, channel, axis=2).max(axis=2)
        ys, xs = np.nonzero(image[..., channel] - others > 60)
        assert [xs.min(), ys.min(), xs.max(), ys.max()] == pytest.approx(found["box"], abs=3)
    assert image[-1, -1].min() > 190  # the background is light, also where it was transparent


def test_sixteen_bit_grey_is_scaled(tmp_path):
    assert np.array_equal(pixels(IMAGES / "grey16.png"), pixels(IMAGES / "grey8.png"))
    deep = Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
    for name in "a.pgm", "a.tif":
        deep.save(tmp_path / name)
        assert pixels(tmp_path / name)[0, :, 0].tolist() == [0, 100, 255]
    deep.save(tmp_path / "a.png", transparency=0)
    assert pixels(tmp_path / "a.png")[0, :, 0].tolist() == [255, 100, 255]


@pytest.mark.parametrize("mode, value", [("I", 102), ("I", 102 * 257), ("F", 0.4), ("F", 102)])
def test_thirty_two_bit_grey_in_each_usual_range(mode, value):
    assert (pixels(Image.new(mode, (2, 2), value)) == 102).all()


@pytest.mark.parametrize("mode, colour", [("RGBA", (0, 0, 0, 51)), ("LA", (0, 51))])
def test_partial_transparency_is_laid_over_white(mode, colour):
    assert (pixels(Image.new(mode, (2, 2), colour)) == 204).all()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_exactly_once(tmp_path, kind, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    noise = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "a", kind, exif=exif)
    with Image.open(tmp_path / "a") as stored:
        expected = np.asarray(ImageOps.exif_transpose(stored))
    assert np.array_equal(pixels(tmp_path / "a"), expected)
    assert np.array_equal(pixels(read_image(tmp_path / "a")), expected)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_damaged_metadata_does_not_lose_the_image(tmp_path):
    Image.new("RGB", (9, 6)).save(tmp_path / "a.png", exif=b"Exif\0\0not a TIFF header")
    assert read_image(tmp_path / "a.png").size == (9, 6)


def test_arrays_of_every_usual_type_and_range():
    plain = pixels(IMAGES / "plain.png")
    opaque = np.dstack([plain, np.full(plain.shape[:2], 255)])
    for array in plain, plain.astype(np.uint8), plain / 255, plain.astype(np.uint16) * 257, opaque:
        assert np.array_equal(pixels(array), plain)
    assert np.array_equal(pixels(plain[..., :1])[..., 2], plain[..., 0])


def test_the_callers_image_is_not_shared():
    original = Image.new("RGB", (2, 2))
    read_image(original).putpixel((0, 0), (9, 9, 9))
    assert original.getpixel((0, 0)) == (0, 0, 0)


@pytest.mark.parametrize(
    "image, cause",
    [
        (IMAGES / "broken/cut_short.jpg", "damaged"),
        (IMAGES / "broken/empty.jpg", "is empty"),
        (IMAGES / "broken/web_page.jpg", "web page"),
        (IMAGES / "expected.json", "not an image"),
        (IMAGES / "absent.png", "No such file"),
        (IMAGES, "is a folder"),
        (np.zeros((2, 40, 50)), "(height, width)"),
        (np.zeros((0, 5, 3)), "(height, width)"),
        (np.full((4, 4, 3), 1.2), "between 0 and 1"),
        (np.full((4, 4, 3), 300.0), "between 0 and 255"),
        (np.full((4, 4, 3), np.nan), "between 0 and 1"),
        (np.broadcast_to(np.uint8(0), (20_000, 20_000)), "million pixels"),
        (Image.new("RGB", (0, 0)), "no pixels"),
        (None, "NoneType"),
    ],
)
def test_refusals_name_their_cause(image, cause):
    assert cause in refusal(image)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [13_300, 100_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    data = bytearray((IMAGES / "plain.png").read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "huge.png").write_bytes(data)
    assert "million pixels" in refusal(tmp_path / "huge.png")


def test_postscript_is_never_run(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.eps")
    assert "known format" in refusal(tmp_path / "a.eps")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("path", COLOURED, ids=lambda path: path.name)
def test_a_corrupted_file_is_read_or_refused(tmp_path, path):
    rng, content = random.Random(0), path.read_bytes()
    for _ in range(12):
        header = rng.choice([300, len(content)])
        (tmp_path / "a").write_bytes(scrambled(content[:header], rng) + content[header:])
        try:
            with capped():
                assert read_image(tmp_path / "a").mode == "RGB"
        except ImageError as error:
            assert "\n" not in str(error)


@pytest.mark.skipif(sys.platform != "linux", reason="memory is capped only on Linux")
def test_a_png_chunk_that_claims_gigabytes(tmp_path):
    content = (IMAGES / "plain.png").read_bytes()
    length = content.index(b"IDAT") - 4
    (tmp_path / "a.png").write_bytes(content[:length] + b"\x7f" + content[length + 1 :])
    with capped():
        assert "damaged" in refusal(tmp_path / "a.png")


def test_heic_is_read_with_the_extra_and_names_it_without(tmp_path, monkeypatch):
    heif = pytest.importorskip("pillow_heif")
    buffer = io.BytesIO()
    heif.from_pillow(read_image(IMAGES / "plain.png")).save(buffer, quality=90)
    (tmp_path / "a.heic").write_bytes(buffer.getvalue())
    assert np.abs(pixels(tmp_path / "a.heic") - pixels(IMAGES / "plain.png")).mean() < 3

    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(Image, "ID", [name for name in Image.ID if name != "HEIF"])
    monkeypatch.setattr(images, "_formats", images._formats.__wrapped__)
    assert ".[heic]" in refusal(tmp_path / "a.heic")


def test_folders_give_their_images_in_order(tmp_path):
    for name in "b.JPG", "a.png", "sub/c.webp", "._a.png", ".cache/d.png", "notes.txt", "e.png/f":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    found = find_images([tmp_path / "notes.txt", tmp_path])
    assert found == [tmp_path / name for name in ("notes.txt", "a.png", "b.JPG", "sub/c.webp")]
    with pytest.raises(ImageError, match="holds no images"):
        find_images([tmp_path / "e.png"])


def test_demo_is_the_sample_unless_such_a_file_exists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert np.array_equal(pixels("demo"), pixels(demo.SAMPLE))
    Image.new("RGB", (3, 2)).save("demo", "PNG")
    assert read_image("demo").size == (3, 2)
