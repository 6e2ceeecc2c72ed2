"""One forward pass of the language model, in each mode.

A token step feeds one token. A block step feeds twelve. With L tokens so far:

    input     0 … 5                    6                 7 … 11
    token     uncached, then padding   the last again    <text_mask>
    position  their own                L - 1             L … L + 4
    sees      what precedes it         tokens 0 … L - 2, and inputs 6 … 11

A step takes the bound model. It writes to the cache only from `state.cached` on.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from la_jax.config import Config, TokenIds
from la_jax.decoding import rules
from la_jax.decoding.sampling import Logits, Sampling, filtered, pick
from la_jax.decoding.state import BLOCK, FORCED, Method, State, append
from la_jax.model.composite import LocateAnything
from la_jax.model.qwen2 import Hidden
from la_jax.ops.hook_points import Predicting, processed
from la_jax.ops.masks import SpanMask, causal, padding_unless

Step = Callable[[LocateAnything, Method, Sampling, State], State]

_MANY_CLASSES = 5


class StepInputs(NamedTuple):
    token_ids: Int[Array, " tokens"]
    positions: Int[Array, " tokens"]
    mask: SpanMask


class Draft(NamedTuple):
    """The first `length` of `tokens` are a guess at how the answer goes on."""

    tokens: rules.Block
    length: Int[Array, ""]


def token_step(model: LocateAnything, method: Method, sampling: Sampling, state: State) -> State:
    """One token, from a state whose cache lacks only the last token."""
    hidden, fed = forward(model, state, uncached_inputs(state, 1))
    rows = state.length[None], jnp.array([False])
    logits = predict(model, hidden, state, *rows)
    _, (token,) = choose(logits, state, *rows, sampling)
    commit = rules.commit_token(token, method.config.tokens, falls_back=bool(method.mode.fallback))
    p = jnp.full(BLOCK, jax.nn.softmax(logits[0])[token])
    return append_closing(method, fed.updated(cached=state.length), commit, p, jnp.zeros(BLOCK))


def block_step(model: LocateAnything, method: Method, sampling: Sampling, state: State) -> State:
    """Up to six tokens. After a fallback it gives one, so a batch needs only this step."""
    hidden, fed = forward(model, state, uncached_and_block_inputs(method.config, state))
    last = state.length - 1 - state.cached
    sources = jnp.where(state.in_blocks, BLOCK + jnp.arange(BLOCK), last)
    rows = jnp.full(BLOCK, state.length), jnp.full(BLOCK, state.in_blocks)
    logits = predict(model, hidden[sources], state, *rows)
    scores, picks = choose(logits, state, *rows, sampling)

    commit = jax.tree.map(
        lambda of_block, of_token: jnp.where(state.in_blocks, of_block, of_token),
        commit_of_block(method, state, scores, picks),
        rules.commit_token(picks[0], method.config.tokens, falls_back=True),
    )
    p = _probabilities(logits, commit.tokens)
    return append_closing(method, fed.updated(cached=state.length), commit, p, sources)


def verified_step(model: LocateAnything, method: Method, sampling: Sampling, state: State) -> State:
    """Speculative decoding: check the last draft and make the next, in one forward pass.

    The causal inputs are the last token and the draft, and each predicts its successor as a token
    step would. The block follows the whole draft, so it is the next draft if this one is right.
    """
    ids, index = method.config.tokens, jnp.arange(BLOCK)
    hidden, fed = forward(model, state, uncached_and_block_inputs(method.config, state))
    known = state.length + jnp.concatenate([index, jnp.full(BLOCK, state.drafted)])
    rows = known, jnp.arange(2 * BLOCK) >= BLOCK
    logits = predict(model, hidden, state, *rows)
    scores, picks = choose(logits, state, *rows, sampling)

    draft = Draft(lax.dynamic_slice(state.record.token, (state.length,), (BLOCK,)), state.drafted)
    chosen = picks[:BLOCK]
    accepted = rules.leading(
        (chosen == draft.tokens) & (index < draft.length) & (chosen != ids.end)
    )
    count = jnp.minimum(accepted + 1, state.limit - state.length)  # with the first miss corrected
    commit = rules.Commit(chosen, count, chosen[count - 1] == ids.end, state.in_blocks)
    commit = valid_part(state, commit, chosen[0])._replace(in_blocks=state.in_blocks)
    new = append(method, fed, commit, _probabilities(logits[:BLOCK], chosen), index)

    from_block = _draft_of_block(scores[BLOCK:], picks[BLOCK:], ids)
    remainder = Draft(jnp.roll(draft.tokens, -accepted), draft.length - accepted)
    guess = jax.tree.map(
        lambda *each: jnp.where(accepted == draft.length, *each), from_block, remainder
    )
    is_usable = state.in_blocks & (new.length == state.length + count)
    guess = guess._replace(length=jnp.where(is_usable, guess.length, 1))
    new = _with_draft(new.updated(cached=new.length - 1), guess, chosen[accepted], ids)
    return _with_draft_of_question(new, ids)


def commit_of_block(
    method: Method, state: State, scores: Logits, picks: rules.Block
) -> rules.Commit:
    """What the official rules make of a block, as far as it is valid."""
    ids, fallback = method.config.tokens, method.mode.fallback
    p = jax.nn.softmax(scores)
    block = rules.candidates(p, picks, ids, fallback=fallback, guard=method.guard)
    return valid_part(state, rules.commit_block(block, ids, falls_back=bool(fallback)), picks[0])


def valid_part(state: State, commit: rules.Commit, pick: Array) -> rules.Commit:
    """The tokens before the first that breaks the grammar, or else the first `pick` of `choose`."""
    return commit if state.guard is None else state.guard.grammar.valid_part(commit, pick)


def append_closing(
    method: Method, state: State, commit: rules.Commit, p: Array, sources: Array
) -> State:
    """A box that the commit fills is closed at once, if a block step follows to read both."""
    if state.guard is not None and method.mode.step in ("block_step", block_step):
        grammar, tokens = state.guard.grammar, jnp.asarray(commit.tokens)
        is_full = jax.vmap(lambda at: grammar.at(at).is_box_full)(grammar.before_each(tokens))
        goes_on = ~commit.in_blocks & (state.length + commit.length + 1 < state.limit)
        here = is_full & goes_on & (jnp.arange(BLOCK) == commit.length)
        tokens, closes = jnp.where(here, grammar.ids.box_end, tokens), here.any()
        commit = rules.Commit(
            tokens, commit.length + closes, commit.ends, commit.in_blocks | closes
        )
        p, sources = jnp.where(here, 1, p), jnp.where(here, FORCED, sources)
    return append(method, state, commit, p, sources)


def _draft_of_block(scores: Logits, picks: rules.Block, ids: TokenIds) -> Draft:
    block = rules.candidates(jax.nn.softmax(scores), picks, ids, fallback=None, guard=True)
    commit = rules.commit_block(block, ids, falls_back=False)
    return Draft(commit.tokens, commit.length)


def _with_draft(state: State, guess: Draft, committed: Array, ids: TokenIds) -> State:
    """`committed` has taken the place of the guess's first token. The rest is still worth checking
    if the two are equal, or if one coordinate replaced another."""
    pair = jnp.stack([guess.tokens[0], committed])
    fits = (pair[0] == pair[1]) | rules.is_coordinate(pair, ids).all()
    tokens = lax.dynamic_update_slice(state.record.token, guess.tokens[1:], (state.length,))
    record = state.record._replace(token=tokens)
    return state.updated(record=record, drafted=jnp.where(fits, guess.length - 1, 0))


def _with_draft_of_question(state: State, ids: TokenIds) -> State:
    """Of many classes most are absent. So until a box comes, and again after a `None`, the draft
    is the next labels with `None`. That needs no block, which is over half of a step's cost."""
    if state.guard is None:
        return state
    grammar, tokens, slots = state.guard.grammar, state.record.token, jnp.arange(state.slots)
    is_end = (tokens == ids.box_end) & (state.prompt_length <= slots) & (slots < state.length)
    after_none = ~is_end.any() | rules.is_none(tokens[slots.max(where=is_end, initial=1) - 1], ids)
    draft, length = grammar.as_if_absent(BLOCK - 1)
    applies = after_none & (length > 0) & (grammar.labels >= _MANY_CLASSES)
    tokens = jnp.where(applies, lax.dynamic_update_slice(tokens, draft, (state.length,)), tokens)
    return state.updated(
        record=state.record._replace(token=tokens),
        drafted=jnp.where(applies, length, state.drafted),
        in_blocks=~applies,
    )


def uncached_inputs(state: State, count: int) -> StepInputs:
    """The tokens that the cache lacks, and any draft, padded to `count`."""
    slots = state.cached + jnp.arange(count)
    return StepInputs(state.record.token[slots], slots, causal(slots, state.length + state.drafted))


def block_inputs(config: Config, last_token: Any, length: Any, first_slot: Any) -> StepInputs:
    """The block that continues a sequence of `length` tokens, placed at `first_slot`.

    Training lays out its blocks with this too. Given plain numbers, it computes on the host.
    """
    numbers = last_token, length, first_slot
    xp: Any = jnp if any(isinstance(number, jax.Array) for number in numbers) else np
    index = xp.arange(BLOCK)
    token_ids = xp.where(index == 0, last_token, config.tokens.text_mask)
    mask = xp.tile(xp.array([length - 1, first_slot, first_slot + BLOCK], xp.int32), (BLOCK, 1))
    return StepInputs(token_ids, length - 1 + index, mask)


def uncached_and_block_inputs(config: Config, state: State) -> StepInputs:
    end = state.length + state.drafted
    block = block_inputs(config, state.record.token[end - 1], end, state.cached + BLOCK)
    block = block._replace(mask=padding_unless(state.in_blocks, block.mask))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), uncached_inputs(state, BLOCK), block)


def forward(model: LocateAnything, state: State, inputs: StepInputs) -> tuple[Hidden, State]:
    """Padding and blocks land in the cache past the sequence, where later steps overwrite them."""
    mask = padding_unless(state.running, inputs.mask)  # a batch steps its finished answers too
    x = model.embed(inputs.token_ids)
    hidden, cache = model.language(x, state.cache, state.cached, inputs.positions, mask)
    return hidden, state.updated(cache=cache)


def predict(
    model: LocateAnything, hidden: Hidden, state: State, known: Array, is_block: Array
) -> Logits:
    """The logits, after any hook or processor, of inputs that have each seen `known` tokens."""
    return processed(model.language.logits(hidden), _predicting(state, known, is_block))


def choose(
    logits: Logits, state: State, known: Array, is_block: Array, sampling: Sampling
) -> tuple[Logits, Array]:
    """The filtered logits, and a token picked from each, given how many tokens each has seen.

    Randomness belongs to a place in the answer and not to a step, so a verified step samples what
    token steps would. The first pick, which is for the answer's next token, keeps to the grammar.
    """
    rows = _predicting(state, known, is_block)
    logits = processed(logits, rows)  # unless they are from `predict`
    scores = filtered(logits, state.record.token, known, sampling)
    picks = pick(scores, jax.random.wrap_key_data(state.key), 2 * rows.places + is_block, sampling)
    if state.guard is not None:
        picks = picks.at[0].set(state.guard.grammar.mended(picks[0], logits[0]))
    return scores, picks


def _predicting(state: State, known: Array, is_block: Array) -> Predicting:
    in_block = jnp.where(is_block, jnp.arange(len(known)) % BLOCK, -1)
    return Predicting(state.record.token, state.prompt_length, known, in_block)


def _probabilities(logits: Logits, tokens: Array) -> Array:
    return jax.nn.softmax(logits)[jnp.arange(len(tokens)), tokens]
