"""Qwen2 over given inputs, some rows at a time: the number of rows chooses the kernel."""

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from la_jax.config import LanguageConfig
from la_jax.model.qwen2 import Cache, Qwen2, empty_cache
from la_jax.ops.weights import Params


@jax.jit(static_argnames=("config", "rows"))
def logits_in_steps(
    config: LanguageConfig, params: Params, x: Float[Array, "tokens width"], rows: int
) -> Float[Array, "tokens vocabulary"]:
    """Every step reads the cache that the earlier ones wrote, so their errors add up."""
    # The inputs are embedded already, so the table is never read.
    model = Qwen2(config).bind({"params": {**params, "embedding": None}})

    def step(cache: Cache, inputs: tuple[Array, Array]) -> tuple[Cache, Array]:
        hidden, cache = model(inputs[0], cache, first_slot=inputs[1])
        return cache, model.logits(hidden)

    steps = rearrange(x, "(step row) width -> step row width", row=rows)
    _, logits = jax.lax.scan(
        step, empty_cache(config, len(x)), (steps, jnp.arange(0, len(x), rows))
    )
    return rearrange(logits, "step row token -> (step row) token")
