"""Running a stack of like layers cheaply. Nothing here changes what they compute."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp


def call_repeated(layer: nn.Module, *inputs: Any) -> Any:
    """`layer(*inputs)`, traced once for all the layers that look alike, and recomputed in a
    backward pass rather than stored.

    `nn.scan` would need the layers' weights stacked, which copies a mapped file and fails when
    their formats differ.
    """
    if layer.is_initializing() or layer.is_mutable_collection("intermediates"):
        return layer(*inputs)
    return _apply(layer.clone(parent=None, name=None), layer.variables, *inputs)


@jax.jit(static_argnums=0)
def _apply(layer: nn.Module, variables: Any, *inputs: Any) -> Any:
    if any(leaf.dtype == jnp.uint8 for leaf in jax.tree.leaves(variables)):
        return _recomputed(layer, variables, *inputs)  # packed weights have no forward mode to lose
    return jax.checkpoint(layer.apply)(variables, *inputs)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _recomputed(layer: nn.Module, variables: Any, *inputs: Any) -> Any:
    return layer.apply(variables, *inputs)


def _recompute(layer: nn.Module, saved: tuple[Any, ...], gradient: Any) -> tuple[Any, ...]:
    """On the CPU, XLA would recompute all the layers of a `jax.checkpoint` first and keep them.
    Made to depend on its gradient, each has to wait for its turn."""
    variables, x, *others = saved
    x = jnp.where(jnp.isnan(jax.tree.leaves(gradient)[0][0, 0]), jnp.nan, x)
    return jax.vjp(layer.apply, variables, x, *others)[1](gradient)


_recomputed.defvjp(lambda layer, *saved: (layer.apply(*saved), saved), _recompute)
