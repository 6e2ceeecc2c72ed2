"""Parallel Box Decoding's rules: from a block's six distributions to the tokens to commit."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from la_jax.config import TokenIds
from la_jax.modes import Fallback

Block = Int[Array, " 6"]

_RUN = 128  # tokens


class Commit(NamedTuple):
    """The first `length` of `tokens` join the answer."""

    tokens: Block
    length: Int[Array, ""]
    ends: Bool[Array, ""]  # the answer is complete
    in_blocks: Bool[Array, ""]  # the next step is a block step


def is_coordinate(tokens: Array, ids: TokenIds) -> Array:
    return (ids.coord_start <= tokens) & (tokens <= ids.coord_end)


def is_none(token: Int[Array, ""], ids: TokenIds) -> Bool[Array, ""]:
    return (token == jnp.array(ids.nones)).any()


def candidates(
    p: Float[Array, "6 vocabulary"],
    picks: Block,
    ids: TokenIds,
    *,
    fallback: Fallback | None,
    guard: bool,
) -> Block:
    """Read the block as an empty box, a box, a label, or else as its six picks."""
    top_p, top = likeliest(p, 5)
    coordinate = (top_p > 0) & is_coordinate(top, ids)  # filtered-out tokens count for nothing
    word = (top_p > 0) & ~is_coordinate(top, ids)

    nones = jnp.array(ids.nones)
    none = nones[p[1, nones].argmax()]
    empty = jnp.array([ids.box_start, none, ids.box_end, ids.null, ids.null, ids.null])
    p_empty = p[jnp.arange(5), empty[:5]]
    is_empty = (p_empty[0] >= 0.7) & (p_empty[1:] > jnp.array([0.2, 0.2, 0.1, 0.1])).all()

    options, allowed = top[1:5, :4], coordinate[1:5, :4]
    corners = _first(options, allowed)
    if fallback:
        corners = jnp.where(doubtful(top_p, top, ids, fallback)[1:5], ids.null, corners)
    box = jnp.hstack([ids.box_start, corners, ids.box_end])
    closes = p[5, ids.box_end] + p[5, ids.null] + p[5, ids.end] >= 0.2
    is_box = closes & allowed.any(axis=1).all()
    if guard:  # without this, "I am done" can be read as a box
        is_box &= top[0, 0] == ids.box_start

    label = jnp.hstack([ids.ref_start, _first(top[1:], word[1:])])
    is_label = (p[0, ids.ref_start] >= 0.6) & word[1:].any(axis=1).all()

    return jnp.select([is_empty, is_box, is_label], [empty, box, label], picks)


def doubtful(top_p: Array, top: Array, ids: TokenIds, fallback: Fallback) -> Bool[Array, " 6"]:
    """Whether the likeliest coordinate of each place is unsure, and has rivals far from it."""
    top_p, top = top_p[:, :4], top[:, :4]
    allowed = (top_p > 0) & is_coordinate(top, ids)
    highest = top.max(axis=1, where=allowed, initial=ids.coord_start)
    lowest = top.min(axis=1, where=allowed, initial=ids.coord_end)
    return (_first(top_p, allowed) < fallback.probability) & (highest - lowest > fallback.spread)


def commit_block(c: Block, ids: TokenIds, *, falls_back: bool) -> Commit:
    """How many of the candidates to keep, and what comes next."""
    ends = (c[0] == ids.null) | (c[0] == ids.end)
    opens = c[0] == ids.box_start
    coordinates = leading(is_coordinate(c[1:5], ids))
    empty = opens & is_none(c[1], ids)
    whole = opens & ((coordinates == 2) | (coordinates == 4)) & (c[coordinates + 1] == ids.box_end)
    broken = opens & ~empty & ~whole

    words = leading(c != ids.null)
    words -= (words >= 2) & (c[words - 1] == ids.ref_end) & (c[words - 2] == ids.ref_end)

    count = jnp.select(
        [ends, empty, whole, broken],
        [1, 3, coordinates + 2, coordinates + 1 if falls_back else 6],
        words,
    )
    tokens = jnp.select([ends, empty], [c.at[0].set(ids.end), c.at[2].set(ids.box_end)], c)
    return Commit(tokens, count, ends, in_blocks=~(broken & falls_back))


def commit_token(token: Int[Array, ""], ids: TokenIds, *, falls_back: bool) -> Commit:
    """A token step. After a fallback it only finishes a box; anything else ends the answer."""
    closes = token == ids.box_end
    in_box = closes | is_coordinate(token, ids) | is_none(token, ids)
    ends = ~in_box if falls_back else token == ids.end
    return Commit(jnp.full(6, token), jnp.int32(1), ends, in_blocks=closes & falls_back)


def unit_length(tokens: Any, ids: TokenIds) -> Any:
    """How many of six tokens, in JAX or NumPy, a block is taught: up to a box's or label's end."""
    closes = (tokens == ids.box_end) | (tokens == ids.ref_end) | (tokens == ids.end)
    return 1 + ((closes[:-1] | (tokens[1:] == ids.end)).cumsum() == 0).sum()


def units(answer: Sequence[int], ids: TokenIds, start: int = 0) -> Iterator[range]:
    """The places in a known answer that each block should give."""
    padded = np.array([*answer, *[ids.end] * 6])
    while start < len(answer):
        yield (unit := range(start, start + int(unit_length(padded[start : start + 6], ids))))
        start = unit.stop


def likeliest(p: Float[Array, "tokens vocabulary"], k: int) -> tuple[Array, Array]:
    """`lax.top_k`, which XLA may turn into a sort, so only over the k runs with the best tokens."""
    runs = max(-(-p.shape[1] // _RUN), k)
    padded = jnp.pad(p, [(0, 0), (0, runs * _RUN - p.shape[1])], constant_values=-1)
    best_runs = lax.top_k(padded.reshape(len(p), runs, _RUN).max(axis=-1), k)[1].sort()
    tokens = (_RUN * best_runs[..., None] + jnp.arange(_RUN)).reshape(len(p), -1)
    top_p, places = lax.top_k(jnp.take_along_axis(padded, tokens, axis=1), k)
    return top_p, jnp.take_along_axis(tokens, places, axis=1)


def leading(flags: Bool[Array, " n"]) -> Int[Array, ""]:
    """How many flags are set before the first that is not."""
    return jnp.where(flags, len(flags), jnp.arange(len(flags))).min()


def _first(values: Array, allowed: Array) -> Array:
    return jnp.take_along_axis(values, allowed.argmax(axis=1, keepdims=True), axis=1)[:, 0]
