"""The steps of a decoding: which were blocks, and where and why it fell back to single tokens."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from la_jax.config import Options, TokenIds
from la_jax.decoding import rules
from la_jax.decoding.sampling import Sampling, filtered
from la_jax.decoding.state import BLOCK
from la_jax.explain.replay import Replay
from la_jax.runtime.buckets import cache_slots, padded

BOX_ROWS = ("<box>", "x1", "y1", "x2", "y2", "</box>")

Kind = Literal["block", "token", "verified", "dropped"]


@dataclass(frozen=True)
class Step:
    """One pass of the language model. A `dropped` one made a repeated box, which the guard cut."""

    kind: Kind
    tokens: range  # indices into `result.token_ids`
    text: str
    fallback: str = ""  # why this block gave up its box, if it did

    def __str__(self) -> str:
        reason = f"   (falls back: {self.fallback})" if self.fallback else ""
        return f"{self.kind:8} {self.text}{reason}".rstrip()


def read_steps(replay: Replay, options: Options, count: int) -> tuple[Step, ...]:
    record = jax.tree.map(lambda field: field[replay.prompt_length :], replay.record)
    firsts = np.searchsorted(record.step, np.arange(count + 1)).tolist()
    steps = []
    for tokens in map(range, firsts, firsts[1:]):
        ids = record.token[tokens.start : tokens.stop].tolist()
        kind: Kind = "verified" if options.mode == "verified" else "token"
        if not tokens:
            kind = "dropped"
        elif record.block_row[tokens.start] >= 0:
            kind = "block"
        marks = replay.config.tokens
        gave_up = kind == "block" and ids[0] == marks.box_start and ids[-1] != marks.box_end
        why = _why(replay, options, tokens) if gave_up and options.mode == "hybrid" else ""
        steps.append(Step(kind, tokens, replay.tokenizer.decode(ids), why))
    return tuple(steps)


def _why(replay: Replay, options: Options, tokens: range) -> str:
    """The row after the last one kept is where the block stopped being a box."""
    (segment, _), row, ids = replay.source(tokens.start), len(tokens), replay.config.tokens
    history = padded(replay.record.token, cache_slots(len(replay.record.token)))
    inputs = replay.logits(segment), history, segment.length, Sampling.of(options)
    doubtful, p, best = (np.asarray(each)[row] for each in _read_block(ids, options.guard, *inputs))
    likely = (p > 0) & (rules.is_coordinate(best, ids) | ~doubtful)
    listed = ", ".join(
        f"{replay.tokenizer.decode([token])} {chance:.1%}"
        for token, chance in zip(best[likely].tolist(), p[likely], strict=True)
    )
    if doubtful:
        return f"{BOX_ROWS[row]} is in doubt between {listed}"
    return f"the pick for {BOX_ROWS[row]} does not fit a box; the likeliest were {listed}"


@jax.jit(static_argnums=(0, 1))
def _read_block(
    ids: TokenIds, guard: bool, logits: Array, history: Array, length: Array, sampling: Sampling
) -> tuple[Array, Array, Array]:
    """For each row: whether only `hybrid`'s doubt kept it from the box, and its four best."""
    p = jax.nn.softmax(filtered(logits, history, jnp.full(BLOCK, length), sampling))
    wary, trusting = (
        rules.candidates(p, p.argmax(axis=1), ids, hybrid=hybrid, guard=guard)
        for hybrid in (True, False)
    )
    return wary != trusting, *jax.lax.top_k(p, 4)
