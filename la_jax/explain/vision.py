"""MoonViT's attention among the patches.

At 4,096 patches one layer's weights would take 1 GB, and all layers' queries and keys another. So
weights are made for a few rows at a time, and queries and keys are kept for a run of layers only.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from la_jax.config import VisionConfig
from la_jax.errors import OptionError
from la_jax.explain.arguments import checked_index, figures
from la_jax.explain.capture import Tower, on_host
from la_jax.explain.pooling import normalised
from la_jax.ops.api import operand_type
from la_jax.ops.masks import sees
from la_jax.ops.reference import attention_weights

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Patch = tuple[int, int]  # row and column

_KEPT_BYTES = 2**28  # of queries and keys: all the real model's layers up to 1,024 patches
_TILE = 64  # rows of weights at a time


class VisionAttention:
    """A patch is (row, column) in `grid`; `patch_at` finds the one under a pixel.

    The tower is run again when something is first asked for.
    """

    def __init__(self, tower: Tower) -> None:
        self.image = tower.image
        self.grid = int(tower.grid[0]), int(tower.grid[1])
        self._tower, self._config, self._count = tower, tower.config, int(tower.grid.prod())
        self._inputs: dict[int, Array] = {}  # to the first layer of each run
        self._run: dict[int, tuple[Array, Array]] = {}  # queries and keys, by layer

    def patch_at(self, x: float, y: float) -> Patch:
        """The patch that holds this pixel of the original picture."""
        (width, height), (rows, columns) = self.image.size, self.grid
        if not (0 <= x <= width and 0 <= y <= height):
            raise OptionError(f"({x}, {y}) is outside the picture: it is {width}x{height}.")
        return min(int(y / height * rows), rows - 1), min(int(x / width * columns), columns - 1)

    def maps(self, patch: Patch) -> Float[np.ndarray, "layers heads rows columns"]:
        """Every head's attention from this patch."""
        return np.stack([self._maps(patch, layer) for layer in range(self._config.layers)])

    def heatmap(
        self, patch: Patch, layer: int | None = None, head: int | None = None
    ) -> Float[np.ndarray, "rows columns"]:
        """The attention from this patch. Leave `layer` or `head` out for the mean over them."""
        if layer is None:
            maps = self.maps(patch).mean(axis=0)
        else:
            maps = self._maps(patch, checked_index("layer", layer, self._config.layers))
        return maps.mean(axis=0) if head is None else maps[checked_index("head", head, len(maps))]

    def rollout(self, patch: Patch) -> Float[np.ndarray, "rows columns"]:
        """How much each input patch flows into this one through all the layers.

        Abnar and Zuidema's rollout: a layer counts as half its mean head and half the identity.
        """
        flow = (np.arange(len(self._tower.stem["embedded"])) == self._index(patch)).astype(
            np.float32
        )
        for layer in reversed(range(self._config.layers)):
            drawn = _drawn_from(self._config, *self._layer(layer), self._count, flow)
            flow = (flow + on_host(drawn)) / 2
        return normalised(flow[: self._count]).reshape(self.grid)

    def distances(self) -> Float[np.ndarray, "layers heads"]:
        """How far each head looks on average, in patches."""
        return self._distances.copy()

    def plot(self, patch: Patch, layer: int | None = None, head: int | None = None) -> "Figure":
        """The attention from a patch in one layer; or in the first, a middle and the last layer,
        with the rollout."""
        last, place = self._config.layers - 1, self.place_of(patch)
        layers = sorted({0, last // 2, last}) if layer is None else [layer]
        suffix = "" if head is None else f", head {head}"
        heats = {f"layer {each}{suffix}": self.heatmap(patch, each, head) for each in layers}
        if layer is None:
            heats["rollout, without the patch itself"] = self._rollout_of_others(patch)
        panels = [figures.Panel(title, heat, place) for title, heat in heats.items()]
        return figures.overlays(self.image, panels, across=len(panels))

    def plot_heads(self, patch: Patch) -> "Figure":
        """Every head's map from a patch: a row for each layer."""
        title = f"from patch {tuple(map(int, patch))}"
        return figures.head_grid(self.image, self.maps(patch), self.place_of(patch), title)

    def plot_distances(self) -> "Figure":
        return figures.distances(self.distances())

    def place_of(self, patch: Patch) -> np.ndarray:
        """The patch's x1, y1, x2, y2 in pixels of the original picture."""
        row, column = divmod(self._index(patch), self.grid[1])
        size = np.divide(self.image.size, self.grid[::-1])
        return (np.array([[column, row], [column + 1, row + 1]]) * size).ravel()

    def __repr__(self) -> str:
        return f"<VisionAttention: {self.grid[0]} rows of {self.grid[1]} patches>"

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

    def _maps(self, patch: Patch, layer: int) -> Float[np.ndarray, "heads rows columns"]:
        index = self._index(patch)
        weights = _from_patch(self._config, *self._layer(layer), self._count, index)
        return np.array(weights)[:, : self._count].reshape(-1, *self.grid)

    @cached_property
    def _distances(self) -> np.ndarray:
        grid, layers = self._tower.grid, range(self._config.layers)
        return np.stack([_mean_distance(self._config, *self._layer(each), grid) for each in layers])

    def _layer(self, layer: int) -> tuple[Array, Array]:
        if layer not in self._run:
            embedded = self._inputs.setdefault(0, self._tower.stem["embedded"])
            # Runs that are too short would need more memory for their inputs than they save.
            span = max(
                _KEPT_BYTES // (2 * embedded.nbytes), math.isqrt(self._config.layers // 2), 1
            )
            first, self._run = layer - layer % span, {}
            start = max(known for known in self._inputs if known <= first)
            blocks = self._tower.blocks(start, self._inputs[start])
            for index, named in zip(range(start, first + span), blocks, strict=False):
                if index >= first:
                    self._run[index] = named["queries"], named["keys"]
                if (index + 1) % span == 0:
                    self._inputs[index + 1] = named[""]
        return self._run[layer]


def _weights(
    config: VisionConfig, queries: Array, keys: Array, count: Array
) -> Float[Array, "heads rows patches"]:
    visible = sees(jnp.full(len(queries), count))
    return attention_weights(queries, keys, visible, operand_type(config.backend))


@jax.jit(static_argnums=0)
def _from_patch(
    config: VisionConfig, queries: Array, keys: Array, count: Array, index: Array
) -> Float[Array, "heads patches"]:
    return _weights(config, queries[index][None], keys, count)[:, 0]


def _sum_over_tiles(
    config: VisionConfig,
    queries: Array,
    keys: Array,
    count: Array,
    term: Callable[[Array, Array], Array],
) -> Array:
    """The sum of `term(weights, rows)` over tiles of rows, with the padding's weights at 0."""

    def of_tile(rows: Array) -> Array:
        weights = _weights(config, jnp.take(queries, rows, axis=0, mode="clip"), keys, count)
        return term(weights * (rows < count)[:, None], rows)

    tiles = jnp.arange(-(-len(queries) // _TILE) * _TILE).reshape(-1, _TILE)
    return jax.lax.map(of_tile, tiles).sum(axis=0)


@jax.jit(static_argnums=0)
def _drawn_from(
    config: VisionConfig, queries: Array, keys: Array, count: Array, flow: Array
) -> Float[Array, " patches"]:
    """`flow @ weights`, for the mean of the heads."""

    def term(weights: Array, rows: Array) -> Array:
        return (jnp.take(flow, rows, mode="clip")[:, None] * weights.mean(axis=0)).sum(axis=0)

    return _sum_over_tiles(config, queries, keys, count, term)


@jax.jit(static_argnums=0)
def _mean_distance(
    config: VisionConfig, queries: Array, keys: Array, grid: Array
) -> Float[Array, " heads"]:
    def term(weights: Array, rows: Array) -> Array:
        here, there = jnp.divmod(rows[:, None], grid[1]), jnp.divmod(jnp.arange(len(keys)), grid[1])
        return (weights * jnp.hypot(here[0] - there[0], here[1] - there[1])).sum(axis=(1, 2))

    return _sum_over_tiles(config, queries, keys, grid.prod(), term) / grid.prod()
