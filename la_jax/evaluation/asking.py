"""Putting a dataset's questions to a model, and reading its answers into outcomes."""

import time
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from la_jax.data.dataset import Dataset, Sample
from la_jax.data.images import Framed, load_image
from la_jax.errors import ImageError, LaJaxError
from la_jax.evaluation.outcomes import Outcome, Prediction, RawAnswer
from la_jax.evaluation.questions import SampleQuestion, Settings, questions
from la_jax.evaluation.scorers.paper import parse_like_paper
from la_jax.files.digests import file_digest
from la_jax.prompts import Query
from la_jax.result import Result

if TYPE_CHECKING:
    from la_jax.locator import Locator


@dataclass
class _Open:
    """A sample whose questions are on their way through the model."""

    position: int
    questions: deque[SampleQuestion] = field(default_factory=deque)
    size: tuple[int, int] = (0, 0)
    notes: tuple[str, ...] = ()
    picture_bytes: int = 0
    image_digest: str = ""
    error: str = ""
    predictions: list[Prediction] = field(default_factory=list)
    answers: list[RawAnswer] = field(default_factory=list)
    unanswered: list[str] = field(default_factory=list)

    def take(self, result: Result | LaJaxError, settings: Settings) -> None:
        question = self.questions.popleft()
        if isinstance(result, LaJaxError):
            self.error = str(result)
            return
        self.answers.append(RawAnswer(question.prompt.text, result.answer, result.stop_reason))
        found = _predictions(result, self.size)
        if settings.protocol == "paper" and not settings.tiling:  # whose text is in tiles' frames
            found = _reparsed(result.answer, self.size, found)
        if question.names_answer:
            found = [p._replace(label=question.labels[0]) for p in found if not p.is_box]
        self.predictions += found
        self.unanswered += result.unanswered

    def close(self, seconds: float) -> Outcome:
        if self.error:
            return Outcome(seconds=seconds, error=self.error)
        return Outcome(
            tuple(self.predictions),
            tuple(self.answers),
            seconds,
            self.picture_bytes,
            self.notes,
            image_digest=self.image_digest,
            unanswered=tuple(self.unanswered),
        )


def ask_samples(
    locator: "Locator",
    dataset: Dataset,
    positions: Iterable[int],
    files: Mapping[str, Path],
    settings: Settings,
    batch_size: int | None = None,
) -> Iterator[tuple[int, Outcome]]:
    """Each sample's outcome as soon as it is known. Consecutive samples share an encoded image."""
    waiting: deque[_Open] = deque()
    clock = time.perf_counter()

    def frame(position: int) -> tuple[str, tuple[int, int] | None]:
        return dataset.samples[position].file_name, dataset.samples[position].size

    def items() -> Iterator[tuple[Image.Image, Query, int]]:
        for (name, _), group in groupby(positions, key=frame):
            image: Framed | None = None
            digest = ""
            for position in group:
                sample, entry = dataset.samples[position], _Open(position)
                waiting.append(entry)
                if not (asked := questions(dataset, sample, settings)):
                    continue
                try:
                    image = image or load_image(sample, files.get(name))
                except ImageError as error:
                    entry.error = str(error)
                    continue
                entry.questions, entry.size, entry.notes = (
                    deque(asked),
                    image.size,
                    image.notes,
                )
                entry.picture_bytes = files[name].stat().st_size
                entry.image_digest = digest = digest or file_digest(files[name])
                for number, question in enumerate(asked):
                    yield image.image, question.prompt, _sampling_index(sample, number)

    def finished() -> Iterator[tuple[int, Outcome]]:
        nonlocal clock
        while waiting and not waiting[0].questions:
            entry, before, clock = waiting.popleft(), clock, time.perf_counter()
            yield entry.position, entry.close(clock - before)

    for result in locator.ask_many(items(), batch_size, **settings.keywords()):
        yield from finished()  # samples that had nothing to ask
        waiting[0].take(result, settings)
        yield from finished()
    yield from finished()


def _sampling_index(sample: Sample, question: int) -> int:
    """A question draws the same random numbers in whichever process and order it is asked."""
    return zlib.crc32(f"{sample.id}/{question}".encode()) >> 1


def _predictions(result: Result, size: tuple[int, int]) -> list[Prediction]:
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
