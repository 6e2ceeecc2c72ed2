"""From an image to the patches that the vision tower reads."""

import math
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from einops import rearrange
from PIL import Image

from la_jax.config import VisionConfig
from la_jax.errors import ImageError

if TYPE_CHECKING:
    import jax

MAX_SIDE = 511  # patches: the official rotary table ends here

AnyArray = TypeVar("AnyArray", np.ndarray, "jax.Array")


def resized_size(width: int, height: int, config: VisionConfig) -> tuple[int, int]:
    """The size at which the model sees an image: each side rounded up to whole image tokens."""
    unit = config.patch_size * config.merge_size
    across, down = (math.ceil(side / unit) * unit for side in _shrunk_size(width, height, config))
    if max(across, down) // config.patch_size > MAX_SIDE:
        longest = MAX_SIDE // config.merge_size * unit
        raise ImageError(
            f"An image of {width}x{height} is too long for the model: "
            f"shrink or crop it to at most {longest} pixels a side."
        )
    return across, down


def shrink_factor(width: int, height: int, config: VisionConfig) -> float:
    return max(_shrunk_size(width, height, config)) / max(width, height)


def to_pixels(image: Image.Image, config: VisionConfig) -> np.ndarray:
    """An RGB image, resized and normalised: float32 of shape (height, width, 3)."""
    final = resized_size(*image.size, config)
    # Two resizes of 8-bit pixels, as in training: a single one gives slightly other values.
    for size in _shrunk_size(*image.size, config), final:
        image = image.resize(size, Image.Resampling.BICUBIC)
    mean, std = np.array([config.mean, config.std], np.float32)
    return (np.asarray(image, np.float32) / 255 - mean) / std


def to_patches(pixels: AnyArray, config: VisionConfig) -> tuple[AnyArray, tuple[int, int]]:
    """The patches in reading order, each flattened as (channel, y, x), and their grid."""
    size = config.patch_size
    patches = rearrange(
        pixels, "(down y) (across x) rgb -> (down across) (rgb y x)", y=size, x=size
    )
    return patches, patch_grid(pixels, config)


def patch_grid(pixels: AnyArray, config: VisionConfig) -> tuple[int, int]:
    """An image's height and width in patches."""
    return pixels.shape[0] // config.patch_size, pixels.shape[1] // config.patch_size


def _shrunk_size(width: int, height: int, config: VisionConfig) -> tuple[int, int]:
    patches = (width // config.patch_size) * (height // config.patch_size)
    scale = math.sqrt(config.max_patches / patches) if patches > config.max_patches else 1
    if config.max_side and config.max_side < scale * (side := max(width, height)):
        return max(1, width * config.max_side // side), max(1, height * config.max_side // side)
    return max(1, int(width * scale)), max(1, int(height * scale))
