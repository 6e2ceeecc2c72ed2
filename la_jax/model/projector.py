"""The projector: each 2×2 group of patches becomes one token of the language model."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from la_jax.config import Config
from la_jax.model.layers import LayerNorm, Linear
from la_jax.model.moonvit import Grid


class Projector(nn.Module):
    config: Config

    @nn.compact
    def __call__(
        self, features: Float[Array, "patches vision_width"], grid: Grid
    ) -> Float[Array, "image_tokens width"]:
        vision, width = self.config.vision, self.config.language.width
        x = LayerNorm(vision.norm_eps, name="norm")(merge(features, grid, vision.merge_size))
        x = jax.nn.gelu(Linear(width, vision.backend, name="fc0")(x), approximate=False)
        return Linear(width, vision.backend, name="fc1")(x)


def merge(
    features: Float[Array, "patches width"], grid: Grid, side: int
) -> Float[Array, "image_tokens merged_width"]:
    """Join the patches of each group in reading order. A gather, because the grid is traced."""
    grid_width = grid[1]
    y, x = jnp.divmod(jnp.arange(len(features) // side**2), grid_width // side)
    corner = side * (y * grid_width + x)
    down, across = jnp.divmod(jnp.arange(side**2), side)
    members = corner[:, None] + down * grid_width + across
    return jnp.take(features, members, axis=0, mode="clip").reshape(len(corner), -1)
