"""The functional core: the whole job as one pure function, and scoring an answer as another."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from la_jax.config import Config, Options
from la_jax.decoding import forcing
from la_jax.decoding.grammar import Grammar
from la_jax.decoding.loop import advance
from la_jax.decoding.sampling import Sampling
from la_jax.decoding.state import BLOCK, STEP_SLOTS, Method, begin
from la_jax.model.composite import ImageTokens, LocateAnything, check_image_tokens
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


def score(
    config: Config,
    params: Params,
    image: Float[Array, "y x 3"] | ImageTokens,
    token_ids: Int[Array, " prompt"],
    answer_ids: Int[Array, " answer"],
    options: Options = Options(),  # noqa: B008 (frozen)
    *,
    grammar: Grammar | None = None,
    model_class: type[LocateAnything] = LocateAnything,
) -> Float[Array, " answer"]:
    """The log-probability of each token of an answer, given pixels or the image's tokens.

    Under `jax.jit`, `config`, `options` and `model_class` are static.
    """
    model = model_class(config).bind({"params": params})
    if image.ndim == 3:
        image = model.encode_image(*to_patches(image, config.vision))
    method = Method(config, MODES[options.mode], options.guard)
    # The answer may be traced, so a block is placed at each of its tokens.
    starts = jnp.arange(len(answer_ids) if forcing.takes_blocks(method.mode) else 0)
    return score_at(model, method, options, image, token_ids, answer_ids, starts, grammar)


def score_at(
    model: LocateAnything,
    method: Method,
    options: Options,
    image_tokens: ImageTokens,
    token_ids: Int[Array, " prompt"],
    answer_ids: Int[Array, " answer"],
    starts: Int[Array, " blocks"],
    grammar: Grammar | None,
) -> Float[Array, " answer"]:
    """The same for the bound model, where it is known at which places block steps start."""
    config, first, room = method.config, len(token_ids), len(answer_ids)
    fits = check_image_tokens(config, token_ids, len(image_tokens))
    slots = first + room + BLOCK * (len(starts) + 1)
    _, cache = model.prefill(token_ids[:-1], image_tokens, empty_cache(config.language, slots))
    tokens = jnp.concatenate([jnp.asarray(ids, jnp.int32) for ids in (token_ids, answer_ids)])
    tokens = jnp.pad(tokens, (0, slots - len(tokens)))
    key = item_key(options.seed, 0)
    state = begin(method.mode, cache, tokens, first, room, key, method.grammar(grammar))
    state = state.updated(length=state.limit)
    forced, _ = forcing.force(model, method, Sampling.of(options), state, starts, room, room)
    return jnp.where(fits, forced.log_probabilities, jnp.nan)
