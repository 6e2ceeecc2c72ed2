"""Two runs side by side: a paired bootstrap of their metrics, and the images that changed."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from la_jax.config import check_count
from la_jax.data.dataset import Box, Dataset
from la_jax.data.fields import listed
from la_jax.errors import DatasetError
from la_jax.evaluation.diagnosis import MISTAKES, Judgement, judge
from la_jax.evaluation.evaluation import Evaluation
from la_jax.evaluation.folder import EvaluationFolder
from la_jax.evaluation.outcomes import VERSION
from la_jax.evaluation.report import render_comparison
from la_jax.evaluation.run import Progress
from la_jax.evaluation.scorers.matching import Weights, overlaps
from la_jax.evaluation.scores import Scores
from la_jax.evaluation.tables import Table, notes_as_text
from la_jax.files.paths import public_name
from la_jax.filters import Filters
from la_jax.runs.ledger import Ledger

RESAMPLES = 1000
CHANGES_PRINTED = 10
FEWEST_IMAGES = 6  # five that all get better do so by chance once in sixteen times

RUNS = ("first", "second")
MOST_CHANGES = 24
_LEAST_MOVE = 0.005  # in IoU


@dataclass(frozen=True)
class Comparison:
    """`figures[section][name]` has `first`, `second`, their `difference`, `low` and `high`.

    `changed` lists the images that differ most, with each run's `not_found` and `false`.
    `settings` has both runs' values of each setting in which they differ.
    """

    figures: dict[str, dict[str, dict[str, float]]]
    pictures: int
    resamples: int
    changed: list[dict[str, Any]] = field(default_factory=list)
    notes: tuple[str, ...] = ()
    runs: tuple[str, ...] = RUNS  # their names
    settings: dict[str, list[Any]] = field(default_factory=dict)
    can_be_clear: bool = True  # if not, a note says why
    _page: str = field(default="", repr=False, compare=False)

    def save(self, folder: str | PathLike[str]) -> None:
        """Write comparison.json, and comparison.html, which draws the images that changed."""
        content = {"version": VERSION} | {k: v for k, v in vars(self).items() if k != "_page"}
        ledger = Ledger(Path(folder))
        ledger.write_text(ledger.folder / "comparison.json", json.dumps(content, indent=1) + "\n")
        if self._page:
            ledger.write_text(ledger.folder / "comparison.html", self._page)

    def __str__(self) -> str:
        tables = [*self._tables(), *([self._changes_table()] if self.changed else [])]
        return "\n\n".join(
            [*(table.as_text() for table in tables), notes_as_text(self._all_notes())]
        )

    def _tables(self) -> list[Table]:
        rows = [[name.replace("_", " "), *map(str, both)] for name, both in self.settings.items()]
        return [Table(["", *RUNS], [["run", *self.runs], *rows]), self._metrics_table()]

    def _changes_table(self) -> Table:
        rows = [
            [
                change["image"],
                *("{not_found} not found, {false} false".format(**change[run]) for run in RUNS),
                f"{change['difference']:+}",
                "{:.2f} to {:.2f}".format(*change["iou"]) if change["iou"] else "-",
            ]
            for change in self.changed[:CHANGES_PRINTED]
        ]
        return Table(["changed most", *RUNS, "mistakes", "IoU"], rows)

    def _metrics_table(self) -> Table:
        rows = [
            [
                f"{section} {name}",
                *(f"{row[run]:.3f}" for run in RUNS),
                f"{row['difference']:+.3f}",
                f"{row['low']:+.3f} to {row['high']:+.3f}",
                "yes" if self.can_be_clear and (row["low"] > 0 or row["high"] < 0) else "no",
            ]
            for section, metrics in self.figures.items()
            for name, row in metrics.items()
        ]
        return Table(["", *RUNS, "difference", "95% interval", "clear"], rows)

    def _all_notes(self) -> list[str]:
        method = (
            f"Second minus first, on the {self.pictures} images that both runs answered, resampled "
            f"{self.resamples} times. A difference is clear if its interval leaves out 0."
        )
        return [method, *self.notes]


def compare(
    first: Evaluation | str | PathLike[str],
    second: Evaluation | str | PathLike[str],
    dataset: Dataset | None = None,
    *,
    resamples: int = RESAMPLES,
    seed: int = 0,
    progress: Progress | None = None,
) -> Comparison:
    """Compare two evaluations, or two runs' folders. Give `dataset` if its file has moved."""
    check_count("resamples", resamples)
    runs = _opened(first, dataset), _opened(second, dataset)
    one, other = _paired(*runs)
    before, after = (_flat(scores, np.ones(len(one.dataset))) for scores in (one, other))
    names = [name for name in before if name in after]

    def differences(weights: Weights) -> list[float]:
        a, b = _flat(one, weights), _flat(other, weights)
        return [b[name] - a[name] for name in names]

    metrics: dict[str, dict[str, dict[str, float]]] = {}
    intervals = _intervals(differences, one.dataset, resamples, seed, progress)
    for name, (low, high) in zip(names, intervals, strict=True):
        values = {"first": before[name], "second": after[name]}
        values |= {"difference": after[name] - before[name], "low": low, "high": high}
        metrics.setdefault(name[0], {})[name[1]] = values
    images, settings = len(one.dataset.by_image), _differing_settings(*runs)
    objections = list(_objections(one, other, settings))
    result = Comparison(
        metrics,
        images,
        resamples,
        changed_images(one, other),
        notes=(*objections, *_left_out(*runs)),
        runs=_names((first, second), runs),
        settings=settings,
        can_be_clear=not objections,
    )
    page = render_comparison(result._tables(), result._all_notes(), result.changed, one, other)
    return replace(result, _page=page)


def is_clearly_worse(run: Evaluation, than: Evaluation) -> bool:
    """In `Evaluation.score`, by the test of `compare`."""
    one, other = _paired(than, run)
    if len(one.dataset.by_image) < FEWEST_IMAGES:
        return False
    ((_, high),) = _intervals(lambda w: [other.headline(w) - one.headline(w)], one.dataset)
    return high < 0


def _intervals(
    measure: Callable[[Weights], list[float]],
    dataset: Dataset,
    resamples: int = RESAMPLES,
    seed: int = 0,
    progress: Progress | None = None,
) -> list[list[float]]:
    """Where 95% of each measure's values lie."""
    images, image_of = len(dataset.by_image), np.zeros(len(dataset), int)
    for image, positions in enumerate(dataset.by_image.values()):
        image_of[positions] = image
    random, values = np.random.default_rng(seed), []
    rounds: Iterable[int] = range(resamples)
    for _ in progress(rounds, total=resamples, unit="resample") if progress else rounds:
        # Images are drawn, not samples: the expressions about one image are not independent.
        drawn = np.bincount(random.integers(images, size=images), minlength=images)
        values.append(measure(drawn[image_of].astype(float)))
    return np.percentile(values, [2.5, 97.5], axis=0).T.tolist()


def _opened(run: Evaluation | str | PathLike[str], dataset: Dataset | None) -> Evaluation:
    if isinstance(run, Evaluation):
        return run
    folder = EvaluationFolder(run)
    record = folder.record()
    dataset = folder.dataset() if dataset is None else dataset
    if dataset is None or dataset.digest != record["identity"].get("set"):
        raise DatasetError(
            f"{folder.path} is a run on {record['annotations']} as that file was then: "
            "give those annotations with --annotations."
        )
    outcomes = folder.outcomes(dataset, record["identity"])
    part = replace(dataset, samples=tuple(dataset.samples[p] for p in sorted(outcomes)))
    return Evaluation(
        part,
        [outcomes[position] for position in sorted(outcomes)],
        source=str(record["source"]),
        citation={"identity": record["identity"]},
    ).filtered(Filters(**record["filters"]))


def _names(given: Sequence[object], runs: Sequence[Evaluation]) -> tuple[str, ...]:
    """Each run's folder, and what made its predictions."""
    folders = ["" if isinstance(each, Evaluation) else str(each) for each in given]
    names = list(map(public_name, folders))
    if names[0] == names[1] and folders[0] != folders[1]:
        names = ["/".join(Path(folder).parts[-2:]) for folder in folders]
    makers = (public_name(run.source.partition("; ")[0]) for run in runs)
    return tuple(
        f"{name} ({maker})" if name and maker else name or maker or "unnamed"
        for name, maker in zip(names, makers, strict=True)
    )


def _differing_settings(*runs: Evaluation) -> dict[str, list[Any]]:
    first, second = (
        {**(run.settings.to_dict() if run.settings else {}), **run.citation.get("identity", {})}
        | vars(run.filters)
        for run in runs
    )
    if ("model" in first) != ("model" in second):  # only a run with a folder takes its digest
        first, second = ({k: s[k] for k in first if k in second} for s in (first, second))
    differing = {
        name: [first.get(name), second.get(name)]
        for name in first | second
        if name != "set" and first.get(name) != second.get(name)
    }
    if "model" in differing:
        differing["model"] = [str(digest)[:12] for digest in differing["model"]]
    return differing


def _objections(one: Scores, other: Scores, settings: Mapping[str, Any]) -> Iterator[str]:
    """Why no interval can show that one run is the better."""
    if all(asked := settings.get("ask_for", [None])):
        yield (
            f"No difference counts as clear: the first run asked for {asked[0]} classes and the "
            f"second for {asked[1]}, so they had different tasks. Give both the same --ask-for."
        )
    swapped = {
        sample.file_name: public_name(sample.file_name)
        for sample, *both in zip(one.dataset.samples, one.outcomes, other.outcomes, strict=True)
        if len({outcome.image_digest for outcome in both} - {""}) > 1
    }
    if swapped:
        yield (
            "No difference counts as clear: the runs saw different files under one name "
            f"({listed(list(swapped.values()))})."
        )
    if len(one.dataset.by_image) < FEWEST_IMAGES:
        yield f"No difference counts as clear on fewer than {FEWEST_IMAGES} images."


def _left_out(*runs: Evaluation) -> Iterator[str]:
    for name, run in zip(RUNS, runs, strict=True):
        pairs = zip(run.dataset.samples, run.outcomes, strict=True)
        if failed := [public_name(sample.file_name) for sample, outcome in pairs if outcome.error]:
            yield (
                f"{len(failed):,} of the {name} run's {len(run.dataset):,} samples have no answer, "
                f"and are left out for both ({listed(failed)})."
            )


def _paired(*runs: Evaluation) -> list[Scores]:
    """Each run's scores on the samples that both answered."""
    first, second = (
        {key: at for key, at in run.dataset.positions.items() if not run.outcomes[at].error}
        for run in runs
    )
    shared = [key for key in first if key in second]
    parts = []
    for run in runs:
        positions = [run.dataset.positions[key] for key in shared]
        part = replace(run.dataset, samples=tuple(run.dataset.samples[p] for p in positions))
        parts.append(Scores(part, [run.outcomes[position] for position in positions]))
    if not shared or len({(p.dataset.digest, p.dataset._mends_digest) for p in parts}) > 1:
        raise DatasetError("The runs are on different samples: compare two runs on one dataset.")
    return parts


def _flat(scores: Scores, weights: Weights) -> dict[tuple[str, str], float]:
    sections = scores.weighted_ap(weights) | scores.own_metrics(weights)
    return {(s, name): value for s, metrics in sections.items() for name, value in metrics.items()}


def changed_images(first: Scores, second: Scores) -> list[dict[str, Any]]:
    """The samples whose mistakes changed most, for better or for worse, and then their boxes' fit.

    Both runs must be on the same samples. `difference` is above 0 if the second has more mistakes.
    `iou` has each run's mean over the objects that both found, if there are any.
    """
    judged = judge(first), judge(second)
    # Runs, not found or false, samples.
    mistakes = np.array([[*map(_mistakes, run)] for run in judged]).swapaxes(1, 2)
    change = mistakes[1] - mistakes[0]
    size = np.abs(change).sum(axis=0)
    fits = [
        np.reshape([(one[at], other[at]) for at in one.keys() & other.keys()], (-1, 2))
        for one, other in zip(*(map(_fits, run) for run in judged), strict=True)
    ]
    moved = np.array([np.abs(np.diff(each)).sum() for each in fits])
    return [
        {
            "id": first.dataset.samples[position].id,
            "image": public_name(first.dataset.samples[position].file_name),
            **{
                run: {"not_found": unfound, "false": false}
                for run, (unfound, false) in zip(
                    RUNS, mistakes[..., position].tolist(), strict=True
                )
            },
            "difference": int(change[:, position].sum()),
            "iou": fits[position].mean(axis=0).tolist() if len(fits[position]) else None,
        }
        for position in np.lexsort((-moved, -size))[:MOST_CHANGES].tolist()
        if size[position] or moved[position] >= _LEAST_MOVE
    ]


def _mistakes(judgement: Judgement) -> tuple[int, int]:
    """The objects that were not found, and the false predictions."""
    unfound = sum(each.verdict in ("missed", "nearly") for each in judgement.objects)
    return unfound, sum(each.verdict in MISTAKES for each in judgement.predictions)


def _fits(judgement: Judgement) -> dict[tuple[str, Box], float]:
    """The IoU with which each object was found."""
    return {
        (found.label, found.target.box): overlaps([box], [found.target]).item()
        for box, _, verdict, at in judgement.predictions
        if verdict == "right" and box.is_box and at >= 0 and (found := judgement.objects[at])
    }
