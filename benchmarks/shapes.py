"""The full-size programs and their arguments as shapes, to lower or compile without weights."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict

from benchmarks.seeded import stored_format
from la_jax.checkpoints.names import Entry, tensor_table
from la_jax.config import Config, Options
from la_jax.decoding.grammar import Grammar
from la_jax.decoding.sampling import Sampling
from la_jax.decoding.state import Method, begin
from la_jax.formats import Format
from la_jax.model.composite import LocateAnything
from la_jax.model.qwen2 import empty_cache
from la_jax.modes import MODES
from la_jax.ops.weights import Packed, Params, has_repacked
from la_jax.runtime import buckets, programs
from la_jax.runtime.definition import Definition

Shape = jax.ShapeDtypeStruct
TEMPLATE_TOKENS, QUERY_TOKENS = 19, 22  # of the standard job


def param_shapes(config: Config, kind: Format | None, narrowed: bool = False) -> Params:
    """Packed as a published file of this type or, with no type, widened to bfloat16."""

    def matrix(entry: Entry) -> Any:
        if kind is None:
            return Shape(entry.shape, jnp.bfloat16)
        return packed_shape(entry, kind, narrowed)

    return shapes_with(config, matrix)


def shapes_with(config: Config, matrix: Callable[[Entry], Any]) -> Params:
    flat = {
        entry.path: matrix(entry) if len(entry.shape) == 2 else Shape(entry.shape, jnp.float32)
        for entry in tensor_table(config)
    }
    return unflatten_dict(flat, sep="/")


def packed_shape(entry: Entry, kind: Format, narrowed: bool) -> Packed:
    stored = stored_format(entry, kind)
    stored = Format.BF16 if narrowed and stored == Format.F32 else stored
    data: Any = Shape((stored.byte_count(math.prod(entry.shape)),), jnp.uint8)
    return Packed(data, stored, (entry.shape[0], entry.shape[1]))


def stages(config: Config, params: Params, patches: int) -> dict[str, tuple[Any, tuple[Any, ...]]]:
    """Each jitted stage of a question about so many patches, with its arguments."""
    vision, number = config.vision, Shape((), jnp.int32)
    patches = buckets.patches(patches, vision.merge_size**2)
    image_tokens, query_tokens = patches // vision.merge_size**2, buckets.query_tokens(QUERY_TOKENS)
    slots = buckets.cache_slots(TEMPLATE_TOKENS + image_tokens + query_tokens)

    pixels = Shape((patches, 3 * vision.patch_size**2), jnp.float32)
    vectors = Shape((image_tokens, config.language.width), jnp.float32)
    prefix, query, tokens = (
        Shape((count,), jnp.int32)
        for count in (TEMPLATE_TOKENS + image_tokens + buckets.JOINED_QUERY, query_tokens, slots)
    )
    cache = jax.eval_shape(lambda: empty_cache(config.language, slots))
    method, sampling = Method(config, MODES["hybrid"], guard=True), Sampling.of(Options())
    key, grammar = jax.random.key(0), Grammar.accepting_all(config.tokens, slots)
    state = jax.eval_shape(
        lambda cache, tokens: begin(method.mode, cache, tokens, 1, 1, key, grammar), cache, tokens
    )
    steps = None if has_repacked(params) else number
    jitted = Definition.of(LocateAnything(config)).jitted
    return {
        "vision": (jitted(programs.encode_image), (params, pixels, Shape((2,), jnp.int32))),
        "image": (jitted(programs.prefill_image), (params, prefix, vectors, number, None)),
        "query": (jitted(programs.prefill_query), (params, query, cache, number, number, tokens)),
        "decode": (jitted(programs.decode), (params, method, None, False, sampling, state, steps)),
    }


def working_bytes(program: Any, arguments: tuple[Any, ...]) -> int:
    """The temporaries and the results of a program compiled for the default device."""
    memory = program.lower(*arguments).compile().memory_analysis()
    return int(memory.temp_size_in_bytes + memory.output_size_in_bytes)
