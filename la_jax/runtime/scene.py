"""A picture that the model has already read."""

from dataclasses import dataclass

import jax
from PIL import Image

from la_jax.config import Template
from la_jax.model.qwen2 import Cache


@dataclass(frozen=True, eq=False, repr=False)
class Scene:
    """The vision output, and the keys and values of the prompt up to the query.

    Made by `Locator.encode`. Questions do not change it, so threads may share one.
    """

    image: Image.Image
    path: str | None
    grid: tuple[int, int]  # rows and columns of patches
    template: Template
    timings: dict[str, float]  # seconds
    _vectors: jax.Array  # one for each image token, then padding
    _token_ids: tuple[int, ...]
    _cache: Cache
    _maker: object  # the mark of the engine whose weights made it

    def __repr__(self) -> str:
        (width, height), (rows, columns) = self.image.size, self.grid
        return f"<Scene {width}x{height}: {rows} rows of {columns} patches>"
