"""One pass of the language model, in each mode.

A wide step feeds twelve rows: six for the tokens that the cache lacks (padded), causally, and six
for the block. A narrow step feeds one token.

    rows      0 … 5                    6                 7 … 11
    token     uncached, then padding   the last again    <text_mask>
    position  their own                L - 1             L … L + 4
    sees      what precedes it         tokens 0 … L - 2, and rows 6 … 11
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from la_jax.config import Config
from la_jax.decoding import rules
from la_jax.decoding.sampling import Logits, Sampling, filtered, pick
from la_jax.decoding.state import BLOCK, Method, State, append
from la_jax.model.qwen2 import Hidden, Qwen2
from la_jax.ops.masks import SpanMask, causal, only_for, sees
from la_jax.ops.weights import Params

Rows = tuple[Int[Array, " rows"], Int[Array, " rows"], SpanMask]  # tokens, positions, mask


def block_rows(config: Config, last_token: Array, length: Array, first_slot: Array) -> Rows:
    """The block that continues a sequence of `length` tokens, placed at `first_slot`."""
    tokens = jnp.full(BLOCK, config.tokens.text_mask).at[0].set(last_token)
    visible = sees(jnp.full(BLOCK, length - 1), first_slot, first_slot + BLOCK)
    return tokens, length - 1 + jnp.arange(BLOCK), visible


def token_step(method: Method, params: Params, sampling: Sampling, state: State) -> State:
    """A token step from a state whose cache lacks only the last token."""
    hidden, fed = _feed(method, params, state, _uncached_rows(state, 1))
    logits = _logits(method, params, hidden)
    token = _choose(logits, state, state.length[None], jnp.array([False]), sampling)[1][0]
    commit = rules.commit_token(token, method.config.tokens, hybrid=method.mode == "hybrid")
    p = jnp.full(BLOCK, jax.nn.softmax(logits[0])[token])
    return append(method, fed.updated(cached=state.length), commit, p, jnp.full(BLOCK, -1))


def block_step(method: Method, params: Params, sampling: Sampling, state: State) -> State:
    """A block step or, in `hybrid`, a token step: the same pass serves both."""
    ids, hybrid = method.config.tokens, method.mode == "hybrid"
    hidden, fed = _feed(method, params, state, _wide_rows(method, state))
    last = hidden[state.length - 1 - state.cached]
    logits = _logits(method, params, jnp.where(state.in_blocks, hidden[BLOCK:], last))
    is_block = jnp.full(BLOCK, state.in_blocks)
    scores, picks = _choose(logits, state, jnp.full(BLOCK, state.length), is_block, sampling)

    block = rules.candidates(jax.nn.softmax(scores), picks, ids, hybrid=hybrid, guard=method.guard)
    commit = jax.tree.map(
        lambda of_block, of_token: jnp.where(state.in_blocks, of_block, of_token),
        rules.commit_block(block, ids, hybrid=hybrid),
        rules.commit_token(picks[0], ids, hybrid=hybrid),
    )
    p, rows = _probabilities(logits, commit.tokens), jnp.where(is_block, jnp.arange(BLOCK), -1)
    return append(method, fed.updated(cached=state.length), commit, p, rows)


def verified_step(method: Method, params: Params, sampling: Sampling, state: State) -> State:
    """Check a draft and make the next one, in one pass. Only what `slow` would pick is committed.

    The causal rows hold the last token and the draft, and each predicts its successor. The block
    follows the whole draft, so it is the next draft if this one proves right.
    """
    ids, row = method.config.tokens, jnp.arange(BLOCK)
    hidden, fed = _feed(method, params, state, _wide_rows(method, state))
    logits = _logits(method, params, hidden)
    known = state.length + jnp.concatenate([row, jnp.full(BLOCK, state.drafted)])
    scores, picks = _choose(logits, state, known, jnp.arange(2 * BLOCK) >= BLOCK, sampling)

    chosen, draft = picks[:BLOCK], lax.dynamic_slice(state.record.token, (state.length,), (BLOCK,))
    right = rules.leading((chosen == draft) & (row < state.drafted) & (chosen != ids.end))
    count = jnp.minimum(right + 1, state.limit - state.length)
    commit = rules.Commit(chosen, count, chosen[count - 1] == ids.end, state.in_blocks)
    p = _probabilities(logits[:BLOCK], chosen)
    new = append(method, fed, commit, p, jnp.full(BLOCK, -1))

    # The last token committed stands in for the first of what was drafted from there on. The
    # rest stays a good guess if the two are equal, or if one coordinate replaced another.
    p_block = jax.nn.softmax(scores[BLOCK:])
    block = rules.candidates(p_block, picks[BLOCK:], ids, hybrid=False, guard=True)
    unit = rules.commit_block(block, ids, hybrid=False)
    all_right = right == state.drafted
    guess = jnp.where(all_right, unit.tokens, jnp.roll(draft, -right))
    guessed = jnp.where(all_right, unit.length, state.drafted - right)
    pair = jnp.stack([guess[0], chosen[right]])
    fits = (pair[0] == pair[1]) | rules.is_coordinate(pair, ids).all()
    tokens = lax.dynamic_update_slice(new.record.token, guess[1:], (new.length,))
    return new.updated(
        record=new.record._replace(token=tokens),
        cached=new.length - 1,
        drafted=jnp.where(fits, guessed - 1, 0),
    )


def _uncached_rows(state: State, count: int) -> Rows:
    slots = state.cached + jnp.arange(count)
    visible = only_for(causal(slots), slots < state.length + state.drafted)
    return state.record.token[slots], slots, visible


def _wide_rows(method: Method, state: State) -> Rows:
    end = state.length + state.drafted
    last_token = state.record.token[end - 1]
    tokens, positions, visible = block_rows(method.config, last_token, end, state.cached + BLOCK)
    block = tokens, positions, only_for(visible, state.in_blocks)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), _uncached_rows(state, BLOCK), block)


def _feed(method: Method, params: Params, state: State, rows: Rows) -> tuple[Hidden, State]:
    """Padding and block rows land in the cache past the sequence, where later steps overwrite."""
    tokens, positions, visible = rows
    visible = only_for(visible, state.running)  # a batch steps its finished answers too
    model = Qwen2(method.config.language).bind({"params": params["language"]})
    hidden, cache = model(model.embed(tokens), state.cache, state.cached, positions, visible)
    return hidden, state.updated(cache=cache)


def _logits(method: Method, params: Params, hidden: Hidden) -> Logits:
    return Qwen2(method.config.language).bind({"params": params["language"]}).logits(hidden)


def _choose(
    logits: Logits, state: State, known: Array, is_block: Array, sampling: Sampling
) -> tuple[Logits, Array]:
    """Filter and pick. Randomness belongs to a place in the answer, not to a step, which is why
    `verified` equals `slow` when sampling too."""
    scores = filtered(logits, state.record.token, known, sampling)
    place = known - state.prompt_length + jnp.where(is_block, jnp.arange(len(known)) % BLOCK, 0)
    return scores, pick(scores, jax.random.wrap_key_data(state.key), 2 * place + is_block, sampling)


def _probabilities(logits: Logits, tokens: Array) -> Array:
    return jax.nn.softmax(logits)[jnp.arange(len(tokens)), tokens]
