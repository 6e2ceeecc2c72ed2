"""The compiled stages. Lengths, grids and sampling settings are traced; only buckets compile."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from la_jax.config import Config, Mode
from la_jax.decoding import loop
from la_jax.decoding.generate import item_key
from la_jax.decoding.sampling import Sampling
from la_jax.decoding.state import Method, State, begin
from la_jax.model.composite import LocateAnything
from la_jax.model.qwen2 import Cache
from la_jax.ops.masks import causal, only_for
from la_jax.ops.weights import Params

BATCH_AXIS = "batch"


@jax.jit(static_argnums=0)
def see(
    config: Config, params: Params, patches: Array, grid: Array
) -> Float[Array, "tokens width"]:
    return LocateAnything(config).bind({"params": params}).see(patches, grid)


@jax.jit(static_argnums=0)
def prefill_image(
    config: Config,
    params: Params,
    token_ids: Int[Array, " rows"],
    image_vectors: Array,
    end: ArrayLike,
) -> Cache:
    """The keys and values of the prompt up to the query, which starts at `end`."""
    model, slots = LocateAnything(config).bind({"params": params}), jnp.arange(len(token_ids))
    visible = only_for(causal(slots), slots < end)
    return model.language(model.embed(token_ids, image_vectors), visible=visible)[1]


@jax.jit(static_argnums=(0, 1), donate_argnums=3)
def prefill_query(
    config: Config,
    rows: int,
    params: Params,
    cache: Cache,
    tokens: Array,
    first: Array | int,
    end: ArrayLike,
) -> Cache:
    """Add the keys and values of the tokens from `first` up to `end`, padded to `rows`."""
    language = LocateAnything(config).bind({"params": params}).language
    slots = first + jnp.arange(rows)
    visible = only_for(causal(slots), slots < end)
    return language(language.embed(tokens[slots]), cache, first, visible=visible)[1]


@jax.jit(static_argnums=0)
def first_state(
    mode: Mode, tokens: Array, length: Array, budget: Array, seed: Array, index: Array
) -> State:
    """The state before the first step, still without its cache."""
    return begin(mode, (), tokens, length, budget, item_key(seed, index))


@jax.jit(static_argnums=(0, 1), donate_argnums=4)
def decode(
    method: Method,
    mesh: Mesh | None,
    params: Params,
    sampling: Sampling,
    state: State,
    max_steps: ArrayLike,
) -> State:
    """Advance one answer or a batch. With a mesh, each device loops over its own rows."""
    advance = partial(loop.advance, method)
    if mesh is not None:
        shared, rows = PartitionSpec(), PartitionSpec(BATCH_AXIS)
        specs = shared, shared, rows, shared
        advance = jax.shard_map(advance, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False)
    return advance(params, sampling, state, max_steps)


@jax.jit(static_argnums=(1, 2))
def with_slots(arrays: Params, slots: int, axis: int = 0) -> Params:
    """A copy of a cache or a record, cut or padded to this many slots."""

    def fit(array: Array) -> Array:
        edges = [(0, slots - size if at == axis else 0, 0) for at, size in enumerate(array.shape)]
        return lax.pad(array, jnp.zeros((), array.dtype), edges)

    return jax.tree.map(fit, arrays)


@jax.jit(static_argnums=1)
def repeated(state: State, rows: int) -> State:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (rows, *x.shape)), state)


@jax.jit(donate_argnums=0)
def put_row(batch: State, row: ArrayLike, state: State) -> State:
    return jax.tree.map(
        lambda rows, x: lax.dynamic_update_index_in_dim(rows, x, row, 0), batch, state
    )


@jax.jit
def take_row(batch: State, row: ArrayLike) -> State:
    return jax.tree.map(lambda rows: lax.dynamic_index_in_dim(rows, row, keepdims=False), batch)
