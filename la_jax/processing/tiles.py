"""Cutting a large image into overlapping tiles, and joining what is found in them.

An object that no tile holds whole is found in a larger view. Those double in size from one level to
the next, until one holds the whole image, and are shrunk to the size of a tile. They add about a
third to the work. A view that shows only a part of such an object may put a box on that part. This
piece depends on where the view was cut, and a real object does not, so a second look tells which.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from la_jax.config import check_count
from la_jax.errors import ImageError, OptionError
from la_jax.filters import iou, shared_area, unsuppressed
from la_jax.result import Result, merge_results

OVERLAP = 0.25
MAX_TILES = 10_000

_LEAST_SIDE = 28  # pixels: one image token
_EDGE = 0.01  # of a view's side: a box this near an edge may go on beyond it
_SAME_OBJECT = 0.5  # IoU
_PIECE_INSIDE = 0.2  # the least share of a piece in its object's box, which is only roughly known
_PIECE_SIZE = 0.05  # the least share that it has of what its view shows of that box
_SECOND_LOOK = 4  # times as wide and as high as the box in doubt


class View(NamedTuple):
    level: int  # 0 for a tile
    box: tuple[int, int, int, int]  # in the whole image


@dataclass(frozen=True)
class Tiling:
    size: tuple[int, int]  # width and height
    overlap: float  # the least share of a side that neighbours have in common

    @classmethod
    def of(cls, tile: Any, overlap: Any) -> "Tiling | None":
        """From the keywords `tile`, which is (width, height) or one side, and `tile_overlap`."""
        if tile is None:
            if overlap is not None:
                raise OptionError("tile_overlap needs a size of tile: give tile (--tile) too.")
            return None
        sides = tuple(tile) if np.shape(tile) == (2,) else (tile, tile)
        for side in sides:
            check_count("A side of tile", side, least=_LEAST_SIDE)
        overlap = OVERLAP if overlap is None else overlap
        if not (isinstance(overlap, Real) and 0 <= float(overlap) <= 0.9):
            raise OptionError(f"tile_overlap is {overlap!r}: use a share from 0 to 0.9.")
        return cls((int(sides[0]), int(sides[1])), float(overlap))

    def views(self, width: int, height: int) -> list[View]:
        views: list[View] = []
        for level in itertools.count():
            sides = (side * 2**level for side in self.size)
            across, down = map(self._spans, (width, height), sides)
            if len(across) * len(down) > MAX_TILES:
                raise ImageError(
                    f"An image of {width}x{height} would take over {MAX_TILES:,} tiles: "
                    "use larger tiles or less overlap."
                )
            views += [View(level, (x1, y1, x2, y2)) for y1, y2 in down for x1, x2 in across]
            if len(across) == len(down) == 1:
                break
        return views

    def around(self, box: np.ndarray, size: tuple[int, int]) -> View:
        """A view with this box as near to its middle as the image allows, and at least a tile."""
        scale = max(1, *(_SECOND_LOOK * (box[2:] - box[:2]) / self.size))
        sides = np.minimum(np.multiply(self.size, scale), size).round()
        corner = ((box[:2] + box[2:] - sides) / 2).clip(0, size - sides).round()
        x1, y1, x2, y2 = map(int, (*corner, *(corner + sides)))
        return View(0, (x1, y1, x2, y2))

    def cut(self, image: Image.Image, view: View) -> Image.Image:
        part = image.crop(view.box)
        scale = min(self.size[0] / part.width, self.size[1] / part.height, 1)
        return part.resize((math.ceil(part.width * scale), math.ceil(part.height * scale)))

    def _spans(self, length: int, side: int) -> list[tuple[int, int]]:
        """Evenly spread, so that the last one ends with the image."""
        if length <= side:
            return [(0, length)]
        count = math.ceil((length - side) / (side * (1 - self.overlap))) + 1
        return [
            (start, start + side)
            for start in np.linspace(0, length - side, count, dtype=int).tolist()
        ]


def in_whole_image(result: Result, view: View, image: Image.Image) -> Result:
    """A view's result in the whole image's pixels."""
    corner = np.array(view.box[:2])
    scale = (view.box[2:] - corner) / result.size
    xyxy = result.xyxy * np.tile(scale, 2) + np.tile(corner, 2)
    return replace(result, xyxy=xyxy, points=result.points * scale + corner, image=image)


class Sightings:
    """What all the views of an image found, given their results in the whole image's pixels.

    Each box of `in_doubt` may be a piece of a larger one's object, and needs a view `around` it.
    """

    def __init__(self, results: Sequence[Result], views: Sequence[View]) -> None:
        size, frames = results[0].size, np.array([view.box for view in views])
        levels = np.array([view.level for view in views])
        centres = frames[levels == 0].reshape(-1, 2, 2).mean(axis=1)
        kept = []
        for number, (result, view) in enumerate(zip(results, views, strict=True)):
            whole = _holds(frames[[number]], result.xyxy, size, _EDGE)
            # A box that fits a smaller view, with room to spare, was seen better there.
            boxes = whole & ~_holds(frames[levels < view.level], result.xyxy, size, 3 * _EDGE)
            nearest = np.linalg.norm(result.points[:, None] - centres, axis=-1).argmin(axis=1)
            kept.append(result[np.concatenate([boxes, nearest == number])])
        self._found = merge_results(kept, results[0].classes)
        seen_in = np.repeat(np.arange(len(views)), [len(result.xyxy) for result in kept])
        self._levels, self._labels = levels[seen_in], np.array(self._found.labels, object)
        wholes = map(self._wholes_of, itertools.count(), frames[seen_in])
        self._wholes = {at: boxes for at, boxes in enumerate(wholes) if len(boxes)}
        self.in_doubt = self._found.xyxy[list(self._wholes)]

    def joined(self, second_looks: Sequence[Result]) -> Result:
        """Each object once, given the result of the view around each box in doubt."""
        found, once = self._found, np.ones(len(self._found), bool)
        for (at, wholes), again in zip(self._wholes.items(), second_looks, strict=True):
            alike = again.xyxy[np.array(again.labels, object) == self._labels[at]]
            rival = np.max([iou(whole, alike) for whole in wholes], axis=0)
            once[at] = (iou(found.xyxy[at], alike) > np.maximum(rival, _SAME_OBJECT)).any()
        order = np.lexsort((-found.confidence, self._levels))
        order = order[once[order]]
        once[order] = unsuppressed(found.xyxy[order], list(self._labels[order]), _SAME_OBJECT)
        return found[once]

    def _wholes_of(self, at: int, frame: np.ndarray) -> np.ndarray:
        """The boxes of larger views that this one, which was seen in `frame`, may be a part of."""
        boxes, is_alike = self._found.xyxy, self._labels == self._labels[at]
        box, larger = boxes[at], boxes[is_alike & (self._levels > self._levels[at])]
        least = np.maximum(
            _PIECE_INSIDE * (box[2:] - box[:2]).prod(), _PIECE_SIZE * shared_area(frame, larger)
        )
        is_cut = ~_holds(frame[None], larger, self._found.size, _EDGE)
        return larger[(shared_area(box, larger) > least) & is_cut]


def _holds(frames: np.ndarray, boxes: np.ndarray, size: tuple[int, int], edge: float) -> np.ndarray:
    """Whether any frame holds each box clear of its edges. The image's own edges cut nothing."""
    margin = edge * (frames[:, 2:] - frames[:, :2])
    low = np.where(frames[:, :2] > 0, frames[:, :2] + margin, -np.inf)
    high = np.where(frames[:, 2:] < size, frames[:, 2:] - margin, np.inf)
    inside = (boxes[:, None, :2] > low) & (boxes[:, None, 2:] < high)
    return np.array(np.any(np.all(inside, axis=2), axis=1))
