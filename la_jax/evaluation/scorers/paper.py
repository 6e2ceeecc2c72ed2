"""The paper's answer parser and its scorers, with their quirks kept so that metrics are comparable.

COCO and LVIS are scored class by class. Other datasets get the mean of their records' scores.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from jaxtyping import Float

from la_jax.data.dataset import Dataset, Sample
from la_jax.evaluation.outcomes import Outcome, Prediction
from la_jax.evaluation.scorers.matching import (
    COCO_LIMIT,
    THRESHOLDS,
    Cell,
    Matches,
    Metrics,
    Verdicts,
    Weights,
    at_thresholds,
    box_metrics,
    containment,
    first_claims,
    in_blocks,
    judge_boxes,
    overlaps,
    ratio,
)
from la_jax.prompts import COORDINATE_SCALE

_LARGEST = 10_000

_ENTRY = re.compile(r"<ref>([^<]+)</ref>((?:<box>.*?</box>)+)")
_NUMBER = r"<\s*(\d+(?:\.\d+)?)\s*>\s*"
_POINT = re.compile(rf"<box>\s*{_NUMBER * 2}</box>")
_BOX = re.compile(rf"<box>\s*{_NUMBER * 4}</box>")


_RECALL_GRID = np.arange(101) * 0.01

ByClass = Float[np.ndarray, "classes 3"]  # at 0.5, at 0.95, and the mean over ten thresholds

Value = TypeVar("Value")

_LETTERS_ONLY = (
    "common_object_detection",
    "long_tailed_object_detection",
    "dense_object_detection",
)


def parse_like_paper(answer: str, width: int, height: int) -> dict[str, list[tuple[float, ...]]]:
    """Each label's points and boxes, in pixels. Unlike ours, it loses those with no label."""
    found: dict[str, list[tuple[float, ...]]] = {}
    for label, groups in _ENTRY.findall(answer):
        for digits in (*_POINT.findall(groups), *_BOX.findall(groups)):
            values = [float(number) for number in digits]
            if max(values) <= _LARGEST:
                xs, ys = _pixels(values[::2], width), _pixels(values[1::2], height)
                place = tuple(value for corner in zip(xs, ys, strict=True) for value in corner)
                found.setdefault(label, []).append(place)
    return found


def _pixels(values: list[float], side: int) -> list[float]:
    return sorted(min(value * side / COORDINATE_SCALE, side - 1.0) for value in values)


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
    return {name: Matches.of(cells, _judge_by_id) for name, cells in by_class.items()}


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


def _judge_by_id(cell: Cell) -> Verdicts:
    # The official code records a match by the annotation's id, and takes 0 for "none".
    return judge_boxes(cell, [n for n, target in enumerate(cell.targets) if target.id == 0])


def _spelling(label: str) -> str:
    return label.lower().replace("_", " ")


def box_record(sample: Sample, outcome: Outcome) -> Float[np.ndarray, "2 thresholds"] | None:
    """Precision and recall; None for a record on which the official code fails and moves on."""
    truth, found = _renamed(sample.truth, str.lower), _renamed(_by_label(outcome), str.lower)
    referring = sample.task == "refer"
    if not referring:
        drop = "[^a-z]" if sample.task_name in _LETTERS_ONLY else "[ _]"
        truth = _renamed(truth, lambda label: re.sub(drop, "", label))
        found = _renamed(found, lambda label: re.sub(drop, "", label))
    targets = [target for targets in truth.values() for target in targets]
    predicted = sum(map(len, found.values()))
    if not targets or not predicted:
        rightly_silent = not predicted and not (targets if referring else truth)
        return np.full((2, len(THRESHOLDS)), float(rightly_silent and not outcome.error))
    # Labels decide what enters the pool, but not what matches inside it.
    pool = [box for label in (found if referring else truth) for box in found.get(label, ())]
    if not all(prediction.is_box for prediction in pool):
        return None
    blocks = (overlaps(pool, targets[rows]).T for rows in in_blocks(len(targets), len(pool)))
    hits = (first_claims(blocks) >= 0).sum(axis=0)
    return np.stack([hits / predicted, hits / len(targets)])


def point_record(sample: Sample, outcome: Outcome) -> Float[np.ndarray, " 2"]:
    """Precision and recall."""
    truth, found = _renamed(sample.truth, str.lower), _renamed(_by_label(outcome), str.lower)
    if sample.task == "point_refer" and truth and found:
        found = {next(iter(truth)): next(iter(found.values()))}
    objects, predicted = sum(map(len, truth.values())), sum(map(len, found.values()))
    if not objects or not predicted:
        return np.full(2, float(not objects and not predicted and not outcome.error))
    hits = 0
    for label, targets in truth.items():
        points = found.get(label, [])
        # A box never hits a box, but its first corner may hit a mask.
        is_point = np.array([not point.is_box for point in points], bool)
        has_mask = np.array([bool(target.mask) for target in targets], bool)[:, None]
        blocks = [*in_blocks(len(targets), len(points))]
        inside = (containment(points, targets[at]).T * (is_point | has_mask[at]) for at in blocks)
        hits += int((first_claims(inside, [1]) >= 0).sum())
    return np.array([hits / predicted, hits / objects])


def on_target(sample: Sample, prediction: Prediction) -> bool:
    """Whether a point, or a box's centre, is on the element of a GUI record."""
    x, y = np.reshape(prediction.place, (-1, 2)).mean(axis=0)
    return any(target.contains(x, y) for target in sample.targets)


def _by_label(outcome: Outcome) -> Mapping[str, Sequence[Prediction]]:
    found: dict[str, list[Prediction]] = {}
    for prediction in outcome.predictions:
        found.setdefault(prediction.label, []).append(prediction)
    return found


def _renamed(entries: Mapping[str, Value], rename: Callable[[str], str]) -> Mapping[str, Value]:
    """Labels that collide keep the first one's place, and only the last one's items."""
    return {rename(label): items for label, items in entries.items()}
