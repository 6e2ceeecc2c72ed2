"""MoonViT's attention among the patches.

At 4,096 patches one layer's weights would take 1 GB, and all layers' queries and keys another. So
weights are made for a few patches at a time, and queries and keys are kept for some layers only.
"""

import math
from collections.abc import Callable
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from la_jax.errors import OptionError
from la_jax.explain.capture import Tower, Weights, on_host
from la_jax.explain.figures import LINE_COLOURS, Figure, Panel, head_grid, overlays, sheet, tidy
from la_jax.explain.indices import checked_index
from la_jax.explain.pooling import normalised
from la_jax.runtime.definition import program

Patch = tuple[int, int]  # row and column

_KEPT_BYTES = 2**28  # of queries and keys: all the real model's layers up to 1,024 patches
_MOST_PARTS = 4  # each part of the layers costs a compilation, and a run of the tower up to it
_TILE = 64  # patches whose weights are made at a time


class VisionAttention:
    """A patch is (row, column) in `grid`; `patch_at` finds the one under a pixel.

    The tower is run again when something is first asked for.
    """

    def __init__(self, tower: Tower) -> None:
        self.image, self.grid, self._definition = tower.image, tower.grid, tower.definition
        self._tower, self._config, self._count = tower, tower.config, math.prod(tower.grid)
        self._kept: dict[int, Weights | None] = {}  # by layer

    def patch_at(self, x: float, y: float) -> Patch:
        """The patch that holds this pixel of the original image."""
        (width, height), (down, across) = self.image.size, self.grid
        if not (0 <= x <= width and 0 <= y <= height):
            raise OptionError(f"({x}, {y}) is outside the image: it is {width}x{height}.")
        return min(int(y / height * down), down - 1), min(int(x / width * across), across - 1)

    def maps(self, patch: Patch) -> Float[np.ndarray, "layers heads y x"]:
        """Every head's attention from this patch."""
        return np.stack([self._maps(patch, layer) for layer in range(self._config.layers)])

    def heatmap(
        self, patch: Patch, layer: int | None = None, head: int | None = None
    ) -> Float[np.ndarray, "y x"]:
        """The attention from this patch. Leave `layer` or `head` out for the mean over them."""
        if layer is None:
            maps = self.maps(patch).mean(axis=0)
        else:
            maps = self._maps(patch, checked_index("layer", layer, self._config.layers))
        return maps.mean(axis=0) if head is None else maps[checked_index("head", head, len(maps))]

    def rollout(self, patch: Patch) -> Float[np.ndarray, "y x"]:
        """How much each input patch flows into this one through all the layers.

        Abnar and Zuidema's rollout: a layer counts as half its mean head and half the identity.
        """
        flow = np.zeros(self._tower.padded_patches, np.float32)
        flow[self._index(patch)] = 1
        for layer in reversed(range(self._config.layers)):
            if (weights := self._layer(layer)) is not None:
                drawn = _drawn_from(self._definition, weights, self._count, flow)
                flow = (flow + on_host(drawn)) / 2
        return normalised(flow[: self._count]).reshape(self.grid)

    def distances(self) -> Float[np.ndarray, "layers heads"]:
        """How far each head looks on average, in patches."""
        return self._distances.copy()

    def plot(self, patch: Patch, layer: int | None = None, head: int | None = None) -> Figure:
        """The attention from a patch in one layer; or in the first, a middle and the last layer,
        with the rollout."""
        last, place = self._config.layers - 1, self.place_of(patch)
        layers = sorted({0, last // 2, last}) if layer is None else [layer]
        suffix = "" if head is None else f", head {head}"
        heats = {f"layer {each}{suffix}": self.heatmap(patch, each, head) for each in layers}
        if layer is None:
            heats["rollout, without the patch itself"] = self._rollout_of_others(patch)
        panels = [Panel(title, heat, place) for title, heat in heats.items()]
        return overlays(self.image, panels, across=len(panels))

    def plot_heads(self, patch: Patch) -> Figure:
        """Every head's map from a patch: a row for each layer."""
        title = f"from patch {tuple(map(int, patch))}"
        return head_grid(self.image, self.maps(patch), self.place_of(patch), title)

    def plot_distances(self) -> Figure:
        layers, heads = self._distances.shape
        figure = sheet(min(3 + 0.2 * layers, 8), 2.8)
        axes = figure.add_subplot()
        x = np.arange(layers)[:, None] + np.linspace(-0.15, 0.15, heads)
        axes.scatter(x, self._distances, 18, LINE_COLOURS[0], alpha=0.8)
        axes.set(xlabel="layer (a dot for each head)", ylabel="mean distance, in patches")
        axes.set(xlim=(-0.6, layers - 0.4), ylim=(0, 1.1 * self._distances.max()))
        axes.locator_params("x", integer=True)
        tidy(axes)
        return figure

    def place_of(self, patch: Patch) -> np.ndarray:
        """The patch's x1, y1, x2, y2 in pixels of the original image."""
        row, column = divmod(self._index(patch), self.grid[1])
        size = np.divide(self.image.size, self.grid[::-1])
        return (np.array([[column, row], [column + 1, row + 1]]) * size).ravel()

    def __repr__(self) -> str:
        return f"<VisionAttention: {self.grid[1]}x{self.grid[0]} patches>"

    def _rollout_of_others(self, patch: Patch) -> np.ndarray:
        """For display: the residual path would outshine everything else."""
        heat = self.rollout(patch)
        heat.flat[self._index(patch)] = 0
        return heat

    def _index(self, patch: Patch) -> int:
        if np.shape(patch) != (2,):
            raise OptionError(f"patch is {patch!r}: give (row, column), or use `patch_at(x, y)`.")
        row, column = map(
            checked_index, ("The patch's row", "The patch's column"), patch, self.grid
        )
        return row * self.grid[1] + column

    def _maps(self, patch: Patch, layer: int) -> Float[np.ndarray, "heads y x"]:
        index, weights = self._index(patch), self._layer(layer)
        if weights is None:
            return np.zeros((self._config.heads, *self.grid), np.float32)
        found = np.array(_from_patch(self._definition, weights, index))
        return found[:, : self._count].reshape(-1, *self.grid)

    @cached_property
    def _distances(self) -> np.ndarray:
        distances = np.zeros((self._config.layers, self._config.heads), np.float32)
        for layer in range(self._config.layers):
            if (weights := self._layer(layer)) is not None:
                distances[layer] = _mean_distance(self._definition, weights, np.array(self.grid))
        return distances

    def _layer(self, layer: int) -> Weights | None:
        if layer not in self._kept:
            layers = self._config.layers
            layer_bytes = 8 * self._tower.padded_patches * self._config.width
            span = max(_KEPT_BYTES // layer_bytes, math.ceil(layers / _MOST_PARTS))
            first, self._kept = layer - layer % span, {}
            self._kept = self._tower.attention(range(layers)[first : first + span])
        return self._kept[layer]


@program()
def _from_patch(_: object, weights: Weights, index: Array) -> Float[Array, "heads patches"]:
    return weights.of(index[None])[:, 0]


def _sum_over_tiles(weights: Weights, count: Array, term: Callable[[Array, Array], Array]) -> Array:
    """The sum of `term(weights, patches)` over tiles of patches. Padding has weights of 0."""

    def of_tile(patches: Array) -> Array:
        tile = weights.of(jnp.minimum(patches, count - 1))
        return term(tile * (patches < count)[:, None], patches)

    tiles = jnp.arange(-(-weights.tokens // _TILE) * _TILE).reshape(-1, _TILE)
    return jax.lax.map(of_tile, tiles).sum(axis=0)


@program()
def _drawn_from(_: object, weights: Weights, count: Array, flow: Array) -> Float[Array, " patches"]:
    """`flow @ weights`, for the mean of the heads."""

    def term(tile: Array, patches: Array) -> Array:
        return (jnp.take(flow, patches, mode="clip")[:, None] * tile.mean(axis=0)).sum(axis=0)

    return _sum_over_tiles(weights, count, term)


@program()
def _mean_distance(_: object, weights: Weights, grid: Array) -> Float[Array, " heads"]:
    def term(tile: Array, patches: Array) -> Array:
        here = jnp.divmod(patches[:, None], grid[1])
        there = jnp.divmod(jnp.arange(weights.tokens), grid[1])
        return (tile * jnp.hypot(here[0] - there[0], here[1] - there[1])).sum(axis=(1, 2))

    return _sum_over_tiles(weights, grid.prod(), term) / grid.prod()
