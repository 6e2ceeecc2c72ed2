"""Attention masks in three numbers per row, so that they take linear memory.

A row `(prefix, start, end)` sees the keys before `prefix`, and those from `start` up to `end`.
"""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

Visible = Int[Array, "rows 3"]


def sees(prefix: ArrayLike, start: ArrayLike = 0, end: ArrayLike = 0) -> Visible:
    return jnp.stack(jnp.broadcast_arrays(prefix, start, end), axis=-1).astype(jnp.int32)


def for_rows(visible: Visible | Int[Array, ""], rows: int) -> Visible:
    """A scalar shows every row that many keys."""
    return jnp.broadcast_to(sees(visible) if visible.ndim == 0 else visible, (rows, 3))


def causal(slots: Int[Array, " rows"]) -> Visible:
    return sees(slots + 1)


def as_mask(visible: Visible, slots: int) -> Bool[Array, "rows slots"]:
    prefix, start, end = visible.T[..., None]
    slot = jnp.arange(slots)
    return (slot < prefix) | ((start <= slot) & (slot < end))
