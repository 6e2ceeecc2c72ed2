"""The whole job as one pure function, and scoring an answer as another."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from la_jax.config import Options
from la_jax.decoding import forcing
from la_jax.decoding.grammar import Grammar
from la_jax.decoding.loop import advance
from la_jax.decoding.sampling import Sampling
from la_jax.decoding.state import BLOCK, STEP_SLOTS, Method, begin
from la_jax.model.composite import ImageTokens, LocateAnything, checked_prompt, encoded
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


def generate_with(
    model: LocateAnything,
    params: Params,
    pixels: Float[Array, "y x 3"],
    token_ids: Int[Array, " prompt"],
    options: Options,
    key: Key[Array, ""] | None = None,
    grammar: Grammar | None = None,
) -> Generation:
    config, budget = model.config, options.max_new_tokens
    patches, grid = to_patches(pixels, config.vision)
    ids, length, fits = checked_prompt(config, token_ids, config.vision.image_tokens(grid))
    slots, bound = len(ids) + budget + STEP_SLOTS, model.bind({"params": params})
    image_tokens = jnp.where(fits, encoded(bound, patches, grid), jnp.nan)
    empty = empty_cache(config.language, slots)
    _, cache = bound.prefill(ids[:-1], image_tokens, empty, 0, length - 1)

    tokens = jnp.pad(ids, (0, slots - len(ids)))
    key = item_key(options.seed, 0) if key is None else key
    method = Method(config, MODES[options.mode], options.guard)
    state = begin(method.mode, cache, tokens, length, budget, key, method.grammar(grammar))
    state = advance(model, params, method, Sampling.of(options), state, budget)

    answer = length + jnp.arange(budget + BLOCK - 1)  # a block may pass the budget
    used = answer < state.length
    return Generation(
        jnp.where(used, state.record.token[answer], -1),
        jnp.where(used, state.record.probability[answer], 0),
        state.length - length,
        state.steps,
        state.stop,
    )


def item_key(seed: Array | int, index: Array | int) -> Key[Array, ""]:
    """The sampling key of the question with this index."""
    return jax.random.fold_in(jax.random.key(seed), index)


def score_at(
    model: LocateAnything,
    method: Method,
    options: Options,
    image_tokens: ImageTokens,
    token_ids: Int[Array, " prompt"],
    answer_ids: Int[Array, " answer"],
    starts: Int[Array, " blocks"],
    grammar: Grammar | None,
) -> forcing.Forced:
    """Force an answer on the bound model, given the places at which block steps may start.

    From the first -1 on, and after <|im_end|>, the answer is padding, whose log-probability is 0.
    """
    config, answer, room = method.config, jnp.asarray(answer_ids, jnp.int32), len(answer_ids)
    ids, first, fits = checked_prompt(config, token_ids, len(image_tokens))
    has_ended = jnp.append(False, answer[:-1] == config.tokens.end)
    is_used = jnp.cumsum((answer < 0) | has_ended) == 0
    slots = len(ids) + room + BLOCK * (len(starts) + 1)
    empty = empty_cache(config.language, slots)
    _, cache = model.prefill(ids[:-1], image_tokens, empty, 0, first - 1)
    tokens = jnp.pad(ids, (0, slots - len(ids))).at[first + jnp.arange(room)].set(answer * is_used)
    key = item_key(options.seed, 0)
    state = begin(method.mode, cache, tokens, first, room, key, method.grammar(grammar))
    state = state.updated(length=state.length + is_used.sum())
    starts = jnp.where(starts < is_used.sum(), starts, -1)
    forced, _ = forcing.force(model, method, Sampling.of(options), state, starts, room, room)

    def of_answer(x: Array) -> Array:
        return jnp.where(fits, jnp.where(is_used, x, 0), jnp.nan)

    return forced._replace(
        log_probabilities=of_answer(forced.log_probabilities), drawn=of_answer(forced.drawn)
    )
