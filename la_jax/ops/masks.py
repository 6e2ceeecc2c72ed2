"""Attention masks in three numbers for each token, so that they take linear memory.

A token with `(prefix, start, end)` sees the keys before `prefix`, and those from `start` up to
`end`. A token that sees nothing is padding. A scalar mask shows every token that many keys.
"""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

SpanMask = Int[Array, "tokens 3"]
Mask = SpanMask | Int[Array, ""]
Gaps = Bool[Array, " slots"]  # that no token sees, whatever its mask says


def span_mask(prefix: ArrayLike, start: ArrayLike = 0, end: ArrayLike = 0) -> SpanMask:
    return jnp.stack(jnp.broadcast_arrays(prefix, start, end), axis=-1).astype(jnp.int32)


def causal(slots: Int[Array, " tokens"], end: ArrayLike | None = None) -> SpanMask:
    """Each token sees its own slot and all before it. Those from the slot `end` on are padding."""
    mask = span_mask(slots + 1)
    return mask if end is None else padding_unless(slots < end, mask)


def padding_unless(is_used: ArrayLike, mask: SpanMask) -> SpanMask:
    return jnp.where(jnp.expand_dims(is_used, -1), mask, 0)


def per_token(mask: Mask, tokens: int) -> SpanMask:
    return jnp.broadcast_to(span_mask(mask) if mask.ndim == 0 else mask, (tokens, 3))


def is_padding(mask: Mask, tokens: int) -> Bool[Array, " tokens"]:
    mask = per_token(mask, tokens)
    return (mask[:, 0] <= 0) & (mask[:, 2] <= mask[:, 1])


def zero_padding(x: Float[Array, "tokens width"], mask: Mask) -> Float[Array, "tokens width"]:
    return jnp.where(is_padding(mask, len(x))[:, None], 0, x)


def without_gaps(mask: SpanMask, gaps: Gaps) -> tuple[Int[Array, " slots"], SpanMask]:
    """An order of the slots that has the gaps last, and the mask for that order."""
    filled_before = jnp.append(0, jnp.cumsum(~gaps))
    return jnp.argsort(gaps, stable=True), filled_before[mask].astype(jnp.int32)


def dense_mask(mask: Mask, tokens: int, slots: int) -> Bool[Array, "tokens slots"]:
    """True where a token sees a slot."""
    prefix, start, end = per_token(mask, tokens).T[..., None]
    slot = jnp.arange(slots)
    return (slot < prefix) | ((start <= slot) & (slot < end))
