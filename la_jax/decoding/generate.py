"""The whole job as one pure function."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from la_jax.config import Config, Options
from la_jax.decoding.grammar import Grammar
from la_jax.decoding.loop import advance
from la_jax.decoding.sampling import Sampling
from la_jax.decoding.state import BLOCK, STEP_SLOTS, Method, begin
from la_jax.model.composite import LocateAnything, check_image_tokens
from la_jax.model.qwen2 import empty_cache
from la_jax.modes import MODES
from la_jax.ops.weights import Params
from la_jax.processing.patches import to_patches


class Generation(NamedTuple):
    """The answer is `token_ids[:length]`; the rest is padded with -1, and probability 0."""

    token_ids: Int[Array, " room"]
    probabilities: Float[Array, " room"]
    length: Int[Array, ""]
    steps: Int[Array, ""]
    # 1: the model ended it, 2: the budget did, 3: it ended after a repeat, 4: a NaN in the logits
    stop: Int[Array, ""]


def generate(
    config: Config,
    params: Params,
    pixels: Float[Array, "y x 3"],
    token_ids: Int[Array, " prompt"],
    options: Options = Options(),  # noqa: B008 (frozen)
    key: Key[Array, ""] | None = None,
    *,
    grammar: Grammar | None = None,
    model_class: type[LocateAnything] = LocateAnything,
) -> Generation:
    """Answer one prompt. Under `jax.jit`, `config`, `options` and `model_class` are static."""
    return generate_with(model_class(config), params, pixels, token_ids, options, key, grammar)


def generate_with(
    model: LocateAnything,
    params: Params,
    pixels: Float[Array, "y x 3"],
    token_ids: Int[Array, " prompt"],
    options: Options,
    key: Key[Array, ""] | None = None,
    grammar: Grammar | None = None,
) -> Generation:
    config, length, budget = model.config, len(token_ids), options.max_new_tokens
    patches, grid = to_patches(pixels, config.vision)
    fits = check_image_tokens(config, token_ids, config.vision.image_tokens(grid))
    slots, bound = length + budget + STEP_SLOTS, model.bind({"params": params})
    image_tokens = jnp.where(fits, bound.encode_image(patches, grid), jnp.nan)
    _, cache = bound.prefill(token_ids[:-1], image_tokens, empty_cache(config.language, slots))

    tokens = jnp.zeros(slots, jnp.int32).at[:length].set(token_ids)
    key = item_key(options.seed, 0) if key is None else key
    method = Method(config, MODES[options.mode], options.guard)
    state = begin(method.mode, cache, tokens, length, budget, key, method.grammar(grammar))
    state = advance(model, params, method, Sampling.of(options), state, budget)

    answer = slice(length, length + budget + BLOCK - 1)  # a block may pass the budget
    used = jnp.arange(slots) < state.length
    return Generation(
        jnp.where(used, state.record.token, -1)[answer],
        jnp.where(used, state.record.probability, 0)[answer],
        state.length - length,
        state.steps,
        state.stop,
    )


def item_key(seed: Array | int, index: Array | int) -> Key[Array, ""]:
    """The sampling key of the question with this index."""
    return jax.random.fold_in(jax.random.key(seed), index)
