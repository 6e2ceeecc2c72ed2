"""One answer in the making, and how tokens join it."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from la_jax.config import Config
from la_jax.decoding.grammar import Grammar
from la_jax.decoding.guard import Guard, review
from la_jax.decoding.rules import Commit
from la_jax.model.qwen2 import KVCache
from la_jax.modes import Mode

BLOCK = Config.block_size
STEP_SLOTS = 2 * BLOCK  # a step writes at most this far past the end of the sequence
FORCED = -1  # the source of a token that the grammar left no choice about


class Stop(IntEnum):
    RUNNING = 0
    END = 1
    LENGTH = 2
    REPETITION = 3
    NOT_FINITE = 4


@dataclass(frozen=True)
class Method:
    """All that changes the compiled step."""

    config: Config
    mode: Mode
    guard: bool

    def grammar(self, given: Grammar | None) -> Grammar | None:
        """For `begin`. The guard watches a prompt that has no grammar too."""
        return (given or Grammar.accepting_all(self.config.tokens)) if self.guard else None


class Record(NamedTuple):
    """For each token: what it is, how likely it was, and which input of which step chose it."""

    token: Int[Array, " slots"]
    probability: Float[Array, " slots"]  # before any sampling filter
    step: Int[Array, " slots"]
    source: Int[Array, " slots"]  # counted among the tokens that the step fed


@struct.dataclass
class State:
    cache: KVCache
    record: Record  # of the prompt, the answer, and then any draft
    prompt_length: Int[Array, ""]
    limit: Int[Array, ""]  # no step starts from a sequence this long
    length: Int[Array, ""]
    cached: Int[Array, ""]  # tokens whose keys and values are in the cache
    drafted: Int[Array, ""]  # tokens past `length` that wait to be verified
    in_blocks: Bool[Array, ""]
    guard: Guard | None
    steps: Int[Array, ""]
    stop: Int[Array, ""]
    key: UInt32[Array, " key"]

    @property
    def running(self) -> Bool[Array, ""]:
        return self.stop == Stop.RUNNING

    @property
    def slots(self) -> int:
        return self.record.token.shape[-1]

    def updated(self, **changes: Any) -> "State":
        return self.replace(**changes)  # type: ignore[attr-defined]


def begin(
    mode: Mode,
    cache: KVCache,
    tokens: Array,
    length: ArrayLike,
    budget: ArrayLike,
    key: Array,
    grammar: Grammar | None,  # None turns the guard off
) -> State:
    """The state before the first step. The cache must hold the prompt up to its last token."""
    zero, length = jnp.int32(0), jnp.asarray(length, jnp.int32)
    blank = jnp.zeros(len(tokens), jnp.int32)
    return State(
        cache=cache,
        record=Record(tokens, blank.astype(jnp.float32), blank, blank),
        prompt_length=length,
        limit=length + budget,
        length=length,
        cached=length - 1,
        drafted=zero,
        in_blocks=jnp.array(mode.blocks),
        guard=None if grammar is None else Guard.of(grammar, len(tokens)),
        steps=zero,
        stop=zero,
        key=jax.random.key_data(key),
    )


def append(method: Method, state: State, commit: Commit, p: Array, sources: Array) -> State:
    """Add a step's tokens, their probabilities and their sources, and decide whether to go on."""
    added = Record(commit.tokens, p, jnp.full(BLOCK, state.steps), sources)
    record = jax.tree.map(
        lambda old, new: lax.dynamic_update_slice(old, new.astype(old.dtype), (state.length,)),
        state.record,
        added,
    )
    length, limit, guard = state.length + commit.length, state.limit, state.guard
    ends, repeats = commit.ends, jnp.array(False)
    if guard is not None:
        seen = review(guard, record.token, state.prompt_length, state.length, length)
        guard, length = seen.guard, seen.length
        limit -= seen.read - length  # what is taken back counts, so that every answer ends
        # Only a grammar can steer the model away from what it has just repeated.
        ends = jnp.where(seen.repeats, ~guard.grammar.applies, ends)
        repeats = guard.has_repeated
    broken = (jnp.isnan(p) & (jnp.arange(BLOCK) < commit.length)).any()
    stop = jnp.select(
        [broken, ends & repeats, ends, length >= limit],
        [Stop.NOT_FINITE.value, Stop.REPETITION.value, Stop.END.value, Stop.LENGTH.value],
        Stop.RUNNING.value,
    )
    return state.updated(
        record=record,
        length=length,
        limit=limit,
        cached=jnp.minimum(state.cached, length - 1),
        guard=guard,
        in_blocks=commit.in_blocks,
        steps=state.steps + 1,
        stop=stop.astype(jnp.int32),
    )
