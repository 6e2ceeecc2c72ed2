"""Pairing predictions with objects, which all scorers share, and the strict metrics of those pairs.

Strict precision and recall leave nothing out.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int
from pycocotools import mask as coco_mask

from la_jax.data.dataset import CLASS_TASKS, EXPRESSION_TASKS, Dataset, Target, Task
from la_jax.evaluation.outcomes import Outcome, Prediction
from la_jax.prompts import label_key

# Written out, because a linspace gives 0.8999… and an IoU may lie exactly on a threshold.
THRESHOLDS = (0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95)
COCO_LIMIT = 100  # predictions to an image and class

_BLOCK = 2**21  # overlaps that are held at once

Weights = Float[np.ndarray, " samples"]
Metrics = dict[str, float]
Scorer = Callable[[Weights], Metrics]

Verdicts = tuple[np.ndarray, np.ndarray]  # a cell's rows of `Matches.hit` and `Matches.false`

# Two classes beside the dataset's own. Free text is pooled, since few phrases occur twice.
PHRASES = ""
UNKNOWN = None

ClassName = str | None


@dataclass(slots=True)
class Cell:
    """The objects and the predictions that one label has in one sample."""

    sample: int
    targets: list[Target] = field(default_factory=list)
    predictions: list[Prediction] = field(default_factory=list)
    exhaustive: bool = True  # if not, a prediction that matches nothing may still be right
    label: str = ""  # as annotated


@dataclass(frozen=True)
class Matches:
    """One class's predictions over a dataset. One that is neither a hit nor false is ignored."""

    sample: Int[np.ndarray, " predictions"]
    hit: Bool[np.ndarray, "predictions thresholds"]
    false: Bool[np.ndarray, "predictions thresholds"]
    object_sample: Int[np.ndarray, " objects"]

    @classmethod
    def of(cls, cells: Sequence[Cell], judge: "Judge", thresholds: int = 10) -> "Matches":
        empty = np.zeros((0, thresholds), bool)
        verdicts = [(empty, empty), *(judge(cell) for cell in cells if cell.predictions)]
        hit, false = map(np.concatenate, zip(*verdicts, strict=True))
        samples = [cell.sample for cell in cells for _ in cell.predictions]
        objects = [cell.sample for cell in cells for target in cell.targets if not target.crowd]
        return cls(np.array(samples, int), hit, false, np.array(objects, int))

    def objects(self, weights: Weights) -> float:
        return float(weights[self.object_sample].sum())

    def curve(self, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
        """Precision and recall after each prediction, at each threshold."""
        weight = weights[self.sample, None]
        hits, false = (weight * self.hit).cumsum(axis=0), (weight * self.false).cumsum(axis=0)
        return ratio(hits, hits + false), ratio(hits, self.objects(weights))


Judge = Callable[[Cell], Verdicts]


def ratio(above: Any, below: Any) -> np.ndarray:
    """Divide non-negative numbers, giving 0 where the divisor is 0."""
    return np.asarray(above / np.where(np.greater(below, 0), below, np.inf))


def f1(precision: Any, recall: Any) -> np.ndarray:
    return ratio(2 * precision * recall, precision + recall)


def at_thresholds(values: np.ndarray) -> np.ndarray:
    """From values at ten IoU thresholds: that at 0.5, that at 0.95, and the mean."""
    return np.stack([values[..., 0], values[..., -1], values.mean(axis=-1)], axis=-1)


def box_metrics(
    precision: np.ndarray, recall: np.ndarray, f1s: np.ndarray | None = None
) -> Metrics:
    """Name three precisions, recalls and F1s as the paper does."""
    f1s = f1(precision, recall) if f1s is None else f1s
    return {
        f"{name}@{threshold}": float(values[column])
        for column, threshold in enumerate(("0.5", "0.95", "mean"))
        for name, values in (("precision", precision), ("recall", recall), ("f1", f1s))
    }


def point_metrics(precision: float, recall: float) -> Metrics:
    precision, recall = float(precision), float(recall)
    return {"precision": precision, "recall": recall, "f1": float(f1(precision, recall))}


def xywh(place: Sequence[float]) -> list[float]:
    """A point becomes a box of no size, which overlaps nothing."""
    return [place[0], place[1], place[-2] - place[0], place[-1] - place[1]]


def overlaps(
    predictions: Sequence[Prediction], targets: Sequence[Target]
) -> Float[np.ndarray, "predictions targets"]:
    """IoU; for a crowd of several, the share of the prediction that lies in it."""
    if not predictions or not targets:
        return np.zeros((len(predictions), len(targets)))
    predicted = np.array([xywh(prediction.place) for prediction in predictions], float)
    annotated = np.array([xywh(target.box) for target in targets], float)
    crowds = [int(target.crowd and not target.difficult) for target in targets]
    return np.asarray(coco_mask.iou(predicted, annotated, crowds))


def in_blocks(rows: int, columns: int) -> Iterator[slice]:
    """Of rows. All the overlaps in a crowd of 10,000 would take gigabytes."""
    step = _BLOCK // max(columns, 1) + 1
    return (slice(start, start + step) for start in range(0, max(rows, 1), step))


def boxes_on_objects(predictions: Sequence[Prediction], targets: Sequence[Target]) -> int:
    """How many have an IoU of 0.5 with an object of any class."""
    objects, count = [target for target in targets if not target.crowd], 0
    if len(predictions) * len(objects) > _BLOCK:  # so that each block has only its neighbours
        predictions = sorted(predictions, key=lambda prediction: prediction.place[0])
    lefts, rights = np.reshape([target.box[::2] for target in objects], (-1, 2)).T
    for rows in in_blocks(len(predictions), len(objects)):
        edges = [x for prediction in predictions[rows] for x in prediction.place[::2]] or [0]
        near = [
            objects[at] for at in np.flatnonzero((lefts <= max(edges)) & (rights >= min(edges)))
        ]
        count += (overlaps(predictions[rows], near).max(axis=1, initial=0) >= THRESHOLDS[0]).sum()
    return int(count)


def claim(
    overlap: Float[np.ndarray, "rows columns"],
    thresholds: Sequence[float] = THRESHOLDS,
    later_wins: bool = True,
    taken: dict[int, set[int]] | None = None,
) -> Int[np.ndarray, "rows thresholds"]:
    """Each row in turn takes the free column that it overlaps most, or -1 if none does enough.

    `taken` starts empty, and carries the claims on from one block of rows to the next.
    """
    claims = np.full((len(overlap), len(thresholds)), -1)
    taken = {} if taken is None else taken
    for row, values in enumerate(overlap):
        columns = np.flatnonzero(values >= thresholds[0])[:: -1 if later_wins else 1]
        pairs = zip(values[columns].tolist(), columns.tolist(), strict=True)
        choices = sorted(pairs, key=lambda pair: -pair[0])
        for level, threshold in enumerate(thresholds):
            for value, column in choices:
                if value < threshold:
                    break
                if column not in taken.setdefault(level, set()):
                    taken[level].add(column)
                    claims[row, level] = column
                    break
    return claims


def first_claims(
    blocks: Iterable[np.ndarray], thresholds: Sequence[float] = THRESHOLDS
) -> Int[np.ndarray, "rows thresholds"]:
    """`claim` over blocks of rows, in which the first of equal columns wins."""
    taken = dict[int, set[int]]()
    return np.concatenate([claim(block, thresholds, False, taken) for block in blocks])


def judge_boxes(cell: Cell, uncounted: Iterable[int] = ()) -> Verdicts:
    """COCO's rule. An object in `uncounted` is used up by its match, which is then no hit."""
    crowd = np.array([target.crowd for target in cell.targets], bool)
    taken, blocks = dict[int, set[int]](), []
    for rows in in_blocks(len(cell.predictions), len(crowd)):
        overlap = overlaps(cell.predictions[rows], cell.targets)
        in_crowd = overlap[:, crowd].max(axis=1, initial=0)[:, None] >= THRESHOLDS
        blocks.append((claim(np.where(crowd, 0, overlap), taken=taken), in_crowd))
    claims, in_crowd = map(np.concatenate, zip(*blocks, strict=True))
    hit = claims >= 0
    for column in uncounted:
        hit &= claims != column
    return hit, ~hit & ~(in_crowd & (claims < 0)) & cell.exhaustive


def containment(
    predictions: Sequence[Prediction], targets: Sequence[Target]
) -> Float[np.ndarray, "predictions targets"]:
    """1 where the prediction's first two numbers lie on the object, else 0."""
    points = np.reshape([prediction.place[:2] for prediction in predictions], (-1, 1, 2))
    boxes = np.reshape([target.box for target in targets], (-1, 4))
    inside: Any = ((boxes[:, :2] <= points) & (points <= boxes[:, 2:])).all(axis=2)
    for column, target in enumerate(targets):
        if target.mask:
            inside[:, column] = [target.contains(*point) for point in points[:, 0].tolist()]
    return inside.astype(float)


def sort_into_cells(
    dataset: Dataset, outcomes: Sequence[Outcome], tasks: Collection[Task]
) -> tuple[dict[ClassName, list[Cell]], int]:
    """Each class's cells, highest-scoring predictions first; and the count of unknown labels."""
    key = cache(label_key)
    classes = {key(name): name for name in dataset.classes}
    by_class: dict[ClassName, list[Cell]] = {}
    unknown = 0
    for position, (sample, outcome) in enumerate(zip(dataset.samples, outcomes, strict=True)):
        if sample.task not in tasks:
            continue
        cells: dict[str, Cell] = {}
        for label, targets in sample.truth.items():
            cells.setdefault(key(label), Cell(position, label=label)).targets += targets
        by_name = sample.task in CLASS_TASKS
        known = classes if by_name else {*cells, *map(key, sample.labels)}
        # Whatever answers a lone expression is meant for it, however the model rewords it.
        lone = next(iter(cells)) if sample.task in EXPRESSION_TASKS and len(cells) == 1 else None
        for prediction in sorted(outcome.predictions, key=lambda p: -p.confidence):
            label = key(prediction.label) if lone is None else lone
            unknown += label not in known
            cells.setdefault(label, Cell(position)).predictions.append(prediction)
        for label, cell in cells.items():
            name = classes.get(label, UNKNOWN) if by_name else PHRASES
            cell.exhaustive = name not in sample.incomplete
            by_class.setdefault(name, []).append(cell)
    return by_class, unknown


def claim_points(cell: Cell) -> np.ndarray:
    """The object that each point is the first to lie on, or -1. A box is no point."""
    is_point = np.reshape([not prediction.is_box for prediction in cell.predictions], (-1, 1))
    blocks = in_blocks(len(cell.predictions), len(cell.targets))
    inside = (containment(cell.predictions[at], cell.targets) * is_point[at] for at in blocks)
    return first_claims(inside, [1])[:, 0]


def judge_points(cell: Cell) -> Verdicts:
    hit = claim_points(cell)[:, None] >= 0
    return hit, ~hit


def strict_metrics(classes: Sequence[Matches], weights: Weights) -> Metrics:
    """Means over the classes that have objects. Predictions of any other class are all false,
    and lower precision by their share of all predictions.
    """
    hits = np.array([weights[matches.sample] @ matches.hit for matches in classes])
    judged = hits + np.array([weights[matches.sample] @ matches.false for matches in classes])
    objects = np.array([matches.objects(weights) for matches in classes])
    real = objects > 0
    precision = ratio(ratio(hits, judged)[real].sum(axis=0), real.sum())
    precision = precision * ratio(judged[real].sum(axis=0), judged.sum(axis=0))
    recall = ratio(ratio(hits, objects[:, None]).sum(axis=0), real.sum())
    if len(precision) == 1:
        return point_metrics(precision[0], recall[0])
    return box_metrics(at_thresholds(precision), at_thresholds(recall))


def top_box_iou(targets: Sequence[Target], outcome: Outcome) -> float:
    """The highest-scoring box's best IoU. With no object to find, giving no box scores 1."""
    boxes = [prediction for prediction in outcome.predictions if prediction.is_box]
    if not boxes or not targets:
        return float(not boxes and not targets and not outcome.error)
    return float(overlaps([max(boxes, key=lambda box: box.confidence)], targets).max())
