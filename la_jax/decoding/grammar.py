"""What an answer to one of our questions may say, as an automaton over its tokens.

    answer = (<ref> label </ref> (box+ | box* none))* <|im_end|>
    box    = <box> x1 y1 x2 y2 </box>, or <box> x y </box> if points were asked for
    none   = <box> None </box>

A label is one of those asked, or any words if the question names none. Where it can only be one,
the first boxes may come without it. The labels are data, so new ones compile nothing.
"""

from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from la_jax.config import Config, TokenIds
from la_jax.decoding.rules import Commit, is_coordinate, is_none, leading
from la_jax.processing.tokenizer import Tokenizer
from la_jax.prompts import Prompt, Query

_ROOT = 1  # of the labels' tree. Padding has the node 0.
_EDGES_PER_SLOT = 5  # one for each spelling, so that the table fits wherever the question does


class Phase(IntEnum):
    """What was read last."""

    START = 0
    IN_LABEL = 1
    LABEL = 2
    BOX_START = 3
    COORDINATE = 4
    NONE = 5
    BOX = 6
    LAST_BOX = 7  # of its label: `None`, or the box before a repeat


class Parse(NamedTuple):
    """How far an answer has come."""

    phase: Int[Array, ""]
    node: Int[Array, ""]  # in the labels' tree
    coordinates: Int[Array, ""]  # in the open box
    label: Int[Array, ""]  # the index of an asked label, or the hash of a free one
    unanswered: Bool[Array, " slots"]  # by a label's index
    needs_new_label: Bool[Array, ""]  # after one that was taken back


@struct.dataclass
class Grammar:
    """`la_jax.Grammar.of(config, tokenizer, prompt)` makes one for `generate` and `score`."""

    ids: TokenIds = struct.field(pytree_node=False)
    # The labels' spellings as a tree. An edge is a node, a token, the next node and a label.
    edges: Int[Array, "slots spellings 4"]
    labels: Int[Array, ""]  # how many were asked for; with none, they are free
    coordinates: Int[Array, ""]  # in each box: 4 or 2. With 0 any answer is valid.
    parse: Parse

    @classmethod
    def of(cls, config: Config, tokenizer: Tokenizer, prompt: Prompt, slots: int = 1) -> "Grammar":
        """On the host, with tables of at least `slots` rows."""
        query = prompt if isinstance(prompt, Query) and prompt.has_grammar else Query(())
        edges = _tree(query.labels, tokenizer, config.tokens.ref_end)
        slots = max(slots, len(query.labels), -(-len(edges) // _EDGES_PER_SLOT))
        table = np.zeros((slots * _EDGES_PER_SLOT, 4), np.int32)
        table[: len(edges)] = np.reshape(edges, (-1, 4))
        counts = np.int32(len(query.labels)), np.int32(query.coordinates)
        return cls._at_start(config.tokens, table.reshape(slots, _EDGES_PER_SLOT, 4), *counts)

    @classmethod
    def accepting_all(cls, ids: TokenIds, slots: int = 1) -> "Grammar":
        zero = np.int32(0)
        return cls._at_start(ids, np.zeros((slots, _EDGES_PER_SLOT, 4), np.int32), zero, zero)

    @classmethod
    def _at_start(cls, ids: TokenIds, edges: Any, labels: Any, coordinates: Any) -> "Grammar":
        zero: Any = np.int32(0)
        parse = Parse(zero, zero, zero, zero, np.arange(len(edges)) < labels, zero > 0)
        return cls(ids, edges, labels, coordinates, parse)

    @property
    def applies(self) -> Bool[Array, ""]:
        return self.coordinates > 0

    def at(self, parse: Parse) -> "Grammar":
        return self.replace(parse=parse)  # type: ignore[attr-defined]

    def is_at(self, *phases: Phase) -> Bool[Array, ""]:
        return (self.parse.phase == np.array(phases, np.int32)).any()

    @property
    def is_box_full(self) -> Bool[Array, ""]:
        """Then only `</box>` may follow."""
        has_all = self.is_at(Phase.COORDINATE) & (self.parse.coordinates >= self.coordinates)
        return self.applies & (has_all | self.is_at(Phase.NONE))

    def allows(self, token: Int[Array, ""]) -> Bool[Array, ""]:
        ids, (tokens, allowed) = self.ids, self._choices(mending=False)
        marks = ids.ref_start, ids.box_start, ids.box_end, ids.end, ids.null, ids.text_mask
        is_word = ~is_coordinate(token, ids) & (token != np.array([*marks, ids.image])).all()
        is_free = self.is_at(Phase.IN_LABEL) & (self.labels == 0) & is_word
        return ~self.applies | is_free | (allowed & (tokens == token)).any()

    def mended(self, token: Int[Array, ""], logits: Float[Array, " vocabulary"]) -> Int[Array, ""]:
        """The model's own token if it is valid, and else the likeliest that may replace it."""
        token = jnp.where(self.applies & (token == self.ids.null), self.ids.end, token)
        tokens, allowed = self._choices(mending=True)
        scores = jnp.maximum(logits[tokens], jnp.finfo(logits.dtype).min)  # even if a hook bans all
        best = tokens[jnp.where(allowed, scores, -jnp.inf).argmax()]
        return jnp.where(self.allows(token), token, best)

    def valid_part(self, commit: Commit, pick: Int[Array, ""]) -> Commit:
        """A step's tokens up to the first invalid one. If that is the first of all, `pick` alone.

        A block that starts inside a box gives nonsense, so single tokens finish an open one.
        """
        tokens = jnp.asarray(commit.tokens)
        begins = self.allows(tokens[0])
        tokens = tokens.at[0].set(jnp.where(begins, tokens[0], pick))

        def read(parse: Parse, token: Array) -> tuple[Parse, tuple[Array, Array]]:
            after = self.at(parse).after(token)
            is_open = after.is_at(Phase.BOX_START, Phase.COORDINATE, Phase.NONE)
            return after.parse, (self.at(parse).allows(token), is_open)

        is_valid, is_open = lax.scan(read, self.parse, tokens)[1]
        length = jnp.minimum(leading(is_valid), jnp.where(begins, commit.length, 1))
        length = jnp.minimum(length, leading(tokens != self.ids.end) + 1)
        kept = Commit(tokens, length, tokens[length - 1] == self.ids.end, ~is_open[length - 1])
        return jax.tree.map(lambda *each: jnp.where(self.applies, *each), kept, commit)

    def valid_until(self, tokens: Array, start: Array, end: Array) -> Int[Array, ""]:
        """The place of the first invalid token from `start` on, or `end`."""

        def goes_on(read: tuple[Parse, Array]) -> Array:
            return (read[1] < end) & self.at(read[0]).allows(tokens[read[1]])

        def read_one(read: tuple[Parse, Array]) -> tuple[Parse, Array]:
            return self.at(read[0]).after(tokens[read[1]]).parse, read[1] + 1

        return lax.while_loop(goes_on, read_one, (self.parse, start))[1]

    def after(self, token: Int[Array, ""]) -> "Grammar":
        """It follows an invalid token too, as best it can."""
        ids, parse, in_label = self.ids, self.parse, self.is_at(Phase.IN_LABEL)
        node, expected, following, label = self._edges()
        edge = ((node == parse.node) & (expected == token)).argmax()
        opens_label, opens_box = token == ids.ref_start, token == ids.box_start
        closes_label, closes_box = token == ids.ref_end, token == ids.box_end
        phases = {
            Phase.IN_LABEL: opens_label | (in_label & ~closes_label & ~opens_box),
            Phase.LABEL: closes_label,
            Phase.BOX_START: opens_box,
            Phase.COORDINATE: is_coordinate(token, ids),
            Phase.NONE: is_none(token, ids),
            Phase.LAST_BOX: closes_box & self.is_at(Phase.NONE),
            Phase.BOX: closes_box,
        }
        named = jnp.where(self.labels > 0, label[edge], parse.label * 1_000_003 + token)
        is_answered = closes_box & (jnp.arange(len(parse.unanswered)) == parse.label)
        return self.at(
            Parse(
                phase=jnp.select([*phases.values()], [*map(np.int32, phases)], parse.phase),
                node=jnp.where(opens_label, _ROOT, following[edge]),
                coordinates=jnp.where(opens_box, 0, parse.coordinates + 1),
                label=jnp.select([opens_label, in_label], [0, named], parse.label),
                unanswered=parse.unanswered & ~is_answered,
                needs_new_label=parse.needs_new_label & ~closes_label,
            )
        )

    def before_each(self, tokens: Int[Array, " tokens"]) -> Parse:
        return lax.scan(lambda at, token: (self.at(at).after(token).parse, at), self.parse, tokens)[
            1
        ]

    def as_if_absent(self, count: int) -> tuple[Int[Array, " count"], Int[Array, ""]]:
        """How the answer goes on if no further label is in the image, and for how many tokens."""
        ids, (node, token, _, label) = self.ids, self._edges()

        def guess(parse: Parse, _: None) -> tuple[Parse, Array]:
            at = self.at(parse)
            goes_on = (node == parse.node) & jnp.asarray(parse.unanswered)[label]
            edge = jnp.where(goes_on, label, len(label)).argmin()  # the first label, as it is spelt
            guesses = {
                Phase.LAST_BOX: jnp.where(parse.unanswered.any(), ids.ref_start, ids.end),
                Phase.IN_LABEL: jnp.where(goes_on.any(), token[edge], -1),
                Phase.LABEL: ids.box_start,
                Phase.BOX_START: ids.none,
                Phase.NONE: ids.box_end,
            }
            found = jnp.select([*map(at.is_at, guesses)], [*map(jnp.int32, guesses.values())], -1)
            return at.after(found).parse, found

        tokens = lax.scan(guess, self.parse, length=count)[1]
        return tokens.clip(0), leading((tokens >= 0) & (tokens != ids.end))

    def closed_if(self, repeats: Bool[Array, ""], took_label: Bool[Array, ""]) -> "Grammar":
        """After a box is taken back, perhaps with its label, the model would write it again."""
        phase = jnp.where(repeats, Phase.LAST_BOX.value, self.parse.phase)
        needs_new_label = jnp.where(repeats, took_label, self.parse.needs_new_label)
        return self.at(self.parse._replace(phase=phase, needs_new_label=needs_new_label))

    def _choices(self, mending: bool) -> tuple[Int[Array, " choices"], Bool[Array, " choices"]]:
        """Tokens, and which of them may come next, apart from a free label's words.

        A mend must invent nothing, and lose nothing. So it adds no box to a label's boxes, names
        only a label that lacks its answer, and ends the answer only when none does.
        """
        ids, parse, is_at = self.ids, self.parse, self.is_at
        is_free, lacks_answers = self.labels == 0, parse.unanswered.any()
        only_new = parse.needs_new_label | (mending & ~is_free)
        node, token, _, label = self._edges()
        goes_on = is_at(Phase.IN_LABEL) & (node == parse.node)
        goes_on_anew = goes_on & jnp.asarray(parse.unanswered)[label]

        between = is_at(Phase.START, Phase.BOX, Phase.LAST_BOX)
        further_box = is_at(Phase.BOX) | (is_at(Phase.START) & (self.labels <= 1))
        is_early = lacks_answers & (mending | is_at(Phase.START))
        # An end in a label that could only be an answered one has the guard take that label back.
        gives_up_label = is_at(Phase.IN_LABEL) & ~is_free & ~goes_on_anew.any()
        marks = [
            (ids.ref_start, between & (lacks_answers | ~only_new)),
            (ids.ref_end, is_at(Phase.IN_LABEL) & is_free),
            (ids.box_start, is_at(Phase.LABEL) | (further_box & (not mending))),
            *((none, is_at(Phase.BOX_START)) for none in ids.nones),
            (ids.box_end, self.is_box_full),
            (ids.end, (between & ~is_early) | gives_up_label),
        ]
        numbers = np.arange(ids.coord_start, ids.coord_end + 1)
        takes_number = is_at(Phase.BOX_START, Phase.COORDINATE) & ~self.is_box_full
        tokens = np.array([mark for mark, _ in marks]), numbers, token
        allowed = (
            jnp.stack([is_allowed for _, is_allowed in marks]),
            jnp.full(len(numbers), takes_number),
            jnp.where(only_new, goes_on_anew, goes_on),
        )
        return jnp.concatenate(tokens, dtype=jnp.int32), jnp.concatenate(allowed)

    def _edges(self) -> Int[Array, "4 edges"]:
        return jnp.asarray(self.edges).reshape(-1, 4).T


def _spellings(label: str) -> list[str]:
    """The forms in which a model may repeat a label. The parser takes them all for the same."""
    words = label.replace("_", " ")
    return list(dict.fromkeys([label, f" {label}", words, words.lower(), words.capitalize()]))


def _tree(labels: tuple[str, ...], tokenizer: Tokenizer, end: int) -> list[tuple[int, ...]]:
    """A spelling that fits two labels belongs to the first that has it exactly, or else at all."""
    owners = {form: at for at, label in [*enumerate(labels)][::-1] for form in _spellings(label)}
    owners |= {label: at for at, label in [*enumerate(labels)][::-1]}
    nodes: dict[tuple[int, int], int] = {}
    edges = []
    for form, owner in owners.items():
        node = _ROOT
        for token in *tokenizer.encode(form, markup=()), end:
            following = nodes.setdefault((node, token), _ROOT + 1 + len(nodes))
            edges.append((node, token, following, owner))
            node = following
    return list(dict.fromkeys(edges))
