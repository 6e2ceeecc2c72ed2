"""The C++ kernels in `kernels/`, called from inside jitted programs through `jax.ffi`."""

import ctypes
import os
from dataclasses import dataclass
from functools import cache
from itertools import count, takewhile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from la_jax.config import Backend, check_choice
from la_jax.files import cache_folder
from la_jax.formats import FLOAT_TYPES, Format
from la_jax.ops import compiler
from la_jax.ops.masks import Mask, per_token
from la_jax.ops.weights import Packed

# Those that `with_format` in kernels/matmul.h knows. A new one runs in plain JAX until it is here.
_QUANTIZED = ("Q8_0", "Q5_0", "Q4_0", "Q6_K", "Q5_K", "Q4_K", "Q3_K", "Q2_K", "MLX8", "MLX4")
FORMATS = frozenset({*FLOAT_TYPES, *(Format[name] for name in _QUANTIZED)})
MAX_HEAD_SIZE = 256
TARGETS = "la_jax_matmul", "la_jax_attention", "la_jax_attention_gradients"
BITS: dict[Backend, int] = {"native": 16, "int8": 8}  # the fewest in each back end's products


@dataclass(frozen=True)
class Support:
    instruction_sets: tuple[str, ...] = ()  # those that this CPU runs, the one in use first
    obstacle: str = ""  # why there are none
    library: ctypes.CDLL | None = None


@cache
def support() -> Support:
    """Load the kernels, once. LA_JAX_KERNELS names an instruction set, or `none`."""
    wanted = os.environ.get("LA_JAX_KERNELS")
    if wanted == "none":
        return Support(obstacle="LA_JAX_KERNELS is none")
    try:
        library = ctypes.CDLL(str(_library_path()))
    except (compiler.CompileError, OSError) as error:
        return Support(obstacle=str(error))
    library.la_jax_attention_calls.restype = ctypes.c_int64
    library.la_jax_instruction_set.restype = ctypes.c_char_p
    names = [
        name.decode() for name in takewhile(bool, map(library.la_jax_instruction_set, count()))
    ]
    if not names:
        return Support(obstacle="this CPU has neither AVX2 nor NEON's dot product")
    if wanted:
        check_choice("LA_JAX_KERNELS", wanted, (*names, "none"))
    for target in TARGETS:
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(getattr(library, target)), "cpu")
    return Support(tuple(sorted(names, key=lambda name: name != wanted)), library=library)


def attention_calls() -> int:
    """How many this process has begun."""
    library = support.cache_info().currsize and support().library  # asking must not build it
    return library.la_jax_attention_calls() if library else 0


def _library_path() -> Path:
    """The installed library. A checkout that was never built compiles one into the cache."""
    cached = cache_folder() / "kernels"
    for folder in compiler.SOURCES, cached:
        if (path := folder / compiler.library_name()).exists():
            return path
    return compiler.build(cached)


def matmul(
    x: Float[Array, "tokens inputs"], weight: Packed, bits: int, instruction_set: str | None = None
) -> Float[Array, "tokens outputs"]:
    return _product(x, weight, bits, False, instruction_set)


def matmul_transposed(
    y: Float[Array, "tokens outputs"], weight: Packed, instruction_set: str | None = None
) -> Float[Array, "tokens inputs"]:
    return _product(y, weight, 16, True, instruction_set)


def _product(
    x: Array, weight: Packed, bits: int, transposed: bool, instruction_set: str | None
) -> Array:
    @jax.custom_batching.custom_vmap
    def call(x: Array, data: Array) -> Array:
        out = jax.ShapeDtypeStruct((len(x), weight.shape[transposed]), jnp.float32)
        return jax.ffi.ffi_call("la_jax_matmul", out)(
            x,
            data,
            instruction_set=instruction_set or support().instruction_sets[0],
            format=np.int64(weight.format.gguf_id),
            skip=np.int64(weight.skip),
            bits=np.int64(bits),
            transposed=transposed,
        )

    @call.def_vmap
    def batched(size: int, is_batched: list[bool], x: Array, data: Array) -> tuple[Array, bool]:
        if not is_batched[1]:  # more tokens for the same weights: read them once
            return call(x.reshape(-1, x.shape[-1]), data).reshape(*x.shape[:2], -1), True
        x = x if is_batched[0] else jnp.broadcast_to(x, (size, *x.shape))
        return lax.map(lambda pair: call(*pair), (x, data)), True

    return call(x, weight.data)


def attention(
    queries: Float[Array, "tokens heads size"],
    keys: Float[Array, "slots kv_heads size"],
    values: Float[Array, "slots kv_heads size"],
    mask: Mask,
    bits: int,
    instruction_set: str | None = None,
) -> Float[Array, "tokens heads size"]:
    """In integers only under a scalar mask, which is the tower's. The language model's keys have
    large biases, and stay in float32."""
    out = jax.ShapeDtypeStruct(queries.shape, jnp.float32)
    call = jax.ffi.ffi_call("la_jax_attention", out, vmap_method="broadcast_all")
    instruction_set = instruction_set or support().instruction_sets[0]
    arrays = queries, keys, values, per_token(mask, len(queries))
    return call(*arrays, instruction_set=instruction_set, bits=np.int64(32 if mask.ndim else bits))


def attention_gradients(
    queries: Float[Array, "tokens heads size"],
    keys: Float[Array, "slots kv_heads size"],
    values: Float[Array, "slots kv_heads size"],
    mask: Mask,
    of_out: Float[Array, "tokens heads size"],
    instruction_set: str | None = None,
) -> list[Array]:
    """With respect to the queries, the keys and the values, in float32."""
    outs = [jax.ShapeDtypeStruct(each.shape, jnp.float32) for each in (queries, keys, values)]
    call = jax.ffi.ffi_call("la_jax_attention_gradients", outs, vmap_method="broadcast_all")
    arrays = queries, keys, values, per_token(mask, len(queries)), of_out
    return list(call(*arrays, instruction_set=instruction_set or support().instruction_sets[0]))
