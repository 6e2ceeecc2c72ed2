"""Every scorer that applies to a dataset, run on its outcomes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from la_jax.data.dataset import BOX_TASKS, POINT_TASKS, Dataset, Sample, Task
from la_jax.evaluation.outcomes import Outcome
from la_jax.evaluation.scorers import coco, paper
from la_jax.evaluation.scorers.matching import (
    COCO_LIMIT,
    Cell,
    Matches,
    Metrics,
    Scorer,
    Weights,
    at_thresholds,
    box_metrics,
    f1,
    judge_boxes,
    judge_points,
    point_metrics,
    ratio,
    sort_into_cells,
    strict_metrics,
    top_box_iou,
)

Sections = dict[str, Metrics]  # "coco", "lvis", "paper", "strict" and "referring"


class Scores:
    """The matching is done here, once. Metrics are cheap after that."""

    def __init__(self, dataset: Dataset, outcomes: Sequence[Outcome]) -> None:
        self.dataset, self.outcomes = dataset, outcomes
        self._ones = np.ones(len(dataset))
        self._scorers: dict[str, list[Scorer]] = defaultdict(list)
        self._paper_classes: dict[str, Matches] = {}
        self.paper_records = 0  # how many the paper's means are over
        self.box_cells, unknown_boxes = sort_into_cells(dataset, outcomes, BOX_TASKS)
        self.point_cells, unknown_points = sort_into_cells(dataset, outcomes, POINT_TASKS)
        self.unknown_labels = unknown_boxes + unknown_points
        self._boxes = {n: Matches.of(c, judge_boxes) for n, c in self.box_cells.items()}
        self._points = {n: Matches.of(c, judge_points, 1) for n, c in self.point_cells.items()}
        self._add_scorers()

    @cached_property
    def curves(self) -> dict[str, coco.ClassCurves]:
        """Predictions with unknown labels have no category, and are left out."""
        known: dict[str, list[Cell]] = {n: c for n, c in self.box_cells.items() if n is not None}
        return coco.class_curves(self.dataset, known)

    @cached_property
    def _ranked(self) -> dict[str, list[Matches]]:
        ranked = {"coco": [each.matches for each in self.curves.values()]} if self.curves else {}
        if self.dataset.layout == "lvis":
            ranked["lvis"] = coco.federated_matches(self.dataset, self.box_cells)
        return ranked

    def part(self, positions: Sequence[int]) -> "Scores":
        """Those of some samples alone."""
        samples = tuple(self.dataset.samples[position] for position in positions)
        return Scores(replace(self.dataset, samples=samples), [self.outcomes[p] for p in positions])

    def metrics(self) -> Sections:
        has_boxes = any(sample.task in BOX_TASKS for sample in self.dataset.samples)
        sections = {"coco": coco.summarize(self.curves.values())} if has_boxes else {}
        if self.dataset.layout == "lvis":
            sections["lvis"] = coco.federated_ap(self.dataset, self.box_cells)
        sections |= self.own_metrics()
        if self.paper_records:
            sections["paper"]["records"] = self.paper_records
        return sections

    def own_metrics(self, weights: Weights | None = None) -> Sections:
        """Every metric but AP. A weight says how many times its sample counts."""
        weights = self._ones if weights is None else weights
        return {section: self.section(section, weights) for section in self._scorers}

    def headline(self, weights: Weights | None = None) -> float:
        found = self.section("strict", self._ones if weights is None else weights)
        return next((found[name] for name in ("f1@mean", "f1", "accuracy") if name in found), 0.0)

    def weighted_ap(self, weights: Weights) -> Sections:
        return {name: coco.weighted_ap(each, weights) for name, each in self._ranked.items()}

    def section(self, name: str, weights: Weights) -> Metrics:
        scorers = self._scorers.get(name, ())
        return {metric: value for scorer in scorers for metric, value in scorer(weights).items()}

    def by_class(self) -> dict[str, dict[str, Any]]:
        """The classes that have objects or predictions; in the paper's scorer, all of them."""
        columns = zip(*paper.by_class(self._paper_classes.values(), self._ones), strict=True)
        paper_rows = dict(zip(self._paper_classes, columns, strict=True))
        rows = {}
        for name in dict.fromkeys((*paper_rows, *self.dataset.classes)):
            kinds = [kind[name] for kind in (self._boxes, self._points) if name in kind]
            row: dict[str, Any] = {
                "objects": sum(len(matches.object_sample) for matches in kinds),
                "predictions": sum(len(matches.sample) for matches in kinds),
            }
            if name in self.curves:
                row["coco"] = coco.summarize([self.curves[name]])
            if name in paper_rows:
                row["paper"] = box_metrics(*paper_rows[name])
            for matches in kinds:
                row.setdefault("strict", {}).update(strict_metrics([matches], self._ones))
            if kinds or name in paper_rows:
                rows[name] = row
        return rows

    def capped(self) -> dict[str, list[int]]:
        """Each limit on predictions that cost a scorer a right box, with the samples where."""
        cells = [cell for n, each in self.box_cells.items() if n is not None for cell in each]
        most = COCO_LIMIT
        dense = (cell for cell in cells if len(cell.predictions) > most)
        found = {
            f"COCO's rules take only {most} predictions of a class in an image": sorted(
                {cell.sample for cell in dense if judge_boxes(cell)[0][most:].any()}
            )
        }
        if self.dataset.layout == "lvis":
            words = f"LVIS's rules take only {coco.LVIS_LIMIT} predictions in an image"
            found[words] = coco.capped_by_lvis(self.dataset, self.box_cells)
        return {words: samples for words, samples in found.items() if samples}

    def _add_scorers(self) -> None:
        if self.dataset.layout in ("coco", "lvis"):
            self._paper_classes = paper.match_classes(self.dataset, self.outcomes)
            classes = self._paper_classes.values()
            self._scorers["paper"].append(partial(paper.class_metrics, classes))
        else:
            self._add_mean("paper", BOX_TASKS, paper.box_record, _mean_box_metrics)
        self._add_mean("paper", POINT_TASKS, paper.point_record, lambda m: point_metrics(*m))
        self._add_mean("paper", ["gui"], _any_on_target, lambda mean: {"accuracy": float(mean)})
        for kind in filter(None, (self._boxes, self._points)):
            self._scorers["strict"].append(partial(strict_metrics, list(kind.values())))
        self._add_mean("strict", ["gui"], _first_on_target, lambda mean: {"accuracy": float(mean)})
        names = ("accuracy@0.5", "mean_iou")
        self._add_mean(
            "referring", ["refer"], _fit, lambda m: dict(zip(names, m.tolist(), strict=True))
        )

    def _add_mean(
        self,
        section: str,
        tasks: Collection[Task],
        judge: Callable[[Sample, Outcome], Any],
        name: Callable[[np.ndarray], Metrics],
    ) -> None:
        """Add metrics that are made from the mean of `judge` over the samples of some tasks."""
        verdicts = {
            position: verdict
            for position, sample in enumerate(self.dataset.samples)
            if sample.task in tasks
            and (verdict := judge(sample, self.outcomes[position])) is not None
        }
        if not verdicts:
            return
        positions, values = np.array(list(verdicts)), np.array(list(verdicts.values()), float)
        if section == "paper":
            self.paper_records += len(positions)

        def scorer(weights: Weights) -> Metrics:
            own = weights[positions]
            return name(ratio(np.tensordot(own, values, axes=1), own.sum()))

        self._scorers[section].append(scorer)


def _mean_box_metrics(mean: np.ndarray) -> Metrics:
    """Here the mean F1 is that of ten F1s, and not the F1 of the two means as on COCO."""
    precision, recall = mean
    return box_metrics(*map(at_thresholds, (precision, recall, f1(precision, recall))))


def _any_on_target(sample: Sample, outcome: Outcome) -> bool:
    return any(paper.on_target(sample, prediction) for prediction in outcome.predictions)


def _first_on_target(sample: Sample, outcome: Outcome) -> bool:
    return bool(outcome.predictions) and paper.on_target(sample, outcome.predictions[0])


def _fit(sample: Sample, outcome: Outcome) -> tuple[bool, float]:
    iou = top_box_iou(sample.targets, outcome)
    return iou >= 0.5, iou
