"""LVIS's federated AP, by hotcoco: a class is judged only on images that were checked for it."""

import contextlib
import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import hotcoco
import numpy as np

from la_jax.data.dataset import Dataset
from la_jax.evaluation.outcomes import Prediction
from la_jax.evaluation.scorers import coco
from la_jax.evaluation.scorers.matching import Cell, Matches, Metrics, judge_boxes
from la_jax.evaluation.scorers.strict import ClassName

NAMES = ("AP", "AP50", "AP75", "APs", "APm", "APl", "APr", "APc", "APf", "AR@300")

LIMIT = 300  # boxes to an image


def federated_ap(dataset: Dataset, classes: Mapping[ClassName, Sequence[Cell]]) -> Metrics:
    """An image keeps its 300 highest-scoring boxes. A metric with no objects to judge is -1."""
    ids = {name: number for number, name in enumerate(dataset.classes, 1)}
    ranks = coco.image_ranks(dataset)
    truth, found = coco.annotations(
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
    return {name: results[name] for name in NAMES}


def ranked_matches(dataset: Dataset, classes: Mapping[ClassName, Sequence[Cell]]) -> list[Matches]:
    """Those behind `federated_ap`, for each class, so that samples can be weighted."""
    ranks, kept = coco.image_ranks(dataset), _within_limit(dataset, classes)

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


def capped(dataset: Dataset, classes: Mapping[ClassName, Sequence[Cell]]) -> list[int]:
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
        for name, box in sorted(found, key=lambda pair: -pair[1].confidence)[:LIMIT]:
            kept[sample, name].append(box)
    return kept
