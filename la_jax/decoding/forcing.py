"""The probability of each token of a given answer, as a mode's steps would have met it.

A step sees only the tokens before it, so one forward pass holds them all: the sequence, read
causally, and after it a block for each place where a block step may start.

    input     the sequence's tokens          block 0    block 1    …
    sees      what precedes them             the sequence up to its start, and itself

Where the model's own block gives the answer's next tokens, it is committed as in decoding.
Elsewhere the answer's next box or label stands in for it, and falls back at a doubtful coordinate.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from la_jax.decoding import rules, steps
from la_jax.decoding.grammar import Parse
from la_jax.decoding.loop import step_of
from la_jax.decoding.sampling import Sampling, filtered
from la_jax.decoding.state import BLOCK, Method, State
from la_jax.errors import EditError
from la_jax.model.composite import LocateAnything
from la_jax.model.qwen2 import KVCache
from la_jax.modes import Mode
from la_jax.ops.hook_points import reading
from la_jax.ops.masks import causal, padding_unless
from la_jax.source import functions_digest

PIN = "bc76fac45368f3ed"  # of the steps that this file agrees with

_BLOCKS_AT_ONCE = 8  # whose logits exist at a time, or as many tokens' as they have


class Forced(NamedTuple):
    """For each place in the answer. Past its end, and past a missing block, they mean nothing."""

    log_probabilities: Float[Array, " room"]
    drawn: Float[Array, " room"]  # the same as a token step draws them, after the sampling filters
    starts_step: Bool[Array, " room"]
    from_block: Bool[Array, " room"]
    is_forced: Bool[Array, " room"]  # a `</box>` that needs no step
    lacks_block: Bool[Array, " room"]  # a block step starts here, but `starts` did not say so


class _Block(NamedTuple):
    log_probabilities: Float[Array, " 6"]
    length: Int[Array, ""]
    in_blocks: Bool[Array, ""]


def takes_blocks(mode: Mode) -> bool:
    """Whether tokens get their probabilities from blocks. A verified draft's do not."""
    known = steps.token_step, steps.block_step, steps.verified_step
    if step_of(mode) not in known:
        raise EditError(
            "An answer cannot be forced through a step of your own: "
            "use a mode with token_step, block_step or verified_step."
        )
    feeding = steps.uncached_inputs, steps.uncached_and_block_inputs
    keeping = steps.commit_of_block, steps.append_closing
    if (found := functions_digest((*known, *feeding, *keeping))) != PIN:
        raise EditError(
            "The decoding steps were changed, so a forced answer may not follow them: "
            f"make decoding/forcing.py agree with them, and set its PIN to {found}."
        )
    return step_of(mode) is steps.block_step


def force(
    model: LocateAnything,
    method: Method,
    sampling: Sampling,
    state: State,
    starts: Int[Array, " blocks"],
    inputs: int,
    room: int,
) -> tuple[Forced, KVCache]:
    """`state` has the answer in its record, up to its `length`. It is fed as `inputs` tokens from
    `cached` on. `starts` are places in the answer, or -1, and `room` is the most that it may have.
    """
    tokens, first = state.record.token, state.prompt_length
    slots = state.cached + jnp.arange(inputs)
    fed = [steps.StepInputs(tokens[slots], slots, causal(slots, state.length - 1))]

    def block_at(start: Array, index: Array) -> steps.StepInputs:
        first_slot = state.cached + inputs + BLOCK * index
        block = steps.block_inputs(
            method.config, tokens[first + start - 1], first + start, first_slot
        )
        return block._replace(mask=padding_unless(start >= 0, block.mask))

    if len(starts):
        blocks = jax.vmap(block_at)(starts, jnp.arange(len(starts)))
        fed.append(jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:]), blocks))
    with reading(tokens, first):
        whole = jax.tree.map(lambda *parts: jnp.concatenate(parts), *fed)
        hidden, after = steps.forward(model, state, whole)

    @jax.checkpoint
    def of_token(place: Array) -> tuple[Array, ...]:
        x = jnp.where(place < state.length, hidden[place - 1 - state.cached], 0)
        logits = steps.predict(model, x[None], state, place[None], jnp.array([False]))
        both = logits, filtered(logits, tokens, place[None], sampling)
        return tuple(jax.nn.log_softmax(each[0])[tokens[place]] for each in both)

    @jax.checkpoint
    def of_block(block: tuple[Array, Array, Parse]) -> _Block:
        x, length, parse = block
        guard = state.guard and state.guard._replace(grammar=state.guard.grammar.at(parse))
        there = state.updated(guard=guard)
        return _read_block(model, method, sampling, there, x, length)

    singly, drawn = lax.map(of_token, first + jnp.arange(room), batch_size=BLOCK * _BLOCKS_AT_ONCE)
    if not len(starts):
        never = jnp.zeros(room, bool)
        return Forced(singly, drawn, ~never, never, never, never), after.cache
    answer = tokens[first + jnp.arange(room)]
    parses, must_close = None, jnp.zeros(room, bool)
    if state.guard is not None:
        grammar = state.guard.grammar
        before = grammar.before_each(answer)
        parses = jax.tree.map(lambda field: field[starts], before)
        must_close = jax.vmap(lambda at: grammar.at(at).is_box_full)(before)
        must_close &= (answer == grammar.ids.box_end) & (
            first + jnp.arange(room) + 1 < state.length
        )
    each = hidden[inputs:].reshape(len(starts), BLOCK, -1), first + starts, parses
    blocks = lax.map(of_block, each, batch_size=_BLOCKS_AT_ONCE)
    forced = _walk(method, answer, must_close, singly, starts, blocks)
    return forced._replace(drawn=drawn), after.cache


def _read_block(
    model: LocateAnything, method: Method, sampling: Sampling, state: State, x: Array, length: Array
) -> _Block:
    ids, fallback, index = method.config.tokens, method.mode.fallback, jnp.arange(BLOCK)
    wanted, is_left = state.record.token[length + index], length + index < state.length
    rows = jnp.full(BLOCK, length), jnp.full(BLOCK, True)
    logits = steps.predict(model, x, state, *rows)
    scores, picks = lax.stop_gradient(steps.choose(logits, state, *rows, sampling))
    p, own = jax.nn.softmax(scores), steps.commit_of_block(method, state, scores, picks)
    given = jnp.where(is_left & (index < rules.unit_length(wanted, ids)), wanted, ids.null)
    if fallback:
        in_doubt = rules.doubtful(*rules.likeliest(p, 4), ids, fallback)
        is_corner = (wanted[0] == ids.box_start) & rules.is_coordinate(wanted, ids)
        given = jnp.where(is_corner & in_doubt, ids.null, given)
    agrees = ((own.tokens == wanted) | (index >= own.length) | ~is_left).all()
    stand_in = rules.commit_block(given, ids, falls_back=bool(fallback))
    kept = jax.tree.map(lambda *each: jnp.where(agrees, *each), own, stand_in)
    return _Block(jax.nn.log_softmax(logits)[index, wanted], kept.length, kept.in_blocks)


def _walk(
    method: Method, answer: Array, must_close: Array, singly: Array, starts: Array, blocks: _Block
) -> Forced:
    """Take the steps in order, each token from its block or, after a fallback, on its own."""

    def take(carry: Any, place: Array) -> tuple[Any, Forced]:
        block, offset, left, in_blocks = carry
        is_new = left == 0
        opens, from_block = is_new & in_blocks, ~is_new | in_blocks
        is_forced = ~from_block & must_close[place] & (offset + 1 < BLOCK)
        block = jnp.where(opens, (starts == place).argmax(), block)
        offset, left = (
            jnp.where(is_new, 0, offset + 1),
            jnp.where(opens, blocks.length[block], left),
        )
        alone = rules.commit_token(answer[place], method.config.tokens, falls_back=True)
        in_blocks = jnp.where(from_block, blocks.in_blocks[block], alone.in_blocks)
        log_p = jnp.where(from_block, blocks.log_probabilities[block, offset], singly[place])
        log_p, lacks_block = jnp.where(is_forced, 0, log_p), opens & (starts[block] != place)
        found = Forced(log_p, log_p, is_new & ~is_forced, from_block, is_forced, lacks_block)
        return (block, offset, jnp.maximum(left - 1, 0), in_blocks), found

    zero = jnp.int32(0)
    return lax.scan(take, (zero, zero, zero, jnp.array(True)), jnp.arange(len(answer)))[1]
