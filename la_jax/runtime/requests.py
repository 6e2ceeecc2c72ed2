"""Taking in questions a little ahead of the model, and reading their images meanwhile."""

import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import jax
from PIL import Image

from la_jax.config import Options, Template, check_count
from la_jax.errors import LaJaxError, OptionError
from la_jax.processing.chat import query_ids
from la_jax.processing.images import ImageLike, path_of, read_image
from la_jax.processing.inputs import check_fits
from la_jax.processing.visual_prompts import VisualPrompt
from la_jax.prompts import Prompt, Query, detect
from la_jax.result import Result
from la_jax.runtime.engine import Engine, Patches
from la_jax.runtime.scene import Scene
from la_jax.runtime.several import FurtherImage, Shown, as_list, held, read_examples

Images = ImageLike | Scene | Sequence[ImageLike | Scene]  # an answer is about the first
Item = tuple[Images, Prompt] | tuple[Images, Prompt, int]

_READERS = 2
_UNASKED = "?"  # the prompt of a question that has failed already


@dataclass(eq=False)
class Subject:
    """An image on its way to being a scene. Neighbouring questions about it share this."""

    identity: object
    source: Future[Patches] | Scene
    number: int = 0  # counts the images, to share them out among devices
    scene: Scene | None = None

    def read(self) -> Patches | Scene:
        return self.source if isinstance(self.source, Scene) else self.source.result()

    def encoded(
        self, engine: Engine, template: Template, device: jax.Device, *query: Any
    ) -> tuple[Scene, dict[str, float]]:
        """The scene, and the time that it took just now. `query` goes to `Engine.encode`."""
        spent = {"vision": 0.0, "prefill": 0.0}
        if self.scene is None:
            if isinstance(source := self.read(), Scene):
                self.scene = engine.adopt(source, template)
            else:
                self.scene = engine.encode(source, template, device, *query)
                spent = self.scene.timings
        return self.scene, spent


class Question(NamedTuple):
    number: int  # its place among the items
    subject: Subject
    prompt: Prompt
    sampling_index: int
    shown: Shown | None = None  # if it has further images
    earlier: Result | None = None  # the answer that left out the classes which this asks for

    @property
    def may_ask_again(self) -> bool:
        prompt = self.prompt
        return isinstance(prompt, Query) and prompt.asks_again and len(prompt.classes) > 1

    def asked_again(self, scene: Scene, answer: Result) -> "Question":
        subject = Subject(None, scene, self.subject.number)
        return self._replace(subject=subject, prompt=detect(answer.unanswered), earlier=answer)

    def prompt_length(self, engine: Engine, template: Template) -> int:
        """In tokens, with those of its images. This waits until they are read."""
        first = self.subject.read()
        if self.shown:
            return len(self.shown.whole(engine, first, template).token_ids)
        query = query_ids(engine.tokenizer, self.prompt)
        return len(engine.prefix_ids(first.grid, template)) + len(query)

    def ready(
        self, engine: Engine, options: Options, device: jax.Device, is_alone: bool
    ) -> tuple[Scene, list[int], dict[str, float]]:
        """The scene, the query's tokens, and the time that encoding took for this question."""
        subject, template = self.subject, options.template
        if self.shown:
            whole = self.shown.whole(engine, subject.read(), template)
            scene, first = subject.encoded(engine, template, device)
            scene, query, spent = whole.after(engine, scene)
            return scene, query, {stage: first[stage] + spent[stage] for stage in spent}

        query = query_ids(engine.tokenizer, self.prompt)
        check_fits(engine.config, self.prompt_length(engine, template))

        def meanwhile(scene: Scene) -> None:
            if is_alone:
                engine.compile_decoding(scene, query, options)

        scene, spent = subject.encoded(engine, template, device, query, meanwhile)
        return scene, query, spent


class RequestQueue:
    """The caller's iterable is only ever advanced on the caller's thread."""

    def __init__(self, engine: Engine, items: Iterable[Item], ahead: int) -> None:
        self.waiting: deque[Question] = deque()
        self.failure: Exception | None = None  # that ended the items early
        self._engine, self._items, self._ahead = engine, enumerate(items), ahead
        self._readers = ThreadPoolExecutor(_READERS, thread_name_prefix="la_jax-reader")
        self._latest: Subject | None = None
        self._further: list[FurtherImage] = []  # the latest question's
        # Not a method, which an unfinished generator would call at exit, when modules are gone.
        self.close = weakref.finalize(self, self._readers.shutdown, wait=False, cancel_futures=True)

    def top_up(self) -> None:
        if self.failure is not None or len(self.waiting) >= self._ahead:
            return
        try:
            for number, item in islice(self._items, self._ahead - len(self.waiting)):
                self.waiting.append(self._question(number, item))
        except Exception as error:  # reading ahead must not cost the earlier items their answers
            self.failure = error

    def take(self, most: int, before: int) -> list[Question]:
        """The next questions with numbers below `before`. Their successors begin to be read."""
        count = min(most, sum(question.number < before for question in self.waiting))
        taken = [self.waiting.popleft() for _ in range(count)]
        self.top_up()
        return taken

    def subjects_to_come(self) -> set[Subject]:
        """Those of the waiting questions, and the one that items still unread may share."""
        latest = [self._latest] if self._latest and self.waiting else []
        return {*latest, *(question.subject for question in self.waiting)}

    def put_back(self, questions: Iterable[Question]) -> None:
        """To be started again, from their images."""
        self.waiting.extendleft(sorted(questions, key=lambda each: each.number, reverse=True))
        for question in self.waiting:
            question.subject.scene = None

    def _question(self, number: int, item: Any) -> Question:
        images, prompt, index = checked_item(number, item)
        try:
            first, *others = map(held, as_list(images))
            shown = self._shown(prompt, others)
        except LaJaxError as error:
            failed: Future[Patches] = Future()
            failed.set_exception(error)
            return Question(number, Subject(None, failed), _UNASKED, index)
        prompt = shown.for_parser if shown else prompt
        return Question(number, self._subject(first), prompt, index, shown)

    def _shown(self, prompt: Prompt | Shown, others: list[Any]) -> Shown | None:
        if isinstance(prompt, Shown):
            if others:
                raise OptionError(
                    "A visual prompt searches one image: give the others as visual_prompt too."
                )
            return prompt
        self._further = [
            next((each for each in self._further if each.source == image), FurtherImage(image))
            for image in others
        ]
        return Shown(prompt, self._further) if others else None

    def _subject(self, image: Any) -> Subject:
        path = path_of(image)
        if self._latest is None or self._latest.identity != image:
            is_scene = isinstance(image, Scene)
            source = image if is_scene else self._readers.submit(self._patches, image, path)
            self._latest = Subject(image, source, self._latest.number + 1 if self._latest else 0)
        return self._latest

    def _patches(self, image: Any, path: str | None) -> Patches:
        return self._engine.patches_of(
            image if isinstance(image, Image.Image) else read_image(image), path
        )


def with_visual_prompt(
    engine: Engine, items: Iterable[Item], visual: VisualPrompt | None
) -> Iterable[Any]:
    """The items for a `RequestQueue`. They share the examples, which are encoded once."""
    if visual is None:
        return items
    examples = read_examples(engine, visual)
    checked = (checked_item(number, item) for number, item in enumerate(items))
    return ((images, Shown(prompt, examples, visual), index) for images, prompt, index in checked)


def ready_alone(
    engine: Engine, items: Iterable[Item], options: Options
) -> tuple[Scene, Prompt, list[int]]:
    """The scene of the only item, its prompt as the parser takes it, and its query's tokens."""
    with closing(RequestQueue(engine, items, ahead=1)) as queue:
        queue.top_up()
        if queue.failure is not None:
            raise queue.failure
        question = queue.waiting[0]
        scene, query, _ = question.ready(engine, options, engine.devices[0], is_alone=False)
    return scene, question.prompt, query


def checked_item(number: int, item: Any) -> tuple[Any, Prompt, int]:
    """The image, the prompt and the index for sampling."""
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        raise OptionError(f"Item {number} is no pair: give each as (image, prompt).")
    index = item[2] if len(item) == 3 else number
    check_count("An item's index", index, least=0)
    return item[0], item[1], index


def derived_index(index: int, part: int) -> int:
    """An index for sampling that belongs to one tile or frame of an item."""
    return (index + 1_000_003 * part) % 2**31
