"""The paper's scorers for datasets other than COCO and LVIS: means of per-record scores."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np
from jaxtyping import Float

from la_jax.data.dataset import Sample
from la_jax.evaluation.outcomes import Outcome, Prediction
from la_jax.evaluation.scorers.matching import THRESHOLDS, claim, containment, overlaps

Value = TypeVar("Value")

_LETTERS_ONLY = (
    "common_object_detection",
    "long_tailed_object_detection",
    "dense_object_detection",
)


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
    hits = (claim(overlaps(pool, targets).T, later_wins=False) >= 0).sum(axis=0)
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
        allowed = [[not point.is_box or bool(t.mask) for point in points] for t in targets]
        inside = containment(points, targets).T
        inside *= np.reshape(allowed, inside.shape)
        hits += int((claim(inside, [1], later_wins=False) >= 0).sum())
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
