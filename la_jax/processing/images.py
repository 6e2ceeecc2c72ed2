"""Reading images, however they were saved: always upright 8-bit RGB."""

import contextlib
import functools
import io
import itertools
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from la_jax import demo
from la_jax.errors import ImageError, install_extra
from la_jax.processing import colours, tiff

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Frame:
    """An image that has been read, and where it is from. A `Locator` takes it as an image."""

    image: Image.Image
    path: str | None = None
    number: int | None = None  # from 0, in a video or a file of several pages
    time: float | None = None  # seconds into a video


ImageLike = str | os.PathLike[str] | Image.Image | np.ndarray | bytes | IO[bytes] | Frame

MAX_PIXELS = 175_000_000  # just under the size that Pillow takes for a decompression bomb

_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_PAGED = ("TIFF", "GIF", "WEBP", "PNG", "AVIF")  # a phone's JPEG has further frames, but no pages
_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"


class _Truncated(ImageError):
    """A file whose last part is missing."""


def read_image(image: ImageLike, allow_truncated: bool = False) -> Image.Image:
    """Any `ImageLike` as a new, upright RGB image. Transparency turns white."""
    if isinstance(image, Frame):
        image = image.image
    if isinstance(image, Image.Image):
        return _decode(image, "The image")
    if hasattr(image, "__array__"):
        array = np.asarray(image)
        if array.size > 4 * MAX_PIXELS or (array.ndim == 2 and array.size > MAX_PIXELS):
            raise _too_large("The array")
        return _decode(colours.from_array(array), "The image")
    with open_pages(image, allow_truncated) as pages:
        if pages.count > 1:
            log.warning(
                "%s has %d pages or frames, and only the first is read: for each, give "
                "--all-frames (la_jax.read_frames in Python).",
                pages.name,
                pages.count,
            )
        return pages.read(0)


def path_of(image: object) -> str | None:
    if isinstance(image, Frame):
        return image.path
    return os.fspath(image) if isinstance(image, str | os.PathLike) else None


class Pages:
    """The images of one open file."""

    def __init__(self, file: IO[bytes], name: str, allow_truncated: bool) -> None:
        self.name, self._file, self._allow_truncated = name, file, allow_truncated
        self._tiff = tiff.pages_of(file)
        self.count = len(self._tiff) or 1
        if self._tiff and tiff.is_beyond_pillow(first := self._tiff[0]):
            self._image: Image.Image | None = None
            self.pixels = first.imagewidth * first.imagelength
            return
        image = self._open(file)
        with contextlib.suppress(Exception):  # the first page may be whole all the same
            if image.format in _PAGED and not self._tiff:
                self.count = getattr(image, "n_frames", 1)
        self._image = image if self.count > 1 else self._open(file)  # counting may have moved it
        self.pixels = image.width * image.height  # of the first page

    @property
    def orientation(self) -> int:
        return orientation_of(self._image) if self._image else 1

    def read(self, page: int) -> Image.Image:
        own = self._tiff[page] if self._tiff else None
        page = own.index if own else page
        try:
            if own and tiff.is_beyond_pillow(own):
                if own.imagewidth * own.imagelength > MAX_PIXELS:
                    raise _too_large(self.name)
                return _decode(tiff.read(own, self.name), self.name)
            image = self._image = self._image or self._open(self._file)
            image.seek(page)
            if image.width * image.height <= MAX_PIXELS:
                image = colours.with_all_bits(image, lambda: self._open(self._file, page))
            return _decode(image, self.name)
        except ImageError as error:
            refusal = error
        except Exception as error:  # decoders report damage with errors of every kind
            refusal = _damaged(self.name, error)
        if not (isinstance(refusal, _Truncated) and self._allow_truncated and self._image):
            raise refusal
        log.warning("%s ends too soon, so a part of it may be blank.", self.name)
        return _decode(self._as_far_as_it_goes(page), self.name)

    def _as_far_as_it_goes(self, page: int) -> Image.Image:
        """Pillow's own switch for this would hold for every thread of the process."""
        self._file.seek(0)
        data = self._file.read()
        image = self._open(io.BytesIO(data + _JPEG_END * data.startswith(_JPEG_START)), page)
        with contextlib.suppress(Exception):
            image.load()
        image.tile = []  # type: ignore[attr-defined]
        return image

    def _open(self, file: IO[bytes], page: int = 0) -> Image.Image:
        try:
            image = Image.open(file, formats=_formats())
            image.seek(page)
        except Image.DecompressionBombError as error:
            raise _too_large(self.name) from error
        except UnidentifiedImageError as error:
            file.seek(0)
            raise ImageError(f"{self.name} {_diagnose(file.read(64))}.") from error
        except Exception as error:
            raise ImageError(_damage_message(self.name, error)) from error
        return image


@contextlib.contextmanager
def open_pages(source: object, allow_truncated: bool = False) -> Iterator[Pages]:
    """Open a path, the bytes of a file, or a binary file object."""
    with contextlib.ExitStack() as stack:
        name, file = "The image", source
        try:
            if isinstance(source, str | os.PathLike):
                name = str(demo.resolve(source, demo.SAMPLE))
                if Path(name).is_dir():
                    raise ImageError(
                        f"{name} is a folder: give one image, or label all with la_jax.label."
                    )
                file = stack.enter_context(Path(name).open("rb"))
            elif isinstance(source, bytes | bytearray | memoryview):
                file = io.BytesIO(source)
            if not hasattr(file, "read") or isinstance(file, io.TextIOBase):
                raise ImageError(
                    f"A {type(source).__name__} is not an image: give a path, a Pillow image, "
                    "an array, bytes or a binary file."
                )
            is_seekable = getattr(file, "seekable", bool)()
            seekable: Any = file if is_seekable else io.BytesIO(file.read())
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", None) or error
            raise ImageError(f"Cannot open {name} ({cause}): name an image file.") from error
        yield Pages(seekable, name, allow_truncated)


def format_of(path: Path) -> str | None:
    """Pillow's name for it. None if it knows none, and for MPEG, which it cannot decode."""
    with contextlib.suppress(Exception), Image.open(path, formats=_formats()) as image:
        return None if image.format == "MPEG" else image.format
    return None


@functools.cache
def _formats() -> list[str]:
    """Every format that Pillow knows but PostScript, which it would hand to Ghostscript to run."""
    Image.init()
    # By default a colour profile or an editor's history of over 1 MB makes a PNG unreadable.
    PngImagePlugin.MAX_TEXT_CHUNK = max(
        PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY
    )
    # Pillow reads these greys, but does not list them for every byte order and value of white.
    for order, photometric in itertools.product((b"II", b"MM"), (0, 1)):
        mode = "I;16" if order == b"II" else "I;16B"
        for bits, modes in (12, ("I;16", "I;12")), (16, (mode, mode)):
            TiffImagePlugin.OPEN_INFO.setdefault((order, photometric, (1,), 1, (bits,), ()), modes)
    try:
        import pillow_heif
    except ImportError:
        pass
    else:
        pillow_heif.register_heif_opener()
    return [name for name in Image.ID if name != "EPS"]


def _diagnose(head: bytes) -> str:
    if head == b"":
        return "is empty: copy or download it again"
    if head[4:8] == b"ftyp" and head[8:12] in _HEIC_BRANDS and "HEIF" not in _formats():
        return f"is a HEIC image: {install_extra('heic')}"
    if head.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not an image: fetch it with git lfs pull"
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return "is a web page, not an image: download the image itself"
    more = "" if find_spec("av") else f", or for a video {install_extra('video')}"
    return f"is not an image in a known format: save it as JPEG or PNG{more}"


def _decode(image: Image.Image, name: str) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise _too_large(name)
    if not image.width or not image.height:
        raise ImageError(f"{name} has no pixels: give one of at least 1x1.")
    try:
        image.load()
        rgb = colours.to_rgb(image)
    except Exception as error:
        raise _damaged(name, error) from error
    rgb.info = {}  # with its orientation left in, a second reading would turn it again
    orientation = orientation_of(image)
    return rgb if orientation == 1 else oriented(rgb, orientation)


def orientation_of(image: Image.Image) -> int:
    """The EXIF orientation, from 1 (stored upright) to 8."""
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    except Exception:
        return 1  # viewers, too, show an image with damaged metadata as it is stored
    return next((known for known in range(1, 9) if known == orientation), 1)


def oriented(image: Image.Image, orientation: int) -> Image.Image:
    """A copy of an image without metadata, turned as an EXIF orientation says."""
    # Given a file's whole EXIF block, Pillow would rewrite it, and fail on any damaged tag.
    turned = image.copy()
    turned.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(turned, in_place=True)
    return turned


def _too_large(name: str) -> ImageError:
    return ImageError(f"{name} has over {MAX_PIXELS // 10**6} million pixels: shrink or tile it.")


def _damaged(name: str, error: Exception) -> ImageError:
    if "truncated" in str(error).lower():
        return _Truncated(
            f"{name} is damaged (its end is missing): copy it again, or read what there is "
            "with --allow-truncated."
        )
    return ImageError(_damage_message(name, error))


def _damage_message(name: str, error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"{name} is damaged or does not fit in memory: save a smaller copy."
    return f"{name} is damaged ({' '.join(str(error).split())}): copy or save it again."
