"""MoonViT: a vision transformer that takes an image at its own resolution.

The grid may be a traced value and `patches` may be padded past it, so images of many shapes share
one compiled program.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float, Int

from la_jax.config import VisionConfig
from la_jax.model.layers import DotProductAttention, LayerNorm, Linear, RoPE
from la_jax.ops import api as ops
from la_jax.ops.bicubic import resized_table
from la_jax.ops.hook_points import named
from la_jax.ops.recomputing import call_layer

Grid = Int[Array, " 2"] | tuple[int, int]  # the image's height and width, in patches
Features = Float[Array, "patches width"]


class MoonViT(nn.Module):
    config: VisionConfig

    @nn.compact
    def __call__(self, patches: Float[Array, "patches pixels"], grid: Grid) -> Features:
        config, grid = self.config, jnp.asarray(grid)
        down, across = jnp.divmod(jnp.arange(len(patches)), grid[1])
        table = self.param(
            "position_table", nn.initializers.normal(), (*config.table_size, config.width)
        )
        x = Linear(config.width, config.backend, name="patch_embed")(patches)
        x = named(self, "embedded", x + resized_table(table, grid, down, across))

        rope = rope_2d(down, across, config)
        for index in range(config.layers):
            x = call_layer(self.make_block(index, name=f"block_{index}"), x, rope, grid.prod())
        return LayerNorm(config.norm_eps, name="final_norm")(x)

    @nn.nowrap
    def make_block(self, index: int, name: str) -> nn.Module:
        """Override this to put another class at some index."""
        return Block(self.config, name=name)


class Block(nn.Module):
    config: VisionConfig

    @nn.compact
    def __call__(self, x: Features, rope: RoPE, patch_count: Int[Array, ""]) -> Features:
        config, is_patch = self.config, jnp.arange(len(x)) < patch_count

        def linear(name: str, outputs: int, inputs: Array) -> Array:
            inputs = ops.skip_padding(inputs, is_patch, config.backend)
            return Linear(outputs, config.backend, name=name)(inputs)

        qkv = linear("wqkv", 3 * config.width, LayerNorm(config.norm_eps, name="norm0")(x))
        q, k, v = (part.reshape(len(x), config.heads, -1) for part in jnp.split(qkv, 3, axis=1))
        q = named(self, "queries", rotate_pairs(q, rope))
        k = named(self, "keys", rotate_pairs(k, rope))
        q = ops.skip_padding(q, is_patch, config.backend)
        mixed = DotProductAttention(config.backend, name="heads")(q, k, v, patch_count)
        x += linear("wo", config.width, mixed.reshape(x.shape))

        hidden = linear("fc0", config.mlp_width, LayerNorm(config.norm_eps, name="norm1")(x))
        return x + linear("fc1", config.width, jax.nn.gelu(hidden, approximate=True))


def rope_2d(
    down: Int[Array, " patches"], across: Int[Array, " patches"], config: VisionConfig
) -> RoPE:
    """Pairs of channels alternate: even ones follow a patch's x, and odd ones its y."""
    frequencies = config.rope_base ** -(jnp.arange(0, config.head_size, 4) / config.head_size)
    angles = jnp.stack([jnp.outer(across, frequencies), jnp.outer(down, frequencies)], axis=-1)
    return RoPE.of(rearrange(angles, "patches frequency xy -> patches (frequency xy)"))


def rotate_pairs(
    x: Float[Array, "patches heads size"], rope: RoPE
) -> Float[Array, "patches heads size"]:
    """Rotate each two adjacent channels."""
    pairs = rearrange(x, "patches heads (pairs two) -> patches heads pairs two", two=2)
    return rope.rotate(pairs, axis=-1).reshape(x.shape)
