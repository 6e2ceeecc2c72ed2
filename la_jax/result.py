"""What the model found."""

import io
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from la_jax.errors import LaJaxError, install_extra
from la_jax.filters import Filters
from la_jax.prompts import label_key

if TYPE_CHECKING:
    import supervision


NO_CLASS = -1
NOTEBOOK_SIDE = 1024  # pixels; a notebook stores every image that it shows


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The boxes and points of one answer, in pixels of the original, upright image.

    A confidence is the geometric mean of the probabilities of <box> and its coordinates.
    A class id is an index into `classes`, or -1 for a label that is none of them.
    """

    xyxy: np.ndarray  # (boxes, 4)
    labels: list[str]
    confidence: np.ndarray
    class_id: np.ndarray
    box_starts: list[int]  # where each box's <box> stands in `token_ids`

    points: np.ndarray  # (points, 2)
    point_labels: list[str]
    point_confidence: np.ndarray
    point_class_id: np.ndarray
    point_starts: list[int]

    classes: tuple[str, ...]  # empty unless the question was a detect query
    answer: str
    token_ids: list[int]
    steps: int  # forward passes of the language model
    stop_reason: str  # "end", "length" or "repetition"; in a stream, "running" until the last
    timings: dict[str, float]  # seconds
    path: str | None
    image: Image.Image
    unanswered: tuple[str, ...] = ()  # classes that the model left out: they may well be there

    @property
    def size(self) -> tuple[int, int]:
        """The image's width and height."""
        return self.image.size

    def __len__(self) -> int:
        return len(self.xyxy) + len(self.points)

    def __bool__(self) -> bool:
        """True even if nothing was found, since that is an answer too."""
        return True

    def __iter__(self) -> Iterator["Result"]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> "Result":
        """A result with only these boxes and points, chosen as in NumPy. Points follow the boxes.

        A mask that covers just the boxes keeps every point. `answer` and `token_ids` stay whole.
        """
        if not isinstance(index, slice):
            index = np.zeros(0, int) if isinstance(index, list) and not index else np.asarray(index)
            if index.dtype == bool and not index.ndim:
                raise IndexError("One bool is no mask: compare np.array(result.labels) instead.")
            if index.dtype == bool and index.shape == self.confidence.shape:
                index = np.append(index, np.ones(len(self.points), bool))
        found = self._found()
        chosen = [found[each] for each in np.arange(len(self))[index].ravel()]
        return replace(self, **columns_of(chosen, self.classes))

    def filter(
        self,
        *,
        min_score: float = 0,
        nms: float | None = None,
        class_agnostic: bool = False,
        drop_unasked: bool = False,
    ) -> "Result":
        """Drop low scores, unasked labels, and boxes that overlap a better one by IoU > `nms`."""
        filters = Filters(min_score, nms, class_agnostic, drop_unasked)
        places, labels, scores, _ = zip(*self._found(), strict=True) if len(self) else [()] * 4
        unasked = [bool(self.classes) and label not in self.classes for label in labels]
        return self[filters.keep(places, labels, scores, unasked)]

    def draw(self) -> Image.Image:
        """A copy of the image with the boxes and points on it."""
        return self._draw_on(self.image)

    def to_dict(self) -> dict[str, Any]:
        """Plain values, in the shape of a line of the detect command's output."""
        return {
            "image": {"path": self.path, "width": self.size[0], "height": self.size[1]},
            "detections": self._entries("box", self.xyxy, self.labels, self.confidence),
            "points": self._entries("point", self.points, self.point_labels, self.point_confidence),
            **({"unanswered": list(self.unanswered)} if self.unanswered else {}),
            "answer": self.answer,
            "stop_reason": self.stop_reason,
            "timings": {stage: round(seconds, 4) for stage, seconds in self.timings.items()},
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    def to_supervision(self) -> "supervision.Detections":
        """The boxes as `supervision.Detections`, with the labels in `data["class_name"]`.

        Its class ids index `classes`, so a box of any other label is left out. Without classes,
        the labels are numbered as they come.
        """
        try:
            import supervision
        except ImportError as error:
            remedy = install_extra("supervision")
            raise LaJaxError(f"supervision is not installed: {remedy}.") from error
        kept = self.filter(drop_unasked=True)
        return supervision.Detections(
            xyxy=kept.xyxy.astype(np.float32),
            confidence=kept.confidence.astype(np.float32),
            class_id=_class_ids(kept.labels, self.classes or tuple(dict.fromkeys(kept.labels))),
            data={"class_name": np.array(kept.labels, dtype=str)},
        )

    def __repr__(self) -> str:
        counts = Counter(self.labels + self.point_labels)
        commonest = [f"{count} {label[:30]!r}" for label, count in counts.most_common(3)]
        listed = f" ({', '.join(commonest + ['...'] * (len(counts) > 3))})" if counts else ""
        listed += f" unanswered={len(self.unanswered)}" if self.unanswered else ""
        return (
            f"<Result {self.size[0]}x{self.size[1]}: boxes={len(self.xyxy)} "
            f"points={len(self.points)}{listed} stop_reason={self.stop_reason!r}>"
        )

    def _repr_png_(self) -> bytes:
        small = self.image.copy()
        small.thumbnail((NOTEBOOK_SIDE, NOTEBOOK_SIDE))
        buffer = io.BytesIO()
        self._draw_on(small).save(buffer, "PNG")
        return buffer.getvalue()

    def _found(self) -> list["Found"]:
        boxes = map(Found, self.xyxy, self.labels, self.confidence, self.box_starts)
        points = map(
            Found, self.points, self.point_labels, self.point_confidence, self.point_starts
        )
        return [*boxes, *points]

    def _draw_on(self, image: Image.Image) -> Image.Image:
        from la_jax.drawing import Mark, annotate

        scale = np.divide(image.size, self.size)
        boxes = map(Mark, self.xyxy * np.tile(scale, 2), self.labels, self.confidence)
        points = map(Mark, self.points * scale, self.point_labels, self.point_confidence)
        return annotate(image, [*boxes, *points], self.classes)

    def _entries(
        self, kind: str, places: np.ndarray, labels: list[str], scores: np.ndarray
    ) -> list[dict[str, Any]]:
        return [
            # Three decimals lose nothing: a place is a whole number of thousandths of a side.
            {"label": label, kind: place.round(3).tolist(), "score": round(float(score), 4)}
            | ({"unasked": True} if self.classes and label not in self.classes else {})
            for place, label, score in zip(places, labels, scores, strict=True)
        ]


def merge_results(results: Sequence[Result], classes: Sequence[str]) -> Result:
    """Join several answers about one image, as if `classes` had been asked for at once."""
    found = []
    offsets = accumulate((len(result.token_ids) for result in results), initial=0)
    for part, offset in zip(results, offsets, strict=False):
        found += [item._replace(start=item.start + offset) for item in part._found()]
    reasons = {result.stop_reason for result in results}
    stages = dict.fromkeys(stage for result in results for stage in result.timings)
    return Result(
        **columns_of(found, tuple(name.strip() for name in classes)),
        answer="".join(result.answer for result in results),
        token_ids=[token for result in results for token in result.token_ids],
        steps=sum(result.steps for result in results),
        stop_reason=next((why for why in ("length", "repetition") if why in reasons), "end"),
        timings={stage: sum(part.timings.get(stage, 0) for part in results) for stage in stages},
        path=results[0].path,
        image=results[0].image,
        unanswered=tuple(dict.fromkeys(name for part in results for name in part.unanswered)),
    )


class Found(NamedTuple):
    place: np.ndarray  # four numbers for a box, two for a point
    label: str
    confidence: float
    start: int


def columns_of(found: list[Found], classes: tuple[str, ...]) -> dict[str, Any]:
    """The fields of a `Result` that describe its boxes and points, labels spelled as asked."""
    spelling = {label_key(name): name for name in reversed(classes)}

    def as_asked(label: str) -> str:
        return label if label in classes else spelling.get(label_key(label), label)

    boxes = [item for item in found if len(item.place) == 4]
    points = [item for item in found if len(item.place) == 2]
    labels = [as_asked(box.label) for box in boxes]
    point_labels = [as_asked(point.label) for point in points]
    return {
        "xyxy": np.array([box.place for box in boxes], float).reshape(-1, 4),
        "labels": labels,
        "confidence": np.array([box.confidence for box in boxes], float),
        "class_id": _class_ids(labels, classes),
        "box_starts": [box.start for box in boxes],
        "points": np.array([point.place for point in points], float).reshape(-1, 2),
        "point_labels": point_labels,
        "point_confidence": np.array([point.confidence for point in points], float),
        "point_class_id": _class_ids(point_labels, classes),
        "point_starts": [point.start for point in points],
        "classes": classes,
    }


def _class_ids(labels: list[str], classes: tuple[str, ...]) -> np.ndarray:
    return np.array([classes.index(name) if name in classes else NO_CLASS for name in labels], int)
