"""PyTorch's bicubic interpolation. `jax.image.resize` has another coefficient and other edges."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def resized_table(
    table: Float[Array, "table_height table_width width"],
    grid: Int[Array, " 2"],
    y: Int[Array, " patches"],
    x: Int[Array, " patches"],
) -> Float[Array, "patches width"]:
    """The values at (y, x) of `table`, stretched to the height and width in `grid`."""
    table = jnp.asarray(table)

    def one_patch(taps: tuple[Array, ...]) -> Array:
        down, down_weights, across, across_weights = taps
        weights = jnp.outer(down_weights, across_weights)[..., None]
        return (table[down[:, None], across] * weights).sum(axis=(0, 1))

    taps = *_taps(y, grid[0], table.shape[0]), *_taps(x, grid[1], table.shape[1])
    return jax.lax.map(one_patch, taps, batch_size=16)  # all at once would take 16 times the memory


def _taps(index: Array, size: Array, table_size: int) -> tuple[Array, Array]:
    """The four nearest entries along one axis, and their weights."""
    a = -0.75
    source = (index[:, None] + 0.5) * (table_size / size) - 0.5
    taps = jnp.floor(source) + jnp.arange(-1, 3)
    t = jnp.abs(source - taps)
    weights = jnp.where(t <= 1, ((a + 2) * t - (a + 3)) * t**2 + 1, a * (((t - 5) * t + 8) * t - 4))
    return jnp.clip(taps.astype(jnp.int32), 0, table_size - 1), weights
