from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from la_jax.checkpoints import open_checkpoint
from la_jax.config import VisionConfig
from la_jax.errors import ImageError
from la_jax.processing.images import read_image
from la_jax.processing.patches import resized_size, to_patches, to_pixels
from tests.support import DATA, read_jsonl

REAL = VisionConfig(27, 1152, 4304, 16, 14, 2, (64, 64), max_patches=25_600)


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


@pytest.mark.parametrize("case", read_jsonl(DATA / "rules/sizes.jsonl"))
def test_sizes_are_the_official_ones(case):
    config = replace(REAL, max_patches=case["max_patches"])
    if case["resized"] is None:
        with pytest.raises(ImageError, match="at most 7140 pixels"):
            resized_size(case["width"], case["height"], config)
    else:
        assert list(resized_size(case["width"], case["height"], config)) == case["resized"]


def test_the_patch_limit_is_the_checkpoints():
    config = open_checkpoint("demo").config.vision
    assert resized_size(1120, 1120, config) == (140, 140)
    assert resized_size(1120, 1120, REAL) == (1120, 1120)  # 6,400 patches


def test_448_pixels_give_256_image_tokens():
    patches, grid = to_patches(to_pixels(noise(448, 448), REAL), REAL)
    assert (patches.shape, grid) == ((4 * 256, 3 * 14 * 14), (32, 32))


@pytest.mark.parametrize(
    "max_patches, sizes", [(25_600, [(308, 224)]), (100, [(170, 122), (196, 140)])]
)
def test_pixels_are_stretched_in_one_or_two_bicubic_steps(max_patches, sizes):
    expected = image = noise(285, 205)
    for size in sizes:
        expected = expected.resize(size, Image.Resampling.BICUBIC)
    pixels = to_pixels(image, replace(REAL, max_patches=max_patches))
    assert pixels.dtype == np.float32
    np.testing.assert_allclose(pixels, np.asarray(expected) / 127.5 - 1, atol=1e-6)


def test_patches_are_row_major_and_channel_first():
    pixels = to_pixels(noise(84, 56), REAL)
    patches, grid = to_patches(pixels, REAL)
    assert grid == (4, 6)
    assert np.array_equal(patches[1 * 6 + 2], pixels[14:28, 28:42].transpose(2, 0, 1).ravel())


def test_a_sliver_keeps_a_row_of_patches():
    assert to_pixels(noise(7000, 14), replace(REAL, max_patches=1)).shape == (28, 336, 3)


def test_an_image_too_wide_for_the_real_model_is_refused():
    image = read_image(DATA / "pictures/broken/too_wide_for_the_real_model.png")
    with pytest.raises(ImageError, match="too long"):
        to_pixels(image, REAL)
