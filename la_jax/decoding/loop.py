"""The decoding loop, for a batch of answers that each go at their own pace."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array

from la_jax.decoding.sampling import Sampling
from la_jax.decoding.state import STEP_SLOTS, Method, State
from la_jax.decoding.steps import narrow_step, verified_step, wide_step
from la_jax.ops.weights import Params

_STEPS = {"slow": narrow_step, "fast": wide_step, "hybrid": wide_step, "verified": verified_step}


def advance(
    method: Method, params: Params, sampling: Sampling, batch: State, max_steps: ArrayLike
) -> State:
    """Step until an answer finishes, the cache is full, or `max_steps` are taken.

    Every field of `batch` has a leading batch axis. Finished answers are left as they are.
    """
    running = batch.running
    step = _for_each(partial(_STEPS[method.mode], method, params, sampling))

    def goes_on(carry: tuple[State, Array]) -> Array:
        batch, taken = carry
        unchanged = running.any() & (batch.running == running).all()
        return unchanged & has_room(batch) & (taken < max_steps)

    start = batch, jnp.int32(0)
    return lax.while_loop(goes_on, lambda carry: (step(carry[0]), carry[1] + 1), start)[0]


def has_room(batch: State) -> Array:
    slots = batch.record.token.shape[-1]
    return (~batch.running | (batch.length + STEP_SLOTS <= slots)).all()


def _for_each(step: Callable[[State], State]) -> Callable[[State], State]:
    def unless_finished(old: State) -> State:
        new = step(old)
        # A finished answer no longer needs its cache, and selecting one would copy it.
        kept = jax.tree.map(
            partial(jnp.where, old.running), new.updated(cache=()), old.updated(cache=())
        )
        return kept.updated(cache=new.cache)

    def each(batch: State) -> State:
        if len(batch.length) > 1:
            return jax.vmap(unless_finished)(batch)
        # Under vmap, writing to the cache is a scatter, which is slower to compile and to run.
        return jax.tree.map(lambda x: x[None], step(jax.tree.map(lambda x: x[0], batch)))

    return each
