"""Matmul and attention in plain JAX: the reference for every other back end.

Both work a tile at a time, so that neither a widened matrix nor all the scores ever exist. A tile
should fit the cache on a CPU, and keep the card busy on a GPU.

An edit here takes effect in every precision: the kernels step aside, as `pins.py` describes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import lax
from jaxtyping import Array, Float

from la_jax.ops.masks import SpanMask, dense_mask
from la_jax.ops.weights import Packed

_GPU_TILE = 2**25  # elements
_CPU_TILE = 2**20
_CPU_TILE_FOR_FEW_TOKENS = 2**17


def contract(spec: str, a: Array, b: Array, dtype: Any) -> Array:
    """An einsum of operands rounded to `dtype`, summed in float32. "highest" turns TF32 off."""
    precision = "highest" if dtype == jnp.float32 else None
    a, b = a.astype(dtype), b.astype(dtype)
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)


def matmul(
    x: Float[Array, "tokens inputs"], weight: Packed, dtype: Any
) -> Float[Array, "tokens outputs"]:
    def tiled(x: Array, weight: Packed, elements: int) -> Array:
        # Tied to x, the widening can't be moved out of the decoding loop or ahead of its layer.
        x, weight = lax.optimization_barrier((x, weight))

        def fill(out: Array, first: Array, tile: Array, _: Array) -> Array:
            part = contract("ti,oi->to", x, tile, dtype)
            return lax.dynamic_update_slice_in_dim(out, part, first, axis=1)

        return _fold_tiles(fill, _zeros_after(x, weight.shape[0]), weight, elements)

    return _per_platform(tiled, _CPU_TILE if len(x) > 16 else _CPU_TILE_FOR_FEW_TOKENS, x, weight)


def matmul_transposed(
    y: Float[Array, "tokens outputs"], weight: Packed, dtype: Any
) -> Float[Array, "tokens inputs"]:
    def tiled(y: Array, weight: Packed, elements: int) -> Array:
        y, weight = lax.optimization_barrier((y, weight))

        def add(total: Array, first: Array, tile: Array, is_new: Array) -> Array:
            columns = lax.dynamic_slice_in_dim(y, first, len(tile), axis=1)
            return total + contract("to,oi->ti", jnp.where(is_new, columns, 0), tile, dtype)

        return _fold_tiles(add, _zeros_after(y, weight.shape[1]), weight, elements)

    return _per_platform(tiled, _CPU_TILE, y, weight)


def attention_weights(
    queries: Float[Array, "tokens heads size"],
    keys: Float[Array, "slots kv_heads size"],
    mask: SpanMask,
    dtype: Any = jnp.float32,
    change: Callable[[Array], Array] | None = None,  # a hook on the scores
) -> Float[Array, "heads tokens slots"]:
    """It is called on tiles of the tokens and the heads, so an index here says nothing of either.

    A formula that needs them, as ALiBi does, belongs in the model's `DotProductAttention`.
    """
    grouped = rearrange(queries, "t (kv g) d -> t kv g d", kv=keys.shape[1])
    scores = contract("tkgd,skd->kgts", grouped, keys, dtype) * queries.shape[-1] ** -0.5
    if change:
        scores = change(rearrange(scores, "kv g t s -> t (kv g) s"))
        scores = rearrange(scores, "t (kv g) s -> kv g t s", kv=keys.shape[1])
    seen = dense_mask(mask, len(queries), len(keys))
    scores = jnp.where(seen, scores, jnp.finfo(jnp.float32).min)
    return rearrange(jax.nn.softmax(scores), "kv g t s -> (kv g) t s")


def attention(
    queries: Float[Array, "tokens heads size"],
    keys: Float[Array, "slots kv_heads size"],
    values: Float[Array, "slots kv_heads size"],
    mask: SpanMask,
    dtype: Any,
) -> Float[Array, "tokens heads size"]:
    (tokens, heads, _), (slots, kv_heads, _) = queries.shape, keys.shape

    def whole(queries: Array, keys: Array, values: Array, mask: Array) -> Array:
        weights = attention_weights(queries, keys, mask, dtype)
        grouped = rearrange(weights, "(kv g) t s -> kv g t s", kv=keys.shape[1])
        return contract("kgts,skd->kgtd", grouped, values, dtype).transpose(2, 0, 1, 3)

    def tiled(queries: Array, keys: Array, values: Array, mask: Array, elements: int) -> Array:
        if tokens * heads * slots <= elements:
            return whole(queries, keys, values, mask).reshape(queries.shape)

        def one_head(out: Array, head: tuple[Array, ...]) -> tuple[Array, None]:
            index, queries, keys, values = head

            @jax.checkpoint  # or a gradient would keep every tile's scores
            def one_token(token: tuple[Array, Array]) -> Array:
                return whole(token[0][None], keys[:, None], values[:, None], token[1][None])[0, 0]

            at_once = max(elements // slots, 128) // (heads // kv_heads)
            mixed = lax.map(one_token, (queries, mask), batch_size=min(max(at_once, 1), tokens))
            return lax.dynamic_update_index_in_dim(out, mixed, index, axis=0), None

        by_head = rearrange(queries, "t (kv g) d -> kv t g d", kv=kv_heads)
        each = jnp.arange(kv_heads), by_head, keys.swapaxes(0, 1), values.swapaxes(0, 1)
        out, _ = lax.scan(one_head, by_head, each)  # not lax.map: see _zeros_after
        return rearrange(out, "kv t g d -> t (kv g) d")

    return _per_platform(tiled, _CPU_TILE, queries, keys, values, mask)


def _zeros_after(x: Array, columns: int) -> Array:
    """Zeros that depend on x. On the CPU, XLA would allocate plain ones for all layers at once."""
    return jnp.broadcast_to(0 * x[:, :1], (len(x), columns))


def _per_platform(tiled: Any, cpu_tile: int, *arguments: Any) -> Array:
    cpu, other = (partial(tiled, elements=elements) for elements in (cpu_tile, _GPU_TILE))
    return lax.platform_dependent(*arguments, cpu=cpu, default=other)


def _fold_tiles(step: Callable[..., Array], start: Array, weight: Packed, elements: int) -> Array:
    """Fold `step(carry, first_row, tile, is_new)` over the weight's rows, a tile at a time.

    The last tile overlaps the one before, so that all have one shape and compile once.
    """
    outputs, inputs = weight.shape
    count = -(-outputs * inputs // elements)
    size = min(-(-outputs // (16 * count)) * 16, outputs)

    def body(index: Array, carry: Array) -> Array:
        first = jnp.minimum(index * size, outputs - size)
        return step(
            carry, first, weight.rows(first, size), first + jnp.arange(size) >= index * size
        )

    return lax.fori_loop(0, -(-outputs // size), body, start)
