"""Attention masks in three numbers per row, so that they take linear memory.

A row `(prefix, start, end)` sees the keys before `prefix`, and those from `start` up to `end`.
A row that sees nothing is padding.
"""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

SpanMask = Int[Array, "rows 3"]


def sees(prefix: ArrayLike, start: ArrayLike = 0, end: ArrayLike = 0) -> SpanMask:
    return jnp.stack(jnp.broadcast_arrays(prefix, start, end), axis=-1).astype(jnp.int32)


def for_rows(visible: SpanMask | Int[Array, ""], rows: int) -> SpanMask:
    """A scalar shows every row that many keys."""
    return jnp.broadcast_to(sees(visible) if visible.ndim == 0 else visible, (rows, 3))


def causal(slots: Int[Array, " rows"]) -> SpanMask:
    return sees(slots + 1)


def only_for(visible: SpanMask, is_used: ArrayLike) -> SpanMask:
    """The same mask, with the unused rows turned into padding."""
    return jnp.where(jnp.expand_dims(is_used, -1), visible, 0)


def zero_padding(x: Float[Array, "rows width"], visible: SpanMask) -> Float[Array, "rows width"]:
    """`x` with zeros in its rows of padding, which the CPU kernels then skip."""
    prefix, start, end = visible.T[..., None]
    return jnp.where((prefix > 0) | (start < end), x, 0)


def as_mask(visible: SpanMask, slots: int) -> Bool[Array, "rows slots"]:
    prefix, start, end = visible.T[..., None]
    slot = jnp.arange(slots)
    return (slot < prefix) | ((start <= slot) & (slot < end))
