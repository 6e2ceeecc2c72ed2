"""Putting a dataset's questions to a model, and reading its answers into outcomes."""

import time
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from la_jax.data.dataset import Dataset, Sample
from la_jax.data.images import Framed, load_image
from la_jax.errors import ImageError, LaJaxError
from la_jax.evaluation.outcomes import Outcome, Prediction, RawAnswer
from la_jax.evaluation.questions import SampleQuestion, Settings, questions
from la_jax.evaluation.scorers.paper import parse_like_paper
from la_jax.files.digests import file_digest
from la_jax.result import Result

if TYPE_CHECKING:
    from la_jax.locator import Locator


def ask_samples(
    locator: "Locator",
    dataset: Dataset,
    positions: Iterable[int],
    files: Mapping[str, Path],
    settings: Settings,
    batch_size: int | None = None,
) -> Iterator[tuple[int, Outcome]]:
    """Each sample's outcome as soon as it is known. Consecutive samples share an encoded image."""

    def frame(position: int) -> tuple[str, tuple[int, int] | None]:
        return dataset.samples[position].file_name, dataset.samples[position].size

    def groups() -> Iterator[tuple[_Asked, list[Any]]]:
        for (name, _), same_image in groupby(positions, key=frame):
            image: Framed | None = None
            for position in same_image:
                sample = dataset.samples[position]
                if not (asked := questions(dataset, sample, settings)):
                    yield _Asked(position, Outcome()), []
                    continue
                try:
                    if image is None:
                        image = load_image(sample, files.get(name))
                        about = Outcome(
                            picture_bytes=files[name].stat().st_size,
                            notes=image.notes,
                            image_digest=file_digest(files[name]),
                        )
                except ImageError as error:
                    yield _Asked(position, Outcome(error=str(error))), []
                    continue
                items = [
                    (image.image, question.prompt, _sampling_index(sample, number))
                    for number, question in enumerate(asked)
                ]
                yield _Asked(position, about, asked, image.size), items

    clock = time.perf_counter()
    for asked, results in locator.ask_groups(groups(), batch_size, **settings.keywords()):
        before, clock = clock, time.perf_counter()
        yield asked.position, replace(asked.outcome(results, settings), seconds=clock - before)


class _Asked(NamedTuple):
    """A sample whose questions are on their way through the model."""

    position: int
    about_image: Outcome
    questions: Sequence[SampleQuestion] = ()
    size: tuple[int, int] = (0, 0)  # of the annotated image

    def outcome(self, results: Sequence[Result | LaJaxError], settings: Settings) -> Outcome:
        predictions, answers, unanswered = list[Prediction](), [], list[str]()
        for question, result in zip(self.questions, results, strict=True):
            if isinstance(result, LaJaxError):
                return Outcome(error=str(result))
            found = predictions_of(result, self.size)
            if settings.protocol == "paper" and not settings.tiling:  # whose text is in tiles
                found = _reparsed(result.answer, self.size, found)
            if question.names_answer:
                found = [p._replace(label=question.labels[0]) for p in found if not p.is_box]
            predictions += found
            answers.append(RawAnswer(question.prompt.text, result.answer, result.stop_reason))
            unanswered += result.unanswered
        return replace(
            self.about_image,
            predictions=tuple(predictions),
            answers=tuple(answers),
            unanswered=tuple(unanswered),
        )


def _sampling_index(sample: Sample, question: int) -> int:
    """A question draws the same random numbers in whichever process and order it is asked."""
    return zlib.crc32(f"{sample.id}/{question}".encode()) >> 1


def predictions_of(result: Result, size: tuple[int, int]) -> list[Prediction]:
    """Scaled to an image of this size, in the order of the answer."""
    scale = np.divide(size, result.size)
    boxes = zip(result.labels, result.xyxy * np.tile(scale, 2), result.confidence, strict=True)
    points = zip(result.point_labels, result.points * scale, result.point_confidence, strict=True)
    starts = [*result.box_starts, *result.point_starts]
    # Three decimals lose nothing: a place is a whole number of thousandths of a side.
    found = [Prediction(n, tuple(at.round(3).tolist()), float(c)) for n, at, c in (*boxes, *points)]
    return [found[index] for index in np.argsort(starts)]


def _reparsed(answer: str, size: tuple[int, int], ours: list[Prediction]) -> list[Prediction]:
    """Parse an answer as the paper does. That gives no scores, so take them from our parser."""
    twins = {count: [p for p in ours if len(p.place) == count] for count in (2, 4)}
    places = {count: np.array([p.place for p in found]) for count, found in twins.items()}

    def confidence(place: tuple[float, ...]) -> float:
        if not twins[len(place)]:
            return 0.0
        nearest = np.abs(places[len(place)] - place).sum(axis=1).argmin()
        return twins[len(place)][nearest].confidence

    return [
        Prediction(label, place, confidence(place))
        for label, found in parse_like_paper(answer, *size).items()
        for place in found
    ]
