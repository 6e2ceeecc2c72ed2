"""A request: all that one question needs, with its keywords parsed and its images held."""

import contextlib
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image

from la_jax.config import Options, check_count
from la_jax.errors import ImageError, LaJaxError, OptionError, PromptError
from la_jax.files.digests import file_status
from la_jax.model.qwen2 import KVCache
from la_jax.processing.chat import (
    PLACEHOLDER,
    answer_ids,
    check_fits,
    message_ids,
    query_ids,
    with_images,
)
from la_jax.processing.images import Frame, ImageLike, path_of, read_image
from la_jax.processing.tiles import Tiling, View
from la_jax.processing.visual_prompts import KEYWORDS, TEMPLATE, VisualPrompt
from la_jax.prompts import Prompt, Query, check_prompt, classes_of
from la_jax.result import Result
from la_jax.runtime.engine import Engine, Patches
from la_jax.runtime.scene import Scene

Images = ImageLike | Scene | Sequence[ImageLike | Scene]  # an answer is about the first
Item = tuple[Images, Prompt] | tuple[Images, Prompt, int]

AnswerLike = str | Sequence[int] | np.ndarray | jax.Array | Result

ONE_IMAGE = (
    "A scene, an explanation or an analysis is about one image: "
    "give several, or a visual prompt, only to ask and score."
)


@dataclass(eq=False)
class HeldImage:
    """An image as it was at the time of asking. Requests that share one share its encoding."""

    given: Any  # a path, a frame, a scene, or a copy of an image in memory
    status: object = None  # of its file, which a camera may write anew under the same name
    number: int = field(default_factory=itertools.count().__next__)  # in the order of arrival
    _read: Patches | Scene | None = None
    _tokens: np.ndarray | None = None

    @classmethod
    def of(cls, image: Any, earlier: Sequence["HeldImage"] = ()) -> "HeldImage":
        """An equal one among `earlier`, or a new one. A video reader may reuse its buffer."""
        if not isinstance(image, str | os.PathLike | Scene | Frame):
            image = read_image(image)
        status = _status(image)
        same = (each for each in earlier if (each.given, each.status) == (image, status))
        return next(same, None) or cls(image, status)

    @property
    def path(self) -> str | None:
        return self.given.path if isinstance(self.given, Scene) else path_of(self.given)

    @cached_property
    def whole(self) -> Image.Image:
        """To cut tiles from."""
        return self.given.image if isinstance(self.given, Scene) else self._pixels()

    def read(self, engine: Engine) -> Patches | Scene:
        if isinstance(self.given, Scene):
            return self.given
        return self._read or engine.patches_of(self._pixels(), self.path)

    def keep_read(self, engine: Engine) -> Patches | Scene:
        """For an image after the first, which many requests may show."""
        self._read = self.read(engine)
        return self._read

    def tokens(self, engine: Engine, device: jax.Device) -> np.ndarray:
        """For an image after the first, which goes through the tower alone."""
        if self._tokens is None:
            self._tokens = engine.image_tokens(self.keep_read(engine), device)
        return self._tokens

    def _pixels(self) -> Image.Image:
        image = self.given if isinstance(self.given, Image.Image) else read_image(self.given)
        if self.status and _status(self.given) != self.status:
            raise ImageError(
                f"{self.path} has changed since it was asked about: give each image a file of its "
                "own, or give its bytes."
            )
        return image


class PromptTokens(NamedTuple):
    ids: list[int]  # of the whole conversation, up to the answer
    shown: Sequence[HeldImage | None] = ()  # with several images, in order; None is the first

    def image_tokens(self, engine: Engine, scene: Scene) -> list[np.ndarray]:
        device = scene._image_tokens.device
        first = engine.image_tokens(scene, device) if self.shown else np.zeros(0)
        return [each.tokens(engine, device) if each else first for each in self.shown]


@dataclass(frozen=True)
class Request:
    engine: Engine  # the model as it was at the time of asking
    image: HeldImage
    prompt: Prompt
    options: Options
    index: int = 0  # with the seed, it decides the random numbers
    further: Sequence[HeldImage] = ()  # the other images, or the visual prompt's examples
    visual: VisualPrompt | None = None
    tiling: Tiling | None = None
    view: View | None = None  # the one tile that a part of a tiled request is about
    prefix: Sequence[int] = ()  # the answer's first tokens
    prefilled: list[KVCache] | None = (
        None  # shared by the samples of one prompt; the first fills it
    )

    @property
    def query(self) -> Prompt:
        """For the grammar and the parser. An image in place of a class leaves the labels free."""
        if isinstance(prompt := self.prompt, Query):
            return replace(prompt, classes=(), labels=()) if self.visual else prompt
        is_shown = self.visual or (
            self.further and any(map(PLACEHOLDER.search, classes_of(prompt)))
        )
        return Query((prompt,)) if is_shown else prompt

    def read(self) -> Patches | Scene:
        """The host's share of encoding the first image."""
        if self.tiling and self.view:
            tile = self.tiling.cut(self.image.whole, self.view)
            return self.engine.patches_of(tile, self.image.path)
        return self.image.read(self.engine)

    def prompt_tokens(self, first: Patches | Scene) -> PromptTokens:
        """It finds all that is wrong with the request before any image is encoded."""
        engine, template, further = self.engine, self.options.template, list(self.further)
        if self.visual:
            message = self.visual.message(self.prompt)
            further[:0] = map(HeldImage, self.visual.crops(first.image))
        elif further:
            message = with_images(self.prompt, 1 + len(further), template)
        else:
            ids = engine.prefix_ids(first.grid, template) + query_ids(engine.tokenizer, self.prompt)
            check_fits(engine.config, len(ids))
            return PromptTokens(ids)
        grids = [first.grid, *(each.keep_read(engine).grid for each in further)]
        counts = list(map(engine.config.vision.image_tokens, grids))
        ids = message_ids(engine.tokenizer, message, counts, template)
        check_fits(engine.config, len(ids), len(counts))
        return PromptTokens(ids, [[None, *further][number - 1] for number in message.images])


class Requests:
    """Makes the requests of one call, from its keywords. Neighbours share their equal images."""

    def __init__(self, engine: Engine, keywords: Mapping[str, Any]) -> None:
        self._visual = VisualPrompt.of(keywords)
        self.tiling = Tiling.of(keywords.get("tile"), keywords.get("tile_overlap"))
        own = *KEYWORDS, "tile", "tile_overlap", "prefix"
        rest = {name: value for name, value in keywords.items() if name not in own}
        options = Options.of(rest | {"template": TEMPLATE} if self._visual else rest)
        self.engine, self.options = engine.processing(options)
        self._prefix = _prefix_ids(engine, keywords.get("prefix"))
        if self._prefix and self.tiling:
            raise OptionError("A prefix starts one answer, and tiles have many: leave out tile.")
        self._examples = [HeldImage.of(e) for e in self._visual.examples] if self._visual else []
        for example in self._examples:  # at once, since a bad one is no fault of any one request
            example.keep_read(engine)
        self._latest: list[HeldImage] = []

    @classmethod
    def for_one_answer(cls, name: str, engine: Engine, keywords: Mapping[str, Any]) -> "Requests":
        if keywords.keys() & {"tile", "tile_overlap"}:
            raise OptionError(f"{name} is about one answer, and tiles have many: give it one tile.")
        if "prefix" in keywords:
            raise OptionError(f"{name} takes no prefix: give it the whole answer, as ask gave it.")
        return cls(engine, keywords)

    def make(self, images: Images, prompt: Prompt, index: int = 0) -> Request:
        given = as_list(images)
        if self.tiling and given[1:]:
            raise OptionError("Tiles are cut from one image: give one, or leave out tile.")
        if self._visual and given[1:]:
            raise OptionError(
                "A visual prompt searches one image: give the others as visual_prompt too."
            )
        first = HeldImage.of(given[0], self._latest[:1])
        others = [HeldImage.of(image, self._latest[1:]) for image in given[1:]]
        check_prompt(prompt)
        self._latest, further = [first, *others], others or self._examples
        request = Request(self.engine, first, prompt, self.options, index, further, self._visual)
        return replace(request, tiling=self.tiling, prefix=self._prefix)

    def of_item(self, number: int, item: Any) -> Request | LaJaxError:
        """A bad image or prompt is that item's error. Anything but an item is the caller's."""
        if not isinstance(item, tuple | list) or len(item) not in (2, 3):
            raise OptionError(f"Item {number} is no pair: give each as (image, prompt).")
        check_count("An item's index", index := (*item, number)[2], least=0)
        try:
            return self.make(item[0], item[1], index)
        except LaJaxError as error:
            return error


def forced_ids(engine: Engine, answer: AnswerLike) -> list[int]:
    """Text is scored as it stands: its end only if it has <|im_end|>, as `Result.answer` has."""
    marks, vocabulary = engine.config.tokens, engine.config.language.vocab_size
    if isinstance(answer, str):
        more = [engine.tokenizer.decode([token]) for token in (marks.end, marks.null)]
        answer = answer_ids(engine.tokenizer, answer, more)
    ids = np.asarray(answer.token_ids if isinstance(answer, Result) else answer)
    if not ids.size:
        raise PromptError("The answer is empty: give at least one token.")
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= vocabulary:
        raise PromptError(
            f"This is no answer: give text, a Result, or token ids from 0 to {vocabulary - 1}."
        )
    if marks.end in ids[:-1]:
        raise PromptError(
            "The answer goes on after its end, as one merged from tiles or groups of classes "
            "does: give the answer to one question."
        )
    return ids.tolist()


def _prefix_ids(engine: Engine, prefix: AnswerLike | None) -> list[int]:
    if prefix is None or not (isinstance(prefix, Result) or len(prefix)):
        return []
    ids, end = forced_ids(engine, prefix), engine.config.tokens.end
    if ids[-1] == end and not isinstance(prefix, Result):
        raise PromptError("The prefix ends the answer: leave out its <|im_end|>.")
    return [token for token in ids if token != end]


def _status(image: object) -> object:
    with contextlib.suppress(OSError, ValueError):  # reading it will tell
        if isinstance(image, str | os.PathLike) and Path(image).is_file():
            return file_status(Path(image))
    return None


def as_list(images: Any) -> list[Any]:
    """What `ask` takes as its image: one, or a list of them."""
    if not isinstance(images, list | tuple):
        return [images]
    if not images:
        raise ImageError("The list of images is empty: give at least one.")
    return list(images)


def only_image(images: Any, refusal: str = ONE_IMAGE) -> Any:
    first, *others = as_list(images)
    if others:
        raise OptionError(refusal)
    return first


def refuse_visual_prompt(options: Mapping[str, Any]) -> None:
    if VisualPrompt.of(options):
        raise OptionError(ONE_IMAGE)


def derived_index(index: int, part: int) -> int:
    """An index for sampling that belongs to one tile or frame of an item."""
    return (index + 1_000_003 * part) % 2**31
