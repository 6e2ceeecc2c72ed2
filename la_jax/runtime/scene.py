"""An image that the model has already read."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float, Int
from PIL import Image

from la_jax.config import Template
from la_jax.errors import OptionError
from la_jax.model.qwen2 import KVCache
from la_jax.runtime import buckets
from la_jax.runtime.hooks.names import LOGITS


class Maker(NamedTuple):
    """Marks that stand for a Locator, for its parameters and code at one time, and for hooks."""

    locator: object
    version: object
    vision_hooks: object = None  # and those on the projector
    language_hooks: object = None

    def after(self, hooked: list[str]) -> "Maker":
        """With new marks for the parts of the model that these activations belong to."""
        inner = (name for name in hooked if name != LOGITS)  # a scene holds nothing of those
        parts = {"language_hooks" if n.startswith("language/") else "vision_hooks" for n in inner}
        return self._replace(**{part: object() for part in parts})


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
    token_grid: tuple[int, int]  # height and width, in image tokens
    _has_given_tokens: bool = False
    _query: tuple[int, ...] = ()  # that follows `_token_ids` in the cache

    @property
    def image_tokens(self) -> Float[jax.Array, "cells width"]:
        """What the language model receives: a token for each cell of the grid, in reading order."""
        return self._image_tokens[: math.prod(self.token_grid)]

    @property
    def nbytes(self) -> int:
        """Of its arrays and its image."""
        arrays = jax.tree.leaves((self._image_tokens, self._cache))
        return sum(array.nbytes for array in arrays) + 4 * math.prod(self.image.size)

    def with_image_tokens(self, array: ArrayLike) -> "Scene":
        """A scene of the same image in which the language model receives these instead."""
        tokens, padded = np.array(array, np.float32), self._image_tokens
        if tokens.shape != (shape := (math.prod(self.token_grid), padded.shape[1])):
            raise OptionError(
                f"The image tokens have the shape {tokens.shape}, and this scene's have {shape}: "
                "take them from an image of the same size."
            )
        if not np.isfinite(tokens).all():
            raise OptionError("The image tokens hold NaN or infinity: give finite numbers.")
        given = jax.device_put(buckets.padded(tokens, len(padded)), padded.device)
        # The Locator that is asked about it fills the cache.
        return replace(self, _image_tokens=given, _cache=(), _has_given_tokens=True)

    def cells_in(self, box: ArrayLike) -> Int[np.ndarray, " cells"]:
        """The indices into `image_tokens` of the cells that (x1, y1, x2, y2), in pixels, touches.

        A point (x, y) gives the cell that holds it.
        """
        ends = np.asarray(box)
        if ends.shape not in ((2,), (4,)) or ends.dtype.kind not in "iuf" or np.isnan(ends).any():
            raise OptionError(f"box is {box!r}: give (x1, y1, x2, y2) or (x, y), in pixels.")
        counts = np.array(self.token_grid[::-1])
        corners = np.sort(ends.reshape(-1, 2) * counts / self.image.size, axis=0).round(6)
        low, high = corners[0], corners[-1]
        first = np.where((low == high) & (low == counts), counts - 1, np.floor(low))
        last = np.maximum(np.ceil(high) - 1, first)
        y, x = np.indices(self.token_grid)
        return np.flatnonzero((first[0] <= x) & (x <= last[0]) & (first[1] <= y) & (y <= last[1]))

    def __repr__(self) -> str:
        (width, height), (down, across) = self.image.size, self.grid
        return f"<Scene {width}x{height}: {across}x{down} patches>"
