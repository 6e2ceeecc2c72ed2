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
from la_jax.decoding.steps import block_step, token_step, verified_step
from la_jax.ops.weights import Params

Step = Callable[[State], State]
Carry = tuple[State, Array]  # and the steps taken

_STEPS = {"slow": token_step, "fast": block_step, "hybrid": block_step, "verified": verified_step}


def advance(
    method: Method, params: Params, sampling: Sampling, state: State, max_steps: ArrayLike
) -> State:
    """Step until an answer finishes, the cache is full, or `max_steps` are taken.

    In a batch, every field of `state` has a leading axis, and finished answers stay as they are.
    """
    running = state.running
    step: Step = partial(_STEPS[method.mode], method, params, sampling)
    if running.ndim:
        step = jax.vmap(partial(_unless_finished, step))

    def goes_on(carry: Carry) -> Array:
        state, taken = carry
        unchanged = running.any() & (state.running == running).all()
        return unchanged & has_room(state) & (taken < max_steps)

    def lacks_one_token(carry: Carry) -> Array:
        state = carry[0]
        return goes_on(carry) & ~state.in_blocks & (state.cached == state.length - 1)

    def turn(carry: Carry) -> Carry:
        carry = _counted(step, carry)
        if method.mode != "hybrid" or running.ndim:
            return carry
        # A lone answer can finish a doubtful box with steps of one row, which are cheaper.
        narrow = partial(token_step, method, params, sampling)
        return lax.while_loop(lacks_one_token, partial(_counted, narrow), carry)

    return lax.while_loop(goes_on, turn, (state, jnp.int32(0)))[0]


def has_room(state: State) -> Array:
    return (~state.running | (state.length + STEP_SLOTS <= state.slots)).all()


def _counted(step: Step, carry: Carry) -> Carry:
    return step(carry[0]), carry[1] + 1


def _unless_finished(step: Step, old: State) -> State:
    new = step(old)
    # A finished answer no longer needs its cache, and selecting one would copy it.
    keep = partial(jnp.where, old.running)
    return jax.tree.map(keep, new.updated(cache=()), old.updated(cache=())).updated(cache=new.cache)
