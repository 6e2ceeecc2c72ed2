"""Finding and reading images, however they were saved: always upright 8-bit RGB."""

import functools
import os
import struct
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from la_jax import demo
from la_jax.errors import ImageError, install_extra

ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray

MAX_PIXELS = 175_000_000  # just under the size that Pillow takes for a decompression bomb

# What counts as an image inside a folder. A file named outright is judged by its content.
SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".heif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"}
    | {".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)

_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")

# Pillow's decoders report a damaged file with any of these. They also allocate what it claims.
_DAMAGE = (
    *(OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error),
    MemoryError,
)


def read_image(image: ImageLike) -> Image.Image:
    """A path, a Pillow image or an array as a new, upright RGB image. Transparency turns white."""
    if isinstance(image, str | os.PathLike):
        return _read_file(demo.resolve(image, demo.SAMPLE))
    if isinstance(image, Image.Image):
        return _decode(image, "The image")
    if hasattr(image, "__array__"):
        return _decode(_from_array(np.asarray(image)), "The image")
    kind = type(image).__name__
    raise ImageError(f"A {kind} is not an image: give a path, a Pillow image or an array.")


def path_of(image: object) -> str | None:
    return os.fspath(image) if isinstance(image, str | os.PathLike) else None


def find_images(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """`paths`, with each folder replaced by the images in and below it, in order of name."""
    found = []
    for given in paths:
        path = demo.resolve(given, demo.SAMPLE)
        if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
            found.append(path)
        elif inside := _images_below(path):
            found += inside
        else:
            raise ImageError(f"{path} holds no images: give a folder of JPEGs, PNGs or such.")
    return found


def _images_below(folder: Path) -> list[Path]:
    # Hidden names include the "._photo.jpg" companions that macOS leaves in archives.
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not path.is_dir()
    )


def _read_file(path: Path) -> Image.Image:
    try:
        with Image.open(path, formats=_formats()) as image:
            return _decode(image, str(path))
    except Image.DecompressionBombError as error:
        raise _too_large(str(path)) from error
    except UnidentifiedImageError as error:
        raise ImageError(f"{path} {_diagnose(path)}.") from error
    except _DAMAGE as error:
        if cause := getattr(error, "strerror", None):
            raise ImageError(f"Cannot open {path} ({cause}): name an image file.") from error
        raise _damaged(str(path), error) from error


@functools.cache
def _formats() -> list[str]:
    """Every format that Pillow knows but PostScript, which it would hand to Ghostscript to run."""
    Image.init()
    try:
        import pillow_heif
    except ImportError:
        pass
    else:
        pillow_heif.register_heif_opener()
    return [name for name in Image.ID if name != "EPS"]


def _diagnose(path: Path) -> str:
    head = None
    if path.is_file():  # a pipe cannot be read a second time
        with path.open("rb") as file:
            head = file.read(64)
    if head == b"":
        return "is empty: copy or download it again"
    if head and head[4:8] == b"ftyp" and head[8:12] in _HEIC_BRANDS and "HEIF" not in _formats():
        return f"is a HEIC image: {install_extra('heic')}"
    if head and head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not an image: fetch it with git lfs pull"
    if head and head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "is a web page, not an image: download the image itself"
    return "is not an image in a known format: save it as JPEG or PNG"


def _decode(image: Image.Image, name: str) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(name)
    if not image.width or not image.height:
        raise ImageError(f"{name} has no pixels: give one of at least 1x1.")
    try:
        image.load()
        rgb = _to_rgb(image, name)
    except _DAMAGE as error:
        raise _damaged(name, error) from error
    rgb.info = {}  # with its orientation left in, a second reading would turn it again
    orientation = orientation_of(image)
    return rgb if orientation == 1 else oriented(rgb, orientation)


def orientation_of(image: Image.Image) -> int:
    """The EXIF orientation, from 1 (stored upright) to 8."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except _DAMAGE:
        return 1  # viewers, too, show an image with damaged metadata as it is stored
    return next((known for known in range(1, 9) if known == orientation), 1)


def oriented(image: Image.Image, orientation: int) -> Image.Image:
    """A copy of an image without metadata, turned as an EXIF orientation says."""
    # Given a file's whole EXIF block, Pillow would rewrite it, and fail on any damaged tag.
    turned = image.copy()
    turned.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(turned, in_place=True)
    return turned


def _to_rgb(image: Image.Image, name: str) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these at 255, not scale them
        values = np.asarray(image)
        grey = _to_bytes(values, name, _white_level(image.mode, values))
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def _white_level(mode: str, values: np.ndarray) -> int:
    """16-bit grey has a fixed range. 32-bit pixels have none, so take a usual one that fits."""
    usual = {"F": (1, 255), "I": (255,)}.get(mode, ())
    return next((white for white in usual if values.max() <= white), 65535)


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    has_channels = array.ndim == 3 and array.shape[2] in (3, 4)
    if not (array.ndim == 2 or has_channels) or not array.size or array.dtype.kind not in "buif":
        raise ImageError(
            f"An array of {array.dtype} with shape {array.shape} is not an image: "
            "give numbers laid out as (height, width) or (height, width, 3 or 4)."
        )
    if array.shape[0] * array.shape[1] > MAX_PIXELS:
        raise _too_large("The array")
    if array.dtype != np.uint8:
        white = 1 if array.dtype.kind in "bf" else 65535 if array.dtype == np.uint16 else 255
        array = _to_bytes(array, "The array", white)
    return Image.fromarray(array)


def _to_bytes(values: np.ndarray, name: str, white: int) -> np.ndarray:
    scaled = np.rint(values.astype(np.float32) * (255 / white))
    if not (scaled.min() >= 0 and scaled.max() <= 255):  # written so that NaN fails too
        raise ImageError(
            f"{name} holds {values.dtype} values from {values.min()} to {values.max()}: "
            f"scale them to lie between 0 and {white}."
        )
    return scaled.astype(np.uint8)


def _too_large(name: str) -> ImageError:
    return ImageError(f"{name} has over {MAX_PIXELS // 10**6} million pixels: shrink or tile it.")


def _damaged(name: str, error: Exception) -> ImageError:
    if isinstance(error, MemoryError):
        return ImageError(f"{name} is damaged or does not fit in memory: save a smaller copy.")
    cause = " ".join(str(error).split())
    return ImageError(f"{name} is damaged ({cause}): copy or save it again.")
