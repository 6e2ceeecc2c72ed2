"""Evaluating a model, in a way that can be resumed and shared; and scoring what others made."""

import hashlib
import logging
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from la_jax.checkpoints import finetuned
from la_jax.config import check_count
from la_jax.data.dataset import Dataset
from la_jax.data.fields import listed
from la_jax.data.images import check_images
from la_jax.data.read import read_dataset
from la_jax.errors import DatasetError, OptionError, OutputError
from la_jax.evaluation.asking import ask_samples
from la_jax.evaluation.citation import cite, earlier_setups, model_name
from la_jax.evaluation.evaluation import SAVED_FILES, Evaluation
from la_jax.evaluation.folder import EvaluationFolder, ImageCheck, stamp
from la_jax.evaluation.outcomes import Outcome
from la_jax.evaluation.predictions import read_predictions
from la_jax.evaluation.questions import Settings
from la_jax.files.digests import file_digest
from la_jax.files.paths import public_name
from la_jax.filters import Filters
from la_jax.runs.processes import Processes

if TYPE_CHECKING:
    from la_jax.locator import Locator


log = logging.getLogger("la_jax.evaluation")


Progress = Callable[..., Iterable[Any]]  # called as tqdm is: (iterable, total=, unit=)


def evaluate(
    locator: "Locator",
    dataset: Dataset,
    output: str | PathLike[str] | None = None,
    *,
    batch_size: int | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Evaluation:
    """Run a model on a dataset and score it. With `output`, keep the run there and resume it.

    `settings` are `limit`, `subset`, `subset_seed`, `held_out`, `protocol`, `ask_for`,
    `classes_per_query`, `tile`, `tile_overlap`, the keywords of `Result.filter`, the fields of
    `Options`, and a `command` to cite.
    """
    run = Run(dataset, output, **settings)
    run.answer(locator, batch_size=batch_size, progress=progress)
    return run.finish()


def score(
    predictions: str | PathLike[str],
    dataset: Dataset | None = None,
    output: str | PathLike[str] | None = None,
    *,
    command: str | None = None,
    **settings: Any,
) -> Evaluation:
    """Score a file of predictions. The paper's JSONL includes the truth, so needs no dataset.

    `settings` are `limit`, `subset`, `subset_seed`, `held_out` and the keywords of `Result.filter`.
    """
    path, selection = Path(predictions), Selection(**_popped(settings, Selection))
    filters = Filters(**settings)
    whole = read_dataset(path) if dataset is None else dataset
    outcomes = read_predictions(path, whole)
    part = selection.of(whole)
    kept = {p: outcomes[p] for name in part.by_image for p in whole.by_image[name]}
    identity, citation = {"set": whole.digest}, cite(command, whole, str(selection))
    if path.is_file():  # a pipe cannot be read again
        citation["predictions"] = file_digest(path)
    evaluation = Evaluation(
        part,
        [kept[position] for position in sorted(kept)],
        path.name,
        citation={"identity": identity, **citation},
    ).filtered(filters)
    for warning in evaluation._convention_warnings:
        log.warning("%s", warning)
    if output is not None:
        folder = EvaluationFolder(output)
        _protect(folder, path, whole.path)
        folder.check({})
        folder.begin(identity, whole, path.name, citation, filters)
        folder.merge(whole, kept, identity)
        evaluation.save(output)
    return evaluation


class Run:
    """`evaluate` in its three steps. Making a run checks all that needs no model."""

    def __init__(
        self,
        dataset: Dataset,
        output: str | PathLike[str] | None = None,
        *,
        command: str | None = None,
        **settings: Any,
    ) -> None:
        self._selection, self._command = Selection(**_popped(settings, Selection)), command
        self._whole, self._part = dataset, self._selection.of(dataset)
        self._folder = None if output is None else EvaluationFolder(output)
        self._filters = Filters(**_popped(settings, Filters))
        # What is left open is taken from a stored run, whose defaults may have been others.
        stored = self._folder.questions() if self._folder else {}
        settings = stored | {k: v for k, v in settings.items() if v is not None or k not in stored}
        self._settings = Settings.choose(dataset, **settings)
        self._takes_models_groups = not (
            stored or self._settings.classes_per_query or self._settings.protocol == "paper"
        )
        self._files = check_images(self._part)
        self._trained_on: frozenset[str] = frozenset()
        self._outcomes: dict[int, Outcome] = {}  # by position in the whole dataset
        self._identity: dict[str, Any] = {}
        self._source = ""
        self._citation = cite(command, dataset, str(self._selection))
        if self._folder:
            self._identity = {"set": dataset.digest, **self._settings.to_dict()}
            _protect(self._folder, dataset.path)
            self._folder.check(self._identity)
            self._check_images = ImageCheck(dataset, self._files, self._folder.path)

    def answer(
        self,
        locator: "Locator",
        *,
        batch_size: int | None = None,
        progress: Progress | None = None,
        processes: Processes = Processes(),  # noqa: B008 (it is frozen)
    ) -> None:
        """Answer what is left of this process's share. Samples that failed are tried again."""
        if batch_size is not None:
            check_count("batch_size", batch_size)
        if processes.count > 1 and not self._folder:
            raise OptionError("Several processes need a folder to share: give an output.")
        if self._takes_models_groups:
            size = locator.config.classes_per_query
            self._settings = replace(self._settings, classes_per_query=size)
        self._trained_on = finetuned.trained_on(locator.files)
        self._source = f"{model_name(locator)}; {locator.backend}"
        self._citation = cite(self._command, self._whole, str(self._selection), locator)
        if self._folder:
            self._resume(self._folder, locator)
        share = self._positions(processes.share(list(self._part.by_image)))
        left = [p for p in share if p not in self._outcomes or self._outcomes[p].error]
        if len(left) < len(share):
            log.info("Resuming: %d of %d samples are answered.", len(share) - len(left), len(share))
        own = processes.index if processes.count > 1 else None
        run = stamp(self._identity)
        with self._folder.journal(own) if self._folder else nullcontext() as append:
            answers: Iterable[tuple[int, Outcome]] = ask_samples(
                locator, self._whole, left, self._files, self._settings, batch_size
            )
            if progress:
                answers = progress(answers, total=len(left), unit="sample")
            for position, outcome in answers:
                sample = self._whole.samples[position]
                self._outcomes[position] = outcome
                if append:
                    append(outcome.to_line(sample, run))
                if outcome.error and sample.file_name in self._files:  # the missing were listed
                    log.warning("Sample %s counts as a miss: %s", sample.id, outcome.error)

    def finish(self) -> Evaluation:
        """Merge every process's answers, score them, and write the metrics and the report."""
        if self._folder:
            self._outcomes = self._folder.outcomes(self._whole, self._identity, self._check_images)
        positions = sorted(self._positions(self._part.by_image))
        if missing := [
            str(self._whole.samples[p].id) for p in positions if p not in self._outcomes
        ]:
            raise DatasetError(
                f"{len(missing)} samples have no answer yet ({listed(missing)}): "
                "run the same command again, on a folder that all processes share."
            )
        outcomes = [self._outcomes[position] for position in positions]
        errors = [outcome.error for outcome in outcomes if outcome.error]
        if errors and not any(outcome.answers for outcome in outcomes):
            raise DatasetError(f"No sample could be answered. The first: {errors[0]}")
        limited = len(self._part) < len(self._whole)
        citation = {"identity": dict(self._identity), **self._citation}
        evaluation = Evaluation(
            self._part, outcomes, self._source, self._settings, limited, citation, self._trained_on
        ).filtered(self._filters)
        if self._folder:
            self._folder.merge(self._whole, self._outcomes, self._identity)
            evaluation.save(self._folder.path)
        return evaluation

    def _positions(self, images: Iterable[str]) -> list[int]:
        return [position for name in images for position in self._whole.by_image[name]]

    def _resume(self, folder: EvaluationFolder, locator: "Locator") -> None:
        vision, language = locator.config.vision, locator.config.language
        self._identity |= {
            **self._settings.to_dict(),
            "model": locator.digest(self._settings.options),
            "arithmetic": f"{language.backend} with {vision.backend} vision",
            "max_patches": vision.max_patches,
        }
        self._identity |= {"max_side": vision.max_side} if vision.max_side else {}
        self._identity |= {"hooks": hooks} if (hooks := locator.hook_patterns) else {}
        folder.check(self._identity)
        self._outcomes = folder.outcomes(self._whole, self._identity, self._check_images)
        if self._outcomes and (
            earlier := earlier_setups(folder.record()["citation"], self._citation)
        ):
            self._citation["earlier"] = earlier
        folder.begin(self._identity, self._whole, self._source, self._citation, self._filters)


@dataclass(frozen=True)
class Selection:
    """All images, the first `limit`, or a random `subset` of that many.

    With `held_out`, a fine-tuning run's folder, they are chosen among those that it validated on.
    """

    limit: int | None = None
    subset: int | None = None
    subset_seed: int = 0
    held_out: str | PathLike[str] | None = None

    def __post_init__(self) -> None:
        check_count("subset_seed", self.subset_seed, least=0)
        if self.subset is not None:
            check_count("subset", self.subset)
            if self.limit is not None:
                raise OptionError("A limit and a subset both choose the images: give only one.")

    def of(self, dataset: Dataset) -> Dataset:
        if self.held_out is not None:
            dataset = _held_out_part(dataset, Path(self.held_out))
        if self.subset is None:
            return dataset.first(self.limit)
        kept = set(sorted(dataset.by_image, key=self._lot)[: self.subset])
        return dataset.where(lambda sample: sample.file_name in kept)

    def __str__(self) -> str:
        among = f" of those that {public_name(self.held_out)} held out" if self.held_out else ""
        if self.subset is not None:
            return f"a random {self.subset}{among}, by seed {self.subset_seed}"
        return ("all" if self.limit is None else f"the first {self.limit}") + among

    def _lot(self, name: str) -> bytes:
        """A hash is the same on every machine, and makes a larger subset include a smaller one."""
        return hashlib.sha256(f"{self.subset_seed}/{name}".encode(errors="surrogatepass")).digest()


def _held_out_part(dataset: Dataset, named: Path) -> Dataset:
    run = finetuned.run_of(named)
    if not (names := set(finetuned.read_split(run).held_out if run else ())):
        raise DatasetError(
            f"{named} records no held-out images: give the folder of a fine-tuning run that "
            "validated (an older one records them when its command is repeated)."
        )
    if not (part := dataset.where(lambda sample: sample.file_name in names)):
        raise DatasetError(
            f"{dataset.path} has none of the images that {named} held out: give the annotations "
            "that it was validated on."
        )
    return part


def _popped(settings: dict[str, Any], owner: type) -> dict[str, Any]:
    return {each.name: settings.pop(each.name) for each in fields(owner) if each.name in settings}


def _protect(folder: EvaluationFolder, *inputs: Path | None) -> None:
    written = [folder.record_file, folder.predictions_file, *(folder.path / n for n in SAVED_FILES)]
    for path in filter(None, inputs):
        if path.resolve() in [file.resolve() for file in written]:
            raise OutputError(f"The run would write over {path}: choose another --output.")
