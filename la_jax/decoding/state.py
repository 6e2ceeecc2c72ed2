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

from la_jax.config import Config, TokenIds
from la_jax.decoding.rules import Commit, is_coordinate
from la_jax.model.qwen2 import KVCache
from la_jax.modes import Mode

BLOCK = Config.block_size
STEP_SLOTS = 2 * BLOCK  # a step writes at most this far past the end of the sequence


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
    last_box: Int[Array, " 4"]  # the coordinates of the latest box since the latest label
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
    mode: Mode, cache: KVCache, tokens: Array, length: ArrayLike, budget: ArrayLike, key: Array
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
        last_box=jnp.full(4, -1, jnp.int32),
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
    length, last_box, repeats = state.length + commit.length, state.last_box, jnp.array(False)
    if method.guard:
        length, last_box, repeats = _drop_repeat(state, record.token, length, method.config.tokens)
    broken = (jnp.isnan(p) & (jnp.arange(BLOCK) < commit.length)).any()
    stop = jnp.select(
        [broken, repeats, commit.ends, length >= state.limit],
        [Stop.NOT_FINITE.value, Stop.REPETITION.value, Stop.END.value, Stop.LENGTH.value],
        Stop.RUNNING.value,
    )
    return state.updated(
        record=record,
        length=length,
        last_box=last_box,
        in_blocks=commit.in_blocks,
        steps=state.steps + 1,
        stop=stop.astype(jnp.int32),
    )


def _drop_repeat(
    state: State, tokens: Array, length: Array, ids: TokenIds
) -> tuple[Array, Array, Array]:
    """The guard: cut the answer before a box or point that equals the one just before it."""

    def read(last: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        kept, last_box, repeats = carry
        tail = lax.dynamic_slice(tokens, (last - 5,), (6,))
        numbers = is_coordinate(tail[1:5], ids)
        is_box = (tail[0] == ids.box_start) & numbers.all()
        is_point = (tail[2] == ids.box_start) & numbers[2:].all()
        start = last - jnp.where(is_box, 5, 3)
        closes = (tail[5] == ids.box_end) & (is_box | is_point) & (start >= state.prompt_length)
        box = jnp.where(is_box, tail[1:5], tail[1:5].at[:2].set(-1))
        first_repeat = closes & (box == last_box).all() & ~repeats
        last_box = jnp.select([closes, tail[5] == ids.ref_start], [box, -1], last_box)
        return jnp.where(first_repeat, start, kept), last_box, repeats | first_repeat

    return lax.fori_loop(state.length, length, read, (length, state.last_box, jnp.array(False)))
