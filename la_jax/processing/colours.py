"""From any pixel format to 8-bit RGB."""

from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from la_jax.errors import ImageError

_SENSOR_BITS = (8, 10, 12, 14, 16)


def to_rgb(image: Image.Image, name: str) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255, not scale them
        values = np.asarray(image)
        grey = _to_bytes(values, name, _white_level(image, values))
        if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
            grey = 255 - grey  # zero is white, which Pillow applies only up to 8 bits
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def with_all_bits(image: Any, reopen: Callable[[], Any]) -> Image.Image:
    """Of 16-bit colour Pillow keeps the high bytes, which are nearly black for a 12-bit sensor.

    Decoding the file again in the other byte order gives the low ones.
    """
    layouts = [_raw_mode(tile) for tile in getattr(image, "tile", ())]
    if (
        image.mode not in ("RGB", "RGBA")
        or not layouts
        or not all(";16" in each for each in layouts)
    ):
        return image
    high = np.array(image)
    if high[..., :3].max() >= 2 ** (_SENSOR_BITS[-2] - 8):
        return image
    other = reopen()
    other.tile = [_in_other_byte_order(tile) for tile in other.tile]
    values = high[..., :3].astype(np.uint16) << 8 | np.asarray(other)[..., :3]
    high[..., :3] = _to_bytes(values, "The image", _sensor_white(values))
    image.paste(Image.fromarray(high))
    return image


def from_array(array: np.ndarray) -> Image.Image:
    channels = (1, 3, 4)
    if array.ndim == 3 and array.shape[0] in channels and array.shape[2] not in channels:
        array = array.transpose(1, 2, 0)  # as PyTorch lays it out
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    has_channels = array.ndim == 3 and array.shape[2] in channels
    if not (array.ndim == 2 or has_channels) or not array.size or array.dtype.kind not in "buif":
        raise ImageError(
            f"An array of {array.dtype} with shape {array.shape} is not an image: give numbers "
            "laid out as (height, width), or with an axis of 3 or 4 channels first or last."
        )
    if array.dtype == np.uint16:
        array = _to_bytes(array, "The array", _sensor_white(array))
    elif array.dtype != np.uint8:
        # Floats a little over 1 have overshot that range, and are not a nearly black image.
        is_unit = array.dtype.kind in "bf" and not array.max() > 4
        array = _to_bytes(array, "The array", 1 if is_unit else 255)
    return Image.fromarray(array)


def _white_level(image: Image.Image, values: np.ndarray) -> int:
    if image.mode == "F" and values.max() <= 1:
        return 1
    (bits, *_) = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, [0])
    return 2**12 - 1 if bits == 12 else _sensor_white(values)


def _sensor_white(values: np.ndarray) -> int:
    """Cameras store their 10, 12 or 14 bits in 16 as they are, so take the least that fits."""
    if values.max() > 255 and not (values % 257).any():  # 8 bits that were stretched to 16
        return 2**16 - 1
    return next((2**bits - 1 for bits in _SENSOR_BITS if values.max() < 2**bits), 2**16 - 1)


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _in_other_byte_order(tile: Any) -> Any:
    mode = _raw_mode(tile)
    other = mode[:-1] + ("L" if mode.endswith("B") else "B")
    return tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other)


def _to_bytes(values: np.ndarray, name: str, white: int) -> np.ndarray:
    scaled = np.rint(values.astype(np.float32) * (255 / white))
    if not (scaled.min() >= 0 and scaled.max() <= 255):  # written so that NaN fails too
        raise ImageError(
            f"{name} holds {values.dtype} values from {values.min()} to {values.max()}: "
            f"scale them to lie between 0 and {white}."
        )
    return scaled.astype(np.uint8)
