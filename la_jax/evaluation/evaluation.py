"""A dataset's outcomes, scored: the metrics, the caveats that go with them, and their files."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from la_jax.data.dataset import BOX_TASKS, CLASS_TASKS, Dataset
from la_jax.data.fields import Findings, listed
from la_jax.evaluation import tables
from la_jax.evaluation.conventions import convention_warnings
from la_jax.evaluation.diagnosis import Diagnosis
from la_jax.evaluation.outcomes import VERSION, Outcome
from la_jax.evaluation.questions import Settings, labels_asked
from la_jax.evaluation.report import render_report
from la_jax.evaluation.scorers.matching import xywh
from la_jax.evaluation.scores import Scores, Sections
from la_jax.files import clear_leftovers
from la_jax.files.paths import public_name, without_folders
from la_jax.filters import Filters
from la_jax.prompts import label_key
from la_jax.runs.ledger import Ledger

SAVED_FILES = ("metrics.json", "results.json", "report.html")


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """One outcome for each sample of a dataset. Printing it gives the table of metrics."""

    dataset: Dataset
    outcomes: Sequence[Outcome]
    source: str = ""  # the model, or the file of predictions
    settings: Settings | None = None  # None if the predictions were made elsewhere
    limited: bool = False  # only a part of the dataset was taken
    citation: Mapping[str, Any] = field(default_factory=dict)  # how the outcomes were made
    trained_on: frozenset[str] = frozenset()  # the digests of the images that tuned the model
    filters: Filters = field(default_factory=Filters)  # that the outcomes have been through

    def filtered(self, filters: Filters) -> "Evaluation":
        """With only the predictions that `detect` would keep."""
        if not filters.given():
            return self
        ask_for = self.settings.ask_for if self.settings else "all"
        outcomes = [
            outcome.filtered(
                filters,
                labels_asked(self.dataset, sample, ask_for)
                if sample.task in ("detect", "phrases")
                else (),
            )
            for sample, outcome in zip(self.dataset.samples, self.outcomes, strict=True)
        ]
        return replace(self, outcomes=outcomes, filters=filters)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """What metrics.json holds. Metrics are fractions."""
        sections = self._scores.metrics()
        return {
            "version": VERSION,
            **sections,
            **self._diagnosis.metrics(),
            "groups": self._groups(sections),
            "classes": self._scores.by_class(),
            "counts": self._counts(),
            "speed": self._speed(),
            "settings": self.settings and self.settings.to_dict(),
            "filters": self.filters.given(),
            "failed": [
                {
                    "id": sample.id,
                    "image": public_name(sample.file_name),
                    "error": without_folders(outcome.error),
                }
                for sample, outcome in zip(self.dataset.samples, self.outcomes, strict=True)
                if outcome.error
            ],
            "notes": [
                without_folders(note)
                for note in (*self._convention_warnings, *self._caveats(), *self._assumptions())
            ],
        }

    @property
    def score(self) -> float:
        """One metric to choose a model by: strict `f1@mean`, point `f1` or GUI `accuracy`."""
        return self._scores.headline()

    def coco_results(self) -> list[dict[str, Any]]:
        """The boxes in COCO's results format. A label that is no category has no place in it."""
        ids = {label_key(name): id for id, name in reversed(list(self.dataset.categories.items()))}
        results = []
        for sample, outcome in zip(self.dataset.samples, self.outcomes, strict=True):
            for box in outcome.predictions if sample.task in BOX_TASKS else ():
                named: dict[str, Any] = {"category_id": 1, "phrase": box.label}
                if sample.task in CLASS_TASKS:
                    named = {"category_id": ids.get(label_key(box.label))}
                if box.is_box and named["category_id"] is not None:
                    place = {"bbox": xywh(box.place), "score": box.confidence}
                    results.append({"image_id": sample.id, **named, **place})
        return results

    def save(self, folder: str | PathLike[str]) -> None:
        """Write metrics.json, results.json and report.html."""
        ledger = Ledger(Path(folder))
        clear_leftovers(ledger.folder, SAVED_FILES)
        metrics, results, report = (Path(folder) / name for name in SAVED_FILES)
        ledger.write_text(metrics, json.dumps(self.metrics, indent=1) + "\n")
        ledger.write_text(results, json.dumps(self.coco_results()) + "\n")
        page = render_report(self._diagnosis, self.metrics, self.source, self.citation)
        ledger.write_text(report, page)

    def __str__(self) -> str:
        shown = (*tables.summary(self.metrics), *tables.diagnosis(self.metrics))
        parts = [table.as_text() for table in shown]
        return "\n\n".join([*parts, tables.notes_as_text(self.metrics["notes"])])

    def __repr__(self) -> str:
        return f"<Evaluation of {len(self.dataset)} samples: score {self.score:.3f}>"

    @cached_property
    def _scores(self) -> Scores:
        return Scores(self.dataset, self.outcomes)

    @cached_property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(self._scores)

    @cached_property
    def _convention_warnings(self) -> list[str]:
        """Our own answers are in the annotations' terms, whatever their faults."""
        if self.settings is not None:
            return []
        return convention_warnings(self.dataset, self.outcomes, self._diagnosis.confusion)

    def _groups(self, whole: Sections) -> dict[str, Sections]:
        """The paper scores each `task_name` and `dataset_name` apart."""
        members = defaultdict(list)
        for position, sample in enumerate(self.dataset.samples):
            if sample.group:
                members[sample.group].append(position)
        groups = {}
        for name, positions in members.items():
            if len(positions) == len(self.dataset):
                return {name: whole}
            groups[name] = self._scores.part(positions).metrics()
        return groups

    def _counts(self) -> dict[str, int]:
        predictions = [p for outcome in self.outcomes for p in outcome.predictions]
        boxes = sum(prediction.is_box for prediction in predictions)
        answers = Counter(answer.stop_reason for o in self.outcomes for answer in o.answers)
        return {
            "pictures": len(self.dataset.by_image),
            "model_labelled_pictures": len(self.dataset.where(lambda s: s.model_labelled).by_image),
            "samples": len(self.dataset),
            "objects": sum(not t.crowd for s in self.dataset.samples for t in s.targets),
            "boxes": boxes,
            "points": len(predictions) - boxes,
            "answers": answers.total(),
            "truncated_answers": answers["length"],
            "repeating_answers": sum(a.repeats for o in self.outcomes for a in o.answers),
            "unanswered_classes": sum(len(outcome.unanswered) for outcome in self.outcomes),
            "unknown_labels": self._scores.unknown_labels,
            "failed_samples": sum(bool(outcome.error) for outcome in self.outcomes),
            "repaired_annotations": self.dataset.repaired,
            "left_out_annotations": self.dataset.left_out,
        }

    def _speed(self) -> dict[str, float]:
        """Of one process, compilation included."""
        if not (seconds := sum(outcome.seconds for outcome in self.outcomes)):
            return {}
        pairs = zip(self.dataset.samples, self.outcomes, strict=True)
        images = {sample.file_name for sample, outcome in pairs if outcome.answers}
        boxes = sum(p.is_box for outcome in self.outcomes for p in outcome.predictions)
        return {
            "seconds": seconds,
            "pictures_per_second": len(images) / seconds,
            "boxes_per_second": boxes / seconds,
        }

    def _caveats(self) -> Iterator[str]:
        """What the metrics can and cannot be compared with."""
        settings, has_classes = self.settings, any(s.task == "detect" for s in self.dataset.samples)
        if hooks := self.citation.get("hooks"):
            yield f"These are the metrics of a model with hooks, on {', '.join(hooks)}."
        if seen := self.trained_on & {outcome.image_digest for outcome in self.outcomes}:
            yield (
                f"The model was trained on {len(seen):,} of these images, so it will score lower "
                "on new ones: give --held-out to take only those that it was validated on."
            )
        agreed = [at for at, sample in enumerate(self.dataset.samples) if sample.model_labelled]
        if 0 < len(agreed) < len(self.dataset):
            others = sorted(set(range(len(self.dataset))) - set(agreed))
            yield (
                f"The score is {self._scores.part(agreed).headline():.3f} on the {len(agreed):,} "
                "samples that are still model-labelled, where it is mere agreement, and "
                f"{self._scores.part(others).headline():.3f} on the other {len(others):,}."
            )
        if given := self.filters.given():
            filters = ", ".join(f"{name} {value}" for name, value in given.items())
            yield f"The predictions were filtered: {filters}."
        if settings is None:
            yield (
                "These predictions were made elsewhere. Their metrics compare with the published "
                "table only if they followed the paper's protocol, and their AP with detectors' "
                "only if every class was asked for."
            )
        elif departures := [*settings.departures(self.dataset), *["limit"] * self.limited, *given]:
            cause = f"these are not the paper's: {', '.join(departures)}"
            cause = cause if settings.protocol == "paper" else "--protocol paper was not used"
            yield f"These metrics are not comparable with the published table: {cause}."
        else:
            yield "The paper's protocol was followed. It samples, so metrics vary with the seed."
        if any(sample.from_coco for sample in self.dataset.samples):
            yield (
                "The published COCO and LVIS metrics come from another scorer than these records "
                "get: give the standard annotation JSON with --annotations."
            )
        if settings and has_classes and settings.ask_for == "present":
            yield (
                "Each image was asked only for the classes present in it, as in the paper. "
                "AP from present classes only is not comparable with detectors': use --ask-for all."
            )
        elif settings and has_classes and settings.ask_for == "checked":
            yield "Each image was asked for the classes that its annotators checked it for."
        elif settings and settings.ask_for == "all":
            yield f"Each image was asked for all {len(self.dataset.classes)} classes."
        if self.dataset.layout == "lvis":
            yield 'The federated AP is under "lvis". "coco" ignores which classes were checked.'
        for scorer, positions in self._scores.capped().items():
            names = listed([public_name(self.dataset.samples[at].file_name) for at in positions])
            yield (
                f"{scorer}, which dropped right boxes and so lowered its scores ({names}). "
                'The "strict" metrics count every box.'
            )
        confidences = {p.confidence for outcome in self.outcomes for p in outcome.predictions}
        if len(confidences) == 1 and self._scores.box_cells:
            yield "All predictions have the same score, so AP depends on the order of the images."

    def _assumptions(self) -> list[str]:
        found = Findings()
        for name, positions in self.dataset.by_image.items():
            outcomes = [self.outcomes[position] for position in positions]
            for note in dict.fromkeys(note for outcome in outcomes for note in outcome.notes):
                found.add(note, name)
            if any(outcome.error for outcome in outcomes):
                found.add("Samples that could not be answered count as misses", name)
            if any(outcome.unanswered for outcome in outcomes):
                found.add("The model left out some classes, whose objects count as missed", name)
        return [f"{note}." for note in (*self.dataset.notes, *found.lines())]
