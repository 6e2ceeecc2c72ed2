"""Weights in each format, and other engines' ways of rounding a matmul's inputs.

An integer dot product is exact, so such an engine errs only by that rounding. Rounding the inputs
and then multiplying in float32 gives its result.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax
from numpy.typing import NDArray

from la_jax.config import Backend
from la_jax.conversion.stream import encode
from la_jax.formats import Format, Tensor
from la_jax.ops import api
from la_jax.ops.api import matmul
from la_jax.ops.weights import Packed

Rounding = Callable[[Array], Array]

_PIECE_WEIGHTS = 2**18  # encoded at once, so that they stay in the cache


def pack(matrix: NDArray[np.float32], format: Format, may_round: bool = False) -> Packed:
    pieces = np.array_split(matrix, max(matrix.size // _PIECE_WEIGHTS, 1))
    data = np.concatenate([encode(piece, format) for piece in pieces])
    return Packed.of(Tensor(format, matrix.shape, data), jax.devices("cpu")[0], may_round)


def int8_blocks(x: Array, block: int, scale_type: Any = jnp.float32) -> Array:
    """Each block's largest value becomes 127, and the others the nearest whole number."""
    blocks = x.reshape(-1, block)
    scale = jnp.abs(blocks).max(axis=1, keepdims=True) / 127
    levels = jnp.round(blocks / jnp.where(scale == 0, 1, scale))
    return (levels * scale.astype(scale_type).astype(jnp.float32)).reshape(x.shape)


def _q8_0(x: Array) -> Array:
    return int8_blocks(x, 32, jnp.float16)


def _q8_k(x: Array) -> Array:
    return int8_blocks(x, 256)


def _bfloat16(x: Array) -> Array:
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


# What ggml does to the inputs on a CPU, for weights in each format: its `vec_dot_type`.
GGML: dict[Format, Rounding] = {
    Format.BF16: _bfloat16,
    Format.Q8_0: _q8_0,
    Format.Q6_K: _q8_k,
    Format.Q5_K: _q8_k,
    Format.Q4_K: _q8_k,
}


@struct.dataclass
class _Rounded:
    """Carrying the rounding in the weight's type keeps it apart in every cache of `jit`."""

    weight: Array
    rounding: Rounding = struct.field(pytree_node=False)


@contextmanager
def rounding_inputs(params: Any, rounding: Rounding) -> Iterator[Any]:
    """Unpacked `params` whose matmuls round their inputs first, for use within the block."""

    def rounded_matmul(x: Array, weight: _Rounded | Array, backend: Backend) -> Array:
        if isinstance(weight, _Rounded):
            x, weight = weight.rounding(x), weight.weight
        return matmul(x, weight, backend)

    with mock.patch.object(api, "matmul", rounded_matmul):
        yield jax.tree.map(lambda w: _Rounded(w, rounding) if w.ndim == 2 else w, params)
