"""Answering questions tile by tile, with the tiles of all images in one stream of batches."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from la_jax.errors import LaJaxError, or_raise
from la_jax.processing.images import Frame, path_of, read_image
from la_jax.processing.tiles import Tiling, View, in_whole_image, join
from la_jax.prompts import Prompt
from la_jax.result import Result
from la_jax.runtime.requests import Item, checked_item, derived_index
from la_jax.runtime.scene import Scene
from la_jax.runtime.several import only_image

Answers = Iterator[Result | LaJaxError]
Ask = Callable[[Iterable[Item]], Answers]

_MOST_PROMPTS = 64  # about one image at a time, which share each tile's encoding


@dataclass
class _Subject:
    """An image and its questions, whose answers come view by view."""

    source: object
    path: str | None
    image: Image.Image | LaJaxError
    views: list[View]
    questions: list[tuple[Prompt, int]] = field(default_factory=list)
    answers: list[Result | LaJaxError] = field(default_factory=list)

    def take(self, answer: Result | LaJaxError) -> None:
        if isinstance(answer, Result) and isinstance(self.image, Image.Image):
            answer = in_whole_image(
                answer, self.views[len(self.answers) // len(self.questions)], self.image
            )
        self.answers.append(answer)

    def joined(self, ask: Ask, tiling: Tiling) -> Answers:
        for number, question in enumerate(self.questions):
            try:
                image = or_raise(self.image)
                own = list(map(or_raise, self.answers[number :: len(self.questions)]))
                yield join(own, self.views, partial(self._look_at, ask, tiling, image, question))
            except LaJaxError as error:
                yield error

    def _look_at(
        self,
        ask: Ask,
        tiling: Tiling,
        image: Image.Image,
        question: tuple[Prompt, int],
        box: np.ndarray,
    ) -> Result:
        view = tiling.around(box, image.size)
        (answer,) = ask([(Frame(tiling.cut(image, view), self.path), *question)])
        return in_whole_image(or_raise(answer), view, image)


def answer_in_tiles(ask: Ask, items: Iterable[Item], tiling: Tiling) -> Answers:
    waiting: deque[_Subject] = deque()

    def tile_items() -> Iterator[Item]:
        for subject in _subjects(items, tiling):
            waiting.append(subject)
            for number, view in enumerate(subject.views):
                assert isinstance(subject.image, Image.Image)
                tile = Frame(tiling.cut(subject.image, view), subject.path)
                for prompt, index in subject.questions:
                    yield tile, prompt, derived_index(index, number)

    def finished() -> Answers:
        while waiting and len(waiting[0].answers) == len(waiting[0].views) * len(
            waiting[0].questions
        ):
            yield from waiting.popleft().joined(ask, tiling)

    for answer in ask(tile_items()):
        yield from finished()  # images that could not be read
        waiting[0].take(answer)
        yield from finished()
    yield from finished()


def _subjects(items: Iterable[Item], tiling: Tiling) -> Iterator[_Subject]:
    subject = None
    try:
        for number, item in enumerate(items):
            source, prompt, index = checked_item(number, item)
            latest = _subject(source, subject, tiling)
            if subject and latest is not subject:
                yield subject
            subject = latest
            subject.questions.append((prompt, index))
    except Exception:  # the earlier items keep their answers
        yield from filter(None, [subject])
        raise
    yield from filter(None, [subject])


def _subject(source: Any, latest: _Subject | None, tiling: Tiling) -> _Subject:
    """`latest` again, if this is its image. Images in memory are compared by content."""
    if latest and len(latest.questions) >= _MOST_PROMPTS:
        latest = None
    path = None
    try:
        source = only_image(source, "Tiles are cut from one image: give one, or leave out tile.")
        source = Frame(source.image, source.path) if isinstance(source, Scene) else source
        path = path_of(source)
        if latest and path is not None and source == latest.source:
            return latest
        image = read_image(source)
        if latest and (path, image) == (latest.path, latest.image):
            return latest
        return _Subject(source if path else None, path, image, tiling.views(*image.size))
    except LaJaxError as error:
        return _Subject(None, path, error, [])
