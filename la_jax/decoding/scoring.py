"""Scoring an answer as one pure function."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from la_jax.config import Config, Options
from la_jax.decoding import forcing
from la_jax.decoding.generate import item_key
from la_jax.decoding.grammar import Grammar
from la_jax.decoding.sampling import Sampling
from la_jax.decoding.state import BLOCK, Method, begin
from la_jax.model.composite import ImageTokens, LocateAnything, check_image_tokens
from la_jax.model.qwen2 import empty_cache
from la_jax.modes import MODES
from la_jax.ops.weights import Params
from la_jax.processing.patches import to_patches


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
