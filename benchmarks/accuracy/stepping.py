"""Qwen2 over given inputs, some tokens at a time: their number chooses the kernel."""

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from la_jax.config import LanguageConfig
from la_jax.model.qwen2 import KVCache, Qwen2, empty_cache
from la_jax.ops.weights import Params


@jax.jit(static_argnames=("config", "count"))
def logits_in_steps(
    config: LanguageConfig, params: Params, x: Float[Array, "tokens width"], count: int
) -> Float[Array, "tokens vocabulary"]:
    """Every step reads the cache that the earlier ones wrote, so their errors add up."""
    # The inputs are embedded already, so the table is never read.
    model = Qwen2(config).bind({"params": {**params, "embedding": None}})

    def step(cache: KVCache, inputs: tuple[Array, Array]) -> tuple[KVCache, Array]:
        hidden, cache = model(inputs[0], cache, first_slot=inputs[1])
        return cache, model.logits(hidden)

    steps = rearrange(x, "(step index) width -> step index width", index=count)
    _, logits = jax.lax.scan(
        step, empty_cache(config, len(x)), (steps, jnp.arange(0, len(x), count))
    )
    return rearrange(logits, "step index token -> (step index) token")
