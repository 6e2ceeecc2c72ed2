"""Images that are kept out of training, and how well the model answers about them."""

import contextlib
import hashlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from la_jax.data.images import find_files, load_image
from la_jax.data.readers.conversations import Conversations
from la_jax.errors import ImageError, OptionError
from la_jax.evaluation import Dataset, Evaluation, evaluate
from la_jax.evaluation.outcomes import Outcome, Prediction
from la_jax.prompts import COORDINATE_SCALE
from la_jax.result import Result
from la_jax.training.recipe import Recipe

if TYPE_CHECKING:
    from la_jax.locator import Locator

_FEW_CLASSES = 10


def hold_out(dataset: Dataset, images: int | None) -> tuple[Dataset, Dataset | None]:
    """Split off validation images by a hash of their names, so every run holds out the same."""
    count = min(len(dataset.pictures) // 20, 50) if images is None else images
    if count >= len(dataset.pictures):
        raise OptionError(
            f"Holding out {count} of {len(dataset.pictures)} images leaves none to train on: "
            "lower --holdout."
        )
    shuffled = sorted(
        dataset.pictures,
        key=lambda name: hashlib.sha256(name.encode(errors="surrogatepass")).digest(),
    )
    held = set(shuffled[:count])
    training, validation = (
        replace(dataset, samples=tuple(s for s in dataset.samples if (s.file_name in held) == side))
        for side in (False, True)
    )
    return training, validation if count else None


def validation_score(locator: "Locator", dataset: Dataset, recipe: Recipe) -> float:
    """`Evaluation.score`, decoding as `detect` does by default."""
    # A half-trained model may never stop, so cut its answers at twice the true length.
    longest = max(6 * len(s.targets) + len("".join(s.labels)) for s in dataset.samples)
    budget = 2 * longest + 256
    ask_all = dataset.layout == "coco" and 0 < len(dataset.classes) <= _FEW_CLASSES
    with _no_advice_on_cut_answers():
        if isinstance(dataset, Conversations):
            return Evaluation(dataset, _outcomes(locator, dataset, budget)).score
        return evaluate(
            locator,
            dataset,
            ask_for="all" if ask_all else "present",
            classes_per_query=recipe.classes_per_query,
            max_new_tokens=budget,
        ).score


@contextlib.contextmanager
def _no_advice_on_cut_answers() -> Iterator[None]:
    logger = logging.getLogger(Result.__module__)
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled


def _outcomes(locator: "Locator", dataset: Conversations, budget: int) -> list[Outcome]:
    """An exchange that cannot be answered counts as a miss."""
    files, asked = find_files(dataset), []

    def items() -> Iterator[tuple[Image.Image, str, int]]:
        for position, sample in enumerate(dataset.samples):
            with contextlib.suppress(ImageError):
                image = load_image(sample, files.get(sample.file_name)).image
                asked.append(position)
                yield image, dataset.exchanges[sample.id].prompt, position

    outcomes = [Outcome()] * len(dataset)
    for number, result in enumerate(locator.ask_many(items(), max_new_tokens=budget)):
        if isinstance(result, Result):
            outcomes[asked[number]] = _outcome(result)
    return outcomes


def _outcome(result: Result) -> Outcome:
    scale = COORDINATE_SCALE / np.array(result.size)
    boxes = zip(result.labels, result.xyxy * np.tile(scale, 2), result.confidence, strict=True)
    points = zip(result.point_labels, result.points * scale, result.point_confidence, strict=True)
    return Outcome(tuple(Prediction(name, tuple(at), c) for name, at, c in (*boxes, *points)))
