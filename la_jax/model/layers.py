"""Layers that the vision tower and the language model share."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from la_jax.config import Backend
from la_jax.ops.api import matmul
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
        y = matmul(x, matrix(self, "weight", (self.outputs, x.shape[-1])), self.backend)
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


class Turn(NamedTuple):
    """The angles of a rotary embedding, one for each pair of channels."""

    cos: Float[Array, "rows 1 pairs"]
    sin: Float[Array, "rows 1 pairs"]

    @classmethod
    def by(cls, angles: Float[Array, "rows 1 pairs"]) -> "Turn":
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        one = cos**2 + sin**2  # XLA would recompute a bare sine in every layer, but not a quotient
        return cls(cos / one, sin / one)

    def rotate(self, pairs: Array, axis: int) -> Array:
        """Turn each pair (a, b), which lies along the negative `axis`, as a point of the plane."""
        cos, sin = (jnp.expand_dims(part, axis) for part in self)
        signs = jnp.array([-1.0, 1.0]).reshape(2, *[1] * (-1 - axis))
        return pairs * cos + signs * jnp.flip(pairs, axis) * sin
