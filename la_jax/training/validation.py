"""How well the model answers about the images that are kept out of training."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from la_jax.config import CLASSES_PER_QUERY, Options
from la_jax.data.dataset import Sample, Target
from la_jax.data.images import Framed, find_files, load_image
from la_jax.errors import ImageError, LaJaxError
from la_jax.evaluation import Dataset, Evaluation, evaluate
from la_jax.evaluation.asking import predictions_of
from la_jax.evaluation.outcomes import Outcome
from la_jax.processing.visual_prompts import TEMPLATE, crop
from la_jax.prompts import COORDINATE_SCALE
from la_jax.result import Result
from la_jax.training.data import showable, visual_question, visual_share
from la_jax.training.recipe import Recipe

if TYPE_CHECKING:
    from la_jax.locator import Locator
    from la_jax.runtime.requests import Item

_FEW_QUESTIONS = 4  # about an image. With more, validating would take longer than training.


def validate(locator: "Locator", dataset: Dataset, recipe: Recipe) -> Evaluation:
    """Asking and decoding as `detect` does by default."""
    size = recipe.classes_per_query or CLASSES_PER_QUERY
    is_few = len(dataset.classes) <= max(_FEW_QUESTIONS * size, CLASSES_PER_QUERY)
    with _no_advice_on_cut_answers():
        if dataset.is_chat:
            return _evaluate_conversations(locator, dataset, recipe)
        return evaluate(
            locator,
            dataset,
            ask_for=None if is_few else "checked",
            classes_per_query=size,
            max_new_tokens=_budget(dataset),
        )


def visual_prompt_score(locator: "Locator", dataset: Dataset, recipe: Recipe) -> float | None:
    """With an example of each class that can have one. None if there is none, or none is taught."""
    files, samples = find_files(dataset.with_further_images()), list[Sample]()

    def groups() -> Iterator[tuple[None, list["Item"]]]:
        for sample in dataset.samples:
            if not visual_share(sample, recipe):
                continue
            with contextlib.suppress(ImageError):
                framed = _load(sample, files)
                for label, boxes in showable(dataset, sample, framed[0].size):
                    truth = {label: tuple(Target((x1, y1, x2, y2)) for x1, y1, x2, y2 in boxes)}
                    samples.append(
                        Sample(len(samples), sample.file_name, "phrases", (label,), truth)
                    )
                    images = [*(each.image for each in framed), crop(framed[0].image, boxes[0])]
                    yield None, [(images, visual_question(sample, label), len(samples))]

    with _no_advice_on_cut_answers():
        answers = locator.ask_groups(groups(), template=TEMPLATE, max_new_tokens=_budget(dataset))
        outcomes = [_outcome(answer) for _, (answer,) in answers]
    return Evaluation(Dataset(tuple(samples), "paper"), outcomes).score if samples else None


def _budget(dataset: Dataset) -> int:
    """A half-trained model may never stop, so cut its answers at twice the true length."""
    return 2 * max(6 * len(s.targets) + len("".join(s.labels)) for s in dataset.samples) + 256


@contextlib.contextmanager
def _no_advice_on_cut_answers() -> Iterator[None]:
    logger = logging.getLogger(Result.__module__)
    disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = disabled


def _evaluate_conversations(locator: "Locator", dataset: Dataset, recipe: Recipe) -> Evaluation:
    """An exchange that cannot be answered counts as a miss."""
    files, outcomes = find_files(dataset.with_further_images()), [Outcome()] * len(dataset)

    def groups(has_several: bool) -> Iterator[tuple[int, list["Item"]]]:
        for position, sample in enumerate(dataset.samples):
            if sample.exchange and bool(sample.further_images) == has_several:
                with contextlib.suppress(ImageError):
                    images = [each.image for each in _load(sample, files)]
                    yield position, [(images, sample.exchange.prompt, position)]

    # The templates place several images differently, so those are asked about as they are taught.
    for has_several, template in (False, Options.template), (True, recipe.template):
        for position, (answer,) in locator.ask_groups(
            groups(has_several), template=template, max_new_tokens=_budget(dataset)
        ):
            outcomes[position] = _outcome(answer)
    return Evaluation(dataset, outcomes)


def _load(sample: Sample, files: Mapping[str, Path]) -> list[Framed]:
    return [load_image(each, files.get(each.file_name)) for each in sample.each_image()]


def _outcome(result: Result | LaJaxError) -> Outcome:
    if isinstance(result, LaJaxError):
        return Outcome()
    return Outcome(tuple(predictions_of(result, (COORDINATE_SCALE, COORDINATE_SCALE))))
