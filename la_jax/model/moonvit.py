"""MoonViT: a vision transformer that takes a picture at its own resolution.

The grid is a traced value and `patches` may be padded past it, so pictures of many shapes share
one compiled program.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float, Int

from la_jax.config import VisionConfig
from la_jax.model.layers import LayerNorm, Linear, Turn
from la_jax.model.repeating import call_repeated
from la_jax.ops.api import attention

Grid = Int[Array, " 2"] | tuple[int, int]  # rows and columns of patches


class MoonViT(nn.Module):
    config: VisionConfig

    @nn.compact
    def __call__(
        self, patches: Float[Array, "rows pixels"], grid: Grid
    ) -> Float[Array, "rows width"]:
        config, grid = self.config, jnp.asarray(grid)
        row, column = jnp.divmod(jnp.arange(len(patches)), grid[1])
        table = self.param(
            "position_table", nn.initializers.normal(), (*config.table_size, config.width)
        )
        x = Linear(config.width, config.backend, name="patch_embed")(patches)
        x += resized_table(table, grid, row, column)
        self.sow("intermediates", "embedded", x)

        turn = rotary_2d(row, column, config)
        for index in range(config.layers):
            x = call_repeated(Block(config, name=f"block_{index}"), x, turn, grid.prod())
        return LayerNorm(config.norm_eps, name="final_norm")(x)


class Block(nn.Module):
    config: VisionConfig

    @nn.compact
    def __call__(
        self, x: Float[Array, "rows width"], turn: Turn, patch_count: Int[Array, ""]
    ) -> Float[Array, "rows width"]:
        config = self.config
        is_patch = jnp.arange(len(x))[:, None] < patch_count

        def linear(name: str, outputs: int, inputs: Array) -> Array:
            if config.backend == "native":  # it skips rows of zeros; others would only copy them
                inputs = jnp.where(is_patch, inputs, 0)
            return Linear(outputs, config.backend, name=name)(inputs)

        qkv = linear("wqkv", 3 * config.width, LayerNorm(config.norm_eps, name="norm0")(x))
        q, k, v = (part.reshape(len(x), config.heads, -1) for part in jnp.split(qkv, 3, axis=1))
        q, k = rotate_pairs(q, turn), rotate_pairs(k, turn)
        self.sow("intermediates", "queries", q)
        self.sow("intermediates", "keys", k)
        mixed = attention(q, k, v, patch_count, config.backend)
        x += linear("wo", config.width, rearrange(mixed, "rows heads size -> rows (heads size)"))

        hidden = linear("fc0", config.mlp_width, LayerNorm(config.norm_eps, name="norm1")(x))
        return x + linear("fc1", config.width, jax.nn.gelu(hidden, approximate=True))


def rotary_2d(row: Int[Array, " rows"], column: Int[Array, " rows"], config: VisionConfig) -> Turn:
    """Pairs of channels take turns: even ones follow the column, odd ones the row."""
    frequencies = config.rope_base ** -(jnp.arange(0, config.head_size, 4) / config.head_size)
    angles = jnp.stack([jnp.outer(column, frequencies), jnp.outer(row, frequencies)], axis=-1)
    angles = rearrange(angles, "rows frequency side -> rows 1 (frequency side)")
    return Turn.by(angles)


def rotate_pairs(x: Float[Array, "rows heads size"], turn: Turn) -> Float[Array, "rows heads size"]:
    """Rotate each two adjacent channels."""
    pairs = rearrange(x, "rows heads (pairs two) -> rows heads pairs two", two=2)
    return turn.rotate(pairs, axis=-1).reshape(x.shape)


def resized_table(
    table: Float[Array, "table_rows table_columns width"],
    grid: Int[Array, " 2"],
    row: Int[Array, " rows"],
    column: Int[Array, " rows"],
) -> Float[Array, "rows width"]:
    """The position table, stretched over the grid, at each patch."""
    table = jnp.asarray(table)
    down, down_weights = _cubic_taps(row, grid[0], table.shape[0])
    across, across_weights = _cubic_taps(column, grid[1], table.shape[1])

    def one_patch(taps: tuple[Array, ...]) -> Array:
        down, down_weights, across, across_weights = taps
        weights = jnp.outer(down_weights, across_weights)[..., None]
        return (table[down[:, None], across] * weights).sum(axis=(0, 1))

    return jax.lax.map(one_patch, (down, down_weights, across, across_weights), batch_size=16)


def _cubic_taps(index: Array, size: Array, table_size: int) -> tuple[Array, Array]:
    """PyTorch's bicubic. `jax.image.resize` has another coefficient and other edges."""
    a = -0.75
    source = (index[:, None] + 0.5) * (table_size / size) - 0.5
    taps = jnp.floor(source) + jnp.arange(-1, 3)
    t = jnp.abs(source - taps)
    weights = jnp.where(t <= 1, ((a + 2) * t - (a + 3)) * t**2 + 1, a * (((t - 5) * t + 8) * t - 4))
    return jnp.clip(taps.astype(jnp.int32), 0, table_size - 1), weights
