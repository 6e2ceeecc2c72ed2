"""From any pixel format to the 8-bit sRGB that a good viewer shows."""

import contextlib
import io
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms

from la_jax.errors import ImageError

GDAL_NODATA, GEO_KEYS = 42113, 34735  # TIFF tags

_SENSOR_WHITES = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))
_NARROW = 1 / 4  # of the range: values that span less are stretched
_OVERSHOOT = 1.05  # that resampling gives floats
_FAULTY, _FAULTY_SHARE = 16, 1e-4  # pixels that may be hot or dead together
_MOST_JUDGED = 2048  # rows and columns


def to_rgb(image: Image.Image) -> Image.Image:
    tags, profile = getattr(image, "tag_v2", {}), image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255, not scale them
        values = np.asarray(image)
        is_packed = tags.get(ExifTags.Base.BitsPerSample) == (12,)
        white = 2**12 - 1 if is_packed else white_by_profile(values, profile)
        blank = image.info.get("transparency", tags.get(GDAL_NODATA))
        # Where zero is white, Pillow applies that only up to 8 bits.
        is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
        image = Image.fromarray(to_bytes(values, blank, white, is_inverted))
    elif (
        tags
        and image.mode == "RGBA"
        and not is_alpha(np.asarray(image.getchannel("A")), GEO_KEYS in tags)
    ):
        image = image.convert("RGB")
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    rgb = _in_srgb(image, profile)
    return Image.composite(rgb, Image.new("RGB", rgb.size, "white"), alpha) if alpha else rgb


def is_alpha(band: np.ndarray, is_map: bool) -> bool:
    """GIS programs tag any fourth band as alpha, near-infrared too. A real one is mostly a mask."""
    opaque = np.iinfo(band.dtype).max if band.dtype.kind in "iu" else 1
    share = np.count_nonzero((band == 0) | (band == opaque) | (band == 255)) / band.size
    return bool(share > (0.5 if is_map else 0.01) or band.min() == band.max())


def _in_srgb(image: Image.Image, profile: object) -> Image.Image:
    """A profile that is damaged, or is for other channels, is ignored, as viewers ignore it."""
    mode = {"L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if isinstance(profile, bytes) and (transform := _transform(profile, mode)):
        return transform.apply(
            image.convert("RGBA").convert(mode) if image.mode == "P" else image.convert(mode)
        )
    return (image.convert("RGBA") if image.has_transparency_data else image).convert("RGB")


@lru_cache(maxsize=4)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    with contextlib.suppress(ImageCms.PyCMSError, OSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        name = ImageCms.getProfileDescription(source).lower()
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
        # A variant of sRGB would only round differently, and so change the model's tokens.
        ramp = Image.linear_gradient("L").convert(mode)
        shown, plain = (
            np.asarray(each, int) for each in (transform.apply(ramp), ramp.convert("RGB"))
        )
        is_plain = np.abs(shown - plain).max() <= 1
        return None if is_plain and ("srgb" in name or mode == "L") else transform
    return None


def with_all_bits(image: Any, reopen: Callable[[], Any]) -> Image.Image:
    """Of 16-bit colour Pillow keeps the high bytes, which are nearly black for a 12-bit sensor.

    Decoding the file again in the other byte order gives the low ones.
    """
    layouts = [_raw_mode(tile) for tile in getattr(image, "tile", ())]
    is_deep = (
        image.mode in ("RGB", "RGBA")
        and layouts
        and all(each.startswith("RGB") and ";16" in each for each in layouts)
    )
    if not is_deep or image.format == "BMP":
        return image
    high, other = np.array(image), reopen()
    other.tile = [_in_other_byte_order(tile) for tile in other.tile]
    values = high[..., :3].astype(np.uint16) << 8 | np.asarray(other)[..., :3]
    blank = getattr(image, "tag_v2", {}).get(GDAL_NODATA)
    high[..., :3] = to_bytes(values, blank, white_by_profile(values, image.info.get("icc_profile")))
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
    if array.dtype.kind == "f" and has_channels:
        _refuse_if_normalised(array)
    if has_channels and array.shape[2] == 4:
        alpha = array[..., 3]
        white = next((each for each in (1, 255) if not alpha.max() > each * _OVERSHOOT), 2**16 - 1)
        alpha = to_bytes(alpha, white=255 if array.dtype == np.uint8 else white)
        return Image.fromarray(np.dstack([to_bytes(array[..., :3]), alpha]))
    return Image.fromarray(to_bytes(array))


def _refuse_if_normalised(array: np.ndarray) -> None:
    """Another model's input has had its colours shifted, and cannot be undone."""
    low, high = _extent(array, np.isfinite(array))
    is_small = not high > 4
    if (is_small and not (low >= 1 - _OVERSHOOT and high <= _OVERSHOOT)) or low == high > 255:
        raise ImageError(
            f"The array holds floats from {low:.3g} to {high:.3g}: scale them to lie between 0 and "
            f"{1 if is_small else 255}."
        )


def white_by_profile(values: np.ndarray, profile: object) -> int | None:
    """An image with a colour profile is a finished one, however dark."""
    return 2**16 - 1 if profile and values.dtype.kind == "u" and values.itemsize == 2 else None


def to_bytes(
    values: np.ndarray, blank: object = None, white: float | None = None, is_inverted: bool = False
) -> np.ndarray:
    """The one rule for files and arrays. Pixels that hold `blank` or NaN become white."""
    if values.dtype == np.uint8:
        return 255 - values if is_inverted else values
    values = values.astype(np.float32) if values.dtype in (bool, np.float16) else values
    known = np.isfinite(values)
    with contextlib.suppress(TypeError, ValueError), np.errstate(over="ignore"):
        known &= values != float(str(blank))
    black, white = (0, white) if white else _range(values, known)
    with np.errstate(all="ignore"):
        scaled = (values.astype(np.result_type(values, np.float32)) - black) * (
            255 / (white - black)
        )
        levels = np.rint(np.nan_to_num(scaled, copy=False).clip(0, 255)).astype(np.uint8)
    levels = 255 - levels if is_inverted else levels
    levels[~known if known.ndim == 2 else ~known.any(axis=2)] = 255
    return levels


def _range(values: np.ndarray, known: np.ndarray) -> tuple[float, float]:
    """Black and white. Cameras store their 10, 12 or 14 bits in 16 as they are."""
    is_float = values.dtype.kind == "f"
    low, high = _extent(values, known)
    if not low <= high:  # nothing is known
        return 0, 1
    usual = values[known & (values >= low) & (values <= high)]
    usual = usual[:: len(usual) // 2**20 + 1].astype(float)
    for white in ([1] if is_float else []) + [255, 2**16 - 1]:  # 8 bits in another form
        levels = usual * 255 / white
        if (
            low >= 0
            and high <= white
            and np.allclose(levels, levels.round(), rtol=0, atol=0.07 if white == 1 else 1e-3)
        ):
            return 0, white
    if high == 2**16 - 1 and (rest := _extent(values, known & (values < high)))[1] < 2**14:
        low, high = rest  # what lies outside a satellite's swath, though the file does not say so
    whites = ([1] if is_float else []) + list(_SENSOR_WHITES)
    top = next((w for w in whites if high <= w * (_OVERSHOOT if is_float else 1)), high)
    if low < high and (low < (1 - _OVERSHOOT) * top or high - low < _NARROW * top):
        return low, high
    return 0, high if top == 1 and 0 < low < high < 0.5 else top  # as reflectances are


def _extent(values: np.ndarray, known: np.ndarray) -> tuple[float, float]:
    """The least and the greatest value, without those of faulty pixels and lines."""
    step = max(values.shape[:2]) // _MOST_JUDGED + 1
    judged = np.where(known[::step, ::step], values[::step, ::step], np.nan)
    ends = []
    for sign in -1, 1:
        # Only a value that a whole square of four pixels reaches counts.
        reached = sign * judged
        if min(judged.shape[:2]) >= 8:
            reached = np.minimum(reached[1:], reached[:-1])
            reached = np.minimum(reached[:, 1:], reached[:, :-1])
        reached = np.fmax.reduce(reached, axis=2) if reached.ndim == 3 else reached
        ranked = np.sort(reached[~np.isnan(reached)])
        faulty = max(_FAULTY, int(_FAULTY_SHARE * len(ranked))) if len(ranked) > 64 * _FAULTY else 0
        ends.append([sign * float(ranked[-1 - n]) if len(ranked) else np.nan for n in (faulty, 0)])
    (low, lowest), (high, highest) = ends
    if low < high:
        return low, high
    if lowest < highest or not known.any():
        return lowest, highest
    return (low, high) if low == high else (float(values[known].min()), float(values[known].max()))


def _raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) and tile.args else tile.args)


def _in_other_byte_order(tile: Any) -> Any:
    mode = _raw_mode(tile)
    other = mode[:-1] + ("L" if mode.endswith("B") else "B")
    return tile._replace(args=(other, *tile.args[1:]) if isinstance(tile.args, tuple) else other)
