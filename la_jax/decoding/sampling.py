"""The repetition penalty, the sampling filters, and picking a token.

The settings are traced, so changing one compiles nothing. A filter that is off costs nothing,
unless another answer in the batch has it on.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, Key

from la_jax.config import Options

Logits = Float[Array, "tokens vocabulary"]


class Sampling(NamedTuple):
    temperature: ArrayLike
    top_p: ArrayLike
    top_k: ArrayLike
    penalty: ArrayLike

    @classmethod
    def of(cls, options: Options) -> "Sampling":
        values = options.temperature, options.top_p, options.top_k, options.repetition_penalty
        return cls(*map(np.float32, values))


def filtered(
    logits: Logits, history: Int[Array, " slots"], known: Int[Array, " tokens"], sampling: Sampling
) -> Logits:
    """Logits after every filter. Token t is penalised for the first `known[t]` of `history`."""
    temperature, top_p, top_k, penalty = map(jnp.asarray, sampling)

    def penalise(logits: Logits) -> Logits:
        never = jnp.full(logits.shape[-1], len(history))
        first_seen = never.at[history].min(jnp.arange(len(history)))
        penalised = jnp.where(logits > 0, logits / penalty, logits * penalty)
        return jnp.where(first_seen < known[:, None], penalised, logits)

    logits = _only_if(penalty != 1, penalise, logits)
    # Subtracting the best first keeps a tiny temperature from overflowing.
    logits = _only_if(
        temperature > 0, lambda x: (x - x.max(-1, keepdims=True)) / temperature, logits
    )
    logits = _only_if(top_p < 1, lambda x: _keep_best(x, jax.nn.softmax(x), top_p), logits)
    return _only_if(top_k > 0, lambda x: _keep_best(x, jnp.ones_like(x), top_k - 1), logits)


def pick(
    logits: Logits, key: Key[Array, ""], draws: Int[Array, " tokens"], sampling: Sampling
) -> Int[Array, " tokens"]:
    """The best or a sampled token from each distribution. Equal `draws` get equal randomness."""

    def sample(scores: Array, draw: Array) -> Array:
        return jax.random.categorical(jax.random.fold_in(key, draw), scores)

    is_sampled = jnp.asarray(sampling.temperature) > 0
    return _only_if(is_sampled, lambda _: jax.vmap(sample)(logits, draws), logits.argmax(axis=-1))


def _only_if(condition: Array, change: Callable[[Array], Array], x: Array) -> Array:
    """Under `vmap`, `lax.cond` runs both sides unless its condition is the whole batch's."""
    return lax.cond(_anywhere(condition), lambda: jnp.where(condition, change(x), x), lambda: x)


@jax.custom_batching.custom_vmap
def _anywhere(condition: Array) -> Array:
    return condition


@_anywhere.def_vmap
def _anywhere_in_batch(size: int, is_batched: list[bool], condition: Array) -> tuple[Array, bool]:
    return _anywhere(condition.any()), False


def _keep_best(logits: Logits, weights: Logits, allowance: Array) -> Logits:
    """Keep each token whose betters weigh at most `allowance` together.

    The threshold is found bit by bit, which is several times faster than sorting the vocabulary.
    """
    bits = lax.bitcast_convert_type(logits, jnp.uint32)
    rank = jnp.where(bits >> 31, ~bits, bits | np.uint32(2**31))  # ordered as the floats are

    def refine(index: Array, threshold: Array) -> Array:
        trial = threshold | (np.uint32(2**31) >> index.astype(jnp.uint32))
        weight = jnp.where(rank >= trial, weights, 0).sum(axis=-1, keepdims=True)
        return jnp.where(weight > allowance, trial, threshold)

    threshold = lax.fori_loop(0, 32, refine, jnp.zeros_like(rank[:, :1]))
    return jnp.where(rank >= threshold, logits, -jnp.inf)
