"""The guard's memory of an answer, and how it takes back a box that repeats an earlier one."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from la_jax.config import TokenIds
from la_jax.decoding.grammar import Grammar, Phase
from la_jax.decoding.rules import is_coordinate, is_none


class Guard(NamedTuple):
    grammar: Grammar
    boxes: Int[Array, "slots 5"]  # at each </box>: its label and its corners. Elsewhere zeros.
    has_repeated: Bool[Array, ""]

    @classmethod
    def of(cls, grammar: Grammar, slots: int) -> "Guard":
        return cls(grammar, jnp.zeros((slots, 5), jnp.int32), jnp.array(False))


class Review(NamedTuple):
    """The answer is kept up to `length`. A repeat reached from there up to `read`."""

    guard: Guard
    length: Int[Array, ""]
    read: Int[Array, ""]

    @property
    def repeats(self) -> Bool[Array, ""]:
        return self.length < self.read


def review(guard: Guard, tokens: Array, prompt_length: Array, start: Array, end: Array) -> Review:
    """Read a step's tokens, from `start` up to `end`, as far as the first repeat.

    That is a box or point that its label has already. Without a grammar, labels cannot be trusted,
    so only the boxes since the latest one count.
    """
    ids, slots = guard.grammar.ids, jnp.arange(len(tokens))

    def read(so_far: Review) -> Review:
        (grammar, boxes, has_repeated), place = so_far.guard, so_far.read
        label_start = slots.max(where=(tokens == ids.ref_start) & (slots < place), initial=0)
        size, corners = _box_that_ends(lax.dynamic_slice(tokens, (place - 5,), (6,)), ids)
        box_start = place + 1 - size
        is_box = (size > 0) & (box_start >= prompt_length) & (grammar.applies | (size > 3))
        box = jnp.append(jnp.where(grammar.applies, grammar.parse.label, label_start), corners)

        gives_up = grammar.applies & grammar.is_at(Phase.IN_LABEL) & (tokens[place] == ids.end)
        repeats = gives_up | (is_box & (boxes == box).all(axis=1).any())
        takes_label = gives_up | (grammar.applies & (tokens[box_start - 1] == ids.ref_end))
        after = grammar.after(tokens[place]).closed_if(repeats, takes_label)
        length = jnp.select([~repeats, takes_label], [place + 1, label_start], box_start)
        boxes = boxes.at[place].set(jnp.where(is_box, box, 0))
        return Review(Guard(after, boxes, has_repeated | repeats), length, place + 1)

    return lax.while_loop(lambda r: (r.read < end) & ~r.repeats, read, Review(guard, start, start))


def _box_that_ends(tail: Int[Array, " 6"], ids: TokenIds) -> tuple[Array, Int[Array, " 4"]]:
    """The tokens that the box, point or `None` at the end takes, if any, and what identifies it."""
    numbers = is_coordinate(tail[1:5], ids)
    opens = (tail == ids.box_start) & (tail[5] == ids.box_end)
    is_box, is_point = opens[0] & numbers.all(), opens[2] & numbers[2:].all()
    size = jnp.select([is_box, is_point, opens[3] & is_none(tail[4], ids)], [6, 4, 3], 0)
    # The parser sorts a box's corners, so their order makes no new box.
    corners = jnp.append(jnp.minimum(tail[1:3], tail[3:5]), jnp.maximum(tail[1:3], tail[3:5]))
    return size, jnp.select([is_box, is_point], [corners, tail[1:5].at[:2].set(-1)], -1)
