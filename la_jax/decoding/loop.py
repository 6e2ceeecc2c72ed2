"""The decoding loop, for one answer or for a batch of answers that each go at their own pace."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array

from la_jax.decoding import steps
from la_jax.decoding.sampling import Sampling
from la_jax.decoding.state import STEP_SLOTS, Method, State
from la_jax.errors import EditError
from la_jax.model.composite import LocateAnything
from la_jax.modes import Mode
from la_jax.ops.hook_points import reading
from la_jax.ops.weights import Params

Carry = tuple[State, Array]  # and the steps taken


def advance(
    model: LocateAnything,
    params: Params,
    method: Method,
    sampling: Sampling,
    state: State,
    max_steps: ArrayLike | None,
    fell_back: bool | None = None,
) -> State:
    """Step until an answer finishes, the cache is full, or `max_steps` are taken.

    In a batch, every field of `sampling` and `state` has a leading axis. Finished answers stay
    as they are. A single answer takes token steps after a fallback. Given `fell_back`, it takes
    only the steps that are due now, so that the other kind need not be compiled. With None for
    `max_steps` it takes one such step, outside any loop.
    """
    running = state.running

    def goes_on(carry: Carry) -> Array:
        state, taken = carry
        assert max_steps is not None
        unchanged = running.any() & (state.running == running).all()
        return unchanged & has_room(state) & (taken < max_steps)

    def take(step: steps.Step, state: State) -> State:
        def one(sampling: Sampling, old: State) -> State:
            new = take_step(step, model.bind({"params": params}), method, sampling, old)
            return _unless_finished(new, old) if running.ndim else new

        return (jax.vmap(one) if running.ndim else one)(sampling, state)

    def repeat(step: steps.Step, condition: Callable[[Carry], Array], carry: Carry) -> Carry:
        return lax.while_loop(condition, lambda carry: (take(step, carry[0]), carry[1] + 1), carry)

    def blocks(carry: Carry) -> Carry:
        return repeat(step_of(method.mode), lambda c: goes_on(c) & ~_fell_back(c[0]), carry)

    def tokens(carry: Carry) -> Carry:
        return repeat(steps.token_step, lambda c: goes_on(c) & _fell_back(c[0]), carry)

    if max_steps is None:
        return take(steps.token_step if fell_back else step_of(method.mode), state)
    start = state, jnp.int32(0)
    if running.ndim or not _has_shortcut(method.mode):
        return repeat(step_of(method.mode), goes_on, start)[0]
    if fell_back is None:
        return lax.while_loop(goes_on, lambda carry: tokens(blocks(carry)), start)[0]
    return (tokens if fell_back else blocks)(start)[0]


def take_step(
    step: steps.Step, model: LocateAnything, method: Method, sampling: Sampling, state: State
) -> State:
    with reading(state.record.token, state.prompt_length):
        return step(model, method, sampling, state)


def step_of(mode: Mode) -> steps.Step:
    step = getattr(steps, mode.step, None) if isinstance(mode.step, str) else mode.step
    if not callable(step):
        raise EditError(f"decoding/steps.py has no {mode.step!r}: give the mode one of its steps.")
    return step


def next_step(mode: Mode, state: State) -> steps.Step:
    """The step that `advance` takes from this state of a single answer."""
    return steps.token_step if has_fallen_back(mode, state) else step_of(mode)


def has_fallen_back(mode: Mode, state: State) -> bool:
    """Whether this is a single answer, on the host, that a token step takes further."""
    return not state.length.ndim and _has_shortcut(mode) and bool(_fell_back(state))


def has_room(state: State) -> Array:
    return (~state.running | (state.length + STEP_SLOTS <= state.slots)).all()


def _has_shortcut(mode: Mode) -> bool:
    """After a fallback `block_step` gives one token, which `token_step` does more cheaply."""
    return bool(mode.fallback) and step_of(mode) is steps.block_step


def _fell_back(state: State) -> Array:
    return ~state.in_blocks & (state.cached == state.length - 1)


def _unless_finished(new: State, old: State) -> State:
    # A finished answer no longer needs its cache, and selecting one would copy it.
    keep = partial(jnp.where, old.running)
    return jax.tree.map(keep, new.updated(cache=()), old.updated(cache=())).updated(cache=new.cache)
