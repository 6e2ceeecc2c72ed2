"""cuDNN's fused attention, in bfloat16."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from la_jax.ops import reference
from la_jax.ops.masks import SpanMask, as_mask, causal, for_rows, zero_padding

MIN_ROWS = 64  # a decoding step has too few scores to gain from fusing


@jax.custom_batching.sequential_vmap  # JAX's own rule fails on lengths, and on a mask for all heads
def attention(
    queries: Float[Array, "rows heads size"],
    keys: Float[Array, "slots kv_heads size"],
    values: Float[Array, "slots kv_heads size"],
    visible: SpanMask | Int[Array, ""],
) -> Float[Array, "rows heads size"]:
    if visible.ndim == 0:  # one prefix for all rows needs no mask, which keeps memory linear
        limits: dict[str, Any] = {
            "query_seq_lengths": jnp.array([len(queries)], jnp.int32),
            "key_value_seq_lengths": visible[None].astype(jnp.int32),
        }
    else:
        limits = {"mask": as_mask(for_rows(visible, len(queries)), len(keys))[None, None]}
    q, k, v = (part.astype(jnp.bfloat16)[None] for part in (queries, keys, values))
    out = jax.nn.dot_product_attention(q, k, v, implementation="cudnn", **limits)
    # A softmax over nothing may be NaN, which the cache would spread to other rows.
    out = zero_padding(out.reshape(len(queries), -1), for_rows(visible, len(queries)))
    return out.reshape(queries.shape).astype(jnp.float32)


def works(device: jax.Device, heads: int, kv_heads: int, size: int) -> bool:
    """Try it: what cuDNN accepts depends on its version, the card and the head size."""
    rows = 2 * MIN_ROWS + 3  # prompts have any length
    with jax.default_device(device):
        q, k, v = jax.random.normal(jax.random.key(0), (3, rows, heads, size))
        k, v = k[:, :kv_heads], v[:, :kv_heads]
        for visible in jnp.int32(rows - 5), causal(jnp.arange(rows)):
            try:
                fused = jax.jit(attention)(q, k, v, visible)
            except (RuntimeError, NotImplementedError, ValueError):
                return False
            tiled = reference.attention(q, k, v, for_rows(visible, rows), jnp.float32)
            if not jnp.allclose(fused, tiled, atol=0.05):
                return False
    return True
