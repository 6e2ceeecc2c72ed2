"""Choosing which of the model's boxes and points to keep."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from la_jax.errors import OptionError


@dataclass(frozen=True)
class Filters:
    min_score: float = 0
    nms: float | None = None  # the IoU above which the lower-scoring of two boxes is dropped
    class_agnostic: bool = False
    drop_unasked: bool = False

    def __post_init__(self) -> None:
        for name, value in ("min_score", self.min_score), ("nms", self.nms or 0):
            if not (isinstance(value, Real) and 0 <= float(value) <= 1):
                raise OptionError(f"{name} is {value!r}: use a number from 0 to 1.")
        if self.class_agnostic and self.nms is None:
            raise OptionError("class_agnostic changes how nms works: give nms too, such as 0.5.")

    def given(self) -> dict[str, Any]:
        """Those that are on."""
        return {k: v for k, v in vars(self).items() if v != getattr(Filters, k)}

    def keep(
        self,
        places: Sequence[ArrayLike],
        labels: Sequence[str],
        scores: Sequence[float],
        unasked: Sequence[bool],
    ) -> Bool[np.ndarray, " places"]:
        """A place is a box's four numbers or a point's two. Points are never suppressed."""
        kept = np.array(scores, float) >= self.min_score
        kept &= ~(np.array(unasked, bool) & self.drop_unasked)
        if self.nms is not None:
            boxes = [at for at in np.flatnonzero(kept).tolist() if np.size(places[at]) == 4]
            boxes.sort(key=lambda at: -scores[at])
            groups = ["" if self.class_agnostic else labels[at] for at in boxes]
            kept[boxes] = unsuppressed(np.array([places[at] for at in boxes]), groups, self.nms)
        return kept


def unsuppressed(
    boxes: Float[np.ndarray, "boxes 4"], groups: Sequence[str], threshold: float
) -> Bool[np.ndarray, " boxes"]:
    """Non-maximum suppression within each group, of boxes that come best first."""
    kept, names = np.ones(len(boxes), bool), np.array(groups, object)
    for at, box in enumerate(boxes):
        if kept[at]:
            rivals = names[at + 1 :] == names[at]
            kept[at + 1 :] &= ~(rivals & (iou(box, boxes[at + 1 :]) > threshold))
    return kept


def iou(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    shared = shared_area(box, others)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(axis=1) - shared
    return shared / np.maximum(union, 1e-12)


def shared_area(box: np.ndarray, others: np.ndarray) -> np.ndarray:
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    return sides.clip(min=0).prod(axis=1)
