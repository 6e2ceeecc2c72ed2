"""The paper's scorer for COCO and LVIS, with its quirks kept so that metrics are comparable."""

from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float

from la_jax.data.dataset import Dataset
from la_jax.evaluation.outcomes import Outcome
from la_jax.evaluation.scorers.matching import (
    Cell,
    Matches,
    Metrics,
    Verdicts,
    Weights,
    at_thresholds,
    box_metrics,
    judge_boxes,
    ratio,
)

COCO_LIMIT = 100  # predictions to an image and class

_RECALL_GRID = np.arange(101) * 0.01

ByClass = Float[np.ndarray, "classes 3"]  # at 0.5, at 0.95, and the mean over ten thresholds


def match_classes(dataset: Dataset, outcomes: Sequence[Outcome]) -> dict[str, Matches]:
    """In the order of the file, of its categories and of its images. Confidence plays no part."""
    lvis = dataset.layout == "lvis"
    by_class: dict[str, list[Cell]] = {name: [] for name in dataset.categories.values()}
    names = {_spelling(name): name for name in by_class}
    for position, (sample, outcome) in enumerate(zip(dataset.samples, outcomes, strict=True)):
        cells = {name: Cell(position, list(targets)) for name, targets in sample.truth.items()}
        for prediction in outcome.predictions:
            name = names.get(_spelling(prediction.label))
            # A class that is not annotated counts only on an image with no annotations at all.
            counts = name in sample.truth if sample.truth else not lvis or name in sample.absent
            if name is not None and counts and prediction.is_box:
                cells.setdefault(name, Cell(position)).predictions.append(prediction)
        for name, cell in cells.items():
            cell.predictions = cell.predictions[: None if lvis else COCO_LIMIT]
            cell.exhaustive = name not in sample.incomplete
            by_class[name].append(cell)
    return {name: Matches.of(cells, _judge) for name, cells in by_class.items()}


def by_class(classes: Iterable[Matches], weights: Weights) -> tuple[ByClass, ByClass]:
    """Precision and recall. The recall of a class without objects is -1.

    Where a class has no hit, the official code leaves a variable unset, and so reports the last
    precision that it computed. It has three such variables.
    """
    precisions, recalls = [], []
    loosest = tightest = running = 0.0
    for matches in classes:
        precision, recall = _at_last_hit(matches, weights)
        loosest = precision[0] if recall[0] > 0 else loosest
        tightest = precision[-1] if recall[-1] > 0 else tightest
        total = 0.0
        for value, found in zip(precision, recall > 0, strict=True):
            running = value if found else running
            total += running
        precisions.append([loosest, tightest, total / len(precision)])
        recalls.append(at_thresholds(recall))
    return np.reshape(precisions, (-1, 3)), np.reshape(recalls, (-1, 3))


def class_metrics(classes: Iterable[Matches], weights: Weights) -> Metrics:
    """Each mean leaves out the classes whose metric is not above zero."""
    precision, recall = (
        ratio(values.clip(0).sum(axis=0), (values > 0).sum(axis=0))
        for values in by_class(classes, weights)
    )
    return box_metrics(precision, recall)


def _at_last_hit(matches: Matches, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
    """Recall, and the best precision since recall last passed a whole percent."""
    precision, recall = matches.curve(weights)
    final = recall.max(axis=0, initial=0)
    passed = _RECALL_GRID[np.searchsorted(_RECALL_GRID, final) - 1]
    best = (precision * (recall > passed)).max(axis=0, initial=0)
    return best, final if matches.objects(weights) else np.full_like(final, -1)


def _judge(cell: Cell) -> Verdicts:
    # The official code records a match by the annotation's id, and takes 0 for "none".
    return judge_boxes(cell, [n for n, target in enumerate(cell.targets) if target.id == 0])


def _spelling(label: str) -> str:
    return label.lower().replace("_", " ")
