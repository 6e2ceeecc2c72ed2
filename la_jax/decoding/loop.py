"""The decoding loop, for one answer or for a batch of answers that each go at their own pace."""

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
    method: Method, params: Params, sampling: Sampling, state: State, max_steps: ArrayLike
) -> State:
    """Step until an answer finishes, the cache is full, or `max_steps` are taken.

    In a batch, every field of `state` has a leading axis, and finished answers stay as they are.
    """
    running = state.running
    step: Callable[[State], State] = partial(_STEPS[method.mode], method, params, sampling)
    if running.ndim:
        step = jax.vmap(partial(_unless_finished, step))

    def goes_on(carry: tuple[State, Array]) -> Array:
        state, taken = carry
        unchanged = running.any() & (state.running == running).all()
        return unchanged & has_room(state) & (taken < max_steps)

    start = state, jnp.int32(0)
    return lax.while_loop(goes_on, lambda carry: (step(carry[0]), carry[1] + 1), start)[0]


def has_room(state: State) -> Array:
    return (~state.running | (state.length + STEP_SLOTS <= state.slots)).all()


def _unless_finished(step: Callable[[State], State], old: State) -> State:
    new = step(old)
    # A finished answer no longer needs its cache, and selecting one would copy it.
    keep = partial(jnp.where, old.running)
    return jax.tree.map(keep, new.updated(cache=()), old.updated(cache=())).updated(cache=new.cache)
