"""cuDNN's fused attention, in bfloat16."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from la_jax.ops import reference
from la_jax.ops.masks import Mask, causal, dense_mask, per_token, zero_padding

MIN_TOKENS = 64  # a decoding step has too few scores to gain from fusing


@jax.custom_batching.sequential_vmap  # JAX's own rule fails on lengths, and on a mask for all heads
def attention(
    queries: Float[Array, "tokens heads size"],
    keys: Float[Array, "slots kv_heads size"],
    values: Float[Array, "slots kv_heads size"],
    mask: Mask,
) -> Float[Array, "tokens heads size"]:
    if mask.ndim == 0:  # one prefix for all tokens needs no mask, which keeps memory linear
        limits: dict[str, Any] = {
            "query_seq_lengths": jnp.array([len(queries)], jnp.int32),
            "key_value_seq_lengths": mask[None].astype(jnp.int32),
        }
    else:
        limits = {"mask": dense_mask(mask, len(queries), len(keys))[None, None]}
    q, k, v = (part.astype(jnp.bfloat16)[None] for part in (queries, keys, values))
    out = jax.nn.dot_product_attention(q, k, v, implementation="cudnn", **limits)
    # A softmax over nothing may be NaN, which the cache would spread to other tokens.
    out = zero_padding(out.reshape(len(queries), -1), mask)
    return out.reshape(queries.shape).astype(jnp.float32)


def works(device: jax.Device, heads: int, kv_heads: int, size: int) -> bool:
    """Try it: what cuDNN accepts depends on its version, the card and the head size."""
    tokens = 2 * MIN_TOKENS + 3  # prompts have any length
    with jax.default_device(device):
        q, k, v = jax.random.normal(jax.random.key(0), (3, tokens, heads, size))
        k, v = k[:, :kv_heads], v[:, :kv_heads]
        for mask in jnp.int32(tokens - 5), causal(jnp.arange(tokens)):
            try:
                fused = jax.jit(attention)(q, k, v, mask)
            except (RuntimeError, NotImplementedError, ValueError):
                return False
            tiled = reference.attention(q, k, v, per_token(mask, tokens), jnp.float32)
            if not jnp.allclose(fused, tiled, atol=0.05):
                return False
    return True
