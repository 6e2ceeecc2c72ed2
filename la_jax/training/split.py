"""Which of a dataset's samples a run learns from, and which it is validated on."""

import hashlib
import json
import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from la_jax.data.dataset import Dataset, Sample
from la_jax.data.fields import listed
from la_jax.data.images import check_images
from la_jax.errors import DatasetError, ImageError, OptionError
from la_jax.processing.images import read_image
from la_jax.runtime.settings import cores
from la_jax.training.data import can_teach
from la_jax.training.recipe import Recipe

log = logging.getLogger("la_jax.training")

Files = Mapping[str, Path]  # by an image's name


class Split(NamedTuple):
    training: Dataset
    validation: Dataset | None
    files: Files  # of the training images

    @property
    def digest(self) -> str:
        """Of the training part, with its images' file sizes, as stored runs have it."""
        names = self.training.with_further_images().by_image
        sizes = [self.files[name].stat().st_size for name in names]
        return hashlib.sha256(json.dumps([self.training.digest, sizes]).encode()).hexdigest()


def split(
    dataset: Dataset, validation: Dataset | None, recipe: Recipe, stored: str | None = None
) -> Split:
    """`stored` is the digest of a run to resume, whose training images cannot change any more."""
    if validation is not None and recipe.holdout:
        raise OptionError("There is a dataset for validation already: drop holdout.")
    dataset, files = _with_images(dataset)
    validation, its_files = (None, files) if validation is None else _with_images(validation)
    whole = (dataset, validation) if validation else hold_out(dataset, recipe.holdout)
    if (
        stored
        and Split(whole[0].where(lambda s: can_teach(dataset, s)), None, files).digest == stored
    ):
        training, validation = whole
        if training.unasked or any(sample.cut_short for sample in training.samples):
            log.warning(
                "This run began with images marked cut_short or categories marked unasked, and "
                "goes on with them. A new --output leaves them out."
            )
        if validation and (seen := _also_in(training, files, validation, its_files)):
            log.warning("Not validating on %d images that this run trains on.", len(seen))
            validation = validation.where(lambda sample: sample.file_name not in seen)
    else:
        dataset, validation = _trusted(dataset), validation and _trusted(validation)
        training, validation = _apart(dataset, files, validation, its_files, recipe.holdout)
    if not validation and recipe.holdout is None:
        log.warning("Too few images to hold any out: for scores, give --holdout or --validation.")
    return Split(_teaching_part(training), validation or None, files)


def hold_out(dataset: Dataset, images: int | None) -> tuple[Dataset, Dataset | None]:
    """Split off validation images by a hash of their names, so every run holds out the same."""
    count = min(len(dataset.by_image) // 20, 50) if images is None else images
    if count >= len(dataset.by_image):
        raise OptionError(
            f"Holding out {count} of {len(dataset.by_image)} images leaves none to train on: "
            "lower --holdout."
        )
    shuffled = sorted(
        dataset.by_image,
        key=lambda name: hashlib.sha256(name.encode(errors="surrogatepass")).digest(),
    )
    held = set(shuffled[:count])
    validation = dataset.where(lambda sample: sample.file_name in held)
    return dataset.where(lambda sample: sample.file_name not in held), validation or None


def _apart(
    dataset: Dataset,
    files: Files,
    validation: Dataset | None,
    its_files: Files,
    holdout: int | None,
) -> tuple[Dataset, Dataset | None]:
    """A score on images that were trained on says nothing about new ones."""
    is_given = validation is not None
    if not is_given:
        (dataset, validation), its_files = hold_out(dataset, holdout), files
    twins = _also_in(validation, its_files, dataset, files) if validation else set()
    if len(twins) < len(dataset.by_image):
        if twins:
            log.warning(
                "Not training on %d images that are also validation images (%s).",
                *(len(twins), listed(sorted(twins))),
            )
        return dataset.where(lambda sample: sample.file_name not in twins), validation
    if not is_given:
        raise DatasetError(
            f"Every image of {dataset.path} is a copy of a held-out one: add different images, "
            "or give --holdout 0."
        )
    log.warning("The validation images include all the training images, so they are not used.")
    return _apart(dataset, files, None, files, holdout)


def _also_in(one: Dataset, its_files: Files, other: Dataset, files: Files) -> set[str]:
    """The names in `other` of the images that `one` has too, under whatever name or format."""
    with ThreadPoolExecutor(cores()) as pool:
        known = set(pool.map(_pixels_digest, (its_files[name] for name in one.by_image))) - {None}
        digests = pool.map(_pixels_digest, (files[name] for name in other.by_image))
        return {name for name, each in zip(other.by_image, digests, strict=True) if each in known}


def _pixels_digest(path: Path) -> tuple[tuple[int, int], bytes] | None:
    try:
        image = read_image(path)
    except ImageError:  # which the loader reports
        return None
    return image.size, hashlib.sha256(image.tobytes()).digest()


def _trusted(dataset: Dataset) -> Dataset:
    """Without what `detect` has marked as the model's failures."""
    if cut_short := [sample.file_name for sample in dataset.samples if sample.cut_short]:
        log.warning(
            "Leaving out %d images marked cut_short, which lack some of their boxes (%s). "
            "Label them again with a higher --max-new-tokens, or complete and unmark them.",
            *(len(cut_short), listed(cut_short)),
        )
    if unasked := dataset.unasked:
        log.warning(
            "Leaving out %d categories marked unasked, which the model made up (%s).",
            *(len(unasked), listed(sorted(unasked))),
        )

    def asked_part(sample: Sample) -> Sample:
        truth = {name: found for name, found in sample.truth.items() if name not in unasked}
        if len(truth) == len(sample.truth):
            return sample
        # Such a box may be a misspelled one of a class that the image seems to lack.
        doubtful = sample.doubtful | (set(dataset.classes) - truth.keys())
        return replace(sample, labels=tuple(truth), truth=truth, doubtful=doubtful)

    if not (kept := dataset.where(lambda sample: not sample.cut_short)):
        raise DatasetError(
            f"Every image of {dataset.path} is marked cut_short: label them again with a higher "
            "--max-new-tokens."
        )
    if not unasked:
        return kept
    return replace(
        kept,
        samples=tuple(map(asked_part, kept.samples)),
        classes=tuple(name for name in dataset.classes if name not in unasked),
        categories={key: name for key, name in dataset.categories.items() if name not in unasked},
    )


def _with_images(dataset: Dataset) -> tuple[Dataset, Files]:
    files = check_images(dataset.with_further_images())
    whole = dataset.where(lambda s: all(one.file_name in files for one in s.each_image()))
    if not whole:
        raise DatasetError(f"Every record of {dataset.path} lacks an image: put them all in place.")
    return whole, files


def _teaching_part(dataset: Dataset) -> Dataset:
    if not (part := dataset.where(lambda sample: can_teach(dataset, sample))):
        raise DatasetError(f"{dataset.path} has nothing to learn from: give a dataset with boxes.")
    if left_out := len(dataset) - len(part):
        log.warning("Leaving out %d samples with nothing to ask, or no usable box.", left_out)
    if not any(sample.targets for sample in part.samples):
        log.warning("The dataset has no boxes, so the model will only learn to find nothing.")
    return part
