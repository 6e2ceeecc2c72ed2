"""COCO's average precision and recall, and LVIS's federated AP.

hotcoco computes both, and gives pycocotools' values much sooner. LVIS judges a class only on the
images that were checked for it.
"""

import contextlib
import io
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import hotcoco
import numpy as np
from jaxtyping import Float
from pycocotools.cocoeval import COCOeval

from la_jax.data.dataset import Dataset, id_key
from la_jax.evaluation.outcomes import Prediction
from la_jax.evaluation.scorers.matching import (
    COCO_LIMIT,
    THRESHOLDS,
    Cell,
    ClassName,
    Matches,
    Metrics,
    Weights,
    judge_boxes,
    overlaps,
    xywh,
)

NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
RECALLS = np.linspace(0, 1, 101)
AP75 = 5  # its row among the ten thresholds
SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, 1e10)}  # in square pixels

Records = list[dict[str, Any]]

LVIS_NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "APr", "APc", "APf", "AR@300")

LVIS_LIMIT = 300  # boxes to an image


@dataclass(frozen=True)
class ClassCurves:
    """The scorer's work on one class. Its arrays hold -1 where the class has no objects."""

    precision: Float[np.ndarray, "thresholds recalls 1 areas limits"]
    recall: Float[np.ndarray, "thresholds 1 areas limits"]
    matches: Matches  # ranked as pycocotools ranks them

    @property
    def overall(self) -> Float[np.ndarray, "thresholds recalls"]:
        """Precision for objects of all sizes, with up to 100 predictions an image."""
        return self.precision[:, :, 0, 0, -1]


def class_curves(dataset: Dataset, classes: Mapping[str, Sequence[Cell]]) -> dict[str, ClassCurves]:
    """Each cell is scored as an image, so that pooled phrases cannot match each other's objects."""
    ranks = image_ranks(dataset)
    return {
        name: _run_class(sorted(cells, key=lambda cell: ranks[cell.sample]))
        for name, cells in classes.items()
    }


def image_ranks(dataset: Dataset) -> list[int]:
    """Each sample's place in the order of the ids, by which the scorers break ties of score."""
    ids = [id_key(sample.id) for sample in dataset.samples]
    order = sorted(range(len(ids)), key=lambda at: (isinstance(ids[at], str), ids[at]))
    return np.argsort(order).tolist()


def summarize(classes: Iterable[ClassCurves]) -> Metrics:
    """The twelve metrics. One with no objects to judge is -1."""
    if not (curves := list(classes)):
        return dict.fromkeys(NAMES, -1.0)
    evaluator = COCOeval(iouType="bbox")
    evaluator.eval = {
        "precision": np.concatenate([c.precision for c in curves], axis=2),
        "recall": np.concatenate([c.recall for c in curves], axis=1),
    }
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator.summarize()
    return dict(zip(NAMES, map(float, evaluator.stats), strict=True))


def at_size(classes: Iterable[ClassCurves], size: str) -> Metrics:
    """Means over the classes that have objects of this size, of which there must be one."""
    area = 1 + list(SIZES).index(size)
    curves = [c for c in classes if c.recall[0, 0, area, -1] >= 0]
    ap = np.mean([c.precision[:, :, 0, area, -1] for c in curves], axis=(0, 2))
    recall = np.mean([c.recall[:, 0, area, -1] for c in curves], axis=0)
    return _named(ap) | {"AR": float(recall.mean()), "recall@0.5": float(recall[0])}


def weighted_ap(classes: Iterable[Matches], weights: Weights) -> Metrics:
    """The first three metrics again from ranked matches, since the scorer takes no weights."""
    rows = [average_precision(*each.curve(weights)) for each in classes if each.objects(weights)]
    return _named(np.mean(rows, axis=0) if rows else np.zeros(10))


def average_precision(
    precision: Float[np.ndarray, "predictions thresholds"],
    recall: Float[np.ndarray, "predictions thresholds"],
) -> Float[np.ndarray, " thresholds"]:
    """The mean, over 101 recalls, of the best precision at that recall or a higher one."""
    best_after = np.maximum.accumulate(precision[::-1])[::-1]
    best_after = np.vstack([best_after, np.zeros(precision.shape[1])])
    ranks = np.stack([np.searchsorted(column, RECALLS) for column in recall.T], axis=1)
    return np.take_along_axis(best_after, ranks, axis=0).mean(axis=0)


def annotations(cells: Iterable[tuple[int, int, Cell]]) -> tuple[Records, Records]:
    """The objects and the predicted boxes of cells, each given with its image and category id."""
    truth: Records = []
    found: Records = []

    def add(records: Records, place: Sequence[float], **more: Any) -> None:
        box = xywh(place)
        # Ids start at 1, as 0 means "unmatched".
        records.append({"id": len(records) + 1, "bbox": box, "area": box[2] * box[3], **more})

    for image, category, cell in cells:
        ids = {"image_id": image, "category_id": category}
        for target in cell.targets:
            if target.difficult:
                # An object in no range of areas is ignored. Each box that fits it uses one up.
                fitting = (overlaps(cell.predictions, [target]) >= THRESHOLDS[0]).sum()
                for _ in range(fitting):
                    add(truth, target.box, iscrowd=0, area=-1.0, **ids)
            else:
                area = {} if target.area is None else {"area": target.area}
                add(truth, target.box, iscrowd=int(target.crowd), **ids, **area)
        for prediction in cell.predictions:
            if prediction.is_box:
                add(found, prediction.place, score=prediction.confidence, **ids)
    return truth, found


def _named(ap: Float[np.ndarray, " thresholds"]) -> Metrics:
    return {"AP": float(ap.mean()), "AP50": float(ap[0]), "AP75": float(ap[AP75])}


def _counted(cell: Cell) -> Cell:
    """The scorer would hold the overlaps of all boxes, though only the best count."""
    boxes = sorted((p for p in cell.predictions if p.is_box), key=lambda p: -p.confidence)
    return replace(cell, predictions=boxes[:COCO_LIMIT])


def _run_class(cells: Sequence[Cell]) -> ClassCurves:
    truth, found = annotations((image, 1, _counted(cell)) for image, cell in enumerate(cells))
    images = [{"id": image} for image in range(len(cells))]
    frame = {"images": images, "categories": [{"id": 1, "name": "class"}]}
    annotated, predicted = (hotcoco.COCO(frame | {"annotations": b}) for b in (truth, found))
    evaluator = hotcoco.COCOeval(annotated, predicted, "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    curves: Any = evaluator.eval

    # Fetching matches costs more than making them, so make them again for "all sizes" alone.
    evaluator.params.area_rng = evaluator.params.area_rng[:1]
    evaluator.params.area_rng_lbl = evaluator.params.area_rng_lbl[:1]
    evaluator.evaluate()
    judged = sorted(filter(None, evaluator.eval_imgs), key=lambda image: image["image_id"])

    def joined(name: str) -> np.ndarray:
        rows = [[flag for image in judged for flag in image[name][at]] for at in range(10)]
        return np.array(rows, bool).T

    order = np.argsort([-score for image in judged for score in image["dtScores"]], kind="stable")
    samples = [cells[image["image_id"]].sample for image in judged for _ in image["dtScores"]]
    objects = [cell.sample for cell in cells for target in cell.targets if not target.crowd]
    matched, counted = joined("dtMatches")[order], ~joined("dtIgnore")[order]
    matches = Matches(
        np.array(samples, int)[order], matched & counted, ~matched & counted, np.array(objects, int)
    )
    return ClassCurves(curves["precision"], curves["recall"], matches)


def federated_ap(dataset: Dataset, classes: Mapping[ClassName, Sequence[Cell]]) -> Metrics:
    """An image keeps its 300 highest-scoring boxes. A metric with no objects to judge is -1."""
    ids = {name: number for number, name in enumerate(dataset.classes, 1)}
    ranks = image_ranks(dataset)
    truth, found = annotations(
        (ranks[cell.sample], ids[name], cell) for name in ids for cell in classes.get(name, ())
    )
    images = [
        {
            "id": rank,
            "neg_category_ids": [ids[name] for name in sample.absent if name in ids],
            "not_exhaustive_category_ids": [ids[name] for name in sample.incomplete if name in ids],
        }
        for rank, sample in zip(ranks, dataset.samples, strict=True)
    ]
    categories = [
        {"id": number, "name": str(number), "frequency": dataset.frequencies.get(name)}
        for name, number in ids.items()
    ]
    index = hotcoco.COCO({"images": images, "categories": categories, "annotations": truth})
    evaluator = hotcoco.LVISeval(index, hotcoco.LVISResults(index, found), "bbox")
    with contextlib.redirect_stdout(io.StringIO()):
        evaluator.run()
    results = evaluator.get_results()
    return {name: results[name] for name in LVIS_NAMES}


def federated_matches(
    dataset: Dataset, classes: Mapping[ClassName, Sequence[Cell]]
) -> list[Matches]:
    """Those behind `federated_ap`, for each class, so that samples can be weighted."""
    ranks, kept = image_ranks(dataset), _within_limit(dataset, classes)

    def of_class(name: str) -> Matches:
        cells = [
            replace(cell, predictions=kept[cell.sample, name])
            for cell in sorted(classes.get(name, ()), key=lambda cell: ranks[cell.sample])
            if cell.targets or name in dataset.samples[cell.sample].absent
        ]
        order = np.argsort([-p.confidence for c in cells for p in c.predictions], kind="stable")
        each = Matches.of(cells, judge_boxes)
        return Matches(each.sample[order], each.hit[order], each.false[order], each.object_sample)

    return [of_class(name) for name in dataset.classes]


def capped_by_lvis(dataset: Dataset, classes: Mapping[ClassName, Sequence[Cell]]) -> list[int]:
    """The samples where a right box lies past the limit."""
    kept = _within_limit(dataset, classes)
    return sorted(
        {
            cell.sample
            for name in dataset.classes
            for cell in classes.get(name, ())
            if (count := len(kept[cell.sample, name])) < len(cell.predictions)
            and judge_boxes(cell)[0][count:].any()
        }
    )


def _within_limit(
    dataset: Dataset, classes: Mapping[ClassName, Sequence[Cell]]
) -> Mapping[tuple[int, str], list[Prediction]]:
    boxes: dict[int, list[tuple[str, Prediction]]] = defaultdict(list)
    for name in dataset.classes:
        for cell in classes.get(name, ()):
            boxes[cell.sample] += [(name, box) for box in cell.predictions if box.is_box]
    kept = defaultdict(list)
    for sample, found in boxes.items():
        for name, box in sorted(found, key=lambda pair: -pair[1].confidence)[:LVIS_LIMIT]:
            kept[sample, name].append(box)
    return kept
