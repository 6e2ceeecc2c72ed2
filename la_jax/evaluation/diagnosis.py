"""Why a model failed: a verdict on each prediction and object, and what the verdicts add up to.

For boxes, the kinds of error are TIDE's: Bolya et al., "A General Toolbox for Identifying Object
Detection Errors", ECCV 2020.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from la_jax.data.dataset import BOX_TASKS, POINT_TASKS, Sample, Target, Task
from la_jax.evaluation.outcomes import Outcome, Prediction
from la_jax.evaluation.scorers import coco, paper
from la_jax.evaluation.scorers.matching import (
    PHRASES,
    Cell,
    ClassName,
    Metrics,
    claim,
    claim_points,
    f1,
    in_blocks,
    overlaps,
    ratio,
    xywh,
)
from la_jax.evaluation.scores import Scores

FOREGROUND_IOU, BACKGROUND_IOU = 0.5, 0.1

ERRORS = {
    "class": "on an object of another class",
    "location": "the right class, but an IoU of only 0.1 to 0.5",
    "both": "another class, and an IoU of only 0.1 to 0.5",
    "duplicate": "on an object that a higher-scoring box has found",
    "background": "on no object",
    "missed": "an object with no right box, and no class or location error on it",
}
MISTAKES = (*ERRORS, "false")  # points have no IoU, so a wrong one is just false

# In the order in which TIDE tests for them.
_BOX_VERDICTS = ("right", "ignored", "location", "class", "duplicate", "background", "both")

Cells = Sequence[tuple[ClassName, Cell]]

# A class's boxes, each as its score, its verdict, and whether it only exists once that is mended.
Ranking = list[tuple[float, str, bool]]

# Counts by the annotated class and the predicted label. None is "no object" or "no box".
Confusion = Counter[tuple[str | None, str | None]]

_OBJECT_COUNTS = {"0": 0, "1": 1, "2-4": 2, "5-9": 5, "10-19": 10, "20-49": 20, "50+": 50}
_STRICT = ("precision@0.5", "recall@0.5", "f1@0.5", "precision", "recall", "f1", "accuracy")


class JudgedPrediction(NamedTuple):
    prediction: Prediction
    class_name: ClassName
    verdict: str  # "right", "ignored" or one of `MISTAKES`
    target: int = -1  # among the sample's objects: the one that it was aimed at, if any


class JudgedObject(NamedTuple):
    target: Target
    class_name: ClassName
    label: str
    verdict: str  # "found", "missed", "ignored", or "nearly" if a class or location error has it


class Judgement(NamedTuple):
    """Of one sample. Boxes come highest-scoring first."""

    predictions: list[JudgedPrediction]
    objects: list[JudgedObject]


class Diagnosis:
    """The whole diagnosis of a run, as metrics.json holds it."""

    def __init__(self, scores: Scores) -> None:
        self.scores = scores
        self.judgements = judge(scores)
        self._order = np.argsort(coco.image_ranks(scores.dataset)).tolist()

    @cached_property
    def confusion(self) -> Confusion:
        return count_confusion(self._of(["detect"]))

    @cached_property
    def score_curve(self) -> "ScoreCurve":
        return ScoreCurve.of(self._of(BOX_TASKS + POINT_TASKS))

    def metrics(self) -> dict[str, Any]:
        """A section that does not apply to the dataset is left out."""
        boxes = self._of(BOX_TASKS)
        sections = {
            "errors": boxes and count_errors(boxes),
            "error_costs": boxes and error_costs(boxes),
            "best_threshold": self.score_curve.best(),
            "by_size": by_size(self.scores),
            "by_object_count": by_object_count(self.scores),
            "confusion": [
                {"annotated": annotated, "predicted": predicted, "count": count}
                for (annotated, predicted), count in self.confusion.most_common()
            ],
        }
        return {name: section for name, section in sections.items() if section}

    def _of(self, tasks: Collection[Task]) -> list[Judgement]:
        """In the order in which COCO's scorer breaks ties, so that both have the same AP50."""
        samples = self.scores.dataset.samples
        return [self.judgements[at] for at in self._order if samples[at].task in tasks]


def judge(scores: Scores) -> list[Judgement]:
    boxes, points = _by_sample(scores.box_cells), _by_sample(scores.point_cells)
    return [
        _judge_boxes(boxes[position])
        if sample.task in BOX_TASKS
        else _judge_points(points[position])
        if sample.task in POINT_TASKS
        else _judge_clicks(sample, scores.outcomes[position])
        for position, sample in enumerate(scores.dataset.samples)
    ]


def _by_sample(classes: Mapping[ClassName, Sequence[Cell]]) -> Mapping[int, Cells]:
    found = defaultdict(list)
    for name, cells in classes.items():
        for cell in cells:
            found[cell.sample].append((name, cell))
    return found


def _judge_boxes(cells: Cells) -> Judgement:
    boxes = [(box, at) for at, (_, cell) in enumerate(cells) for box in cell.predictions]
    boxes.sort(key=lambda pair: -pair[0].confidence)
    targets = [(target, at) for at, (_, cell) in enumerate(cells) for target in cell.targets]
    objects, labels = [target for target, _ in targets], np.array([at for _, at in targets])
    crowd, taken = np.array([target.crowd for target in objects], bool), dict[int, set[int]]()
    verdicts, aims = [], []
    for rows in in_blocks(len(boxes), len(objects)):
        block = _box_verdicts(
            overlaps([box for box, _ in boxes[rows]], objects),
            same_label=np.equal.outer([at for _, at in boxes[rows]], labels),
            crowd=crowd,
            exhaustive=np.array([cells[at][1].exhaustive for _, at in boxes[rows]], bool),
            taken=taken,
        )
        verdicts += block[0]
        aims += block[1]
    predictions = [
        JudgedPrediction(box, cells[at][0], verdict, aim)
        for (box, at), verdict, aim in zip(boxes, verdicts, aims, strict=True)
    ]
    return Judgement(predictions, _judge_objects(cells, predictions))


def _box_verdicts(
    overlap: np.ndarray,
    same_label: np.ndarray,
    crowd: np.ndarray,
    exhaustive: np.ndarray,
    taken: dict[int, set[int]],
) -> tuple[list[str], list[int]]:
    """Each box's verdict, and the object that it was aimed at. Rows are boxes."""
    own, other = overlap * (same_label & ~crowd), overlap * (~same_label & ~crowd)
    best_own, best_other = own.max(axis=1, initial=0), other.max(axis=1, initial=0)
    in_crowd = (overlap * (same_label & crowd)).max(axis=1, initial=0) >= FOREGROUND_IOU
    claims = claim(own, [FOREGROUND_IOU], later_wins=False, taken=taken)[:, 0]
    tests = [
        claims >= 0,
        in_crowd | ~exhaustive,
        (best_own >= BACKGROUND_IOU) & (best_own <= FOREGROUND_IOU),
        best_other >= FOREGROUND_IOU,
        best_own >= FOREGROUND_IOU,
        np.maximum(best_own, best_other) <= BACKGROUND_IOU,
        np.ones(len(overlap), bool),
    ]
    verdicts = [_BOX_VERDICTS[first] for first in np.argmax(tests, axis=0).tolist()]
    for row, verdict in enumerate(verdicts):
        if verdict in ("class", "location", "duplicate"):
            claims[row] = (other if verdict == "class" else own)[row].argmax()
    return verdicts, claims.tolist()


def _judge_points(cells: Cells) -> Judgement:
    predictions, first = [], 0
    for name, cell in cells:
        for point, at in zip(cell.predictions, claim_points(cell).tolist(), strict=True):
            verdict = ("right", first + at) if at >= 0 else ("false", -1)
            predictions.append(JudgedPrediction(point, name, *verdict))
        first += len(cell.targets)
    return Judgement(predictions, _judge_objects(cells, predictions))


def _judge_clicks(sample: Sample, outcome: Outcome) -> Judgement:
    """Only the first place counts on a screen."""
    predictions = [JudgedPrediction(place, PHRASES, "ignored") for place in outcome.predictions]
    found = bool(predictions) and paper.on_target(sample, outcome.predictions[0])
    if predictions:
        predictions[0] = predictions[0]._replace(verdict="right" if found else "false")
    objects = [
        JudgedObject(target, PHRASES, label, "found" if found else "missed")
        for label, targets in sample.truth.items()
        for target in targets
    ]
    return Judgement(predictions, objects)


def _judge_objects(cells: Cells, predictions: Sequence[JudgedPrediction]) -> list[JudgedObject]:
    verdicts = {each.target: "nearly" for each in predictions}
    verdicts |= {each.target: "found" for each in predictions if each.verdict == "right"}
    targets = ((target, name, cell.label) for name, cell in cells for target in cell.targets)
    return [
        JudgedObject(target, name, label, "ignored" if target.crowd else verdicts.get(at, "missed"))
        for at, (target, name, label) in enumerate(targets)
    ]


def count_errors(judgements: Iterable[Judgement]) -> dict[str, int]:
    counts = Counter(each.verdict for sample in judgements for side in sample for each in side)
    return {kind: counts[kind] for kind in ERRORS}


def error_costs(judgements: Sequence[Judgement]) -> Metrics:
    """What AP50 would gain if all errors of one kind were mended, and no others.

    A class or location error becomes a hit if it is the best try at an object that was not found.
    Other errors are deleted, and so are missed objects. Tied scores keep the order given.
    """
    objects = Counter(
        (each.class_name, each.verdict) for sample in judgements for each in sample.objects
    )
    rankings = _rankings(judgements)
    before = []
    after: dict[str, list[float]] = {kind: [] for kind in ERRORS}
    for name in dict.fromkeys(name for name, verdict in objects if verdict != "ignored"):
        missed = objects[name, "missed"]
        total = objects[name, "found"] + objects[name, "nearly"] + missed
        ranked = sorted(rankings[name], key=lambda row: -row[0])
        verdict = np.array([row[1] for row in ranked], str)
        mended = np.array([row[2] for row in ranked], bool)
        hit = (verdict == "right") | mended
        before.append(_ap50(hit[~mended], total))
        for kind in ERRORS:
            left = total - missed * (kind == "missed")
            if left or ranked:  # a class with nothing left has no AP
                after[kind].append(_ap50(hit[mended == (verdict == kind)], left))
    if not before:
        return dict.fromkeys(ERRORS, 0.0)
    # With no class left, nothing is wrong.
    return {k: max(float(np.mean(aps or [1]) - np.mean(before)), 0.0) for k, aps in after.items()}


def _rankings(judgements: Iterable[Judgement]) -> Mapping[ClassName, Ranking]:
    rankings: dict[ClassName, Ranking] = defaultdict(list)
    for predictions, objects in judgements:
        tried = set()
        for prediction, name, verdict, target in predictions:
            if verdict != "ignored":
                rankings[name].append((prediction.confidence, verdict, False))
            if target >= 0 and objects[target].verdict == "nearly" and target not in tried:
                tried.add(target)
                rankings[objects[target].class_name].append((prediction.confidence, verdict, True))
    return rankings


def _ap50(hit: np.ndarray, objects: int) -> float:
    hits = hit.cumsum()[:, None]
    ranks = np.arange(1, len(hit) + 1)[:, None]
    return float(coco.average_precision(hits / ranks, ratio(hits, objects))[0])


def count_confusion(judgements: Iterable[Judgement]) -> Confusion:
    """Each object and each box counts once: an object pairs with its right box, or else with the
    highest-scoring class error on it.
    """
    counts: Confusion = Counter()
    for predictions, objects in judgements:
        unpaired = {at for at, each in enumerate(objects) if each.verdict in ("missed", "nearly")}
        for prediction, name, verdict, target in predictions:
            label = prediction.label if name is None else name
            if verdict == "right" or (verdict == "class" and target in unpaired):
                unpaired.discard(target)
                counts[objects[target].class_name, label] += 1
            elif verdict != "ignored":
                counts[None, label] += 1
        for at in sorted(unpaired):
            counts[objects[at].class_name, None] += 1
    return counts


class ScoreCurve(NamedTuple):
    """Of the predictions that score at least `scores`, which fall. All classes are pooled."""

    scores: np.ndarray
    precision: np.ndarray
    recall: np.ndarray

    @classmethod
    def of(cls, judgements: Sequence[Judgement]) -> "ScoreCurve":
        # Higher scores claim objects first, so dropping the lower ones changes no verdict.
        judged = [p for sample in judgements for p in sample.predictions if p.verdict != "ignored"]
        objects = sum(each.verdict != "ignored" for sample in judgements for each in sample.objects)
        negated, step = np.unique([-p.prediction.confidence for p in judged], return_inverse=True)
        hits = np.bincount(step, [p.verdict == "right" for p in judged]).cumsum()
        return cls(-negated, ratio(hits, np.bincount(step).cumsum()), ratio(hits, objects))

    @property
    def f1(self) -> np.ndarray:
        return f1(self.precision, self.recall)

    def best(self) -> Metrics:
        """Empty if there is nothing to choose: no prediction is right, or all score alike."""
        if len(self.scores) < 2 or not self.recall.any():
            return {}
        at = int(self.f1.argmax())
        kept, *dropped = self.scores[at : at + 2].tolist()
        return {
            "min_score": _short_number(dropped[0], kept) if dropped else min(kept, 0.0),
            "precision": float(self.precision[at]),
            "recall": float(self.recall[at]),
            "f1": float(self.f1[at]),
            "f1_unfiltered": float(self.f1[-1]),
        }


def _short_number(above: float, at_most: float) -> float:
    """One that is easy to type, and still keeps the same predictions."""
    floors = (math.floor(at_most * 10**digits) / 10**digits for digits in range(2, 16))
    return next((number for number in floors if above < number <= at_most), at_most)


def by_size(scores: Scores) -> dict[str, Metrics]:
    """COCO's three sizes, as far as they have objects. An area on a border belongs to both."""
    samples = (sample for sample in scores.dataset.samples if sample.task in BOX_TASKS)
    areas = np.array([_area(t) for sample in samples for t in sample.targets if not t.crowd])
    return {
        size: {"objects": objects, **coco.at_size(scores.curves.values(), size)}
        for size, (least, most) in coco.SIZES.items()
        if (objects := int(((least <= areas) & (areas <= most)).sum()))
    }


def by_object_count(scores: Scores) -> dict[str, Metrics]:
    """Samples are grouped by how many objects they have to find."""
    ranked = [curves.matches for curves in scores.curves.values()]
    objects = np.array([sum(not t.crowd for t in s.targets) for s in scores.dataset.samples], int)
    predictions = np.array([len(outcome.predictions) for outcome in scores.outcomes], int)
    groups = np.digitize(objects, list(_OBJECT_COUNTS.values())) - 1
    rows = {}
    for group in np.unique(groups).tolist():
        members = groups == group
        row: Metrics = {
            "samples": int(members.sum()),
            "objects": int(objects[members].sum()),
            "predictions": int(predictions[members].sum()),
        }
        if row["objects"]:
            weights = members.astype(float)
            row |= coco.weighted_ap(ranked, weights) if ranked else {}
            strict = scores.section("strict", weights)
            row |= {name: strict[name] for name in _STRICT if name in strict}
        rows[list(_OBJECT_COUNTS)[group]] = row
    return rows


def _area(target: Target) -> float:
    return math.prod(xywh(target.box)[2:]) if target.area is None else target.area
