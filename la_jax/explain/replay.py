"""An answer whose steps can each be run again, by the very code that took them.

Decoding only ever adds to the cache. So the last cache, with the few numbers that described the
answer before a step, is all that the step needs.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float

from la_jax.config import Options
from la_jax.decoding.loop import next_step, take_step
from la_jax.decoding.sampling import Sampling
from la_jax.decoding.state import BLOCK, FORCED, STEP_SLOTS, Method, State
from la_jax.decoding.steps import Step
from la_jax.errors import EditError
from la_jax.explain import capture
from la_jax.explain.capture import Stage, Tower, on_host
from la_jax.model.composite import LocateAnything
from la_jax.model.qwen2 import KVCache
from la_jax.ops.hook_points import Predicting, processed, reading
from la_jax.ops.weights import Params
from la_jax.processing.chat import check_fits, query_ids
from la_jax.prompts import Prompt
from la_jax.runtime import buckets
from la_jax.runtime.batch import Batch
from la_jax.runtime.definition import program
from la_jax.runtime.engine import Engine
from la_jax.runtime.scene import Scene
from la_jax.runtime.scheduler import warn_of_unanswered
from la_jax.runtime.scoring import force_answer

_KEPT_BYTES = 2**27  # of the latest steps' attention
_LEAST_KEPT = 4  # steps, which one box may take
_IDLE_TOKENS = 4


class Source(NamedTuple):
    """An input of a step, which chose a token. It is one of a block's six, or a causal one."""

    step: int
    first: int  # where its block, or the causal input itself, stands among the step's inputs
    offset: int  # within the block
    span: int  # 6 or 1
    position: int  # of the input at `first`


class _Trace(NamedTuple):
    weights: Float[np.ndarray, "layers heads inputs slots"]
    hidden: Float[np.ndarray, "inputs width"]


class Replay:
    def __init__(
        self,
        engine: Engine,
        scene: Scene,
        prompt: Prompt,
        options: Options,
        forced: list[int] | None = None,
    ) -> None:
        self.config, self.tokenizer = engine.config, engine.tokenizer
        self.engine, self.definition, self.is_forced = engine, engine.definition, bool(forced)
        self.method, self.sampling = engine.method(options), Sampling.of(options)
        # The state before each step, with no cache or guard, and only the draft for a record.
        self.states: list[State] = []
        self._checksum = 0
        ids = [*scene._token_ids, *query_ids(self.tokenizer, prompt)]
        self.prompt_length = len(ids)
        check_fits(self.config, len(ids))
        self.record: Any  # in NumPy, of the prompt and then the answer
        if forced:
            forcing = force_answer(engine, scene, prompt, forced, options)
            self._last, self.states = forcing.last, forcing.states()
            self.result, self.record = forcing.score.result, forcing.record
        else:
            self._decode(scene, ids, prompt, options)
        self.params = engine.params_on(self._last.length.device)
        self.tower, self.grid = Tower(engine, scene), self.config.vision.token_grid(scene.grid)
        end = len(scene._token_ids) - 1  # where </img> stands
        self.image_slots = slice(end - self.config.vision.image_tokens(scene.grid), end)

        padded, image_tokens, end = engine.image_inputs(scene)
        self.image_inputs = padded, padded, image_tokens, None, 0, end  # for `prefill`
        query = np.array(ids[end:-1], np.int32)
        query, last = buckets.padded(query, buckets.query_tokens(len(query))), self._last
        self.query_inputs = last.record.token, query, None, last.cache, end, len(ids) - 1
        self._traces: dict[int, _Trace] = {}

    def source(self, token: int) -> Source:
        """The input that chose the answer's token at this index."""
        place = self.prompt_length + token
        step, index = int(self.record.step[place]), int(self.record.source[place])
        if index == FORCED:  # none did, but the next step feeds the one that would have
            step += 1
            index = place - 1 - int(self.states[step].cached)
        before = self.states[step]
        if before.cached + index == place - 1:
            return Source(step, index, 0, 1, place - 1)
        offset = place - int(before.length)
        return Source(step, index - offset, offset, BLOCK, int(before.length) - 1)

    def step_inputs(self, number: int) -> tuple[Stage, Sampling, State]:
        """A step as a stage for `capture`, and its inputs."""
        before, last = self.states[number], self._last
        record = jax.tree.map(np.array, last.record)
        record.token[before.length :][: len(before.record.token)] = before.record.token
        stage = _StepStage(next_step(self.method.mode, before), self.method)
        return (
            stage,
            self.sampling,
            before.updated(cache=last.cache, record=record, guard=last.guard),
        )

    def weights(self, source: Source) -> Float[np.ndarray, "layers heads keys"]:
        """By the key's position. A block's slots lie past its positions, so they are shifted."""
        weights = self._trace(source.step).weights[:, :, source.first + source.offset]
        own_slot = int(self.states[source.step].cached) + source.first
        end = max(
            own_slot + source.span, np.flatnonzero(weights.any(axis=(0, 1))).max(initial=0) + 1
        )
        moved = np.concatenate(
            [weights[..., : source.position], weights[..., own_slot:end]], axis=-1
        )
        moved[..., source.position] += weights[..., source.position : own_slot].sum(axis=-1)
        return moved

    def logits(self, sources: Iterable[Source]) -> Float[np.ndarray, "sources vocabulary"]:
        each = list(sources)
        hidden = np.stack([self._trace(s.step).hidden[s.first + s.offset] for s in each])
        in_block = [s.offset if s.span > 1 else -1 for s in each]
        return self.logits_of(hidden, [s.position + 1 for s in each], in_block)

    def logits_of(self, hidden: np.ndarray, known: Any, in_block: Any) -> np.ndarray:
        """After any hook, for inputs that have each seen `known` tokens."""
        count = -(-len(hidden) // BLOCK) * BLOCK  # so that it compiles once
        numbers: Any = (
            buckets.padded(np.array(each, np.int32), count) for each in (known, in_block)
        )
        rows = Predicting(self._last.record.token, np.int32(self.prompt_length), *numbers)
        found = _logits(self.definition, self.params, buckets.padded(hidden, count), rows)
        return on_host(found)[: len(hidden)]

    @cached_property
    def idle_attention(self) -> Float[np.ndarray, "layers heads image_tokens"]:
        """Where in the image each head looks just after it, before anything has been asked."""
        weights, _ = self._attention(prefill, _IDLE_TOKENS, *self.query_inputs)
        return weights[..., self.image_slots].mean(axis=2)

    def _decode(self, scene: Scene, ids: list[int], prompt: Prompt, options: Options) -> None:
        """Alone and a step at a time, to see each state with its cache."""
        engine, began = self.engine, time.perf_counter()
        batch = Batch[None](engine, self.method)
        state = engine.first_state(ids, engine.prefill(scene, ids), prompt, options)
        batch.add(None, state, options)
        self._note(state)
        prefilled = time.perf_counter()
        while batch.owners:
            ((_, state),) = batch.advance(by_steps=True)
            self._note(batch.state)
        timings = {"vision": 0, "prefill": prefilled - began}
        timings["decode"] = time.perf_counter() - prefilled
        result = engine.to_result(scene.image, scene.path, prompt, options, state, timings)
        self.result = warn_of_unanswered(result, options.guard)
        self.record = jax.tree.map(lambda field: field[: state.length], state.record)

    def _note(self, state: Any) -> None:
        self._check_cache_only_grew(state)
        self._last, seen = state, jax.tree.map(np.array, state.updated(cache=(), guard=None))
        past_the_end = jax.tree.map(lambda x: x[seen.length :][:STEP_SLOTS].copy(), seen.record)
        self.states.append(seen.updated(record=past_the_end))

    def _check_cache_only_grew(self, state: State) -> None:
        if self.states and _checksum(state.cache, self.states[-1].cached) != self._checksum:
            raise EditError(
                "A step changed the cache before state.cached, so explain cannot run the earlier "
                "steps again: use ask, or a step that only adds to the cache."
            )
        self._checksum = _checksum(state.cache, np.array(state.cached))

    def _trace(self, step: int) -> _Trace:
        if step not in self._traces:
            stage, *inputs = self.step_inputs(step)
            trace = self._attention(stage, None, *inputs)
            kept = max(_KEPT_BYTES // trace.weights.nbytes, _LEAST_KEPT)
            self._traces = dict([*self._traces.items(), (step, trace)][-kept:])
        return self._traces[step]

    def _attention(self, stage: Stage, tokens: int | None, *inputs: Any) -> _Trace:
        self.definition.hooks.refuse_if_changed()
        found, holds, hidden = capture.language_attention(
            self.definition, self.params, stage, tokens, None, *inputs
        )
        capture.warn_unless_weighted_sums(holds, "language model")
        layers = capture.for_each_layer(found, range(self.config.language.layers), "language model")
        blank = np.zeros_like(on_host(next(iter(found.values()))))
        weights = np.stack([blank if each is None else on_host(each) for each in layers])
        return _Trace(weights, on_host(hidden))


def prefill(model: LocateAnything, prompt: Array, *inputs: Any) -> None:
    with reading(prompt, len(prompt)):
        model.prefill(*inputs)


@dataclass(frozen=True)
class _StepStage:
    """Equal for the same step, so that it compiles once."""

    step: Step
    method: Method

    def __call__(self, model: LocateAnything, sampling: Sampling, state: State) -> None:
        take_step(self.step, model, self.method, sampling, state)


@jax.jit
def _checksum(cache: KVCache, end: Array) -> Array:
    def of(x: Array) -> Array:
        bits = jax.lax.bitcast_convert_type(x.astype(np.float32), np.uint32)
        return bits.sum(where=(np.arange(len(x)) < end)[:, None, None])

    return sum(map(of, jax.tree.leaves(cache)), start=jax.numpy.uint32(0))


@program()
def _logits(model: LocateAnything, params: Params, hidden: Array, rows: Predicting) -> Array:
    return processed(model.bind({"params": params}).language.logits(hidden), rows)
