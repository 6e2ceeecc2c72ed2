"""Average precision and recall, by pycocotools."""

import contextlib
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Float
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from la_jax.data.dataset import Dataset, id_key
from la_jax.evaluation.scorers.matching import Cell, Matches, Metrics, Weights, xywh

NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl")
RECALLS = np.linspace(0, 1, 101)
AP75 = 5  # its row among the ten thresholds


@dataclass(frozen=True)
class ClassCurves:
    """pycocotools' work on one class. Its arrays hold -1 where the class has no objects."""

    precision: Float[np.ndarray, "thresholds recalls 1 areas limits"]
    recall: Float[np.ndarray, "thresholds 1 areas limits"]
    matches: Matches  # ranked as pycocotools ranks them

    @property
    def overall(self) -> Float[np.ndarray, "thresholds recalls"]:
        """Precision for objects of all sizes, with up to 100 predictions an image."""
        return self.precision[:, :, 0, 0, -1]


def run_pycocotools(
    dataset: Dataset, classes: Mapping[str, Sequence[Cell]]
) -> dict[str, ClassCurves]:
    """One class at a time, which gives the metrics of a single call. That would also visit every
    image for every class that is not in it: a hundred million times on LVIS.
    """
    ids = [id_key(sample.id) for sample in dataset.samples]

    def image_order(cell: Cell) -> tuple[bool, Any]:  # pycocotools breaks ties by image id
        return isinstance(ids[cell.sample], str), ids[cell.sample]

    with contextlib.redirect_stdout(io.StringIO()):
        return {name: _run_class(sorted(cells, key=image_order)) for name, cells in classes.items()}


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


def weighted_ap(classes: Iterable[ClassCurves], weights: Weights) -> Metrics:
    """The first three metrics again from pycocotools' matches, since it takes no weights."""
    rows = []
    for matches in (curves.matches for curves in classes if curves.matches.objects(weights)):
        precision, recall = matches.curve(weights)
        best_after = np.maximum.accumulate(precision[::-1])[::-1]
        best_after = np.vstack([best_after, np.zeros(precision.shape[1])])
        ranks = np.stack([np.searchsorted(column, RECALLS) for column in recall.T], axis=1)
        rows.append(np.take_along_axis(best_after, ranks, axis=0).mean(axis=0))
    ap = np.mean(rows, axis=0) if rows else np.zeros(10)
    return {"AP": float(ap.mean()), "AP50": float(ap[0]), "AP75": float(ap[AP75])}


def _run_class(cells: Sequence[Cell]) -> ClassCurves:
    truth: list[dict[str, Any]] = []
    found: list[dict[str, Any]] = []
    for image, cell in enumerate(cells):
        for target in cell.targets:
            area = {} if target.area is None else {"area": target.area}
            truth.append(_annotation(image, target.box) | {"iscrowd": int(target.crowd)} | area)
        for box in (prediction for prediction in cell.predictions if prediction.is_box):
            found.append(_annotation(image, box.place) | {"score": box.confidence})
    evaluator = COCOeval(_index(len(cells), truth), _index(len(cells), found), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()

    # The first of the four area ranges is "all".
    judged = [image for image in evaluator.evalImgs[: len(cells)] if image]

    def joined(name: str) -> np.ndarray:
        return np.concatenate([np.zeros((10, 0)), *(image[name] for image in judged)], axis=1).T > 0

    order = np.argsort([-score for image in judged for score in image["dtScores"]], kind="stable")
    samples = [cells[image["image_id"]].sample for image in judged for _ in image["dtScores"]]
    objects = [cells[box["image_id"]].sample for box in truth if not box["iscrowd"]]
    matched, counted = joined("dtMatches")[order], ~joined("dtIgnore")[order]
    matches = Matches(
        np.array(samples, int)[order], matched & counted, ~matched & counted, np.array(objects, int)
    )
    return ClassCurves(evaluator.eval["precision"], evaluator.eval["recall"], matches)


def _annotation(image: int, place: Sequence[float]) -> dict[str, Any]:
    box = xywh(place)
    return {"image_id": image, "category_id": 1, "bbox": box, "area": box[2] * box[3]}


def _index(images: int, annotations: list[dict[str, Any]]) -> COCO:
    """Not `loadRes`, which fails on an empty list. Ids start at 1, as 0 means "unmatched"."""
    for number, annotation in enumerate(annotations, 1):
        annotation["id"] = number
    index: Any = COCO()
    index.dataset = {
        "images": [{"id": image} for image in range(images)],
        "categories": [{"id": 1}],
        "annotations": annotations,
    }
    index.createIndex()
    return index
