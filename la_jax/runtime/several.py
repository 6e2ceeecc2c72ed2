"""Questions that show further images after the first, as a visual prompt does.

The first image is a scene as ever, and the answer's coordinates are its own. Each further image
goes through the tower alone. Their tokens then continue the scene's cache, as a query does.
"""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from la_jax.config import Template
from la_jax.errors import ImageError, OptionError
from la_jax.processing.images import Frame, read_image
from la_jax.processing.inputs import check_fits
from la_jax.processing.placeholders import PLACEHOLDER, message_ids, with_images
from la_jax.processing.visual_prompts import VisualPrompt
from la_jax.prompts import Prompt, Query, check_prompt, classes_of
from la_jax.runtime import buckets, programs
from la_jax.runtime.engine import Engine, Patches
from la_jax.runtime.scene import Scene


@dataclass(eq=False)
class FurtherImage:
    """Questions that share one, within one call, share its reading and its tokens."""

    source: Any  # as `held` gives it
    _read: Patches | Scene | None = None
    _tokens: np.ndarray | None = None  # on the host, from where any device can have them

    def read(self, engine: Engine) -> Patches | Scene:
        if self._read is None:
            source = self.source
            is_scene = isinstance(source, Scene)
            self._read = source if is_scene else engine.patches_of(read_image(source), None)
        return self._read

    def tokens(self, engine: Engine, device: jax.Device) -> np.ndarray:
        if self._tokens is None:
            read = self.read(engine)
            if isinstance(read, Scene):
                self._tokens = _tokens_of(engine.adopt(read, read.template))
            else:
                inputs = engine.params_on(device), read.values, np.array(read.grid)
                with engine.showing("vision", read.grid):
                    padded = np.asarray(programs.encode_image(engine.definition, *inputs))
                self._tokens = padded[: engine.config.vision.image_tokens(read.grid)]
        return self._tokens


class WholePrompt(NamedTuple):
    token_ids: list[int]
    order: list[int]  # the images' numbers, as they stand in it
    further: Sequence[FurtherImage]  # from image 2 on

    def after(self, engine: Engine, scene: Scene) -> tuple[Scene, list[int], dict[str, float]]:
        """A scene that holds all but the last token, that token as its query, and the timings."""
        began, device = time.perf_counter(), scene._image_tokens.device
        tokens = [_tokens_of(scene), *(each.tokens(engine, device) for each in self.further)]
        seen, ids = time.perf_counter(), self.token_ids[:-1]
        # The scene's cache is of use only if nothing stands before its image.
        is_first = tuple(ids[: len(scene._token_ids)]) == scene._token_ids
        first_slot, order = (len(scene._token_ids), self.order[1:]) if is_first else (0, self.order)
        shown = np.concatenate([tokens[number - 1] for number in order])
        count = buckets.further_tokens(len(ids) - first_slot)
        slots, side = buckets.cache_slots(first_slot + count), engine.config.vision.merge_size
        with engine.showing("prefill", (side, side * len(shown))):
            cache = programs.prefill_query(
                engine.definition,
                engine.params_on(device),
                buckets.padded(np.array(ids[first_slot:], np.int32), count),
                programs.with_slots(scene._cache, slots),
                first_slot,
                len(ids),
                buckets.padded(np.array(ids, np.int32), slots),
                buckets.padded(shown, count),
            )
            jax.block_until_ready(cache)
        timings = {"vision": seen - began, "prefill": time.perf_counter() - seen}
        whole = replace(scene, _token_ids=tuple(ids), _cache=cache, _query=())
        return whole, self.token_ids[-1:], timings


class Shown(NamedTuple):
    """A prompt, and the images that it shows beside the first."""

    prompt: Prompt
    images: Sequence[FurtherImage]
    visual: VisualPrompt | None = None  # whose examples those are

    @property
    def for_parser(self) -> Prompt:
        """An image in place of a class names none, so the answer's labels are free."""
        if isinstance(prompt := self.prompt, Query):
            return replace(prompt, classes=(), labels=()) if self.visual else prompt
        check_prompt(prompt)
        is_shown = self.visual or any(map(PLACEHOLDER.search, classes_of(prompt)))
        return Query((prompt,)) if is_shown else prompt

    def whole(self, engine: Engine, first: Patches | Scene, template: Template) -> WholePrompt:
        """The host's share, which finds all that is wrong before any image is encoded."""
        if self.visual:
            message = self.visual.message(self.prompt)
            further = [*map(FurtherImage, self.visual.crops(first.image)), *self.images]
        else:
            message = with_images(self.prompt, 1 + len(self.images), template)
            further = list(self.images)
        grids = [first.grid, *(each.read(engine).grid for each in further)]
        counts = list(map(engine.config.vision.image_tokens, grids))
        token_ids = message_ids(engine.tokenizer, message, counts, template)
        check_fits(engine.config, len(token_ids), len(counts))
        return WholePrompt(token_ids, message.images, further)


def as_list(images: Any) -> list[Any]:
    """What `ask` takes as its image: one, or a list of them."""
    if not isinstance(images, list | tuple):
        return [images]
    if not images:
        raise ImageError("The list of images is empty: give at least one.")
    return list(images)


def only_image(images: Any, refusal: str) -> Any:
    first, *others = as_list(images)
    if others:
        raise OptionError(refusal)
    return first


def held(image: Any) -> Any:
    """One in memory is copied now, and compared by content: a video reader may reuse its buffer."""
    return image if isinstance(image, str | os.PathLike | Scene | Frame) else read_image(image)


def read_examples(engine: Engine, visual: VisualPrompt) -> list[FurtherImage]:
    """At once, since a bad example is no fault of any one question."""
    examples = [FurtherImage(held(example)) for example in visual.examples]
    for example in examples:
        example.read(engine)
    return examples


def _tokens_of(scene: Scene) -> np.ndarray:
    """Cut on the host, since on a device each length would compile."""
    return np.asarray(scene._image_tokens)[: np.prod(scene.token_grid)]
