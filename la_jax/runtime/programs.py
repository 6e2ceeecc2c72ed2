"""The compiled stages. Lengths, grids and sampling settings are traced; only buckets compile."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array

from la_jax.decoding import forcing, loop
from la_jax.decoding.generate import item_key
from la_jax.decoding.grammar import Grammar
from la_jax.decoding.guard import review
from la_jax.decoding.sampling import Sampling
from la_jax.decoding.state import Method, State, begin
from la_jax.model.composite import ImageTokens, LocateAnything, encoded
from la_jax.model.qwen2 import KVCache, LayerCache
from la_jax.modes import Mode
from la_jax.ops.hook_points import Predicting, processed, reading
from la_jax.ops.weights import Params
from la_jax.runtime.definition import program

BATCH_AXIS = "batch"


@program(result_like=lambda config, params, patches, grid: patches)
def encode_image(model: LocateAnything, params: Params, patches: Array, grid: Array) -> ImageTokens:
    return encoded(model.bind({"params": params}), patches, grid)


class Opening(NamedTuple):
    """The start of a cache. Its first `length` slots hold the tokens before any image."""

    cache: KVCache
    length: ArrayLike


@program(
    result_like=lambda config, *each: ((LayerCache._make("kv"),) * config.language.layers, each[-1])
)
def prefill_image(
    model: LocateAnything,
    params: Params,
    token_ids: Array,
    image_tokens: Array,
    end: ArrayLike,
    opening: Opening | None,
) -> tuple[KVCache, Opening | None]:
    """The keys and values of the prompt up to `end`: the image, and perhaps a query.

    The tokens that `opening` holds are not read again, and the next image's opening is given too.
    """
    bound = model.bind({"params": params})
    if opening is None:
        return bound.prefill(token_ids, image_tokens, None, 0, end)[1], None
    room, rest = len(opening.cache[0].keys), jnp.roll(token_ids, -jnp.asarray(opening.length))
    cache = with_slots(opening.cache, len(token_ids) + room)
    cache = bound.prefill(rest, image_tokens, cache, opening.length, end)[1]
    length = jnp.minimum((token_ids == model.config.tokens.image).argmax(), room)
    return with_slots(cache, len(token_ids)), Opening(with_slots(cache, room), length)


@program(donated=["cache"], result_like=lambda config, params, token_ids, cache, *_: cache)
def prefill_query(
    model: LocateAnything,
    params: Params,
    token_ids: Array,
    cache: KVCache,
    first_slot: ArrayLike,
    end: ArrayLike,
    prompt: Array,
    image_tokens: Array | None = None,  # of the images in the query, if it has any
) -> KVCache:
    """Add the keys and values of the query, which is `prompt` from `first_slot` up to `end`."""
    with reading(prompt, end):
        bound = model.bind({"params": params})
        return bound.prefill(token_ids, image_tokens, cache, first_slot, end)[1]


@program()
def both_towers(model: LocateAnything, params: Params) -> tuple[Array, Array]:
    """The least that meets every activation. It is only ever traced."""
    vision, bound = model.config.vision, model.bind({"params": params})
    side, ids = vision.merge_size, jnp.zeros(2, jnp.int32)
    patches = jnp.zeros((2 * side**2, 3 * vision.patch_size**2))
    logits = bound.language.logits(bound.prefill(ids)[0])
    rows = Predicting(ids, 1, ids + 1, ids - 1)
    return bound.encode_image(patches, jnp.array([side, 2 * side])), processed(logits, rows)


@program(static=["mode"])
def first_state(
    _: LocateAnything,
    mode: Mode,
    tokens: Array,
    grammar: Grammar | None,
    length: Array,
    budget: Array,
    seed: Array,
    index: Array,
) -> State:
    """The state before the first step, still without its cache."""
    return begin(mode, (), tokens, length, budget, item_key(seed, index), grammar)


@program(donated=["state"])
def reviewed(
    _: LocateAnything, state: State, prompt_length: Array, probabilities: Array
) -> tuple[State, Array]:
    """With the tokens from `prompt_length` on as the answer's, and how many of them are valid."""
    tokens, guard, valid = state.record.token, state.guard, state.length
    if guard is not None:
        seen = review(guard, tokens, prompt_length, prompt_length, state.length)
        valid = jnp.minimum(seen.length, guard.grammar.valid_until(tokens, prompt_length, valid))
        guard = seen.guard
    record = state.record._replace(probability=probabilities)
    new = state.updated(prompt_length=prompt_length, record=record, guard=guard)
    return new, valid - prompt_length


@program(static=["method", "inputs", "room"])
def force(
    model: LocateAnything,
    params: Params,
    method: Method,
    inputs: int,
    room: int,
    sampling: Sampling,
    state: State,
    starts: Array,
) -> tuple[forcing.Forced, KVCache]:
    bound = model.bind({"params": params})
    return forcing.force(bound, method, sampling, state, starts, inputs, room)


@program(
    static=["method", "mesh", "fell_back"], donated=["state"], result_like=lambda *each: each[-2]
)
def decode(
    model: LocateAnything,
    params: Params,
    method: Method,
    mesh: Mesh | None,
    fell_back: bool,
    sampling: Sampling,
    state: State,
    max_steps: ArrayLike | None,
) -> State:
    """Advance one answer or a batch. With a mesh, each device loops over its own answers."""

    def advance(params: Params, sampling: Sampling, state: State, most: ArrayLike | None) -> State:
        return loop.advance(model, params, method, sampling, state, most, fell_back)

    if mesh is None:
        return advance(params, sampling, state, max_steps)
    shared, split = PartitionSpec(), PartitionSpec(BATCH_AXIS)
    specs = shared, split, split, shared
    on_mesh = jax.shard_map(advance, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)
    return on_mesh(params, sampling, state, max_steps)


@jax.jit(static_argnums=(1, 2))
def with_slots(arrays: Params, slots: int, axis: int = 0) -> Params:
    """A copy of a cache, a record or a guard, cut or padded to this many slots."""

    def fit(array: Array) -> Array:
        edges = [(0, slots - size if at == axis else 0, 0) for at, size in enumerate(array.shape)]
        return lax.pad(array, jnp.zeros((), array.dtype), edges)

    return jax.tree.map(fit, arrays)


@jax.jit(static_argnums=1)
def repeated(state: State, size: int) -> State:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape)), state)


@jax.jit(donate_argnums=0)
def put_entry(batch: State, entry: ArrayLike, state: State) -> State:
    return jax.tree.map(
        lambda xs, x: lax.dynamic_update_index_in_dim(xs, x, entry, 0), batch, state
    )


@jax.jit
def take_entry(batch: State, entry: ArrayLike) -> State:
    return jax.tree.map(lambda xs: lax.dynamic_index_in_dim(xs, entry, keepdims=False), batch)
