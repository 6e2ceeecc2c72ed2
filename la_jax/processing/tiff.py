"""TIFFs as satellites and microscopes write them, which tifffile reads and Pillow does not."""

import contextlib
import itertools
import logging
from importlib.util import find_spec
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image

from la_jax.errors import ImageError, install_extra
from la_jax.processing import colours

_MAGIC = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_WHITE_IS_ZERO, _GREY, _RGB = 0, 1, 2  # photometric interpretations
_ALPHAS = 1, 2  # kinds of extra samples
_MOST_PAGES = 100_000
_MOST_BYTES = 2**32  # of a page


def pages_of(file: IO[bytes]) -> list[Any]:
    """Without the overviews and masks of a cloud-optimised one. Empty for any other file."""
    file.seek(0)
    if file.read(4) in _MAGIC:
        import tifffile

        logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # on tags that nobody reads
        with contextlib.suppress(Exception):  # Pillow then tries, and tells what is wrong
            file.seek(0)
            pages: Any = list(
                itertools.islice(tifffile.TiffFile(file, name="image").pages, _MOST_PAGES)
            )
            return [p for p in pages if not (p.keyframe.is_reduced or p.keyframe.is_mask)] or pages[
                :1
            ]
    return []


def is_beyond_pillow(page: Any) -> bool:
    """It would refuse these, or read them as noise, black or grey."""
    if page.photometric not in (_WHITE_IS_ZERO, _GREY, _RGB) or page.dtype is None:
        return False
    bands, kind = page.samplesperpixel, page.dtype.name
    if bands == 1:
        return kind not in ("bool", "uint8", "uint16", "int32", "float32")
    if page.photometric == _RGB and bands <= 4:
        return kind != "uint8" and (kind != "uint16" or page.planarconfig != 1)
    return kind != "uint8" or bands > 2 or page.extrasamples[:1] != (2,)


def read(page: Any, name: str) -> Image.Image:
    """The first three bands as red, green and blue, as GIS programs show them."""
    if page.nbytes > _MOST_BYTES:
        raise ImageError(f"{name} has over 4 GiB of values: save three of its bands, or a part.")
    try:
        values = page.asarray(squeeze=False, maxworkers=1)
    except (ValueError, ImportError) as error:
        if "imagecodecs" in str(error) and not find_spec("imagecodecs"):
            raise ImageError(
                f"{name} is compressed in a rarer way: {install_extra('tiff')}."
            ) from error
        raise
    planes, _, height, width, samples = values.shape
    bands = np.moveaxis(values[:, 0], 0, -1).reshape(height, width, planes * samples)
    tags, extra = page.tags, page.extrasamples
    has_alpha = (
        bool(extra)
        and extra[-1] in _ALPHAS
        and colours.is_alpha(bands[..., -1], colours.GEO_KEYS in tags)
    )
    shown = bands[..., :3] if bands.shape[2] - has_alpha >= 3 else bands[..., 0]
    if has_alpha and shown.dtype != np.uint8:  # what cannot be seen has no say in the range
        shown = shown.astype(np.float32)
        shown[bands[..., -1] == 0] = np.nan
    profile = tags.valueof("InterColorProfile")
    white, blank = colours.white_by_profile(bands, profile), tags.valueof(colours.GDAL_NODATA)
    image = Image.fromarray(
        colours.to_bytes(shown, blank, white, page.photometric == _WHITE_IS_ZERO)
    )
    if has_alpha:
        image.putalpha(
            Image.fromarray(colours.to_bytes(bands[..., -1], white=bands[..., -1].max() or 1))
        )
    image.info["icc_profile"] = profile
    image.getexif()[ExifTags.Base.Orientation] = int(tags.valueof("Orientation", 1))
    return image
