"""An image that the model has already read."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
from PIL import Image

from la_jax.config import Template
from la_jax.model.qwen2 import KVCache


class Maker(NamedTuple):
    """Marks that stand for a Locator, and for its parameters and code at one time."""

    locator: object
    version: object


@dataclass(frozen=True, eq=False, repr=False)
class Scene:
    """An image's tokens, and the keys and values of the prompt up to the query.

    Made by `Locator.encode`. Questions do not change it, so threads may share one.
    """

    image: Image.Image
    path: str | None
    grid: tuple[int, int]  # height and width, in patches
    template: Template
    timings: dict[str, float]  # seconds
    _image_tokens: jax.Array  # padded to a bucket
    _token_ids: tuple[int, ...]
    _cache: KVCache
    _maker: Maker

    def __repr__(self) -> str:
        (width, height), (down, across) = self.image.size, self.grid
        return f"<Scene {width}x{height}: {across}x{down} patches>"
