"""Pictures that are kept out of training, and how well the model answers about them."""

import hashlib
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from la_jax.errors import OptionError, PictureError
from la_jax.evaluation import Dataset, Evaluation, evaluate
from la_jax.evaluation.outcomes import Outcome, Prediction
from la_jax.evaluation.pictures import find_files, load_picture
from la_jax.prompts import COORDINATE_SCALE
from la_jax.result import Result
from la_jax.training.conversations import Conversations
from la_jax.training.recipe import Recipe

if TYPE_CHECKING:
    from la_jax.locator import Locator

_FEW_CLASSES = 10


def hold_out(dataset: Dataset, pictures: int | None) -> tuple[Dataset, Dataset | None]:
    """The set to train on, and the rest. Names decide, so runs on one set are scored alike."""
    count = min(len(dataset.pictures) // 20, 50) if pictures is None else pictures
    if count >= len(dataset.pictures):
        raise OptionError(
            f"Holding out {count} of {len(dataset.pictures)} pictures leaves none to train on: "
            "lower --holdout."
        )
    shuffled = sorted(dataset.pictures, key=lambda name: hashlib.sha256(name.encode()).digest())
    held = set(shuffled[:count])
    training, validation = (
        replace(dataset, samples=tuple(s for s in dataset.samples if (s.file_name in held) == side))
        for side in (False, True)
    )
    return training, validation if count else None


def validation_score(locator: "Locator", dataset: Dataset, recipe: Recipe) -> float:
    """`Evaluation.score`, decoding as `detect` does by default."""
    # A half-trained model may never stop, so its answers are cut at twice a right one's length.
    longest = max(6 * len(s.targets) + len("".join(s.labels)) for s in dataset.samples)
    budget = 2 * longest + 256
    if isinstance(dataset, Conversations):
        return Evaluation(dataset, _outcomes(locator, dataset, budget)).score
    ask_all = dataset.layout == "coco" and 0 < len(dataset.classes) <= _FEW_CLASSES
    return evaluate(
        locator,
        dataset,
        classes="all" if ask_all else "present",
        classes_per_query=recipe.classes_per_query,
        max_new_tokens=budget,
    ).score


def _outcomes(locator: "Locator", dataset: Conversations, budget: int) -> list[Outcome]:
    files, outcomes = find_files(dataset), []
    for sample in dataset.samples:
        try:
            image = load_picture(sample, files.get(sample.file_name)).image
        except PictureError as error:
            outcomes.append(Outcome(error=str(error)))
            continue
        question = image, dataset.exchanges[sample.id].prompt
        (result,) = locator.ask_many([question], 1, max_new_tokens=budget)
        outcomes.append(_outcome(result) if isinstance(result, Result) else Outcome())
    return outcomes


def _outcome(result: Result) -> Outcome:
    scale = COORDINATE_SCALE / np.array(result.size)
    boxes = zip(result.labels, result.xyxy * np.tile(scale, 2), result.confidence, strict=True)
    points = zip(result.point_labels, result.points * scale, result.point_confidence, strict=True)
    return Outcome(tuple(Prediction(name, tuple(at), c) for name, at, c in (*boxes, *points)))
