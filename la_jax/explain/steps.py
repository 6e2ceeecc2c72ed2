"""The steps of a decoding: which were blocks, and where and why it fell back to single tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from la_jax.decoding import rules
from la_jax.decoding.sampling import Sampling, filtered
from la_jax.decoding.state import BLOCK, Method
from la_jax.explain.figures import FAINT, STEP_COLOURS, Figure, sheet, write
from la_jax.explain.replay import Replay
from la_jax.runtime.buckets import cache_slots, padded
from la_jax.runtime.definition import program

_BOX_NAMES = ("<box>", "x1", "y1", "x2", "y2", "</box>")
_MOST_STEPS = 40  # in a figure

Kind = Literal["block", "token", "verified", "dropped"]


@dataclass(frozen=True)
class Step:
    """One forward pass. A `dropped` one made only what the guard took back as a repeat."""

    kind: Kind
    tokens: range  # indices into `result.token_ids`
    text: str
    fallback: str = ""  # why this block gave up its box, if it did

    def __str__(self) -> str:
        reason = f"   (falls back: {self.fallback})" if self.fallback else ""
        return f"{self.kind:8} {self.text}{reason}".rstrip()


def read_steps(replay: Replay) -> tuple[Step, ...]:
    record = jax.tree.map(lambda field: field[replay.prompt_length :], replay.record)
    firsts = np.searchsorted(record.step, np.arange(replay.result.steps + 1)).tolist()
    steps, marks = [], replay.config.tokens
    for number, tokens in enumerate(map(range, firsts, firsts[1:])):
        ids = record.token[tokens.start : tokens.stop].tolist()
        kind: Kind = "verified" if replay.states[number].in_blocks else "token"
        if not tokens:
            kind = "dropped"
        elif replay.source(tokens.start).span > 1:
            kind = "block"
        gave_up = kind == "block" and ids[0] == marks.box_start and ids[-1] != marks.box_end
        why = _why(replay, tokens) if gave_up and replay.method.mode.fallback else ""
        steps.append(Step(kind, tokens, replay.tokenizer.decode(ids), why))
    return tuple(steps)


def _why(replay: Replay, tokens: range) -> str:
    """The position after the last one kept is where the block stopped being a box."""
    first, stop, ids = replay.source(tokens.start), len(tokens), replay.config.tokens
    logits = replay.logits(first._replace(offset=each) for each in range(first.span))
    history = padded(replay.record.token, cache_slots(len(replay.record.token)))
    inputs = replay.method, replay.is_forced, logits, history, first.position + 1, replay.sampling
    doubtful, p, best = (np.asarray(x)[stop] for x in _read_block(replay.definition, *inputs))
    likely = (p > 0) & (rules.is_coordinate(best, ids) | ~doubtful)
    listed = ", ".join(
        f"{replay.tokenizer.decode([token])} {chance:.1%}"
        for token, chance in zip(best[likely].tolist(), p[likely], strict=True)
    )
    if doubtful:
        return f"{_BOX_NAMES[stop]} is in doubt between {listed}"
    return (
        f"the pick for {_BOX_NAMES[stop]} does not fit what was asked; the likeliest were {listed}"
    )


@program(static=["method", "is_forced"])
def _read_block(
    _: object,
    method: Method,
    is_forced: bool,
    logits: Array,
    history: Array,
    length: Array,
    sampling: Sampling,
) -> tuple[Array, Array, Array]:
    """For each position: whether doubt alone kept it from the box, and its four best tokens."""
    p = jax.nn.softmax(filtered(logits, history, jnp.full(BLOCK, length), sampling))
    ids, picks = method.config.tokens, p.argmax(axis=1)
    top_p, top = jax.lax.top_k(p, 4)
    if is_forced and method.mode.fallback:  # the block need not have wanted a box
        return rules.doubtful(top_p, top, ids, method.mode.fallback), top_p, top
    wary, trusting = (
        rules.candidates(p, picks, ids, fallback=fallback, guard=method.guard)
        for fallback in (method.mode.fallback, None)
    )
    return wary != trusting, top_p, top


def plot_steps(taken: Sequence[Step], tokens: Sequence[str], chances: np.ndarray) -> Figure:
    shown = taken[:_MOST_STEPS]
    lines = len(shown) + sum(bool(step.fallback) for step in shown) + (len(shown) < len(taken))
    figure = sheet(7.5, 0.27 * lines + 0.45)
    axes, line = figure.add_subplot(), 0
    for number, step in enumerate(shown):
        colour = STEP_COLOURS[step.kind]
        write(axes, -0.85, line, str(number), ha="right", fontsize=8, color=FAINT)
        write(axes, -0.75, line, step.kind, fontsize=9, color=colour, weight="bold")
        for column, token in enumerate(step.tokens):
            for length, alpha in (0.96, 0.12), (0.96 * chances[token], 0.3):
                axes.barh(line, length, 0.84, left=column, color=colour, alpha=alpha)
            write(axes, column + 0.48, line, tokens[token], 13, ha="center", fontsize=9)
        if step.fallback:
            write(axes, 0, line + 1, f"↳ {step.fallback}", 100, fontsize=8, color=FAINT)
        line += 1 + bool(step.fallback)
    if len(shown) < len(taken):
        write(axes, 0, line, f"… and {len(taken) - len(shown)} more", color=FAINT)
    axes.set(xlim=(-1.1, 6), ylim=(lines - 0.5, -0.5))
    axes.set_title("The darker part of a token is its probability", fontsize=8, color=FAINT)
    axes.set_axis_off()
    return figure
