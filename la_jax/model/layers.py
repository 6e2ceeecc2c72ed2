"""Layers that the vision tower and the language model share."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from la_jax.config import Backend
from la_jax.ops import api as ops
from la_jax.ops.masks import Gaps, Mask
from la_jax.ops.weights import Weight


def matrix(module: nn.Module, name: str, shape: tuple[int, int]) -> Weight:
    """An (outputs, inputs) parameter. `Module.param` alone would reject a packed one."""
    if module.has_variable("params", name):
        return module.get_variable("params", name)
    return module.param(name, nn.initializers.lecun_normal(in_axis=1, out_axis=0), shape)


class Linear(nn.Module):
    outputs: int
    backend: Backend
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        y = ops.matmul(x, matrix(self, "weight", (self.outputs, x.shape[-1])), self.backend)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.outputs,))
        return y


class RMSNorm(nn.Module):
    eps: float

    @nn.compact
    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        return _unit_rms(x, self.eps) * self.param("weight", nn.initializers.ones, x.shape[-1:])


class LayerNorm(nn.Module):
    eps: float

    @nn.compact
    def __call__(self, x: Float[Array, "... width"]) -> Float[Array, "... width"]:
        weight = self.param("weight", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return _unit_rms(x - x.mean(axis=-1, keepdims=True), self.eps) * weight + bias


def _unit_rms(x: Array, eps: float) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + eps)


class DotProductAttention(nn.Module):
    """Each head's mixture of the values. Both towers call it `heads`, and `explain` watches it.

    The formula is `attention_weights` in ops/reference.py. Several heads may share a key head.
    """

    backend: Backend

    def __call__(
        self,
        queries: Float[Array, "tokens heads size"],
        keys: Float[Array, "slots kv_heads size"],
        values: Float[Array, "slots kv_heads size"],
        mask: Mask,
        gaps: Gaps | None = None,  # given only in a model that drops tokens
    ) -> Float[Array, "tokens heads size"]:
        return ops.attention(queries, keys, values, mask, self.backend, gaps)


class RoPE(NamedTuple):
    """A rotary position embedding: an angle for each token and each pair of channels."""

    cos: Float[Array, "tokens 1 pairs"]
    sin: Float[Array, "tokens 1 pairs"]

    @classmethod
    def of(cls, angles: Float[Array, "tokens pairs"]) -> "RoPE":
        return cls(*ops.cos_and_sin(angles[:, None]))

    def rotate(self, pairs: Array, axis: int) -> Array:
        """Rotate each pair (a, b), which lies along the negative `axis`, as a point of a plane."""
        cos, sin = (jnp.expand_dims(part, axis) for part in self)
        signs = jnp.array([-1.0, 1.0]).reshape(2, *[1] * (-1 - axis))
        return pairs * cos + signs * jnp.flip(pairs, axis) * sin
