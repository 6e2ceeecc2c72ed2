"""Forcing an answer on a scene: its score, and the steps in which it would have been decoded."""

import time
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from la_jax.config import Options, TokenIds
from la_jax.decoding.forcing import Forced, takes_blocks
from la_jax.decoding.generate import score_at
from la_jax.decoding.grammar import Grammar
from la_jax.decoding.rules import units
from la_jax.decoding.sampling import Sampling
from la_jax.decoding.state import BLOCK, FORCED, Method, Record, State
from la_jax.errors import LaJaxError, PromptError
from la_jax.model.composite import LocateAnything
from la_jax.model.qwen2 import KVCache
from la_jax.ops.weights import Params
from la_jax.processing.chat import check_fits, query_ids
from la_jax.processing.parser import parse_answer
from la_jax.prompts import Prompt
from la_jax.result import Result
from la_jax.runtime import buckets, programs
from la_jax.runtime.definition import program
from la_jax.runtime.engine import Engine
from la_jax.runtime.requests import PromptTokens, Request
from la_jax.runtime.scene import Scene

_LONGEST_UNIT = 64  # tokens of a label that are finished one by one


@dataclass(frozen=True, eq=False, repr=False)
class Score:
    """Made by `Locator.score`. Without a temperature, no sampling filter counts."""

    log_probabilities: Float[np.ndarray, " tokens"]
    tokens: list[str]
    result: Result  # the answer's boxes and points, with the confidence that they would have had

    @property
    def total(self) -> float:
        """The log-probability of the whole answer."""
        return float(self.log_probabilities.sum(dtype=np.float64))

    def __repr__(self) -> str:
        return f"<Score of {len(self.tokens)} tokens: total={self.total:.3f}>"


@dataclass(frozen=True)
class Forcing:
    score: Score
    record: Record  # in NumPy, of the prompt and then the answer
    last: State  # after the last step
    block_starts: list[int]  # places in the answer
    drawn: Float[np.ndarray, " tokens"]  # the log-probabilities with which `slow` would draw them

    def states(self) -> list[State]:
        """Before each step, without a cache, a record or a guard."""
        first, record = int(self.last.prompt_length), self.record
        lengths = first + np.flatnonzero(np.diff(record.step[first:], prepend=-1))
        blank = jax.tree.map(lambda field: field[:0], record)
        last = jax.tree.map(np.array, self.last.updated(cache=(), record=blank, guard=None))
        return [
            last.updated(
                length=np.int32(length),
                cached=np.int32(lengths[number - 1] if number else first - 1),
                steps=np.int32(number),
                in_blocks=np.bool_(length - first in self.block_starts)
                if self.block_starts
                else last.in_blocks,
            )
            for number, length in enumerate(lengths)
        ]


def force_answer(
    engine: Engine,
    scene: Scene,
    prompt: Prompt,
    ids: list[int],
    options: Options,
    tokens: PromptTokens | None = None,  # needed only if the prompt shows further images
) -> Forcing:
    began, marks = time.perf_counter(), engine.config.tokens
    tokens = tokens or PromptTokens([*scene._token_ids, *query_ids(engine.tokenizer, prompt)])
    if (length := len(tokens.ids) + len(ids)) > (context := engine.config.language.max_positions):
        raise PromptError(
            f"The image, the query and the answer take {length:,} tokens, and the model's context "
            f"is {context:,}: shorten the answer or lower --max-patches."
        )
    starts = _likely_starts(ids, 0, marks) if takes_blocks(engine.method(options).mode) else []
    cache, cached = scene._cache, len(scene._token_ids)
    if images := tokens.image_tokens(engine, scene):
        cache, cached = engine.prefill(scene, tokens.ids, images), len(tokens.ids) - 1
    force = partial(_force, engine, cache, cached, tokens.ids, prompt, options, ids)
    forced, state = force(starts)
    while forced.lacks_block.any():  # the model cut a label elsewhere, or the answer is malformed
        lacking = int(forced.lacks_block.argmax())
        starts = [at for at in starts if at < lacking] + _likely_starts(ids, lacking, marks)
        forced, state = force(starts)
    if np.isnan(log_probabilities := np.asarray(forced.log_probabilities)).any():
        raise engine.why_not_finite()

    result = parse_answer(
        ids,
        np.exp(log_probabilities),
        tokenizer=engine.tokenizer,
        tokens=marks,
        image=scene.image,
        path=scene.path,
        prompt=prompt,
        steps=forced.starts_step.sum().item(),
        stop_reason="forced",
        timings={"vision": 0, "prefill": 0, "decode": time.perf_counter() - began},
        guard=options.guard,
    )
    score = Score(log_probabilities, [engine.tokenizer.decode([t]) for t in ids], result)
    taken = np.flatnonzero(forced.starts_step & forced.from_block).tolist()
    return Forcing(score, _record(tokens.ids, ids, forced), state, taken, np.asarray(forced.drawn))


def after_prefix(engine: Engine, cache: KVCache, prompt_ids: list[int], request: Request) -> State:
    """The state from which a mode's steps go on after the request's prefix.

    A block is never taught to start inside a box or a label, so token steps finish an open one.
    """
    ids, options, slow = (
        list(request.prefix),
        request.options,
        replace(request.options, mode="slow"),
    )
    first, whole = len(prompt_ids), prompt_ids + ids
    check_fits(engine.config, len(whole))
    forced, read = _force(engine, cache, first - 1, prompt_ids, request.query, slow, ids, [])
    cache = programs.with_slots(read.cache, buckets.cache_slots(len(whole)))
    state = engine.first_state(whole, cache, request.query, slow, request.index)
    known = np.pad(np.exp(forced.log_probabilities), (first, state.slots - len(whole)))
    state, valid = programs.reviewed(engine.definition.unhooked, state, np.int32(first), known)
    if valid < len(ids):
        said = engine.tokenizer.decode(ids[: int(valid) + 1])[-60:]
        raise PromptError(
            f"At {said!r} the prefix repeats a box, or cannot start an answer to this question: "
            "mend it, end it after a whole word, or pass guard=False."
        )
    marks, mode = engine.config.tokens, engine.method(options).mode
    params, last = engine.params_on(state.length.device), ids[-1]
    for _ in range(_LONGEST_UNIT * mode.blocks):
        if last in (marks.box_end, marks.ref_end) or not state.running:
            break
        step = engine.method(slow), None, False, Sampling.of(slow), state, np.int32(1)
        state = programs.decode(engine.definition, params, *step)
        last = int(np.asarray(state.record.token)[int(state.length) - 1])
    return state.updated(in_blocks=jax.device_put(np.bool_(mode.blocks), state.stop.sharding))


def score_gradient(
    engine: Engine,
    scene: Scene,
    prompt: Prompt,
    ids: list[int],
    options: Options,
    weights: Float[np.ndarray, " tokens"],
) -> Float[np.ndarray, "cells width"]:
    """Of the answer's weighted log-probabilities, with respect to the scene's image tokens."""
    engine, options = engine.processing(options)
    # Where the model cuts a long label depends on the image, so each scene has its own starts.
    starts = force_answer(engine, scene, prompt, ids, options).block_starts
    token_ids = [*scene._token_ids, *query_ids(engine.tokenizer, prompt)]
    sequence: tuple[Any, ...] = tuple(np.array(each, np.int32) for each in (token_ids, ids, starts))
    sequence += (Grammar.of(engine.config, engine.tokenizer, prompt, len(token_ids)),)
    model = engine.definition, engine.params, engine.method(options), options
    found = np.asarray(_gradient(*model, sequence, scene.image_tokens, weights), np.float32)
    if not np.isfinite(found).all():
        raise LaJaxError(
            "The gradient is not finite: check any hook or edit, or try --precision exact."
        )
    return found


@program(static=["method", "options"])
def _gradient(
    model: LocateAnything,
    params: Params,
    method: Method,
    options: Options,
    sequence: tuple[Array, Array, Array, Grammar],
    image_tokens: Array,
    weights: Array,
) -> Array:
    def total(tokens: Array) -> Array:
        bound = model.bind({"params": params})
        return (weights * score_at(bound, method, options, tokens, *sequence)[0]).sum()

    return jax.grad(total)(image_tokens)


def _likely_starts(ids: list[int], place: int, marks: TokenIds) -> list[int]:
    return [unit.start for unit in units(ids, marks, place)]


def _force(
    engine: Engine,
    cache: KVCache,
    cached: int,
    prompt_ids: list[int],
    prompt: Prompt,
    options: Options,
    ids: list[int],
    starts: list[int],
) -> tuple[Forced, State]:
    """One forward pass over what the cache lacks of the prompt, the answer and its blocks."""
    room, blocks = buckets.answer_tokens(len(ids)), buckets.blocks(len(starts))
    inputs = buckets.query_tokens(len(prompt_ids) - 1 - cached) + room
    cache = programs.with_slots(cache, buckets.cache_slots(cached + inputs + BLOCK * blocks))
    state = engine.first_state(prompt_ids + ids, cache, prompt, options)
    state = state.updated(prompt_length=np.int32(len(prompt_ids)), cached=np.int32(cached))
    forced, cache = programs.force(
        engine.definition,
        engine.params_on(state.length.device),
        engine.method(options),
        inputs,
        room,
        Sampling.of(options),
        state,
        np.array(starts + [-1] * (blocks - len(starts)), np.int32),
    )
    return jax.tree.map(lambda x: np.array(x)[: len(ids)], forced), state.updated(cache=cache)


def _record(prompt: list[int], ids: list[int], forced: Forced) -> Record:
    """A token's source counts the inputs of its step: the uncached tokens, and then the block."""
    step, firsts = forced.starts_step.cumsum() - 1, np.flatnonzero(forced.starts_step)
    uncached = np.diff(firsts, prepend=-1)[step]
    source = np.where(forced.from_block, BLOCK + np.arange(len(ids)) - firsts[step], uncached - 1)
    source = np.where(forced.is_forced, FORCED, source)
    fields = np.exp(forced.log_probabilities), step.astype(np.int32), source.astype(np.int32)
    padded = (np.pad(field, (len(prompt), 0)) for field in fields)
    return Record(np.array(prompt + ids, np.int32), *padded)  # type: ignore[arg-type]
