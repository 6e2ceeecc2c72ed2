"""Running again the rows that chose an answer's tokens, with the masks and positions they had.

The cache is filled once with the prompt and the answer. Any step can then be repeated by itself:
its rows go in spare slots past the sequence, and see only what had been written by then.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from la_jax.config import Config, LanguageConfig
from la_jax.decoding.state import BLOCK
from la_jax.decoding.steps import block_rows
from la_jax.explain.capture import Named, Rows, embed_tokens, language_layers, on_host
from la_jax.model.qwen2 import Cache, Hidden, LayerCache, Qwen2
from la_jax.ops.api import operand_type
from la_jax.ops.masks import sees
from la_jax.ops.reference import attention_weights
from la_jax.ops.weights import Params
from la_jax.runtime import buckets, programs
from la_jax.runtime.answering import Answer
from la_jax.runtime.engine import Engine
from la_jax.runtime.scene import Scene

CHUNK = 32  # rows in a pass: always as many, so that one program serves every request
_KEPT_SEGMENTS = 64  # 130 MB at most with the real model
_IDLE_ROWS = 4


class Segment(NamedTuple):
    """Rows that continue the first `length` tokens: a block, or one causal row.

    Either kind sees its own rows and the tokens before the last, which its first row repeats.
    """

    length: int
    size: int


class _Trace(NamedTuple):
    """What is kept of a segment, padded to a block. It does not grow with the picture."""

    queries: Float[np.ndarray, "layers 6 heads size"]
    keys: Float[np.ndarray, "layers 6 kv_heads size"]
    hidden: Float[np.ndarray, "6 width"]


class Replay:
    def __init__(self, engine: Engine, scene: Scene, answer: Answer) -> None:
        self.config, self.tokenizer = engine.config, engine.tokenizer
        self.params = engine.params_on(scene._vectors.device)
        self.record = jax.tree.map(np.asarray, answer.record)
        self.prompt_length = answer.prompt_length
        side = self.config.vision.merge_size
        self.grid = scene.grid[0] // side, scene.grid[1] // side
        known = len(scene._token_ids)  # up to and including </img>
        self.picture = slice(known - 1 - self.grid[0] * self.grid[1], known - 1)
        self._vectors = scene._vectors
        self._traces: dict[Segment, _Trace] = {}

        length = len(self.record.token)
        self.cache: Cache = programs.with_slots(scene._cache, buckets.cache_slots(length))
        for rows in self.causal_chunks(known, length - 1):
            self.cache = tuple(past for _, past, _ in self.layers(rows))

    def layers(self, rows: Rows) -> Iterator[tuple[Named, LayerCache, Hidden]]:
        return language_layers(self.config.language, self.params["language"], rows, self.cache)

    def source(self, token: int) -> tuple[Segment, int]:
        """The segment, and the row of it, that chose the answer's token at this index."""
        place = self.prompt_length + token
        row = int(self.record.block_row[place])
        return (Segment(place, 1), 0) if row < 0 else (Segment(place - row, BLOCK), row)

    def weights(self, segment: Segment) -> Float[np.ndarray, "layers heads rows keys"]:
        """The keys are the `length - 1` tokens that the rows see, and then the rows themselves."""
        trace, seen = self._trace(segment), segment.length - 1 + segment.size
        by_layer = (
            _weights(self.config.language, queries, own, past.keys, *segment)
            for queries, own, past in zip(trace.queries, trace.keys, self.cache, strict=True)
        )
        return np.stack([on_host(each)[:, : segment.size, :seen].copy() for each in by_layer])

    def logits(self, segment: Segment) -> Float[np.ndarray, "rows vocabulary"]:
        logits = _logits(self.config.language, self.params["language"], self._trace(segment).hidden)
        return on_host(logits)[: segment.size]

    @cached_property
    def idle_attention(self) -> Float[np.ndarray, "layers heads tokens"]:
        """Where in the picture each head looks just after it, before anything has been asked."""
        segments = [Segment(self.picture.stop + 1 + row, 1) for row in range(_IDLE_ROWS)]
        self.prepare(segments)
        return np.mean([self.weights(each)[:, :, 0, self.picture] for each in segments], axis=0)

    def prepare(self, segments: Iterable[Segment]) -> None:
        """Run these together, which is cheaper than running each when it is first needed."""
        missing = [segment for segment in dict.fromkeys(segments) if segment not in self._traces]
        for rows, starts in self.segment_chunks(missing):
            queries, keys = [], []
            for named, past, hidden in self.layers(rows):  # noqa: B007 (the last one is wanted)
                queries.append(on_host(named["attention/queries"]))
                keys.append(on_host(_written(past.keys, rows.first_slot)))
            whole = np.stack(queries), np.stack(keys), on_host(hidden)
            for segment, start in starts.items():
                own = np.arange(start, start + BLOCK).clip(max=start + segment.size - 1)
                self._traces[segment] = _Trace(whole[0][:, own], whole[1][:, own], whole[2][own])
            for oldest in list(self._traces)[:-_KEPT_SEGMENTS]:
                del self._traces[oldest]

    def causal_chunks(self, start: int, stop: int) -> Iterator[Rows]:
        """The tokens from `start` up to `stop`, each in its own slot. The last chunk is padded."""
        for first in range(start, stop, CHUNK):
            slots = first + np.arange(CHUNK, dtype=np.int32)
            x = np.array(self._embed(self.record.token[first : first + CHUNK]))
            in_picture = (self.picture.start <= slots) & (slots < self.picture.stop)
            if in_picture.any():
                x[in_picture] = on_host(self._vectors)[slots[in_picture] - self.picture.start]
            yield self._rows(x, first, slots, np.pad(slots[:, None] + 1, [(0, 0), (0, 2)]))

    def segment_chunks(
        self, segments: Sequence[Segment]
    ) -> Iterator[tuple[Rows, dict[Segment, int]]]:
        """The segments packed into chunks, with the row at which each one starts."""
        spare = len(self.record.token)
        for starts in _packed(segments):
            parts = []
            for (length, size), start in starts.items():
                last = self.record.token[length - 1]
                block = _segment_rows(self.config, last, length, spare + start, size)
                parts.append([np.asarray(column)[:size] for column in block])
            tokens, positions, visible = map(np.concatenate, zip(*parts, strict=True))
            # Padding repeats the last row, so that no row is left with nothing to see.
            rest = np.arange(CHUNK).clip(max=len(tokens) - 1)
            yield self._rows(self._embed(tokens), spare, positions[rest], visible[rest]), starts

    def _trace(self, segment: Segment) -> _Trace:
        self.prepare([segment])
        return self._traces[segment]

    def _embed(self, tokens: np.ndarray) -> Array:
        return embed_tokens(self.params["language"]["embedding"], buckets.padded(tokens, CHUNK))

    def _rows(self, x: Any, first: int, positions: Any, visible: Any) -> Rows:
        # All placed alike, or the first layer would compile apart from the others.
        return jax.device_put(Rows(x, first, positions, visible), self._vectors.device)


def _packed(segments: Sequence[Segment]) -> Iterator[dict[Segment, int]]:
    starts: dict[Segment, int] = {}
    used = 0
    for segment in segments:
        if used + segment.size > CHUNK:
            yield starts
            starts, used = {}, 0
        starts[segment] = used
        used += segment.size
    if starts:
        yield starts


@jax.jit(static_argnums=0)
def _segment_rows(
    config: Config, last_token: Array, length: Array, first_slot: Array, size: Array
) -> tuple[Array, Array, Array]:
    """A causal row is a block's first row, without the other five to look at."""
    tokens, positions, visible = block_rows(config, last_token, length, first_slot)
    return tokens, positions, visible.at[:, 2].set(first_slot + size)


@jax.jit
def _written(keys: Array, first_slot: Array) -> Array:
    return lax.dynamic_slice_in_dim(keys, first_slot, CHUNK)


@jax.jit(static_argnums=0)
def _weights(
    config: LanguageConfig, queries: Array, own: Array, keys: Array, length: Array, size: Array
) -> Float[Array, "heads 6 slots"]:
    keys = lax.dynamic_update_slice_in_dim(keys, own.astype(keys.dtype), length - 1, 0)
    visible = sees(jnp.full(BLOCK, length - 1 + size))
    return attention_weights(queries, keys, visible, operand_type(config.backend))


@jax.jit(static_argnums=0)
def _logits(config: LanguageConfig, params: Params, hidden: Array) -> Array:
    return Qwen2(config).bind({"params": params}).logits(hidden)
